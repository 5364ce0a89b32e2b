//! The choice of a libcudart at run time, among stand-ins that only report versions.

#![cfg(all(feature = "loaded", target_os = "linux"))]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use cuda_pinned_sys::{Api, Library, with_api};
use tempfile::tempdir;

/// Builds `prefix/lib/libcudart.so.N`.
fn stand_in(prefix: &Path, runtime: u32, driver: u32) -> PathBuf {
    let name = format!("libcudart.so.{}", runtime / 1000);
    let (source, library) = (prefix.join("stand_in.c"), prefix.join("lib").join(&name));
    fs::create_dir_all(prefix.join("lib")).unwrap();
    let code = format!(
        "int cudaRuntimeGetVersion(int *v) {{ *v = {runtime}; return 0; }}
         int cudaDriverGetVersion(int *v) {{ *v = {driver}; return 0; }}"
    );
    fs::write(&source, code).unwrap();
    let soname = format!("-Wl,-soname,{name}");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &soname, "-o"])
        .arg(&library)
        .arg(source);
    assert!(cc.status().unwrap().success());
    library
}

/// What `Library::load` gives in a new process with only these variables: a path or a message.
///
/// That process runs the calling test again, which must begin with [`answered_the_parent`].
fn choice(variables: &[(&str, &Path)]) -> String {
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env_clear()
        .env("REPORT_CHOICE", "1")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn answered_the_parent() -> bool {
    let asked = env::var_os("REPORT_CHOICE").is_some();
    if asked {
        match Library::load() {
            Ok(library) => eprint!("{}", library.path().display()),
            Err(error) => eprint!("{error}"),
        }
    }
    asked
}

#[test]
fn each_source_outranks_those_after_it() {
    if answered_the_parent() {
        return;
    }
    let root = tempdir().unwrap();
    let mut variables = Vec::new();
    for (name, part) in [
        ("LD_LIBRARY_PATH", "lib"),
        ("CUDA_HOME", ""),
        ("CUDA_PATH", ""),
        ("LD_PRELOAD", "lib/libcudart.so.13"),
        ("CUDA_PINNED_LIBCUDART", "lib/libcudart.so.13"),
    ] {
        let prefix = root.path().join(name);
        let library = stand_in(&prefix, 13000, 13000);
        variables.push((name, prefix.join(part)));
        let set: Vec<_> = variables
            .iter()
            .map(|(name, path)| (*name, path.as_path()))
            .collect();
        assert_eq!(Path::new(&choice(&set)), library);
    }
}

#[test]
fn cuda_13_is_preferred_unless_the_driver_is_too_old_for_it() {
    if answered_the_parent() {
        return;
    }
    for (driver, wanted) in [(0, 13), (13000, 13), (12040, 12)] {
        let root = tempdir().unwrap();
        stand_in(root.path(), 13020, driver);
        stand_in(root.path(), 12090, driver);
        let chosen = choice(&[("CUDA_PATH", root.path())]);
        assert_eq!(
            Path::new(&chosen),
            root.path().join(format!("lib/libcudart.so.{wanted}"))
        );
    }
}

#[test]
fn a_library_too_new_for_the_driver_is_better_than_none() {
    if answered_the_parent() {
        return;
    }
    let root = tempdir().unwrap();
    stand_in(root.path(), 13000, 11080);
    let chosen = choice(&[("CUDA_PATH", root.path())]);
    // A real CUDA 12 on this machine may win instead.
    assert!(Path::new(&chosen).is_file(), "{chosen}");
}

#[test]
fn a_damaged_file_is_passed_over() {
    if answered_the_parent() {
        return;
    }
    let root = tempdir().unwrap();
    let sound = stand_in(root.path(), 12000, 0);
    fs::write(root.path().join("lib/libcudart.so.13"), "not a library").unwrap();
    assert_eq!(Path::new(&choice(&[("CUDA_PATH", root.path())])), sound);
}

#[test]
fn a_wrong_override_is_one_line_of_error_and_nothing_else_is_tried() {
    if answered_the_parent() {
        return;
    }
    let root = tempdir().unwrap();
    stand_in(root.path(), 13000, 0);
    let absent = root.path().join("absent.so");
    let message = choice(&[
        ("CUDA_PATH", root.path()),
        ("CUDA_PINNED_LIBCUDART", &absent),
    ]);
    let tried = format!("tried CUDA_PINNED_LIBCUDART={}: ", absent.display());
    assert!(
        message.contains(&tried) && !message.contains('\n'),
        "{message}"
    );
}

#[test]
fn other_major_versions_and_other_libraries_are_refused() {
    let root = tempdir().unwrap();
    for (path, reason) in [
        (stand_in(root.path(), 11080, 0), "CUDA 11 is not supported"),
        (stand_in(root.path(), 14000, 0), "CUDA 14 is not supported"),
        (
            PathBuf::from("libm.so.6"),
            "cudaRuntimeGetVersion is missing",
        ),
    ] {
        // SAFETY: each is harmless to load, and only a version is asked of it.
        let message = unsafe { Library::open(path) }.unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn a_library_has_its_own_abi_and_a_missing_function_is_an_error() {
    let root = tempdir().unwrap();
    for version in [12040, 13990] {
        // SAFETY: the stand-in's two functions have CUDA's signatures.
        let library = unsafe { Library::open(stand_in(root.path(), version, 0)) }.unwrap();
        assert_eq!(library.version(), version);
        assert_eq!(matches!(library.api(), Api::V12(_)), version < 13000);
        assert_eq!(
            with_api!(library, |_api, cuda| cuda::CUDART_VERSION / 1000),
            version / 1000
        );
        let message = with_api!(library, |api| api.cudaMalloc().unwrap_err().to_string());
        assert!(message.contains("has no function cudaMalloc"), "{message}");
        assert!(
            message.contains(library.path().to_str().unwrap()),
            "{message}"
        );
    }
}
