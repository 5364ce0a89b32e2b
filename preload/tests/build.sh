#!/usr/bin/env bash
# Builds the test programs into FOLDER, and the stand-in and what only runs on it into
# FOLDER/stand-in. The programs name no folder, so they use whichever libcudart.so.13 the loader finds.
#
#   preload/tests/build.sh FOLDER
#
# It needs a C compiler, and Go or else micromamba, with which it installs Go in target/go.
set -euo pipefail
mkdir -p "${1:?usage: $0 FOLDER}/stand-in"
folder=$(cd "$1" && pwd)
lib=$folder/stand-in
cd "$(dirname "$0")"

compile() { "${CC:-cc}" -std=gnu11 -O2 -Wall -Wextra -Werror -pthread "$@" -L"$lib" -Wl,-rpath-link,"$lib" -ldl; }
shared() { compile -shared -fPIC -o "$lib/$1" -Wl,-soname,"$1" "${@:2}"; }

shared libcuda.so.1 stand_in.c
for version in 12 13; do
    # As in NVIDIA's, each symbol has the library's name as its version.
    shared "libcudart.so.$version" -DVERSION="$version" stand_in.c -Wl,--default-symver -l:libcuda.so.1
    shared "caller-$version.so" -DCALLER neighbours.c "-l:libcudart.so.$version"
done
# A wheel's renamed copy, here with the older kind of hash table, and a caller that is linked with it
# only through another library.
shared libcudart-0a1b2c3d.so.12 -DVERSION=12 stand_in.c -Wl,--default-symver,--hash-style=sysv -l:libcuda.so.1
shared middle.so -x c /dev/null -Wl,--no-as-needed -l:libcudart-0a1b2c3d.so.12
shared caller-renamed.so -DCALLER neighbours.c -Wl,--no-as-needed -l:middle.so
# One that has kept the version of the original, as a copy that is renamed after linking does.
shared libcudart.4e5f6a7b.so.12 -DVERSION=12 stand_in.c -l:libcuda.so.1 \
    -Wl,--version-script=<(echo 'libcudart.so.12 { global: *; };')
shared caller-twin.so -DCALLER neighbours.c -l:libcudart.4e5f6a7b.so.12
shared counter.so -DCOUNTER habits.c -l:libcudart.so.13
compile -o "$lib/habits" habits.c -l:libcudart.so.13
shared tap.so -DTAP neighbours.c
shared plugin.so -DPLUGIN loading.c -l:libcudart.so.13
compile -o "$lib/loading" loading.c -l:libcudart.so.13
compile -o "$lib/reloading" -DRELOADING loading.c
# A libcudart that works without libcuda.so.1, which can then be loaded later.
shared other-driver.so stand_in.c
shared libcudart-alone.so.13 -DVERSION=13 stand_in.c -l:other-driver.so
compile -shared -fPIC -o "$lib/slow-driver.so" -Wl,-soname,libcuda.so.1 -DDRIVER starting.c
compile -o "$lib/starting" starting.c -Wl,--no-as-needed -l:libcudart-alone.so.13
compile -o "$lib/host" neighbours.c
compile -c -o "$lib/answers.o" answers.c
compile -o "$folder/answers" "$lib/answers.o" -l:libcudart.so.13

tools=$PWD/../../target/go
PATH=$PATH:$tools/bin
if ! command -v go >/dev/null; then
    # This build brings no C compiler of its own, and cgo works with the system's.
    micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge go-nocgo
fi
cd go
gofmt -d . | diff /dev/null -
CC=${CC:-cc} CGO_ENABLED=1 CGO_LDFLAGS="-L$lib -Wl,-rpath-link,$lib" GOTOOLCHAIN=local \
    go build -buildvcs=false -o "$folder/answers-go" .
