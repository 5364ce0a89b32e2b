# shellcheck shell=bash
# cuda-pinned-sys against real toolkits, and against missing ones.

dev/scripts/regenerate-bindings.sh --check

LIBCLANG_PATH=$(dev/scripts/fetch-cuda.sh libclang)
export LIBCLANG_PATH

# Tests that need a toolkit are ignored without one. Here that must be a failure.
against() {
    local toolkit
    toolkit=$(dev/scripts/fetch-cuda.sh "$1")
    CUDA_PATH=$toolkit cargo test --package cuda-pinned-sys --features "$2" --test libcudart \
        -- --include-ignored
}
against 12.9 loaded
against 13.0 loaded
against 13-newest loaded
against 12.9 static
against 13.0 static
against 12.0 bindgen,loaded
against 13-newest bindgen,loaded

# Whatever is missing, every feature builds.
toolkit=$(dev/scripts/fetch-cuda.sh 13.0)
CUDA_PATH=$toolkit LIBCLANG_PATH=/nonexistent cargo build --package cuda-pinned-sys --features bindgen,loaded
for features in '' loaded static bindgen; do
    CUDA_PINNED_TOOLKIT=/nonexistent cargo build --package cuda-pinned-sys --no-default-features \
        --features "$features"
done

for version in 12.9 13.0; do
    toolkit=$(dev/scripts/fetch-cuda.sh "$version")
    CUDA_PATH=$toolkit cargo run --manifest-path tests/downstream-sys/Cargo.toml --target-dir target \
        --example downstream-sys
done
CUDA_PATH=$toolkit cargo clippy --manifest-path tests/downstream-sys/Cargo.toml --target-dir target \
    --examples -- -D warnings
