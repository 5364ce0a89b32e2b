# shellcheck shell=bash
# The checked-in PTX is what its source compiles to. nvcc needs a C++ compiler.

toolkit=$(dev/scripts/fetch-cuda.sh nvcc)
NVCC=$toolkit/bin/nvcc dev/scripts/build-ptx.sh --check
