# shellcheck shell=bash
# The listings under dev/api/ are what the crates export.

dev/scripts/public-api.sh --check
