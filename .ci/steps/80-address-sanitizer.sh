# shellcheck shell=bash
# The simulator's suite under AddressSanitizer.

# Leaks are the simulator's report to judge, since some cases leak on purpose. Others ask for more
# memory than there is. The sanitizer's own memory does not stay flat.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address cargo test --locked ${BUILD_ONLY:+--no-run} --test suite \
    --target "$(rustc --print host-tuple)" --target-dir target/sanitizers -- sim:: --skip stays_flat
