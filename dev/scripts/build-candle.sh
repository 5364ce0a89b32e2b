#!/usr/bin/env bash
# Runs cargo on examples/candle with no CUDA toolkit: `build-candle.sh build --release --all-targets`.
# The results are in target/candle.
#
# Loading runs none of candle's kernels, so a copy of their crate is built with empty ones. The
# programs are linked to stand-ins for CUDA 13's libraries, and find the real ones when they start.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/target/candle
project=(--manifest-path examples/candle/Cargo.toml)

source_of() {
    cargo metadata --locked --format-version 1 "${project[@]}" |
        grep -o "\"manifest_path\":\"[^\"]*/$1-[0-9.]*/" | cut -d '"' -f 4
}

if [[ ! -f $work/ready ]]; then
    rm -rf "$work/kernels"
    mkdir -p "$work/cuda/lib"
    cp -r "$(source_of candle-kernels)" "$work/kernels"
    sed -n 's/^mdl!(\([A-Z]*\),.*/pub const \1: \&str = "";/p' "$work/kernels/src/lib.rs" >"$work/kernels/src/ptx.rs"
    sed -i 's|concat!(env!("OUT_DIR"), "/ptx.rs")|"ptx.rs"|' "$work/kernels/src/lib.rs"
    echo 'fn main() {}' >"$work/kernels/build.rs"

    cudarc=$(source_of cudarc)
    for library in cuda:driver:1 nvrtc:nvrtc:13 curand:curand:10 cublas:cublas:13 cublasLt:cublaslt:13; do
        IFS=: read -r name module version <<<"$library"
        grep -ohE 'pub (unsafe )?fn (cu|nv)[A-Za-z0-9_]+' -r "$cudarc/src/$module/sys" | sort -u |
            sed 's/.* \(.*\)/void \1(void) {}/' | sort -u |
            cc -shared -x c - "-Wl,-soname,lib$name.so.$version" -o "$work/cuda/lib/lib$name.so"
    done
    touch "$work/ready"
fi

# A path override leaves the lock file as it is.
CUDARC_CUDA_VERSION=13000 CUDA_ROOT=$work/cuda cargo "$1" --locked "${project[@]}" --target-dir "$work" \
    --config "paths=['$work/kernels']" "${@:2}"
