# shellcheck shell=bash
# The completion code under loom.

RUSTFLAGS='--cfg loom' cargo test --locked --package cuda-pinned --lib --target-dir target/loom ::models::
