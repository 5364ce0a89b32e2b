# shellcheck shell=bash
# The preloaded library under C and Go programs, on a stand-in for libcudart, and in the sdist.

target=${CARGO_TARGET_DIR:-target}
cargo build --locked --package cuda-pinned-preload
preload/tests/build.sh "$target/preload-tests"
preload/tests/run.sh "$target/debug/libcuda_pinned_preload.so" "$target/preload-tests"
preload/tests/sdist.sh
