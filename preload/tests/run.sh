#!/usr/bin/env bash
# Checks that the programs of build.sh print the same with and without the library, and that it took
# calls over. They run on the stand-in if FOLDER has one, with more checks, and else on the GPU.
#
#   preload/tests/run.sh LIBRARY FOLDER
#
# A failed check does not stop the rest. If OUT names a folder, what each run printed is kept there.
# shellcheck disable=SC2317,SC2329 # `check` calls the other functions.
set -uo pipefail
library=$(realpath -e "${1:?usage: $0 LIBRARY FOLDER}") || exit
folder=$(realpath -e "${2:?usage: $0 LIBRARY FOLDER}") || exit
lib=$folder/stand-in
if [[ -d ${OUT:-} ]]; then
    mkdir -p "$OUT/preload" && cd "$OUT/preload" || exit
else
    scratch=$(mktemp -d) && cd "$scratch" || exit
    trap 'rm -rf "$scratch"' EXIT
fi
unset LD_PRELOAD "${!CUDA_PINNED_PRELOAD@}"
[[ ! -d $lib ]] || export LD_LIBRARY_PATH=$lib ON_STAND_IN=1
failed=0

# check WHAT COMMAND...
check() {
    if "${@:2}"; then
        echo "ok      $1"
    else
        echo "FAILED  $1"
        failed=1
    fi
}

# run NAME [VARIABLE=VALUE]... COMMAND...
run() {
    env CUDA_PINNED_PRELOAD_REPORT=1 "${@:2}" >"$1.out" 2>"$1.err"
    local status=$?
    ((status == 0)) && [[ $(tail -n 1 "$1.out") == 'the end' ]] && ! grep WRONG "$1.out" && return
    echo "$1 ended with status $status, after:"
    tail -n 5 "$1.out" "$1.err"
    return 1
}

# same BASELINE NAME [VARIABLE=VALUE]... COMMAND...
same() {
    run "${@:2}"
    local status=$?
    diff "$1.out" "$2.out" | head -n 60 && ((status == 0))
}

# calls NAME TEXT: the count on the reports' lines that have the text.
calls() { awk -v text="$2" '$2 == "calls" && index($0, text) { sum += $1 } END { print sum + 0 }' "$1.err"; }

# took NAME UPLOADS DOWNLOADS ALLOCATIONS: at least so many.
took() {
    (($(calls "$1" uploads) >= $2 && $(calls "$1" downloads) >= $3 && $(calls "$1" 'pinned allocations') >= $4))
}

is_quiet() { ! grep -Ev '^cuda-pinned|^ +[0-9]+ calls ' "$1.err"; }

ours=LD_PRELOAD=$library
check 'C: without the library' run plain "$folder/answers"
check "C: the same $(wc -l <plain.out) lines with it" same plain preloaded "$ours" "$folder/answers"
cat preloaded.err
check 'C: calls were taken over' took preloaded 75 75 20
check 'C: it printed nothing but its report' is_quiet preloaded
check 'Go: without the library' run go-plain "$folder/answers-go"
check 'Go: the same with it' same go-plain go-preloaded "$ours" "$folder/answers-go"
check 'Go: calls were taken over' took go-preloaded 2 2 2

if [[ ! -d $lib ]]; then
    echo 'skipped the checks that need the stand-in'
    exit "$failed"
fi

# The stand-in would give the right answers even if these were taken over.
check 'it passed on calls in another context, and after a reset' test "$(calls preloaded 'not the primary')" = 23
check 'it passed on calls behind an unread error' test "$(calls preloaded 'earlier error')" = 4
check 'it passed on calls in late exit handlers' test "$(calls preloaded 'exit handler')" = 8

gave_up() { calls "$1" 'could not do it'; }
check 'it gave up on the null place and the two absurd sizes alone' test "$(gave_up preloaded)" = 3

# The largest copies of answers.c, which are the ones that fail, have this size.
largest=$((37 * 1024 * 1024 + 12345))
# has_rest KIND: libcudart was given the end of such a copy, and not all of it.
has_rest() {
    awk -v kind="$1" -v all="$largest" '$1 == "tap:" && $6 == kind && $2 < all && $2 > all / 3 && $2 % 1024 == all % 1024 { found = 1 }
        END { exit !found }' failing.err
}
check 'a failure in mid-copy: the same' same plain failing STAND_IN_FAILS=1 "$ours:$lib/tap.so" "$folder/answers"
check 'a failure in mid-copy: each was passed on' test "$(gave_up failing)" -ge $((3 + 16))
check 'a failure in mid-copy: libcudart finished an upload' has_rest 1

