//! Why a library or a function could not be loaded.

#![forbid(unsafe_code)]

use std::fmt;

use super::Library;
use super::open::OVERRIDE;

/// A missing libcudart, or a function missing from one. It prints as one line that lists what was
/// tried.
#[derive(Clone, Debug)]
pub struct LoadError(Missing);

#[derive(Clone, Debug)]
enum Missing {
    Library { tried: Vec<String> },
    Function { name: String, library: Library },
}

impl LoadError {
    pub(super) fn library(tried: Vec<String>) -> Self {
        Self(Missing::Library { tried })
    }

    pub(super) fn function(name: &str, library: Library) -> Self {
        Self(Missing::Function {
            name: name.to_owned(),
            library,
        })
    }
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Missing::Library { tried } => write!(
                f,
                "no libcudart of CUDA 12 or 13 could be loaded (tried {}); \
                 install one, as with `pip install nvidia-cuda-runtime`, or set CUDA_PATH to its \
                 toolkit or {OVERRIDE} to its path",
                tried.join("; ")
            ),
            Missing::Function { name, library } => write!(
                f,
                "{} (CUDA {}.{}) has no function {name}",
                library.path().display(),
                library.version() / 1000,
                library.version() % 1000 / 10
            ),
        }
    }
}

impl std::error::Error for LoadError {}
