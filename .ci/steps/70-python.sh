# shellcheck shell=bash
# The Python code's lints, then the package's wheel in a fresh environment, on the simulator.

# conda-forge has a PyTorch for the CPU alone. PyPI's brings some gigabytes of CUDA libraries.
# environment FOLDER PYTHON PYTORCH NUMPY [PACKAGE]...
environment() {
    if [[ ! -x $1/bin/pip ]]; then
        if command -v micromamba >/dev/null; then
            micromamba create --yes --quiet --prefix "$1" --override-channels --channel conda-forge \
                "python=$2" "pytorch=$3=cpu_generic*" "numpy=$4" pip
        else
            python3 -m venv "$1"
        fi
    fi
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check "torch==$3" "numpy==$4" \
        'pytest>=8,<10' 'safetensors>=0.8,<0.10' "${@:5}"
}
tools=$PWD/target/python-tools oldest=$PWD/target/python-oldest
environment "$tools" 3.12 '2.10.*' '2.*' transformers==5.17.0 accelerate==1.15.0 lightning==2.6.6 \
    ruff==0.17.8 mypy==2.4.1
environment "$oldest" 3.11 '2.4.*' '1.26.*'

git ls-files -z '*.py' '*.pyi' | xargs -0 "$tools/bin/ruff" check --no-cache
git ls-files -z '*.py' '*.pyi' | xargs -0 "$tools/bin/ruff" format --no-cache --check
git ls-files -z '*.py' '*.pyi' ':!python/tests' | xargs -0 "$tools/bin/mypy" --strict --cache-dir target/mypy

cargo check --locked --package cuda-pinned --features dlpack

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$tools/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch" ./python \
    --config-settings 'build-args=--locked --profile dev --features dlpack-tests'

# The new environment holds the wheel alone, and sees the frameworks through a path file.
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }
cp -r --parents python/tests python/examples docs/python.md "$scratch"
cd "$scratch" || exit
for frameworks in "$oldest" "$tools"; do
    "$frameworks/bin/python" -m venv --clear --without-pip env
    packages "$frameworks" >"$(packages env)/frameworks.pth"
    env/bin/python -m pip install --quiet --no-index cuda_pinned-*-abi3-*.whl
    env/bin/python -m pytest -q -rs python/tests
done

# The last environment has mypy. PyO3 adds `__all__`, which the stub has no need to repeat.
env/bin/python -m mypy.stubtest --allowlist <(echo cuda_pinned._native.__all__) cuda_pinned._native
