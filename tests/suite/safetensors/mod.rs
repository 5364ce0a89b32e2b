//! Checkpoints, held against the format's own crate.

pub mod damage;
pub mod folders;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use cuda_pinned::safetensors::{Checkpoint, Dtype, Tensor, encode_header};
use cuda_pinned::{DeviceBuf, ErrorKind, Stager, Stream};
use cuda_pinned_rig::{Rig, data};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::fixture::kind;
use crate::harness::Outcome;

cases![
    both(every_tensor_loads_in_one_job),
    both(random_slices_match_a_model),
    sim(a_slice_that_cannot_be_read_is_refused),
    both(an_error_names_its_tensor),
    sim(a_header_is_the_same_each_time_and_the_crate_reads_it),
];

/// Has the format's crate write tensors of random bytes, and gives each one's bytes.
fn save(path: &Path, tensors: &[(&str, Dtype, &[usize])]) -> Vec<Vec<u8>> {
    let bytes = |(seed, (_, dtype, shape)): (u64, &(_, Dtype, &[usize]))| {
        data::random(shape.iter().product::<usize>() * dtype.bitsize() / 8, seed)
    };
    let all = Vec::from_iter((1..).zip(tensors).map(bytes));
    let views = tensors
        .iter()
        .zip(&all)
        .map(|(&(name, dtype, shape), bytes)| {
            (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
        });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    all
}

fn on_host(tensor: &Tensor) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    tensor.reader().read_to_end(&mut bytes).map(|_| bytes)
}

/// Uploads `tensors` as one job, and requires each to arrive as its bytes, and to read as them.
fn expect_loaded(rig: &Rig, tensors: &[(Tensor, Vec<u8>)]) -> Outcome {
    let gpu = rig.device();
    let (stager, stream) = (
        Stager::builder(gpu).pinned_bytes(4 << 20).build()?,
        Stream::new(gpu)?,
    );
    let dev = DeviceBuf::<u8>::zeroed(gpu, tensors.iter().map(|one| one.1.len()).sum())?;
    let (mut job, mut expected) = (stager.uploads(&stream), Vec::new());
    for (tensor, bytes) in tensors {
        job.tensor(
            tensor,
            dev.slice(expected.len()..expected.len() + tensor.bytes())?,
        );
        expected.extend(bytes);
        data::compare(&on_host(tensor)?, bytes).map_err(|error| format!("{tensor:?}: {error}"))?;
    }
    job.run()?;
    Ok(data::compare(
        &stager.download_vec(&stream, &dev)?,
        &expected,
    )?)
}

fn every_tensor_loads_in_one_job(rig: &Rig) -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    let model: [(_, _, &[usize]); 5] = [
        ("large", Dtype::BF16, &[1500, 1001]),
        ("scalar", Dtype::F64, &[]),
        ("empty", Dtype::F32, &[0, 3]),
        ("four \"bits\"\n", Dtype::F4, &[3, 2]),
        ("flags", Dtype::BOOL, &[7]),
    ];
    let saved = save(file.path(), &model);
    let (checkpoint, mut tensors) = (Checkpoint::open(&file)?, Vec::new());
    for ((name, dtype, shape), bytes) in model.into_iter().zip(saved) {
        let tensor = checkpoint.tensor(name)?;
        assert_eq!(
            (tensor.dtype(), tensor.shape(), tensor.path()),
            (dtype, shape, file.path())
        );
        tensors.push((tensor.clone(), bytes));
    }
    let in_file = SafeTensors::read_metadata(&fs::read(&file)?)?
        .1
        .offset_keys();
    assert!(checkpoint.tensors().iter().map(Tensor::name).eq(&in_file));
    assert_eq!(kind(checkpoint.tensor("absent")), ErrorKind::Checkpoint);
    drop(checkpoint);
    expect_loaded(rig, &tensors)
}

