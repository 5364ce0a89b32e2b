//! The header of one file, which the format's own crate parses and checks.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use super::tensor::{Shard, Tensor};
use super::{JSON_LIMIT, failure, open_regular, refusal, refuse_lfs_pointer};
use crate::error::{Error, ErrorKind, Result};

/// The header's length comes before it, in this many bytes.
const PREFIX: usize = 8;

/// The key that holds the user's text, and so is no tensor's name.
const METADATA: &str = "__metadata__";

/// The file's tensors, in the order in which they lie.
pub(super) fn read(path: &Path) -> Result<Vec<Tensor>> {
    let (mut file, len) = open_regular(path)?;
    let require = |needed: u64| match len < needed {
        true => Err(refusal(
            path,
            format!("it is truncated: it has {len} bytes and needs {needed}"),
        )),
        false => Ok(()),
    };
    require(PREFIX as u64)?;
    let mut prefix = [0; PREFIX];
    file.read_exact(&mut prefix)
        .map_err(failure("read", path))?;
    refuse_lfs_pointer(path, &prefix)?;
    let length = u64::from_le_bytes(prefix);
    if length > JSON_LIMIT {
        let why = format!(
            "its header claims {length} bytes, past the limit of {JSON_LIMIT}; is it a \
             safetensors file?"
        );
        return Err(refusal(path, why));
    }
    let data_start = PREFIX as u64 + length;
    require(data_start)?;
    let mut json = vec![0; length as usize];
    file.read_exact(&mut json).map_err(failure("read", path))?;
    let metadata: Metadata = serde_json::from_slice(&json)
        .map_err(|error| refusal(path, format!("its header is not valid: {error}")))?;
    let end = data_start.saturating_add(metadata.data_len() as u64);
    require(end)?;
    if len > end {
        return Err(refusal(
            path,
            format!("it has {} bytes after its tensors", len - end),
        ));
    }

    let path = path.to_owned();
    let shard = Arc::new(Shard { path, file });
    let mut infos = Vec::from_iter(metadata.tensors());
    infos.sort_unstable_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let tensor = |(name, info): (String, &TensorInfo)| Tensor::new(&shard, name, info, data_start);
    Ok(infos.into_iter().map(tensor).collect())
}

/// All that comes before the data in a file of `tensors`, each a name, a dtype and a shape. Their
/// data follows it in that order, with no gaps. `metadata` is text to keep beside them.
///
/// The same arguments give the same bytes, in whatever order `metadata` comes. For every tensor to
/// be aligned in the file, put those with wider elements in front.
///
/// # Errors
/// [`ErrorKind::Checkpoint`] for a name that is repeated or is `__metadata__`, a size that overflows
/// or is no whole number of bytes, and a header of more than 100,000,000 bytes.
pub fn encode_header<S: Into<String>>(
    tensors: impl IntoIterator<Item = (S, Dtype, Vec<usize>)>,
    metadata: impl IntoIterator<Item = (S, S)>,
) -> Result<Vec<u8>> {
    #[derive(serde::Serialize)]
    struct Header {
        // The crate would write it in the order of a hash map.
        #[serde(rename = "__metadata__", skip_serializing_if = "BTreeMap::is_empty")]
        text: BTreeMap<String, String>,
        #[serde(flatten)]
        tensors: Metadata,
    }

    let refuse = |why: &dyn std::fmt::Display| {
        Error::new(
            ErrorKind::Checkpoint,
            format!("cannot write the header: {why}"),
        )
    };
    let (mut infos, mut names, mut end) = (Vec::new(), HashSet::new(), 0usize);
    for (name, dtype, shape) in tensors {
        let name = name.into();
        if name == METADATA || !names.insert(name.clone()) {
            return Err(refuse(&format_args!("the name {name:?} is taken")));
        }
        let bits = (shape.iter()).try_fold(dtype.bitsize(), |bits, &len| bits.checked_mul(len));
        let next = bits
            .filter(|bits| bits % 8 == 0)
            .and_then(|bits| end.checked_add(bits / 8));
        let next = next.ok_or_else(|| {
            refuse(&format_args!(
                "no file can hold {name:?}, of {dtype} {shape:?}"
            ))
        })?;
        let data_offsets = (std::mem::replace(&mut end, next), next);
        infos.push((
            name,
            TensorInfo {
                dtype,
                shape,
                data_offsets,
            },
        ));
    }
    let header = Header {
        text: metadata
            .into_iter()
            .map(|(key, text)| (key.into(), text.into()))
            .collect(),
        tensors: Metadata::new(None, infos).map_err(|error| refuse(&error))?,
    };
    let mut json = serde_json::to_vec(&header).map_err(|error| refuse(&error))?;
    json.resize(json.len().next_multiple_of(PREFIX), b' ');
    match json.len() as u64 {
        length @ ..=JSON_LIMIT => Ok([&length.to_le_bytes(), &json[..]].concat()),
        length => Err(refuse(&format_args!(
            "{length} bytes are past the limit of {JSON_LIMIT}"
        ))),
    }
}
