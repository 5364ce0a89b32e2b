#!/usr/bin/env bash
# Checks that a wheel can be built from the Python package's sdist, and that it holds the library.
set -euo pipefail
cd "$(dirname "$0")/../.."
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m venv "$scratch/env"
python=$scratch/env/bin/python
"$python" -m pip install --quiet --disable-pip-version-check 'build>=1,<2'
"$python" -m build --sdist --outdir "$scratch" python
"$python" -m pip wheel --quiet --disable-pip-version-check --no-cache-dir --no-deps \
    --wheel-dir "$scratch" --config-settings 'build-args=--profile dev' "$scratch"/*.tar.gz
"$python" -m zipfile --list "$scratch"/*.whl | grep '^cuda_pinned/libcuda_pinned_preload\.so '
