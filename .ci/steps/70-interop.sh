# shellcheck shell=bash
# The optional adapters: absent by default, each one alone, and all of them together.

source dev/scripts/expect-tests.sh

for package in cuda-pinned:'bytes|half|memmap2|num-complex|safetensors|tracing|cudarc' cuda-pinned-cli:'cudarc|arrow-.*'; do
    crates=$(cargo tree --locked --package "${package%%:*}" --edges normal,build --prefix none)
    if grep -E "^(${package#*:}) v" <<<"$crates"; then
        echo "the default build of ${package%%:*} pulls these in" >&2
        exit 1
    fi
done

# cudarc builds only once a version and a way to load are chosen, as its user's manifest does.
for features in bytes dlpack half memmap2 num-complex safetensors tracing cudarc,cudarc/cuda-12000,cudarc/dynamic-loading; do
    cargo check --locked --package cuda-pinned --features "$features"
done

expect_tests cargo test --locked --all-features --lib -- interop::
expect_tests cargo test --locked --all-features --test suite -- interop::
for filter in interop manual; do
    expect_tests cargo test --locked --all-features --doc -- "$filter"
done
