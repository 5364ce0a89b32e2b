#!/usr/bin/env bash
# Rewrites the checked-in bindings from NVIDIA's headers. With --check, changes nothing and fails
# if they differ.
set -euo pipefail
cd "$(dirname "$0")/../.."

mode=${1:-write}
if [[ $# -gt 1 || ($# -eq 1 && $mode != --check) ]]; then
    echo "usage: $0 [--check]" >&2
    exit 2
fi

LIBCLANG_PATH=$(dev/scripts/fetch-cuda.sh libclang)
export LIBCLANG_PATH

for version in 12.9 13.0; do
    toolkit=$(dev/scripts/fetch-cuda.sh "$version")
    out=$(CUDA_PINNED_TOOLKIT=$toolkit cargo build --package cuda-pinned-sys \
        --features bindgen,loaded --message-format json-render-diagnostics |
        sed -n '/"build-script-executed".*cuda-pinned-sys/s/.*"out_dir":"\([^"]*\)".*/\1/p')
    for file in types.rs functions.rs; do
        fresh=$out/cuda/$file
        kept=cuda-pinned-sys/src/generated/v${version%.*}/$file
        if [[ ! -f $fresh ]]; then
            echo "bindgen gave nothing for CUDA $version: see the warning above" >&2
            exit 1
        elif [[ $mode == write ]]; then
            cp "$fresh" "$kept"
        elif ! diff -u "$kept" "$fresh"; then
            echo "$kept is out of date: run dev/scripts/regenerate-bindings.sh" >&2
            exit 1
        fi
    done
done
