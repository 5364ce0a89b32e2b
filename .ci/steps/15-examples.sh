# shellcheck shell=bash
# Each example, pasted into a new project with the dependencies that its header names, and then
# every benchmark. All run on the simulator.

# The shared folder and the lock file let the projects reuse what is built already.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

for example in cuda-pinned/examples/*.rs; do
    project=$scratch/pasted-$(basename "$example" .rs)
    cargo new --quiet --vcs none "$project"
    cp "$example" "$project/src/main.rs"
    cp Cargo.lock "$project"
    {
        sed -n '\|^//! \[dependencies\]|,\|^//! ```|s|^//! \(.* = .*\)|\1|p' "$example"
        printf '%s\n' '[patch.crates-io]' "cuda-pinned.path = '$PWD/cuda-pinned'"
    } >>"$project/Cargo.toml"
    cargo build --manifest-path "$project/Cargo.toml"

    program=$CARGO_TARGET_DIR/debug/${project##*/}
    if ! grep -q '^//! This example needs a GPU' "$example"; then
        "$program" --sim
    elif refusal=$("$program" --sim 2>&1); then
        exit 1
    else
        grep 'needs a GPU' <<<"$refusal"
    fi
done
"$CARGO_TARGET_DIR/debug/pasted-kv_cache" --sim --packed

cargo run --locked -- bench --sim
