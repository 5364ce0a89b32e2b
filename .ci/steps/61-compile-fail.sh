# shellcheck shell=bash
# What must not compile fails with the error that it names, which stable rustdoc does not check.

RUSTDOC=$PWD/dev/scripts/unstable-rustdoc.sh cargo test --locked --doc compile_fail
