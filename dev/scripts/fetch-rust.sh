#!/usr/bin/env bash
# Fetches a version of Rust, with the standard libraries of other targets, and prints the folder
# that holds its cargo and rustc.
#
#   PATH=$(dev/scripts/fetch-rust.sh 1.88.0 x86_64-pc-windows-msvc):$PATH
#
# It asks rustup. Where that fails, micromamba installs conda-forge's build in $CUDA_PINNED_CACHE,
# or else in target/rust.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 VERSION [TARGET]..." >&2
    exit 2
fi
version=$1
shift
targets=("$@")

# Prints the folder if this rustc is what was asked for, and ends the script.
offer() {
    local sysroot target
    [[ $("$@" --version 2>/dev/null) == "rustc $version "* ]] || return 0
    sysroot=$("$@" --print sysroot)
    for target in "${targets[@]}"; do
        [[ -d $sysroot/lib/rustlib/$target/lib ]] || return 0
    done
    echo "$sysroot/bin"
    exit 0
}

cache=${CUDA_PINNED_CACHE:-$(dirname "$0")/../../target/rust}
mkdir -p "$cache"
folder=$(cd "$cache" && pwd)/rust-$(IFS=+ && echo "$version${*:++$*}")

offer rustc
offer "$folder/bin/rustc"
if timeout 300 rustup toolchain install "$version" --no-self-update --profile minimal \
    "${targets[@]/#/--target=}" &>"$folder.log"; then
    offer rustup run "$version" rustc
fi
if command -v micromamba >/dev/null; then
    packages=("rust=$version" "rust-std-$(rustc --print host-tuple)=$version")
    for target in "${targets[@]}"; do
        packages+=("rust-std-$target=$version")
    done
    # Its dependencies are a C toolchain, and the machine's own serves.
    micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
        --no-deps "${packages[@]}" >&2
    offer "$folder/bin/rustc"
fi
cat "$folder.log" >&2
echo "neither rustup nor micromamba could fetch Rust $version $*" >&2
exit 1
