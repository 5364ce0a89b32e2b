//! Which files of a folder are the model. Only their names and `config.json` tell.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::index::{beside, read_json};
use super::{failure, refusal};
use crate::error::{Error, Result};

/// What transformers looks for, and then what diffusers does, each in its own order.
const STANDARD: [[&str; 2]; 2] = [
    ["model.safetensors", "model.safetensors.index.json"],
    [
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
    ],
];

/// What those two would load next, which is not safetensors.
const OTHER_FORMATS: [&str; 4] = [
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
];

/// Stems that say that a file is all of a model.
const WHOLE_MODELS: [&str; 3] = ["model", "diffusion_pytorch_model", "consolidated"];
const ADAPTERS: [&str; 3] = ["adapter_model", "adapters", "pytorch_lora_weights"];
const VARIANTS: [&str; 6] = ["fp32", "fp16", "bf16", "fp8", "ema", "non_ema"];

pub(super) enum Choice {
    Index(PathBuf),
    Files(Vec<PathBuf>),
}

impl Choice {
    pub fn of(file: PathBuf) -> Self {
        match file.extension().is_some_and(|end| end == "json") {
            true => Self::Index(file),
            false => Self::Files(vec![file]),
        }
    }
}

/// What the name of a safetensors file or an index says.
struct Name {
    file: OsString,
    /// Without the variant, the shard's numbers and the endings.
    stem: String,
    variant: Option<&'static str>,
    /// The two numbers of `-00001-of-00003`, as they are written.
    shard: Option<(String, String)>,
    is_index: bool,
}

impl Name {
    /// A variant may stand before or after the numbers, and before or after `.safetensors.index`.
    fn parse(file: &OsString) -> Option<Self> {
        let text = file.to_string_lossy();
        let (front, back) = text.rsplit_once(".safetensors")?;
        let (is_index, mut variant) = (!back.is_empty(), None);
        let mut without_variant = |text: &'_ str| {
            let (rest, last) = text.rsplit_once('.').unwrap_or((text, ""));
            let found = VARIANTS.into_iter().find(|&known| known == last);
            variant = variant.or(found);
            found.map_or(text, |_| rest).to_owned()
        };
        let mut front = without_variant(front);
        if is_index {
            let middle = without_variant(back.strip_suffix(".json")?);
            if !without_variant(middle.strip_suffix(".index")?).is_empty() {
                return None;
            }
        }
        let mut shard = None;
        if let Some((stem, number, count, rest)) = split_numbers(&front) {
            shard = Some((number.to_owned(), count.to_owned()));
            front = without_variant(stem) + rest;
        }
        Some(Self {
            file: file.clone(),
            stem: front,
            variant,
            shard,
            is_index,
        })
    }

    /// Whether it stands for all of a model, alone or with its family: `model.int8` does, and
    /// `model.0` does not.
    fn is_whole(&self) -> bool {
        let (base, rest) = self.stem.split_once('.').unwrap_or((&self.stem, ""));
        let is_known = WHOLE_MODELS.contains(&base) || ADAPTERS.contains(&base);
        let is_numbered = rest.starts_with(|letter: char| letter.is_ascii_digit());
        self.is_index || self.shard.is_some() || (is_known && !is_numbered)
    }

    /// What all the shards of one model share.
    fn family(&self) -> (&str, Option<&str>, Option<&str>) {
        (
            &self.stem,
            self.variant,
            self.shard.as_ref().map(|shard| &*shard.1),
        )
    }
}

/// What is before the numbers of `00001-of-00003`, those two, and what follows.
fn split_numbers(text: &str) -> Option<(&str, &str, &str, &str)> {
    let (front, back) = text.rsplit_once("-of-")?;
    let is_digit = |letter: char| letter.is_ascii_digit();
    let (stem, rest) = (
        front.trim_end_matches(is_digit),
        back.trim_start_matches(is_digit),
    );
    let (number, count) = (&front[stem.len()..], &back[..back.len() - rest.len()]);
    let stem = stem.trim_end_matches(['-', '_']);
    (!number.is_empty() && !count.is_empty()).then_some((stem, number, count, rest))
}

