# shellcheck shell=bash
# What must not compile fails with the error that it names, which stable rustdoc does not check.

RUSTC_BOOTSTRAP=1 cargo test --locked --package cuda-pinned --doc --target-dir target/error-codes compile_fail
