//! Headers and indexes from strangers.

use std::fs::{self, File};

use cuda_pinned::ErrorKind;
use cuda_pinned::safetensors::{Checkpoint, Dtype};
use cuda_pinned_rig::Rig;
use safetensors::SafeTensors;

use super::{on_host, save};
use crate::harness::Outcome;

cases![
    sim(a_damaged_file_is_named_with_the_cause),
    sim(a_mutated_header_is_judged_as_the_crate_judges_it),
    sim(a_mutated_index_gives_the_model_or_an_error),
];

const MODEL: [(&str, Dtype, &[usize]); 3] = [
    ("a", Dtype::F32, &[2, 3]),
    ("b", Dtype::F4, &[4]),
    ("c", Dtype::U8, &[0, 9]),
];

fn a_damaged_file_is_named_with_the_cause(_: &Rig) -> Outcome {
    let folder = tempfile::tempdir()?;
    let (path, index) = (folder.path().join("bad"), folder.path().join("bad.json"));
    save(&path, &MODEL);
    let good = fs::read(&path)?;
    let expect = |path, cause: &str| {
        let error = Checkpoint::open(path).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Checkpoint, "{message}");
        assert!(
            message.contains("bad") && message.contains(cause),
            "{message}"
        );
    };
    for (bytes, cause) in [
        (&good[..good.len() - 1], "truncated"),
        (&good[..20], "truncated"),
        (b"", "truncated"),
        (&[&good[..], b"??"].concat(), "2 bytes after"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (&100_000_001u64.to_le_bytes(), "limit of 100000000"),
        (b"\x02\0\0\0\0\0\0\0[]", "header is not valid"),
    ] {
        fs::write(&path, bytes)?;
        expect(&path, cause);
    }
    File::create(&index)?.set_len(100_000_001)?;
    expect(&index, "limit of 100000000");
    fs::write(&index, b"\xff\xfe{\0}\0")?;
    expect(&index, "not UTF-8");
    let absent = Checkpoint::open(folder.path().join("absent")).unwrap_err();
    assert_eq!(
        absent.io().ok_or("no cause")?.kind(),
        std::io::ErrorKind::NotFound
    );
    Ok(())
}

fn mutate(rng: &mut fastrand::Rng, text: &[u8]) -> Vec<u8> {
    let words = [
        "0",
        "4",
        "8",
        "-1",
        "18446744073709551615",
        ",",
        "[",
        "]",
        "\"",
        " ",
        "F6_E2M3",
        "..",
    ];
    let mut text = text.to_vec();
    for _ in 0..rng.usize(1..3) {
        let at = rng.usize(..text.len());
        text.splice(
            at..at + rng.usize(..2),
            words[rng.usize(..words.len())].bytes(),
        );
    }
    text
}

fn a_mutated_header_is_judged_as_the_crate_judges_it(_: &Rig) -> Outcome {
    let (file, mut rng) = (tempfile::NamedTempFile::new()?, fastrand::Rng::with_seed(2));
    save(file.path(), &MODEL);
    let (good, mut accepted) = (fs::read(&file)?, 0);
    let (json, data) = good[8..].split_at(SafeTensors::read_metadata(&good)?.0);
    for _ in 0..2000 {
        let json = mutate(&mut rng, json);
        let bytes = [&(json.len() as u64).to_le_bytes(), &json[..], data].concat();
        fs::write(&file, &bytes)?;
        let (ours, theirs) = (Checkpoint::open(&file), SafeTensors::deserialize(&bytes));
        assert_eq!(ours.is_ok(), theirs.is_ok(), "{}", json.escape_ascii());
        let (Ok(ours), Ok(theirs)) = (ours, theirs) else {
            continue;
        };
        accepted += 1;
        assert_eq!(ours.tensors().len(), theirs.len());
        for tensor in ours.tensors() {
            assert_eq!(on_host(tensor)?, theirs.tensor(tensor.name())?.data());
        }
    }
    assert!(accepted > 20, "only {accepted} were valid");
    Ok(())
}

fn a_mutated_index_gives_the_model_or_an_error(_: &Rig) -> Outcome {
    let (folder, mut rng) = (tempfile::tempdir()?, fastrand::Rng::with_seed(3));
    save(&folder.path().join("x"), &MODEL[..1]);
    save(&folder.path().join("y"), &MODEL[1..]);
    let (index, mut accepted) = (folder.path().join("index.json"), 0);
    let good = br#"{"metadata": {"size": 26}, "weight_map": {"a": "x", "b": "y", "c": "y"}}"#;
    for _ in 0..1000 {
        fs::write(&index, mutate(&mut rng, good))?;
        match Checkpoint::open(&index) {
            Ok(checkpoint) => {
                assert_eq!(checkpoint.tensors().len(), MODEL.len());
                accepted += 1;
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::Checkpoint, "{error}"),
        }
    }
    assert!(accepted > 20, "only {accepted} were valid");
    Ok(())
}
