# shellcheck shell=bash
# Every example and every benchmark, on the simulator.

for example in cuda-pinned/examples/*.rs cuda-pinned/examples/*/main.rs; do
    [[ -f $example ]] || continue
    name=$(basename "${example%/main.rs}" .rs)
    # Examples may need optional features, but not those that link libcudart.
    features=$(sed -n "/^name = \"$name\"/,/^\$/s/^required-features = \[\(.*\)\]/\1/p" \
        cuda-pinned/Cargo.toml | tr -d '" ')
    cargo run --locked -p cuda-pinned --features "$features" --example "$name" -- --sim
done
cargo run --locked -- bench --sim
