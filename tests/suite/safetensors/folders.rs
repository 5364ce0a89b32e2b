//! Which files of a folder are taken for the model.

use std::fs;

use cuda_pinned::ErrorKind;
use cuda_pinned::safetensors::{Checkpoint, Dtype};
use cuda_pinned_rig::Rig;

use super::save;
use crate::harness::Outcome;

cases![
    sim(the_model_is_what_transformers_or_diffusers_would_load),
    sim(other_folders_load_if_they_hold_one_model),
    sim(an_ambiguous_folder_names_its_candidates),
    sim(a_part_of_a_model_is_never_loaded),
];

const SHARDS: [&str; 2] = ["model-00001-of-00002.st a", "model-00002-of-00002.st b"];
const INDEX: &str = r#"model.st.index.json {"weight_map": {"a": "model-00001-of-00002.st", "b": "model-00002-of-00002.st"}}"#;

/// Each of `files` is a name, then its tensors or else its text. `.st` is short for `.safetensors`.
/// It gives each tensor's name and file, or the message.
fn open(files: &[&str]) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    for file in files {
        let file = file.replace(".st", ".safetensors");
        let (name, contents) = file.split_once(' ').unwrap();
        let path = folder.path().join(name);
        if name.ends_with(".safetensors") && !name.starts_with('.') {
            let tensors = contents.split(' ').map(|name| (name, Dtype::U8, &[1][..]));
            save(&path, &Vec::from_iter(tensors));
        } else {
            fs::write(path, contents).unwrap();
        }
    }
    let shorten = |text: String| text.replace(".safetensors", ".st");
    let checkpoint = Checkpoint::open(&folder).map_err(|error| {
        assert_eq!(error.kind(), ErrorKind::Checkpoint, "{error}");
        shorten(error.to_string())
    })?;
    let tensors = checkpoint.tensors().iter();
    let places =
        tensors.map(|t| format!("{} {}", t.path().file_name().unwrap().display(), t.name()));
    Ok(shorten(Vec::from_iter(places).join(", ")))
}

#[track_caller]
fn loads(model: &[&str], others: &[&str]) {
    assert_eq!(open(&[model, others].concat()), Ok(model.join(", ")));
}

#[track_caller]
fn refuses(files: &[&str], words: &[&str]) {
    let message = open(files).unwrap_err();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

fn the_model_is_what_transformers_or_diffusers_would_load(_: &Rig) -> Outcome {
    let strays = [
        "._model.st junk",
        "._model.st.index.json junk",
        "adapter_model.st lora",
        "consolidated.st tok",
        "model.fp16.st a",
        "model.st.index.fp16.json junk",
        "config.json {\"eps\": Infinity}",
        "pytorch_model.bin junk",
    ];
    loads(&["model.st a"], &strays);
    loads(&["model.st a"], &[INDEX]);
    loads(&["model.st a"], &[INDEX, SHARDS[0], SHARDS[1]]);
    loads(
        &SHARDS,
        &[&strays[..], &[INDEX, "model-00001-of-00003.st a"]].concat(),
    );
    loads(&SHARDS, &[&INDEX.replace(" {\"w", " \u{feff}\r\n{\"w")]);
    loads(
        &["own.st a"],
        &[
            "model.st a",
            r#"config.json {"transformers_weights": "own.st"}"#,
        ],
    );

    let plain = "diffusion_pytorch_model.st a";
    loads(
        &[plain],
        &[
            "diffusion_pytorch_model.fp16.st a",
            "diffusion_pytorch_model.non_ema.st a",
        ],
    );
    loads(&SHARDS, &[plain, &format!("diffusion_pytorch_{INDEX}")]);
    Ok(())
}

fn other_folders_load_if_they_hold_one_model(_: &Rig) -> Outcome {
    loads(
        &["body.st a", "head.st b"],
        &["._body.st junk", "body.fp16.st a"],
    );
    loads(&["model.0.st a", "model.1.st b"], &[]);
    loads(&["adapter_model.st lora"], &[]);
    loads(&["model.fp16.st a"], &["adapter_model.st lora"]);
    loads(
        &SHARDS,
        &[
            "model.fp16-00001-of-00001.st a",
            "model-00001-of-00002.bf16.st a",
        ],
    );
    loads(&["m-0-of-2.st a", "m-1-of-2.st b"], &[]);
    for name in [
        "m.st.index.json",
        "model.st.index.fp16.json",
        "m.st.fp16.index.json",
    ] {
        let index = format!(r#"{name} {{"weight_map": {{"b": "y.st"}}}}"#);
        loads(&["y.st b"], &[&index, "x.st a"]);
    }
    Ok(())
}

fn an_ambiguous_folder_names_its_candidates(_: &Rig) -> Outcome {
    for files in [
        &["model.st a", "diffusion_pytorch_model.st b"][..],
        &["model.fp16.st a", "model.bf16.st b"],
        &["consolidated.st a", "other.st b"],
        &["new.st a", "old.st a"],
        &["adapter_model.st a", "new_embeddings.st b"],
        &["model.int8.st a", "optimizer.st b"],
        &["m.st a", "m.st.index.json {}"],
        &["m.st.index.json {}", "n.st.index.json {}"],
        &["adapter_model.st a", "pytorch_model.bin junk"],
        &[SHARDS[0], SHARDS[1], "other.st c"],
        &[SHARDS[0], SHARDS[1], "model-00001-of-00001.st c"],
    ] {
        refuses(
            files,
            &Vec::from_iter(files.iter().flat_map(|file| file.split(' ').next())),
        );
    }
    refuses(&["model_index.json {}", "all.st a"], &["pipeline"]);
    refuses(&["._model.st junk"], &["no .st file"]);
    Ok(())
}

fn a_part_of_a_model_is_never_loaded(_: &Rig) -> Outcome {
    refuses(&[SHARDS[0]], &["model-00002-of-00002.st is missing"]);
    refuses(&["m_1-of-2.st a"], &["m_2-of-2.st is missing"]);
    refuses(&["m-1-of-2.int8.st a"], &["m-2-of-2.int8.st is missing"]);
    refuses(&["m-1-of-99999999999999999999999.fp16.st a"], &["m-2-of-9"]);
    refuses(
        &[INDEX, SHARDS[0]],
        &["model-00002-of-00002.st\" is missing"],
    );
    refuses(
        &[INDEX, SHARDS[0], "model-00002-of-00002.st c"],
        &["\"b\" is not in its shard"],
    );
    for (text, why) in [
        (r#"{"weight_map": {}}"#, "no weight_map"),
        ("{}", "no weight_map"),
        (r#"{"weight_map": {"a": 1}}"#, "not a valid index"),
        (r#"{"weight_map": {"a": "../x.st"}}"#, "leaves its folder"),
        (r#"{"weight_map": {"a": "/x.st"}}"#, "leaves its folder"),
        ("version https://git-lfs", "Git LFS"),
    ] {
        refuses(&[&format!("model.st.index.json {text}"), SHARDS[0]], &[why]);
    }
    // What a shard has beyond the index is loaded, unless the index puts it elsewhere.
    let loaded = open(&[INDEX, "model-00001-of-00002.st a b c", SHARDS[1]]);
    assert_eq!(
        loaded?,
        [SHARDS[0], "model-00001-of-00002.st c", SHARDS[1]].join(", ")
    );
    Ok(())
}
