#!/usr/bin/env bash
# Fetches a CUDA runtime with its headers, nvcc or libclang, as wheels, and prints the folder.
#
#   CUDA_PATH=$(dev/scripts/fetch-cuda.sh 13.0)
#   LIBCLANG_PATH=$(dev/scripts/fetch-cuda.sh libclang)
#
# They are kept in $CUDA_PINNED_CACHE, or else in target/cuda. `13-newest` is whatever was newest
# when it was first fetched.
set -euo pipefail

name=${1:-}
case $name in
12.0)
    wheels=(nvidia-cuda-runtime-cu12==12.0.146 nvidia-cuda-nvcc-cu12==12.0.140)
    inner=nvidia/cuda_runtime
    ;;
12.9)
    wheels=(nvidia-cuda-runtime-cu12==12.9.79 nvidia-cuda-nvcc-cu12==12.9.86)
    inner=nvidia/cuda_runtime
    ;;
13.0)
    wheels=(nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88)
    inner=nvidia/cu13
    ;;
13-newest)
    wheels=('nvidia-cuda-runtime==13.*' 'nvidia-cuda-crt==13.*')
    inner=nvidia/cu13
    ;;
nvcc)
    wheels=(nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-runtime==13.0.96 nvidia-cuda-crt==13.0.88)
    inner=nvidia/cu13
    ;;
libclang)
    wheels=(libclang==18.1.1)
    inner=clang/native
    ;;
*)
    echo "usage: $0 12.0|12.9|13.0|13-newest|nvcc|libclang" >&2
    exit 2
    ;;
esac

cache=${CUDA_PINNED_CACHE:-$(dirname "$0")/../../target/cuda}
mkdir -p "$cache"
folder=$(cd "$cache" && pwd)/$name

if [[ ! -d $folder ]]; then
    # An interrupted download must not pass for a finished one.
    partial=$(mktemp -d "$folder.XXXXXX")
    trap 'rm -rf "$partial"' EXIT
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check \
        --no-deps --no-compile --only-binary :all: --target "$partial" "${wheels[@]}" >&2
    mv -T "$partial" "$folder" || [[ -d $folder ]]
fi
echo "$folder/$inner"
