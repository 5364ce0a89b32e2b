# shellcheck shell=bash
# The gather kernel's source, run on the CPU with every access watched.

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${CXX:-c++}" -std=c++17 -O1 -Wall -Wextra -Werror -Wno-unknown-pragmas \
    -fsanitize=address,undefined -fno-sanitize-recover=all \
    cuda-pinned/kernels/gather_test.cpp -o "$scratch/gather_test"
"$scratch/gather_test"