# tapped NAME BYTES: how many uploads of that size reached the other library.
tapped() { grep -c "^tap: $2 bytes of kind 1$" "$1.err"; }
check 'another library first: the same' same plain first "LD_PRELOAD=$lib/tap.so:$library" "$folder/answers"
check 'another library first: it saw every copy' test "$(tapped first 1048575) $(tapped first "$largest")" = '1 1'
check 'another library first: calls were taken over' took first 75 75 20
check 'another library second: the same' same plain second "$ours:$lib/tap.so" "$folder/answers"
check 'another library second: it saw what was passed on' test "$(tapped second 1048575) $(tapped second "$largest")" = '1 0'
check 'another library second: calls were taken over' took second 75 75 20

check 'linked: it links' "${CC:-cc}" -o linked "$lib/answers.o" "$library" "$lib/libcudart.so.13" -pthread -ldl
check 'linked: the same' same plain linked ./linked
check 'linked: calls were taken over' took linked 75 75 20

check 'turned off: the same' same plain off CUDA_PINNED_PRELOAD=0 "$ours" "$folder/answers"
check 'turned off: every call was passed on for that' test "$(calls off 'PRELOAD is 0')" = "$(calls off :)" -a "$(calls off :)" -gt 0

for versions in '12 13' '13 12' 12 '13 renamed' '+12 twin' 'twin +12' '+13 twin' '+twin 13'; do
    name=cudart-${versions/ /-} callers=()
    for version in $versions; do callers+=("${version//[^+]/}$lib/caller-${version#+}.so"); done
    calls=$((2 * ${#callers[@]}))
    check "libcudart $versions: without the library" run "$name-plain" "$lib/host" "${callers[@]}"
    check "libcudart $versions: the same with it" same "$name-plain" "$name" "$ours" "$lib/host" "${callers[@]}"
    check "libcudart $versions: each caller got its own errors" \
        test "$(grep -c 'refused 21, last error 21; refused 1, last error 1' "$name.out")" = "$calls"
    check "libcudart $versions: calls were taken over" took "$name" "$calls" "$calls" "$calls"
done

for habit in signal cancel key reload errno; do
    check "$habit: without the library" run "$habit-plain" "$lib/habits" "$habit"
    check "$habit: the same with it" same "$habit-plain" "$habit" "$ours" "$lib/habits" "$habit"
    check "$habit: a call was taken over" took "$habit" 1 0 0
    check "$habit: it printed nothing but its report" is_quiet "$habit"
done

# loading NAME COMMAND...
loading() {
    check "$1: without the library" run "$1-plain" "${@:2}"
    check "$1: the same with it" same "$1-plain" "$1" "$ours" CUDA_PINNED_PRELOAD_THREADS=4 "${@:2}"
}
for how in dlerror constructor waited-for waited-for-later; do
    loading "$how" "$lib/loading" "$how"
done
check 'dlerror: calls were taken over' took dlerror 2 2 2
check 'constructor: later calls were taken over' took constructor 1 1 1
check 'waited-for: later calls were taken over' took waited-for 1 1 1
check 'waited-for-later: its calls were taken over too' took waited-for-later 2 2 2
check 'waited-for-later: they started workers' grep -q '^new threads: [2-9]' waited-for-later.err
check 'waited-for, another library second: the same' \
    same waited-for-plain waited-for-second "$ours:$lib/tap.so" "$lib/loading" waited-for
check 'waited-for, another library second: it saw the small copies' test "$(tapped waited-for-second 1)" = 2
loading reloading "$lib/reloading"
for how in driver fork; do
    loading "starting-$how" "$lib/starting" "$how"
done

check 'no CUDA: it runs' run idle "$ours" "$lib/host"
check 'no CUDA: no thread, no libcudart and no output' test "$(cat idle.out idle.err)" = $'Threads:\t1\nthe end'

exit "$failed"
