# shellcheck shell=bash
# The Python code's lints, then DLPack against NumPy on the simulator.

venv=$PWD/target/python
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check \
    'numpy>=2.3,<3' 'pytest>=8,<10' ruff==0.17.8 mypy==2.4.1

git ls-files -z '*.py' | xargs -0 "$venv/bin/ruff" check --no-cache
git ls-files -z '*.py' | xargs -0 "$venv/bin/ruff" format --no-cache --check
git ls-files -z '*.py' | xargs -0 "$venv/bin/mypy" --strict --cache-dir target/mypy

cargo check --locked --package cuda-pinned --features dlpack
cargo build --locked --package cuda-pinned-dlpack-bridge
CUDA_PINNED_DLPACK_BRIDGE=${CARGO_TARGET_DIR:-$PWD/target}/debug/libdlpack_bridge.so \
    "$venv/bin/python" -B -m pytest -q -rs -p no:cacheprovider tests/dlpack
