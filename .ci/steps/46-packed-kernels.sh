# shellcheck shell=bash
# The packing kernels' source, run on the CPU with every access watched, and held to the
# simulator's codec. AddressSanitizer cannot follow its coroutines.

source dev/scripts/expect-tests.sh

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${CXX:-c++}" -std=c++17 -O1 -Wall -Wextra -Werror -Wno-unknown-pragmas \
    -fsanitize=undefined -fno-sanitize-recover=all \
    cuda-pinned/kernels/packed_test.cpp -o "$scratch/packed_test"
"$scratch/packed_test" "$scratch/cases"
CUDA_PINNED_PACKED_CASES=$scratch/cases expect_tests cargo test --locked --lib -- --ignored sim::codec
