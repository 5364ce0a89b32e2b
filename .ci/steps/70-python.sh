# shellcheck shell=bash
# The Python code's lints, then the package's wheel in a fresh environment, on the simulator.

# conda-forge has a PyTorch for the CPU alone. PyPI's brings some gigabytes of CUDA libraries.
tools=$PWD/target/python-tools
if [[ ! -x $tools/bin/pip ]]; then
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
            python=3.12 'pytorch=2.10.0=cpu_generic*' numpy pip
    else
        python3 -m venv "$tools"
    fi
fi
"$tools/bin/python" -m pip install --quiet --disable-pip-version-check torch==2.10.0 \
    'numpy>=2.3,<3' 'pytest>=8,<10' 'safetensors>=0.8,<0.10' \
    transformers==5.17.0 accelerate==1.15.0 ruff==0.17.8 mypy==2.4.1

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
"$tools/bin/python" -m venv --without-pip "$scratch/env"
packages "$tools" >"$(packages "$scratch/env")/tools.pth"
"$scratch/env/bin/python" -m pip install --quiet --no-index "$scratch"/cuda_pinned-*-abi3-*.whl
cp -r python/tests "$scratch"
cd "$scratch" || exit
env/bin/python -m pytest -q -rs tests
