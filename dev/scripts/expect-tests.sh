# shellcheck shell=bash
# Sourced by the CI steps and by the bundle's run.sh.

# expect_tests COMMAND...
# Runs Rust tests, and also fails if none passed, as when a filter matches nothing or only what is
# ignored. Give each filter a call of its own, or one that matches hides one that does not.
expect_tests() (
    set -o pipefail
    output=$(mktemp) || exit
    trap 'rm -f "$output"' EXIT
    "$@" | tee "$output" || exit
    if ! grep -aq '^test result: ok\. [1-9]' "$output"; then
        echo "no test ran in: $*" >&2
        exit 1
    fi
)
