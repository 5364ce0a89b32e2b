# shellcheck shell=bash
# The README's test command, then the bindings' tests as on a machine with no toolkit.

cargo test --locked
CUDA_PINNED_TOOLKIT=/nonexistent cargo test --locked --package cuda-pinned-sys --features loaded
