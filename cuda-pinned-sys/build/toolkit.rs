//! Chooses the toolkit to build against.

use std::fs;
use std::path::{Path, PathBuf};

use crate::search::{MAJORS, Search};

/// Names the one folder to look in.
pub(crate) const OVERRIDE: &str = "CUDA_PINNED_TOOLKIT";

/// The runtime's headers, and at least one library of the same major version.
#[derive(Debug)]
pub(crate) struct Toolkit {
    /// `CUDART_VERSION`.
    pub version: u32,
    /// The folder with `cuda_runtime.h`.
    pub include: PathBuf,
    /// The `crt` folder that the headers need. pip has it in a wheel of its own.
    pub crt: Option<PathBuf>,
    /// The shared library, or on Windows its import library.
    pub shared: Option<PathBuf>,
    pub archive: Option<PathBuf>,
}

/// The outcome of a search.
#[derive(Debug, Default)]
pub(crate) struct Discovery {
    pub toolkit: Option<Toolkit>,
    /// Why each folder that the user named was passed over.
    pub refused: Vec<String>,
}

pub(crate) fn discover(search: &Search) -> Discovery {
    let sole = search.variable(OVERRIDE);
    let named = sole
        .clone()
        .map_or_else(|| search.named_prefixes(), |prefix| vec![prefix]);
    let mut discovery = Discovery::default();
    for prefix in named {
        match Toolkit::under(search, &prefix) {
            Ok(toolkit) => {
                discovery.toolkit = Some(toolkit);
                return discovery;
            }
            Err(reason) => discovery
                .refused
                .push(format!("{}: {reason}", prefix.display())),
        }
    }
    if sole.is_none() {
        let usual = search.usual_prefixes();
        discovery.toolkit = usual
            .iter()
            .find_map(|prefix| Toolkit::under(search, prefix).ok());
    }
    discovery
}

impl Toolkit {
    pub fn major(&self) -> u32 {
        self.version / 1000
    }

    fn under(search: &Search, prefix: &Path) -> Result<Self, String> {
        let mut reason = "no cuda_runtime_api.h that gives a version".to_owned();
        for tree in search.trees(prefix) {
            let include = tree.join("include");
            let Some(version) = header_version(&include) else {
                continue;
            };
            let major = version / 1000;
            if !MAJORS.contains(&major) {
                reason = format!("CUDA {major} is not supported");
                continue;
            }
            let (shared, archive) = if search.windows {
                ("cudart.lib".to_owned(), "cudart_static.lib")
            } else {
                (search.shared_library(major), "libcudart_static.a")
            };
            let folders = search.library_folders(&tree);
            let find = |name: &str| folders.iter().map(|f| f.join(name)).find(|f| f.is_file());
            let crt = [
                include.join("crt"),
                tree.with_file_name("cuda_nvcc").join("include/crt"),
            ];
            let toolkit = Self {
                version,
                include,
                crt: crt
                    .into_iter()
                    .find(|crt| crt.join("host_config.h").is_file()),
                shared: find(&shared),
                archive: find(archive),
            };
            if toolkit.shared.is_some() || toolkit.archive.is_some() {
                return Ok(toolkit);
            }
            reason = format!("the headers have no {shared} or {archive} beside them");
        }
        Err(reason)
    }
}

fn header_version(include: &Path) -> Option<u32> {
    let header = fs::read(include.join("cuda_runtime_api.h")).ok()?;
    String::from_utf8_lossy(&header).lines().find_map(|line| {
        let mut words = line.strip_prefix("#define")?.split_whitespace();
        (words.next()? == "CUDART_VERSION").then(|| words.next()?.parse().ok())?
    })
}
