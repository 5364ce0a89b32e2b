# shellcheck shell=bash
# The library's examples and every benchmark, on the simulator. The interop step runs the rest.

# This selection has the features of `cargo test`, so it reuses that build.
cargo build --locked --bins --examples
built=${CARGO_TARGET_DIR:-target}/debug
for example in cuda-pinned/examples/*.rs; do
    "$built/examples/$(basename "$example" .rs)" --sim
done
"$built/cuda-pinned" bench --sim
