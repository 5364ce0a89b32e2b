//! Where there is a toolkit, compiles the C half of `tests/abi.rs` against its header.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=tests/abi");
    println!("cargo::rustc-check-cfg=cfg(cuda_header)");
    let Ok(include) = env::var("DEP_CUDA_PINNED_CUDART_INCLUDE") else {
        return Ok(());
    };

    // The test links the object itself, so that the command does not.
    let compiled = cc::Build::new()
        .file("tests/abi/facts.c")
        .include(&include)
        .cargo_metadata(false)
        .cargo_warnings(false)
        .try_compile("cuda_facts");
    if compiled.is_err() {
        println!("cargo::warning=the headers in {include} do not compile: tests/abi.rs is ignored");
        return Ok(());
    }

    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let list = fs::read_to_string("tests/abi/facts.h")?;
    fs::write(out.join("facts.rs"), format!("facts! {{\n{list}}}\n"))?;
    println!("cargo::rustc-link-search=native={}", out.display());
    println!("cargo::rustc-env=CUDA_INCLUDE={include}");
    println!("cargo::rustc-cfg=cuda_header");
    Ok(())
}
