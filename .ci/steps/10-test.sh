# shellcheck shell=bash
# The README's test command, then every crate's tests as on a machine with no toolkit.

cargo test --locked
CUDA_PINNED_TOOLKIT=/nonexistent cargo test --workspace --exclude cuda-pinned-cli --features cuda-pinned/sim
