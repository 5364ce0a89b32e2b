# shellcheck shell=bash
# The oldest Rust that the crates claim, for each platform, with no warnings. Nothing is run.

oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1.0/p' Cargo.toml)
targets=(x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu x86_64-pc-windows-msvc)
PATH=$(dev/scripts/fetch-rust.sh "$oldest" "${targets[@]}"):$PATH
export RUSTFLAGS='-D warnings' CARGO_TARGET_DIR=target/oldest

# Between them these two have the first one's architecture and its OS.
cargo check --locked --target "${targets[1]}" --target "${targets[2]}" --all-targets
cargo check --locked "${targets[@]/#/--target=}" --package cuda-pinned
cargo check --locked "${targets[@]/#/--target=}" --package cuda-pinned --all-features
cargo check --locked --target "${targets[0]}" --package cuda-pinned-sys --all-features
