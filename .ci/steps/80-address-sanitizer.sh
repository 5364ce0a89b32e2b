# shellcheck shell=bash
# The simulator's suite under AddressSanitizer.

source dev/scripts/expect-tests.sh

# Leaks are the simulator's report to judge, since some cases leak on purpose. Others ask for more
# memory than there is. The sanitizer's own memory does not stay flat.
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
export RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address
suite=(cargo test --locked --test suite --target "$(rustc --print host-tuple)" --target-dir target/sanitizers)

"${suite[@]}" --no-run
[[ -z ${BUILD_ONLY:-} ]] || exit 0

# A process runs one case at a time, and these sweeps take as long as all the others together.
longest=sim::sweep::each_call_can_fail_
expect_tests "${suite[@]}" -- "$longest" &
sweeps=$!
status=0
expect_tests "${suite[@]}" -- sim:: --skip "$longest" --skip stays_flat || status=$?
wait "$sweeps"
exit "$status"
