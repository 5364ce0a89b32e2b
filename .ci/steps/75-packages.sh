# shellcheck shell=bash
# What a user gets: the packages, a git dependency and the installed command, then the API docs.

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
dev/scripts/build-packaged.sh "$scratch"
for program in from-packages from-git cuda-pinned; do
    "$scratch/$program" --sim
done

for crate in cuda-pinned cuda-pinned-sys; do
    for file in LICENSE-APACHE LICENSE-MIT; do
        cmp "$file" "$scratch/crates/$crate/$file"
    done
done
cmp README.md "$scratch/crates/cuda-pinned/README.md"
diff -r cuda-pinned/examples "$scratch/crates/cuda-pinned/examples"
if grep -r cuda_pinned_rig "$scratch/crates"; then
    echo "a package needs the rig, which is not published" >&2
    exit 1
fi

# As docs.rs builds them: from the package, with its settings, no toolkit and unstable features.
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target}
export DOCS_RS=1 RUSTDOC=$PWD/dev/scripts/unstable-rustdoc.sh
docs_rs() {
    cargo rustdoc --lib --manifest-path "$scratch/crates/$1/Cargo.toml" \
        "${@:2}" -- --cfg docsrs -D warnings
}
docs_rs cuda-pinned-sys --features linked,loaded
docs_rs cuda-pinned --all-features --config "patch.crates-io.cuda-pinned-sys.path='$scratch/crates/cuda-pinned-sys'"
