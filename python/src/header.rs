//! The header of a safetensors file, read and written by that format's own crate.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::error::{Failure, Result, os_error};

/// The longest header that safetensors itself reads.
const HEADER_LIMIT: u64 = 100_000_000;

/// The header's length comes first, in this many bytes.
const PREFIX: u64 = 8;

/// A tensor's name, its dtype as the format spells it, its shape, and its offset in the file.
type Entry = (String, String, Vec<usize>, u64);

/// An open safetensors file whose header has been checked.
#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct Shard {
    pub file: File,
    metadata: Metadata,
    data_start: u64,
}

#[pymethods]
impl Shard {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Result<Self> {
        py.detach(|| Self::open(&path)).map_err(|error| {
            let message = format!("{}: {error}", path.display());
            match error.kind() {
                io::ErrorKind::InvalidData => Failure::Named("CheckpointError", message),
                _ => os_error(&error, message).into(),
            }
        })
    }

    /// The tensors, in the order in which they lie.
    fn entries(&self) -> Vec<Entry> {
        let entry = |name: String| {
            let info = self.metadata.info(&name)?;
            let offset = self.data_start + info.data_offsets.0 as u64;
            Some((name, info.dtype.to_string(), info.shape.clone(), offset))
        };
        let names = self.metadata.offset_keys();
        names.into_iter().filter_map(entry).collect()
    }
}

impl Shard {
    fn open(path: &Path) -> io::Result<Self> {
        let refuse = |why: String| Err(io::Error::new(io::ErrorKind::InvalidData, why));
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path)?.is_file() {
            return refuse("it is not a regular file".into());
        }
        let mut file = File::open(path)?;
        let size = file.metadata()?.len();
        let truncated = |needed: u64| {
            refuse(format!(
                "it is truncated: it has {size} bytes and needs {needed}"
            ))
        };
        if size < PREFIX {
            return truncated(PREFIX);
        }
        let mut prefix = [0; PREFIX as usize];
        file.read_exact(&mut prefix)?;
        if &prefix == b"version " {
            return refuse("it is a Git LFS pointer; run `git lfs pull` to get the file".into());
        }
        let length = u64::from_le_bytes(prefix);
        if length > HEADER_LIMIT {
            return refuse(format!(
                "its header claims {length} bytes, past the limit of {HEADER_LIMIT}; \
                 is it a safetensors file?"
            ));
        }
        let data_start = PREFIX + length;
        if size < data_start {
            return truncated(data_start);
        }
        let mut json = vec![0; length as usize];
        file.read_exact(&mut json)?;
        let metadata: Metadata = match serde_json::from_slice(&json) {
            Ok(metadata) => metadata,
            Err(error) => return refuse(format!("its header is not valid: {error}")),
        };
        match data_start.saturating_add(metadata.data_len() as u64) {
            end if size < end => truncated(end),
            end if size > end => refuse(format!("it has {} bytes after its tensors", size - end)),
            _ => Ok(Self {
                file,
                metadata,
                data_start,
            }),
        }
    }
}

/// All that comes before the data of `tensors`: each a name, a dtype, a shape and a size in bytes.
#[pyfunction]
pub fn encode_header(
    tensors: Vec<(String, String, Vec<usize>, usize)>,
    metadata: Option<HashMap<String, String>>,
) -> Result<Vec<u8>> {
    let encode = || -> std::result::Result<_, Box<dyn std::error::Error>> {
        let (mut infos, mut end) = (Vec::new(), 0);
        for (name, dtype, shape, bytes) in tensors {
            let dtype: Dtype = serde_json::from_value(dtype.into())?;
            let data_offsets = (end, end + bytes);
            infos.push((
                name,
                TensorInfo {
                    dtype,
                    shape,
                    data_offsets,
                },
            ));
            end += bytes;
        }
        // With no tensors, the crate would write an empty map of metadata as broken JSON.
        let metadata = metadata.filter(|metadata| !metadata.is_empty());
        let mut json = serde_json::to_vec(&Metadata::new(metadata, infos)?)?;
        json.resize(json.len().next_multiple_of(PREFIX as usize), b' ');
        match json.len() as u64 {
            length @ ..=HEADER_LIMIT => Ok([&length.to_le_bytes(), &json[..]].concat()),
            length => Err(format!("{length} bytes are past the limit of {HEADER_LIMIT}").into()),
        }
    };
    encode()
        .map_err(|why| Failure::Named("CheckpointError", format!("cannot write the header: {why}")))
}
