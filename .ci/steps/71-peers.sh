# shellcheck shell=bash
# This library's side of the comparison with its peers, on the simulator, and the chart.

venv=$PWD/target/python
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check 'numpy>=2.3,<3'

cargo build --locked --package cuda-pinned-peers --examples
"$venv/bin/python" -B dev/peers/peers.py --sim --mib 16 --seconds 600 --output target/peers.json \
    --rust "${CARGO_TARGET_DIR:-$PWD/target}/debug/examples/peers-rust"
"$venv/bin/python" -B dev/peers/chart.py target/peers.json target/peers.svg
