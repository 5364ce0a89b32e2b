# shellcheck shell=bash
# The listings under api/ are what the crates export.

scripts/public-api.sh --check