pub(super) fn choose(folder: &Path) -> Result<Choice> {
    let entries = fs::read_dir(folder).map_err(failure("opendir", folder))?;
    let files = entries.map(|entry| entry.map(|entry| entry.file_name()));
    let mut files: BTreeSet<_> = files
        .collect::<Result<_, _>>()
        .map_err(failure("readdir", folder))?;
    // Hidden files include those that macOS leaves beside each file, as `._model.safetensors`.
    files.retain(|file| !file.as_encoded_bytes().starts_with(b"."));
    let has = |name: &&str| files.contains(std::ffi::OsStr::new(name));

    if has(&"config.json")
        && let Some(named) = named_by(&folder.join("config.json"))?
    {
        return Ok(Choice::of(named));
    }
    match STANDARD.map(|names| names.into_iter().find(has)) {
        [Some(one), Some(other)] => return Err(ambiguous(folder, [one, other])),
        [Some(name), None] | [None, Some(name)] => return Ok(Choice::of(folder.join(name))),
        [None, None] => {}
    }
    if has(&"model_index.json") {
        let why = "it is a pipeline of several models; name the folder or the file of one";
        return Err(refusal(folder, why));
    }

    let mut names = Vec::from_iter(files.iter().filter_map(Name::parse));
    if names.is_empty() {
        return Err(refusal(folder, "it has no .safetensors file"));
    }
    if let Some(other) = OTHER_FORMATS.into_iter().find(has) {
        let all = names
            .into_iter()
            .map(|name| name.file)
            .chain([other.into()]);
        return Err(ambiguous(folder, all));
    }
    let is_adapter = |name: &Name| ADAPTERS.contains(&&*name.stem);
    if names
        .iter()
        .any(|name| name.is_whole() && !is_adapter(name))
    {
        names.retain(|name| !is_adapter(name));
    }
    let plain = names.iter().filter(|name| name.variant.is_none());
    let plain: HashSet<String> = plain.map(|name| name.stem.clone()).collect();
    names.retain(|name| name.variant.is_none() || !plain.contains(&name.stem));
    choose_among(folder, names)
}

/// `names` are not empty, and none is a variant of another or an adapter beside a whole model.
fn choose_among(folder: &Path, mut names: Vec<Name>) -> Result<Choice> {
    let is_one_model = match names
        .iter()
        .find(|name| name.is_index)
        .map(|index| index.stem.clone())
    {
        Some(stem) => {
            // The index decides about shards and strays, but not about a file that may replace it.
            names.retain(|name| name.is_index || (name.stem == stem && name.shard.is_none()));
            names.len() == 1
        }
        None => {
            !names.iter().any(Name::is_whole)
                || names.iter().all(|name| name.family() == names[0].family())
        }
    };
    if !is_one_model {
        return Err(ambiguous(folder, names.into_iter().map(|name| name.file)));
    }
    if names[0].is_index {
        return Ok(Choice::Index(folder.join(&names[0].file)));
    }
    require_all_shards(folder, &names)?;
    Ok(Choice::Files(
        names.iter().map(|name| folder.join(&name.file)).collect(),
    ))
}

/// Without an index, the numbers in their names are all that tells of a missing shard.
fn require_all_shards(folder: &Path, names: &[Name]) -> Result<()> {
    let Some((number, count)) = &names[0].shard else {
        return Ok(());
    };
    let parse = |text: &str| text.parse().unwrap_or(u64::MAX);
    let present: HashSet<u64> = names
        .iter()
        .flat_map(|name| &name.shard)
        .map(|s| parse(&s.0))
        .collect();
    // Some models count from 0, and then may or may not reach `count`.
    let last = parse(count).saturating_sub(u64::from(present.contains(&0)));
    let Some(absent) = (1..=last).find(|number| !present.contains(number)) else {
        return Ok(());
    };
    let (file, width) = (names[0].file.to_string_lossy(), number.len());
    let file = file.replace(&format!("{number}-of-"), &format!("{absent:0width$}-of-"));
    Err(refusal(folder, format!("the shard {file} is missing")))
}

/// The file that a model's configuration tells transformers to load.
fn named_by(config: &Path) -> Result<Option<PathBuf>> {
    #[derive(Deserialize)]
    struct Config {
        transformers_weights: Option<String>,
    }

    // Whatever else is in it, or wrong with it, is no business of ours.
    let text = read_json(config).unwrap_or_default();
    if !text.contains("\"transformers_weights\"") {
        return Ok(None);
    }
    let parsed: Config = serde_json::from_str(&text).map_err(|error| {
        refusal(
            config,
            format!("its transformers_weights cannot be read: {error}"),
        )
    })?;
    parsed
        .transformers_weights
        .map(|name| beside(config, &name))
        .transpose()
}

fn ambiguous<S: Into<OsString>>(folder: &Path, files: impl IntoIterator<Item = S>) -> Error {
    let files = Vec::from_iter(files.into_iter().map(Into::<OsString>::into));
    refusal(
        folder,
        format!("it may hold several models; name the one that you mean: {files:?}"),
    )
}
