# shellcheck shell=bash
# The workers, the stager, the completion threads and the pool under ThreadSanitizer.

source dev/scripts/expect-tests.sh

# The standard library must be built with it too, or its locks look like races.
host=$(rustc --print host-tuple)
sysroot=$(rustc --print sysroot)
if [[ ! -d $sysroot/lib/rustlib/src ]] && ! command -v micromamba >/dev/null; then
    rustup component add rust-src
fi
if [[ ! -d $sysroot/lib/rustlib/src ]]; then
    version=$(rustc --version | cut -d ' ' -f 2)
    with_source=$PWD/target/sanitizers/rust-$version
    [[ -d $with_source/lib/rustlib/src ]] ||
        micromamba create --quiet --yes --prefix "$with_source" --override-channels \
            --channel conda-forge --no-deps "rust-src=$version"
    ln -sfn "$sysroot/lib/rustlib/$host" "$with_source/lib/rustlib/$host"
    # Cargo looks for the source where the compiler says that its root is.
    export RUSTC=$with_source/rustc
    printf '#!/usr/bin/env bash\nexec %q --sysroot %q "$@"\n' "$sysroot/bin/rustc" "$with_source" >"$RUSTC"
    chmod +x "$RUSTC"
fi

export RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=thread
export TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1
suite=(cargo test -Zbuild-std --locked --test suite --target "$host" --target-dir target/sanitizers)

"${suite[@]}" --no-run
[[ -z ${BUILD_ONLY:-} ]] || exit 0

for cases in random::threads memory::host_views:: transfer::graphs:: staging:: transfer::futures:: transfer::owned:: pool::; do
    expect_tests "${suite[@]}" -- "sim::$cases" --skip sim::pool::fork::
done
