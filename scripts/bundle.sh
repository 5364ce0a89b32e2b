#!/usr/bin/env bash
# Builds the suite, the command and the examples into bundle/, to be copied to a machine that has
# a GPU and no Rust. There, bundle/run.sh runs them. Arguments go to cargo (--features NAME).
set -euo pipefail
cd "$(dirname "$0")/.."

# A flag that changed the profile would rebuild everything, so the copies are stripped instead.
artifacts=$(cargo build --release --workspace --lib --bins --examples --test suite --features interop \
    --message-format=json-render-diagnostics "$@")

rm -rf bundle
mkdir -p bundle/examples bundle/dlpack
while IFS= read -r executable; do
    case $executable in
    */examples/*) copy=bundle/examples/${executable##*/} ;;
    */deps/suite-*) copy=bundle/suite ;;
    *) copy=bundle/${executable##*/} ;;
    esac
    strip -o "$copy" "$executable"
done < <(sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' <<<"$artifacts")

bridge=$(grep -o '[^"]*/libdlpack_bridge\.so' <<<"$artifacts")
strip -o bundle/dlpack/libdlpack_bridge.so "$bridge"
cp tests/dlpack/*.py bundle/dlpack

cp scripts/peers.py scripts/peers_worker.py bundle

install -m 755 scripts/run-bundle.sh bundle/run.sh
du -sh bundle
