# shellcheck shell=bash
# The library's examples and every benchmark, on the simulator. The interop step runs the rest.

for example in cuda-pinned/examples/*.rs; do
    cargo run --locked -p cuda-pinned --example "$(basename "$example" .rs)" -- --sim
done
cargo run --locked -- bench --sim
