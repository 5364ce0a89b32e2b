//! Where CUDA may be installed. The build script and the run-time loader both search from here.

#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

/// The major versions that have bindings, in order of preference.
pub(crate) const MAJORS: [u32; 2] = [13, 12];

/// A machine to search, and the platform whose files are wanted.
pub(crate) struct Search<'a> {
    pub windows: bool,
    /// As in `target_arch`.
    pub arch: &'a str,
    /// What `/usr` and `/opt` are under.
    pub root: &'a Path,
    /// Reads an environment variable.
    pub env: &'a dyn Fn(&str) -> Option<OsString>,
}

impl Search<'_> {
    /// The path in a variable. An empty variable counts as unset.
    pub fn variable(&self, name: &str) -> Option<PathBuf> {
        (self.env)(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    }

    /// The folders that the user named as CUDA's.
    pub fn named_prefixes(&self) -> Vec<PathBuf> {
        let names = ["CUDA_PATH", "CUDA_HOME"];
        distinct(names.iter().filter_map(|name| self.variable(name)))
    }

    /// The existing folders that installers, distributions, conda and pip put CUDA in.
    pub fn usual_prefixes(&self) -> Vec<PathBuf> {
        let mut prefixes: Vec<PathBuf> = self
            .folders_with("nvcc")
            .iter()
            .filter_map(|bin| bin.parent().map(Path::to_owned))
            .collect();
        if let Some(programs) = self.variable("ProgramFiles") {
            prefixes.extend(versions_in(
                &programs.join("NVIDIA GPU Computing Toolkit/CUDA"),
                "v",
            ));
        }
        prefixes.push(self.root.join("usr/local/cuda"));
        prefixes.extend(versions_in(&self.root.join("usr/local"), "cuda-"));
        prefixes.extend([self.root.join("opt/cuda"), self.root.join("usr")]);
        prefixes.extend(self.variable("CONDA_PREFIX"));
        prefixes.extend(self.site_packages().iter().map(|site| site.join("nvidia")));
        distinct(prefixes.into_iter().filter(|prefix| prefix.is_dir()))
    }

    /// The existing folders at or under `prefix` that may hold an `include` and a `lib`.
    pub fn trees(&self, prefix: &Path) -> Vec<PathBuf> {
        let mut trees = vec![prefix.to_owned()];
        let targets: &[&str] = match (self.windows, self.arch) {
            (true, _) => &["Library"],
            (false, "aarch64") => &["targets/sbsa-linux", "targets/aarch64-linux"],
            (false, "x86_64") => &["targets/x86_64-linux"],
            (false, _) => &[],
        };
        trees.extend(targets.iter().map(|target| prefix.join(target)));
        for wheels in [prefix.to_owned(), prefix.join("nvidia")] {
            trees.extend([wheels.join("cu13"), wheels.join("cuda_runtime")]);
        }
        trees.retain(|tree| tree.is_dir());
        trees
    }

    /// The folders of a tree that may hold libraries.
    pub fn library_folders(&self, tree: &Path) -> Vec<PathBuf> {
        let debian = format!("lib/{}-linux-gnu", self.arch);
        let folders: &[&str] = match (self.windows, self.arch) {
            (true, "aarch64") => &["lib/arm64", "bin/arm64"],
            (true, _) => &["lib/x64", "lib", "bin/x64", "bin/x86_64", "bin"],
            (false, _) => &[&debian, "lib64", "lib"],
        };
        folders.iter().map(|folder| tree.join(folder)).collect()
    }

    /// The name that the dynamic loader knows libcudart by.
    pub fn shared_library(&self, major: u32) -> String {
        if self.windows {
            format!("cudart64_{major}.dll")
        } else {
            format!("libcudart.so.{major}")
        }
    }

    /// Python's package folders, found by their layout so that no interpreter has to run.
    fn site_packages(&self) -> Vec<PathBuf> {
        let mut pythons = Vec::from_iter(self.variable("VIRTUAL_ENV"));
        pythons.extend(self.variable("CONDA_PREFIX"));
        pythons.extend(self.variable("HOME").map(|home| home.join(".local")));
        for bin in self.folders_with(if self.windows { "python" } else { "python3" }) {
            let parent = bin.parent().unwrap_or(&bin).to_owned();
            if bin.ends_with("shims") {
                pythons.extend(versions_in(&parent.join("versions"), ""));
            }
            pythons.extend([parent, bin]);
        }
        pythons.extend([self.root.join("usr/local"), self.root.join("usr")]);

        let mut sites = self.path_list("PYTHONPATH");
        for python in distinct(pythons) {
            sites.push(python.join("Lib/site-packages"));
            for version in versions_in(&python.join("lib"), "python3") {
                sites.extend([version.join("site-packages"), version.join("dist-packages")]);
            }
        }
        sites
    }

    fn folders_with(&self, program: &str) -> Vec<PathBuf> {
        let file = format!("{program}{}", if self.windows { ".exe" } else { "" });
        let mut folders = self.path_list("PATH");
        folders.retain(|folder| folder.join(&file).is_file());
        folders
    }

    /// Leaves out relative entries, or code would be loaded from wherever a program was started.
    pub fn path_list(&self, name: &str) -> Vec<PathBuf> {
        let list = (self.env)(name).unwrap_or_default();
        env::split_paths(&list)
            .filter(|path| path.is_absolute())
            .collect()
    }
}

/// The entries of `folder` whose names begin with `start`, highest version first.
fn versions_in(folder: &Path, start: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.starts_with(start))
        .collect();
    names.sort_by_cached_key(|name| {
        let numbers = name.split(|c: char| !c.is_ascii_digit());
        let version: Vec<u32> = numbers.filter_map(|number| number.parse().ok()).collect();
        (Reverse(version), name.clone())
    });
    names.iter().map(|name| folder.join(name)).collect()
}

fn distinct(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let mut seen = HashSet::new();
    paths
        .into_iter()
        .filter(|path| seen.insert(path.clone()))
        .collect()
}
