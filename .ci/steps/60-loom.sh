# shellcheck shell=bash
# The completion code and the pool's locking under loom.

RUSTFLAGS='--cfg loom' cargo test --locked --package cuda-pinned --features sim --lib \
    --target-dir target/loom -- ::models:: ::loom::
