#!/usr/bin/env bash
# Builds, outside the checkout and as a user would, three programs into FOLDER:
#
#   from-packages   a new project that depends on what `cargo package` makes
#   from-git        a new project that depends on a git URL
#   cuda-pinned     the command, from `cargo install --git`
#
# Each takes --sim or --gpu. They are debug builds, which reuse the workspace's dependencies.
# The unpacked packages are left in FOLDER/crates.
set -euo pipefail

if (($# != 1)); then
    echo "usage: $0 FOLDER" >&2
    exit 2
fi
mkdir -p "$1/crates"
out=$(cd "$1" && pwd)
cd "$(dirname "$0")/../.."
checkout=$PWD
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=${CARGO_PROFILE_DEV_DEBUG:-line-tables-only}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# In a folder that it has used before, cargo would verify against the last run's cuda-pinned-sys.
cargo package --locked --allow-dirty --target-dir "$scratch/target" \
    --package cuda-pinned-sys --package cuda-pinned
for crate in cuda-pinned cuda-pinned-sys; do
    rm -rf "$out/crates/$crate"
    mkdir "$out/crates/$crate"
    # The archive's dates are fixed, and cargo would take a changed file for one that it has built.
    tar --extract --touch --strip-components=1 --directory "$out/crates/$crate" \
        --file "$scratch/target/package/$crate"-[0-9]*.crate
done

# A repository of its own has the changes that are not committed yet, and is never shallow.
repository=$CARGO_TARGET_DIR/repository
rm -rf "$repository"
git init --quiet "$repository"
git ls-files -z --cached --others --exclude-standard |
    tar --create --null --ignore-failed-read --files-from - | tar --extract --directory "$repository"
git -C "$repository" add --all
git -C "$repository" -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false \
    commit --quiet --message 'The working tree'

# project NAME SOURCE [MORE_OF_THE_MANIFEST]...
project() {
    cargo new --quiet --vcs none "$1"
    printf '%s\n' "cuda-pinned = { $2, features = [\"sim\"] }" "${@:3}" >>"$1/Cargo.toml"
    cp "$checkout/tests/downstream/main.rs" "$1/src"
    cargo build --manifest-path "$1/Cargo.toml"
    cp "$CARGO_TARGET_DIR/debug/$1" "$out"
}

cd "$scratch"
project from-packages 'version = "*"' '[patch.crates-io]' \
    "cuda-pinned.path = '$out/crates/cuda-pinned'" \
    "cuda-pinned-sys.path = '$out/crates/cuda-pinned-sys'"
project from-git "git = 'file://$repository'"
cargo install --git "file://$repository" --debug --root installed
cp installed/bin/cuda-pinned "$out"
