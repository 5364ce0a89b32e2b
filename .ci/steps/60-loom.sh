# shellcheck shell=bash
# The completion code and the pool's locking under loom.

# With a target named, the flag spares the macros and build scripts, which are already built.
RUSTFLAGS='--cfg loom' cargo test --locked --package cuda-pinned --features sim --lib \
    --target "$(rustc --print host-tuple)" -- ::models:: ::loom::
