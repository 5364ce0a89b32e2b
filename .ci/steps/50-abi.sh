# shellcheck shell=bash
# The checked-in bindings against the oldest and newest headers.

for version in 12.0 13-newest; do
    toolkit=$(dev/scripts/fetch-cuda.sh "$version")
    CUDA_PATH=$toolkit cargo test --workspace --test abi -- --include-ignored
done

# That build had `linked` on for cuda-pinned-sys, yet the command must start without libcudart.
needed=$(readelf --dynamic "${CARGO_TARGET_DIR:-target}/debug/cuda-pinned" | grep NEEDED)
if [[ $needed == *libcudart* ]]; then
    echo "the command depends on libcudart" >&2
    exit 1
fi
