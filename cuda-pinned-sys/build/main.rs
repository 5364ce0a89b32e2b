//! Finds a toolkit, links it and describes it to dependants. Whatever is missing, the build goes
//! on with the checked-in bindings.

#![forbid(unsafe_code)]

#[cfg(feature = "bindgen")]
mod generate;
#[path = "../src/search.rs"]
mod search;
mod toolkit;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use search::{MAJORS, Search};
use toolkit::{Discovery, Toolkit};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build");
    println!(r#"cargo::rustc-check-cfg=cfg(cuda_major, values("12", "13"))"#);
    println!("cargo::rustc-check-cfg=cfg(cuda_linked, local_bindings)");

    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("cuda");
    // What an earlier run left may belong to another toolkit.
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;

    let os = env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    let toolkit = find(&os);
    let major = toolkit.as_ref().map_or(MAJORS[0], Toolkit::major);
    println!(r#"cargo::rustc-cfg=cuda_major="{major}""#);
    let Some(toolkit) = toolkit else {
        return Ok(());
    };

    println!(
        "cargo::rerun-if-changed={}",
        toolkit.include.join("cuda_runtime_api.h").display()
    );
    println!("cargo::metadata=version={}", toolkit.version);
    let include = whole_include(&toolkit, &out)?;
    if let Some(include) = &include {
        println!("cargo::metadata=include={}", include.display());
    }
    let (first, second) = if cfg!(feature = "static") {
        (&toolkit.archive, &toolkit.shared)
    } else {
        (&toolkit.shared, &toolkit.archive)
    };
    if let Some(library) = first.as_ref().or(second.as_ref()) {
        println!(
            "cargo::metadata=lib_dir={}",
            library.with_file_name("").components().as_path().display()
        );
        if cfg!(feature = "linked") {
            link(
                library,
                Some(library) == toolkit.archive.as_ref(),
                &os,
                &out,
            )?;
        }
    }

    #[cfg(feature = "bindgen")]
    match generate::bindings(include.as_deref(), toolkit.version, &out) {
        Ok(()) => println!("cargo::rustc-cfg=local_bindings"),
        Err(reason) => warn(&format!("using the checked-in bindings: {reason}")),
    }
    Ok(())
}

fn find(os: &str) -> Option<Toolkit> {
    if watched_variable("DOCS_RS").is_some() || !matches!(os, "linux" | "windows") {
        return None;
    }
    let Discovery { toolkit, refused } = toolkit::discover(&Search {
        windows: os == "windows",
        arch: &env::var("CARGO_CFG_TARGET_ARCH").unwrap_or_default(),
        root: Path::new("/"),
        env: &watched_variable,
    });
    // With `loaded` there is another way to reach CUDA, and `linked` may be on only because it
    // is a default.
    let needed = cfg!(any(
        feature = "static",
        feature = "bindgen",
        all(feature = "linked", not(feature = "loaded"))
    ));
    if needed {
        for reason in refused {
            warn(&format!("no usable CUDA toolkit in {reason}"));
        }
        if toolkit.is_none() {
            warn("found no CUDA 12 or 13 toolkit, so libcudart is not linked; set CUDA_PATH");
        }
    }
    toolkit
}

fn watched_variable(name: &str) -> Option<OsString> {
    // An editor and a shell seldom agree on PATH, and each would rebuild the other's work.
    if name != "PATH" {
        println!("cargo::rerun-if-env-changed={name}");
    }
    env::var_os(name)
}

/// One folder from which `cuda_runtime.h` compiles, if the toolkit has all that it includes.
fn whole_include(toolkit: &Toolkit, out: &Path) -> io::Result<Option<PathBuf>> {
    let Some(crt) = &toolkit.crt else {
        return Ok(None);
    };
    if crt.starts_with(&toolkit.include) {
        return Ok(Some(toolkit.include.clone()));
    }
    let merged = out.join("include");
    fs::create_dir(&merged)?;
    mirror(crt, &merged.join("crt"))?;
    for entry in fs::read_dir(&toolkit.include)? {
        let entry = entry?;
        if entry.file_name() != "crt" {
            mirror(&entry.path(), &merged.join(entry.file_name()))?;
        }
    }
    Ok(Some(merged))
}

fn link(library: &Path, is_archive: bool, os: &str, out: &Path) -> io::Result<()> {
    if cfg!(feature = "static") && !is_archive {
        warn(&format!(
            "the toolkit has no archive, so {} is linked",
            library.display()
        ));
    }
    // A folder of our own keeps the toolkit's other libraries from shadowing the system's, and
    // cargo adds it to the loader's path for `cargo run` and `cargo test`.
    let folder = out.join("lib");
    let name = library.file_name().unwrap_or_default();
    fs::create_dir(&folder)?;
    mirror(library, &folder.join(name))?;
    println!("cargo::rerun-if-changed={}", library.display());
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-cfg=cuda_linked");
    if is_archive {
        println!("cargo::rustc-link-lib=static:-bundle=cudart_static");
        if os == "linux" {
            for system in ["dl", "rt", "pthread"] {
                println!("cargo::rustc-link-lib=dylib={system}");
            }
        }
    } else {
        // pip's wheels have no unversioned libcudart.so.
        println!("cargo::rustc-link-lib=dylib:+verbatim={}", name.display());
    }
    Ok(())
}

#[cfg(unix)]
fn mirror(original: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(std::path::absolute(original)?, link)
}

/// Copies, since a symbolic link needs a privilege on Windows.
#[cfg(not(unix))]
fn mirror(original: &Path, copy: &Path) -> io::Result<()> {
    if !original.is_dir() {
        return fs::copy(original, copy).map(drop);
    }
    fs::create_dir(copy)?;
    fs::read_dir(original)?.try_for_each(|entry| {
        let entry = entry?;
        mirror(&entry.path(), &copy.join(entry.file_name()))
    })
}

fn warn(message: &str) {
    println!("cargo::warning={}", message.replace('\n', " "));
}
