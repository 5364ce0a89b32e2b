# shellcheck shell=bash
# The candle example compiles, with no warnings.

cargo fmt --check --manifest-path examples/candle/Cargo.toml
dev/scripts/build-candle.sh clippy --examples -- -D warnings
