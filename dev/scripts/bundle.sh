#!/usr/bin/env bash
# Builds the suite, the command and the examples into bundle/, to be copied to a machine that has
# a GPU and no Rust. There, bundle/run.sh runs them. Arguments go to cargo (--features NAME).
#
# With --packaged first, it also carries debug builds for `run.sh packaged`: the programs of
# build-packaged.sh, tests/downstream-sys, and the command with libcudart linked both ways.
#
# SAMPLES may name a folder that dev/scripts/model_samples.py filled, for `bench packed`.
set -euo pipefail
cd "$(dirname "$0")/../.."

packaged=false
if [[ ${1:-} == --packaged ]]; then
    packaged=true
    shift
fi

# A flag that changed the profile would rebuild everything, so the copies are stripped instead.
artifacts=$(cargo build --release --workspace --lib --bins --examples --test suite \
    --features interop,cuda-pinned-python/dlpack-tests --message-format=json-render-diagnostics "$@")

rm -rf bundle
mkdir -p bundle/examples bundle/python
while IFS= read -r executable; do
    case $executable in
    */peers-rust) copy=bundle/peers-rust ;;
    */examples/*) copy=bundle/examples/${executable##*/} ;;
    */deps/suite-*) copy=bundle/suite ;;
    *) copy=bundle/${executable##*/} ;;
    esac
    strip -o "$copy" "$executable"
done < <(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$artifacts")

# The package as its wheel would install it, so that the other machine needs no pip.
cp -r python/cuda_pinned python/examples python/tests bundle/python
install -D -m 644 -t bundle/docs docs/python.md
module=$(grep -o '[^"]*/libcuda_pinned_native\.so' <<<"$artifacts")
strip -o bundle/python/cuda_pinned/_native.abi3.so "$module"
preload=$(grep -o '[^"]*/libcuda_pinned_preload\.so' <<<"$artifacts")
strip -o bundle/python/cuda_pinned/libcuda_pinned_preload.so "$preload"

# Without the stand-in that they were linked to, they find the other machine's libcudart.
preload/tests/build.sh bundle/preload
rm -r bundle/preload/stand-in
cp preload/tests/run.sh bundle/preload

cp dev/peers/{peers,package,unchanged,overlap}{,_worker}.py dev/peers/serving.py bundle

dev/scripts/build-candle.sh build --release --example compare
strip -o bundle/candle-compare target/candle/release/examples/compare

if [[ -n ${SAMPLES:-} ]]; then
    install -D -m 644 -t bundle/samples "$SAMPLES/weights.bin" "$SAMPLES/kv.bin"
fi

install -m 755 dev/scripts/run-bundle.sh bundle/run.sh
cp dev/scripts/expect-tests.sh bundle

if $packaged; then
    dev/scripts/build-packaged.sh bundle/packaged
    rm -r bundle/packaged/crates
    CUDA_PINNED_TOOLKIT=$(dev/scripts/fetch-cuda.sh 13.0)
    export CUDA_PINNED_TOOLKIT
    target=${CARGO_TARGET_DIR:-target}
    for feature in linked static; do
        cargo build --locked --bin cuda-pinned --features "cuda-pinned/$feature"
        cp "$target/debug/cuda-pinned" "bundle/packaged/cuda-pinned-$feature"
    done
    cargo build --manifest-path tests/downstream-sys/Cargo.toml --target-dir "$target" --examples
    cp "$target/debug/examples/downstream-sys" "$CUDA_PINNED_TOOLKIT/lib/libcudart.so.13" bundle/packaged
    find bundle/packaged -type f ! -name 'libcudart.*' -exec strip {} +
fi
du -sh bundle
