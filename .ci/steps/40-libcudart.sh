# shellcheck shell=bash
# The safe crate on each real libcudart: loaded, linked and static.

source dev/scripts/expect-tests.sh

run_case() {
    local name=$1
    shift
    expect_tests cargo test --package cuda-pinned --test libcudart "$@" -- --ignored "$name"
}

CUDA_PINNED_LIBCUDART=/nonexistent run_case without_libcudart
for version in 12.0 12.9 13.0 13-newest; do
    toolkit=$(dev/scripts/fetch-cuda.sh "$version")
    CUDA_PINNED_LIBCUDART=$toolkit/lib/libcudart.so.${version:0:2} run_case with_libcudart
done

# Nothing can be loaded, so these pass only if libcudart was linked.
for build in 12.0:linked 13.0:linked 12.9:static 13.0:static; do
    toolkit=$(dev/scripts/fetch-cuda.sh "${build%:*}")
    CUDA_PATH=$toolkit CUDA_PINNED_LIBCUDART=/nonexistent run_case with_libcudart --features "${build#*:}"
done

# With no toolkit to link, the crate falls back to loading.
CUDA_PINNED_TOOLKIT=/nonexistent CUDA_PINNED_LIBCUDART=$toolkit/lib/libcudart.so.13 \
    run_case with_libcudart --features static
