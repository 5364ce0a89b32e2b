//! Reading safetensors checkpoints: single files, indexes of shards, and model folders.
//!
//! ```
//! use cuda_pinned::safetensors::{Checkpoint, Dtype, encode_header};
//! use cuda_pinned::{DeviceBuf, Stager, Stream};
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! # let folder = tempfile::tempdir()?;
//! # let header = encode_header([("o.weight", Dtype::U8, vec![2, 3])], [("by", "us")])?;
//! # std::fs::write(folder.path().join("model.safetensors"), [header, (0..6).collect()].concat())?;
//! let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
//!
//! let checkpoint = Checkpoint::open(&folder)?;
//! let columns = checkpoint.tensor("o.weight")?.slice(1, 1..3)?;
//! let dev = DeviceBuf::<u8>::zeroed(&gpu, columns.bytes())?;
//! stager.uploads(&stream).tensor(&columns, &dev).run()?;
//! assert_eq!(stager.download_vec(&stream, &dev)?, [1, 2, 4, 5]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The [manual](crate::manual::checkpoints) says which files of a folder are taken for the model.
#![forbid(unsafe_code)]

mod folder;
mod header;
mod index;
mod tensor;

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use header::encode_header;
pub use safetensors::Dtype;
pub use tensor::Tensor;

use crate::error::{Error, ErrorKind, Result};
use crate::trace::impl_debug;
use folder::Choice;

/// The most bytes of JSON that are read from one file. It is safetensors' own limit for a header.
const JSON_LIMIT: u64 = 100_000_000;

/// The tensors of one model. Its files are open and their headers checked, and no data is read yet.
pub struct Checkpoint {
    path: PathBuf,
    tensors: Vec<Tensor>,
    by_name: HashMap<Arc<str>, usize>,
}

impl Checkpoint {
    /// Opens a safetensors file, a `.json` index of shards, or a model's folder. It needs no CUDA.
    ///
    /// It refuses a header or index of more than 100,000,000 bytes, an empty index, and a shard
    /// name that is absolute or has `..` in it. Symbolic links are followed.
    ///
    /// # Errors
    /// [`ErrorKind::Checkpoint`] if a file is damaged, a shard is missing, or a folder holds no
    /// model or several. [`ErrorKind::Io`] if a file cannot be read. The message names the file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let choice = match path.is_dir() {
            true => folder::choose(path)?,
            false => Choice::of(path.to_owned()),
        };
        let mut tensors = Vec::new();
        match choice {
            Choice::Index(index) => tensors = index::read(&index)?,
            Choice::Files(files) => {
                for file in files {
                    tensors.append(&mut header::read(&file)?);
                }
            }
        }
        let mut by_name = HashMap::with_capacity(tensors.len());
        for (at, tensor) in tensors.iter().enumerate() {
            if let Some(earlier) = by_name.insert(Arc::clone(&tensor.name), at) {
                let (name, files) = (tensor.name(), [tensors[earlier].path(), tensor.path()]);
                let why = format!("{name:?} is in both of {files:?}; name the one that you mean");
                return Err(refusal(path, why));
            }
        }
        Ok(Self {
            path: path.to_owned(),
            tensors,
            by_name,
        })
    }

    /// Every tensor, in the order in which they lie in the files. That order loads fastest.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor of that name.
    ///
    /// # Errors
    /// [`ErrorKind::Checkpoint`] if there is none.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        match self.by_name.get(name) {
            Some(&at) => Ok(&self.tensors[at]),
            None => Err(refusal(&self.path, format!("it has no tensor {name:?}"))),
        }
    }
}

impl_debug!([] Checkpoint, |this| "Checkpoint({} tensors in {:?})", this.tensors.len(), this.path);

fn refusal(path: &Path, why: impl Display) -> Error {
    Error::new(ErrorKind::Checkpoint, why.to_string()).at(path.display().to_string())
}

fn failure<'a>(call: &'static str, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
    move |error| Error::from_io(call, error).at(path.display().to_string())
}

/// A regular file, and its length. Links are followed, since a model hub's cache is made of them.
fn open_regular(path: &Path) -> Result<(File, u64)> {
    // Opening a pipe would wait for a writer.
    if !fs::metadata(path).map_err(failure("open", path))?.is_file() {
        return Err(refusal(path, "it is not a regular file"));
    }
    let file = File::open(path).map_err(failure("open", path))?;
    let len = file.metadata().map_err(failure("fstat", path))?.len();
    Ok((file, len))
}

/// `start` is the beginning of the file at `path`.
fn refuse_lfs_pointer(path: &Path, start: &[u8]) -> Result<()> {
    if start.starts_with(b"version ") {
        let why = "it is a Git LFS pointer; run `git lfs pull` to get the file";
        return Err(refusal(path, why));
    }
    Ok(())
}
