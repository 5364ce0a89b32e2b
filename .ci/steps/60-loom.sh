# shellcheck shell=bash
# The completion code and the pool's locking under loom.

source dev/scripts/expect-tests.sh

# With a target named, the flag spares the macros and build scripts, which are already built.
for filter in ::models:: ::loom::; do
    RUSTFLAGS='--cfg loom' expect_tests cargo test --locked --package cuda-pinned --features sim --lib \
        --target "$(rustc --print host-tuple)" -- "$filter"
done
