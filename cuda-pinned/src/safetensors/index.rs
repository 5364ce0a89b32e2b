//! An index, which says in which shard each tensor is.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::{JSON_LIMIT, Tensor, failure, header, open_regular, refusal, refuse_lfs_pointer};
use crate::error::Result;

#[derive(Deserialize)]
struct Index {
    #[serde(default)]
    weight_map: BTreeMap<String, String>,
}

/// The text of a JSON file, without the mark that some editors put in front.
pub(super) fn read_json(path: &Path) -> Result<String> {
    let (file, len) = open_regular(path)?;
    if len > JSON_LIMIT {
        let why = format!("it has {len} bytes, past the limit of {JSON_LIMIT}");
        return Err(refusal(path, why));
    }
    let text = io::read_to_string(file.take(len)).map_err(|error| match error.kind() {
        io::ErrorKind::InvalidData => refusal(path, "it is not UTF-8 text; save it as that"),
        _ => failure("read", path)(error),
    })?;
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The file that `name` means in the JSON file at `path`.
pub(super) fn beside(path: &Path, name: &str) -> Result<PathBuf> {
    let stays = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if name.contains('\0') || !Path::new(name).components().all(stays) {
        return Err(refusal(
            path,
            format!("the file name {name:?} leaves its folder"),
        ));
    }
    Ok(path.with_file_name(name))
}

/// The tensors of all the shards. As in transformers, that includes those which the index omits.
pub(super) fn read(path: &Path) -> Result<Vec<Tensor>> {
    let Index { weight_map } = serde_json::from_str(&read_json(path)?)
        .map_err(|error| refusal(path, format!("it is not a valid index: {error}")))?;
    if weight_map.is_empty() {
        return Err(refusal(
            path,
            "it has no weight_map from tensors to file names",
        ));
    }
    let mut shards = BTreeMap::<_, BTreeSet<&str>>::new();
    for (tensor, shard) in &weight_map {
        shards
            .entry(beside(path, shard)?)
            .or_default()
            .insert(tensor);
    }
    let mut tensors = Vec::new();
    for (shard, mut listed) in shards {
        let found =
            header::read(&shard).map_err(|error| match error.io().map(io::Error::kind) {
                Some(io::ErrorKind::NotFound) => {
                    refusal(path, format!("the shard {shard:?} is missing"))
                }
                _ => error,
            })?;
        let belongs =
            |one: &Tensor| listed.remove(one.name()) || !weight_map.contains_key(one.name());
        tensors.extend(found.into_iter().filter(belongs));
        if let Some(name) = listed.first() {
            return Err(refusal(
                path,
                format!("{name:?} is not in its shard {shard:?}"),
            ));
        }
    }
    Ok(tensors)
}
