#!/usr/bin/env bash
# Compiles every kernels/*.cu in the repository to the PTX beside it.
#
#   dev/scripts/build-ptx.sh            rewrites the PTX
#   dev/scripts/build-ptx.sh --check    fails if the checked-in PTX is not what the source gives
#
# NVCC names the compiler (default: nvcc). The checked-in files come from nvcc 13.0.88, and another
# version gives other text. PTXAS may name the ptxas of CUDA 12.8, to prove that it takes them.
# A source that needs more than PTX 8.0 says so in a line that starts "// Needs PTX ISA 8.1".
set -euo pipefail
cd "$(dirname "$0")/../.."

case "${1:-}" in
"" | --check) ;;
*)
    echo "usage: $0 [--check]" >&2
    exit 2
    ;;
esac

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
status=0

while IFS= read -r source; do
    ptx=${source%.cu}.ptx
    "${NVCC:-nvcc}" --ptx -arch=compute_75 -O3 -o "$scratch/raw.ptx" "$source"
    # A driver refuses a PTX version newer than its own, whatever the code uses. 8.0 is CUDA 12.0's.
    version=$(sed -n 's|^// Needs PTX ISA \([0-9]*\.[0-9]*\).*|\1|p' "$source")
    {
        echo "// Generated from $(basename "$source") by dev/scripts/build-ptx.sh."
        sed -e '/^\/\//d' -e "s/^\.version .*/.version ${version:-8.0}/" "$scratch/raw.ptx" | cat -s
    } >"$scratch/new.ptx"
    if [[ -n ${PTXAS:-} ]]; then
        "$PTXAS" -arch=sm_75 -o "$scratch/check.cubin" "$scratch/new.ptx"
    fi
    if [[ ${1:-} != --check ]]; then
        cp "$scratch/new.ptx" "$ptx"
    elif ! diff -u "$ptx" "$scratch/new.ptx"; then
        echo "$ptx is out of date: run dev/scripts/build-ptx.sh" >&2
        status=1
    fi
done < <(find . \( -name target -o -name bundle -o -name '.?*' \) -prune -o -path '*/kernels/*.cu' -print | sort)

exit "$status"
