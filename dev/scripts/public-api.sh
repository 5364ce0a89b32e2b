#!/usr/bin/env bash
# Rewrites the listings of the public API under dev/api. With --check, changes nothing and fails
# if they differ.
set -euo pipefail
cd "$(dirname "$0")/../.."

mode=${1:-write}
if [[ $# -gt 1 || ($# -eq 1 && $mode != --check) ]]; then
    echo "usage: $0 [--check]" >&2
    exit 2
fi

# rustdoc's JSON changes between versions, and the public-api crate reads this one's.
PATH=$(dev/scripts/fetch-rust.sh 1.95.0):$PATH
target=${CARGO_TARGET_DIR:-target}
cargo build --locked --examples --manifest-path dev/api/lister/Cargo.toml --target-dir "$target"

# list CRATE CARGO_ARGUMENTS...
list() {
    local name=${1//-/_}
    RUSTDOC=$PWD/dev/scripts/unstable-rustdoc.sh DOCS_RS=1 cargo rustdoc --locked --lib \
        --package "$@" -- -Z unstable-options --output-format json
    echo "# The public API of $1. Written by scripts/public-api.sh."
    "$target/debug/examples/list-public-api" "$target/doc/$name.json"
}

# keep FILE TEXT
keep() {
    if [[ $mode == write ]]; then
        echo "$2" >"$1"
    elif ! diff -u "$1" - <<<"$2"; then
        echo "$1 is out of date: run dev/scripts/public-api.sh" >&2
        exit 1
    fi
}

shopt -s inherit_errexit
listing=$(list cuda-pinned --all-features)
keep dev/api/cuda-pinned.txt "$listing"

# The other features add only generated items.
listing=$(list cuda-pinned-sys --features loaded)
keep dev/api/cuda-pinned-sys.txt "$listing"