fn random_slices_match_a_model(rig: &Rig) -> Outcome {
    let (file, mut rng) = (tempfile::NamedTempFile::new()?, fastrand::Rng::with_seed(1));
    let model: [(_, _, &[usize]); 3] = [
        ("a", Dtype::U8, &[29]),
        ("b", Dtype::F32, &[13, 17]),
        ("c", Dtype::BF16, &[3, 1, 5, 7]),
    ];
    let (saved, mut parts) = (save(file.path(), &model), Vec::new());
    let checkpoint = Checkpoint::open(&file)?;
    for turn in 0..600 {
        let (mut part, mut bytes) = (
            checkpoint.tensor(model[turn % 3].0)?.clone(),
            saved[turn % 3].clone(),
        );
        for depth in 0..3 {
            let (dim, shape) = (rng.usize(..part.shape().len()), part.shape());
            let start = rng.usize(..shape[dim].max(1));
            let end = rng.usize(start..=shape[dim]);
            let step = shape[dim + 1..].iter().product::<usize>() * part.dtype().bitsize() / 8;
            let rows = bytes.chunks((shape[dim] * step).max(1));
            bytes = rows
                .flat_map(|row| &row[start * step..end * step])
                .copied()
                .collect();
            part = match part.slice(dim, start..end) {
                Err(error) if depth > 0 && shape.len() > 2 => {
                    assert_eq!(error.kind(), ErrorKind::NotContiguous);
                    break;
                }
                sliced => sliced?,
            };
            assert_eq!(part.shape()[dim], end - start);
            parts.push((part.clone(), bytes.clone()));
        }
    }
    expect_loaded(rig, &parts)
}

fn a_slice_that_cannot_be_read_is_refused(_: &Rig) -> Outcome {
    let file = tempfile::NamedTempFile::new()?;
    let saved = save(file.path(), &[("four", Dtype::F4, &[2, 6])]);
    let checkpoint = Checkpoint::open(&file)?;
    let four = checkpoint.tensor("four")?;
    assert_eq!(on_host(&four.slice(1, 2..4)?)?, [saved[0][1], saved[0][4]]);
    assert_eq!(kind(four.slice(1, 1..3)), ErrorKind::Misaligned);
    assert_eq!(kind(four.slice(1, ..3)), ErrorKind::Misaligned);
    assert_eq!(kind(four.slice(2, ..)), ErrorKind::OutOfBounds);
    let error = four.slice(0, 1..3).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfBounds);
    assert!(error.to_string().contains("\"four\""), "{error}");
    Ok(())
}

fn an_error_names_its_tensor(rig: &Rig) -> Outcome {
    let (gpu, file) = (rig.device(), tempfile::NamedTempFile::new()?);
    save(
        file.path(),
        &[("a", Dtype::U8, &[8]), ("b", Dtype::U8, &[8])],
    );
    let (checkpoint, dev) = (Checkpoint::open(&file)?, DeviceBuf::<u32>::zeroed(gpu, 2)?);
    let (stager, stream) = (Stager::new(gpu)?, Stream::new(gpu)?);
    let [a, b] = checkpoint.tensors() else {
        return Err("two were saved".into());
    };
    let mut job = stager.uploads(&stream);
    let short = job
        .tensor(a, &dev)
        .tensor(b, dev.slice(..1)?)
        .run()
        .unwrap_err();
    assert_eq!(
        short.to_string(),
        "tensor \"b\": it has 8 bytes, and its destination 4"
    );

    File::options()
        .write(true)
        .open(&file)?
        .set_len(file.as_file().metadata()?.len() - 3)?;
    let cut = job.tensor(a, &dev).tensor(b, &dev).run().unwrap_err();
    assert!(
        cut.to_string()
            .starts_with("tensor \"b\", after 5 of its 8"),
        "{cut}"
    );
    assert!(on_host(b).unwrap_err().to_string().contains("within \"b\""));
    Ok(())
}

fn a_header_is_the_same_each_time_and_the_crate_reads_it(_: &Rig) -> Outcome {
    let tensors = [("w", Dtype::F32, vec![2]), ("b", Dtype::U8, vec![3])];
    let text = ["a", "b", "c", "d", "e", "f"].map(|key| (key, "\"text\"\n"));
    let header = encode_header(tensors.clone(), text)?;
    assert_eq!(header, encode_header(tensors, text.into_iter().rev())?);
    let file = [header, (0..11).collect()].concat();
    assert_eq!(
        SafeTensors::deserialize(&file)?.tensor("b")?.data(),
        [8, 9, 10]
    );
    let (_, read) = SafeTensors::read_metadata(&file)?;
    assert_eq!(
        read.metadata().as_ref().ok_or("no metadata")?["f"],
        text[0].1
    );

    let one = |name, dtype, shape| {
        kind(encode_header(
            [("w", Dtype::U8, vec![]), (name, dtype, shape)],
            [],
        ))
    };
    assert_eq!(one("w", Dtype::U8, vec![]), ErrorKind::Checkpoint);
    assert_eq!(
        one("__metadata__", Dtype::U8, vec![]),
        ErrorKind::Checkpoint
    );
    assert_eq!(one("x", Dtype::F4, vec![3]), ErrorKind::Checkpoint);
    assert_eq!(
        one("x", Dtype::F32, vec![usize::MAX]),
        ErrorKind::Checkpoint
    );
    Ok(())
}
