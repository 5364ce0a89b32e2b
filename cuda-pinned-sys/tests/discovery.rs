//! The build script's search for a toolkit, on made-up machines.

#[path = "../src/search.rs"]
mod search;
#[path = "../build/toolkit.rs"]
mod toolkit;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use toolkit::{Discovery, Toolkit};

struct Machine {
    root: tempfile::TempDir,
    windows: bool,
    arch: &'static str,
    variables: HashMap<&'static str, OsString>,
}

impl Machine {
    fn linux(arch: &'static str) -> Self {
        Self {
            root: tempfile::tempdir().unwrap(),
            windows: false,
            arch,
            variables: HashMap::new(),
        }
    }

    fn windows() -> Self {
        Self {
            windows: true,
            ..Self::linux("x86_64")
        }
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn write(&self, path: &str, text: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn install(&self, tree: &str, version: u32, library: &str) {
        let header = format!("#define CUDART_VERSION_X 1\r\n#define CUDART_VERSION  {version}\r\n");
        self.write(&format!("{tree}/include/cuda_runtime_api.h"), &header);
        self.write(&format!("{tree}/{library}"), "");
    }

    fn set(&mut self, name: &'static str, path: &str) {
        self.variables.insert(name, self.path(path).into());
    }

    fn discover(&self) -> Discovery {
        toolkit::discover(&search::Search {
            windows: self.windows,
            arch: self.arch,
            root: self.root.path(),
            env: &|name| self.variables.get(name).cloned(),
        })
    }

    fn toolkit(&self) -> Toolkit {
        self.discover().toolkit.expect("a toolkit")
    }

    #[track_caller]
    fn finds(self, variable: Option<(&'static str, &str)>, tree: &str, library: &str) {
        let mut machine = self;
        machine.install(tree, 13000, library);
        if let Some((name, path)) = variable {
            machine.set(name, path);
        }
        let toolkit = machine.toolkit();
        assert_eq!(toolkit.major(), 13);
        assert_eq!(toolkit.include, machine.path(tree).join("include"));
        assert_eq!(toolkit.shared, Some(machine.path(tree).join(library)));
    }
}

const LIB_12: &str = "lib/libcudart.so.12";
const LIB_13: &str = "lib/libcudart.so.13";

fn x86() -> Machine {
    Machine::linux("x86_64")
}

#[test]
fn an_empty_machine_has_no_toolkit_and_no_complaint() {
    let discovery = x86().discover();
    assert!(discovery.toolkit.is_none() && discovery.refused.is_empty());
}

#[test]
fn finds_the_layouts_of_installers_and_distributions() {
    x86().finds(None, "usr/local/cuda", "lib64/libcudart.so.13");
    x86().finds(None, "opt/cuda/targets/x86_64-linux", LIB_13);
    x86().finds(None, "usr", "lib/x86_64-linux-gnu/libcudart.so.13");
}

#[test]
fn finds_conda_and_pip() {
    let wheel = "env/lib/python3.12/site-packages/nvidia/cu13";
    x86().finds(
        Some(("CONDA_PREFIX", "env")),
        "env/targets/x86_64-linux",
        LIB_13,
    );
    x86().finds(Some(("CONDA_PREFIX", "env")), wheel, LIB_13);
    x86().finds(Some(("VIRTUAL_ENV", "env")), wheel, LIB_13);
    x86().finds(Some(("PYTHONPATH", "site")), "site/nvidia/cu13", LIB_13);
    x86().finds(Some(("CUDA_PATH", "site")), "site/nvidia/cu13", LIB_13);
    x86().finds(
        Some(("HOME", "me")),
        "me/.local/lib/python3.9/site-packages/nvidia/cu13",
        LIB_13,
    );
    x86().finds(
        None,
        "usr/local/lib/python3.11/dist-packages/nvidia/cu13",
        LIB_13,
    );
}

#[test]
fn follows_programs_on_the_path() {
    for (bin, program, tree) in [
        ("sdk/bin", "nvcc", "sdk"),
        (
            "py/bin",
            "python3",
            "py/lib/python3.13/site-packages/nvidia/cu13",
        ),
        (
            "py/shims",
            "python3",
            "py/versions/3.11.7/lib/python3.11/site-packages/nvidia/cu13",
        ),
    ] {
        let machine = x86();
        machine.write(&format!("{bin}/{program}"), "");
        machine.finds(Some(("PATH", bin)), tree, LIB_13);
    }
}

#[test]
fn finds_the_layouts_of_aarch64() {
    let arm = || Machine::linux("aarch64");
    arm().finds(None, "usr/local/cuda/targets/sbsa-linux", LIB_13);
    arm().finds(None, "usr/local/cuda/targets/aarch64-linux", LIB_13);
    arm().finds(None, "usr", "lib/aarch64-linux-gnu/libcudart.so.13");

    let machine = arm();
    machine.install("usr/local/cuda/targets/x86_64-linux", 13000, LIB_13);
    assert!(machine.discover().toolkit.is_none());
}

#[test]
fn finds_the_layouts_of_windows() {
    let installed = "programs/NVIDIA GPU Computing Toolkit/CUDA/v13.0";
    let wheel = "env/Lib/site-packages/nvidia/cu13";
    Machine::windows().finds(
        Some(("ProgramFiles", "programs")),
        installed,
        "lib/x64/cudart.lib",
    );
    Machine::windows().finds(
        Some(("CONDA_PREFIX", "env")),
        "env/Library",
        "lib/cudart.lib",
    );
    Machine::windows().finds(Some(("VIRTUAL_ENV", "env")), wheel, "lib/x64/cudart.lib");
}

#[test]
fn versions_are_ordered_as_numbers() {
    let machine = x86();
    machine.install("usr/local/cuda-13.2", 13020, LIB_13);
    machine.install("usr/local/cuda-13.10", 13100, LIB_13);
    machine.install("usr/local/cuda-12.9", 12090, LIB_12);
    assert_eq!(machine.toolkit().version, 13100);
}

#[test]
fn a_variable_outranks_the_usual_places() {
    let mut machine = x86();
    machine.install("usr/local/cuda", 13000, LIB_13);
    for (name, version) in [
        ("CUDA_HOME", 12010),
        ("CUDA_PATH", 12020),
        (toolkit::OVERRIDE, 12030),
    ] {
        machine.install(name, version, LIB_12);
        machine.set(name, name);
        assert_eq!(machine.toolkit().version, version);
    }
}

#[test]
fn the_override_is_the_sole_candidate_unless_it_is_empty() {
    let mut machine = x86();
    machine.install("usr/local/cuda", 13000, LIB_13);
    machine.set(toolkit::OVERRIDE, "nowhere");
    assert!(machine.discover().toolkit.is_none());
    machine.variables.insert(toolkit::OVERRIDE, OsString::new());
    assert_eq!(machine.toolkit().version, 13000);
}

#[test]
fn an_unusable_toolkit_is_passed_over_with_the_reason() {
    for (version, library, reason) in [
        (11080, "lib/libcudart.so.11", "CUDA 11 is not supported"),
        (14000, "lib/libcudart.so.14", "CUDA 14 is not supported"),
        (13000, LIB_12, "no libcudart.so.13"),
        (12000, "include/cuda_runtime_api.h", "gives a version"),
    ] {
        let mut machine = x86();
        machine.install("usr/local/cuda", 13010, LIB_13);
        machine.install("named", version, library);
        machine.set("CUDA_PATH", "named");
        let Discovery { toolkit, refused } = machine.discover();
        assert_eq!(toolkit.unwrap().version, 13010);
        assert!(
            refused[0].contains("named") && refused[0].contains(reason),
            "{refused:?}"
        );
    }
}

#[test]
fn the_crt_headers_may_be_in_another_wheel_or_absent() {
    let mut machine = x86();
    machine.install("site/nvidia/cuda_runtime", 12080, LIB_12);
    machine.set("PYTHONPATH", "site");
    assert_eq!(machine.toolkit().crt, None);
    machine.write("site/nvidia/cuda_nvcc/include/crt/host_config.h", "");
    assert_eq!(
        machine.toolkit().crt,
        Some(machine.path("site/nvidia/cuda_nvcc/include/crt"))
    );
}

#[test]
fn an_archive_alone_makes_a_toolkit() {
    let machine = x86();
    machine.install("opt/cuda", 13000, "lib/libcudart_static.a");
    let toolkit = machine.toolkit();
    assert_eq!(toolkit.shared, None);
    assert_eq!(
        toolkit.archive,
        Some(machine.path("opt/cuda/lib/libcudart_static.a"))
    );
}
