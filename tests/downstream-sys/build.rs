//! Compiles C against the toolkit that cuda-pinned-sys found.

use std::env;
use std::path::Path;

fn main() {
    let given = |key| {
        env::var(format!("DEP_CUDA_PINNED_CUDART_{key}"))
            .expect("this test needs a CUDA toolkit with its headers: set CUDA_PATH")
    };
    assert!(Path::new(&given("LIB_DIR")).is_dir());
    println!("cargo::rustc-env=TOOLKIT_VERSION={}", given("VERSION"));
    println!("cargo::rerun-if-changed=src/library.c");
    cc::Build::new()
        .file("src/library.c")
        .include(given("INCLUDE"))
        .compile("library");
}
