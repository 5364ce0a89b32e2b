# shellcheck shell=bash
# What must not compile fails with the error that it names, which stable rustdoc does not check.

source dev/scripts/expect-tests.sh

RUSTDOC=$PWD/dev/scripts/unstable-rustdoc.sh expect_tests cargo test --locked --doc compile_fail
