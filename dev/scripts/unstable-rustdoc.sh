#!/usr/bin/env bash
# rustdoc with its unstable options, for cargo's RUSTDOC variable. Giving RUSTC_BOOTSTRAP to cargo
# itself would rebuild every dependency that looks at it.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
