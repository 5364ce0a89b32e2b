//! Loads every tensor of a safetensors checkpoint into a device buffer of its own, and checks it.
//!
//! Its arguments are `[PATH] [--sim]`. The path is a file, an index or a model's folder. With none
//! it makes a file, and with `--sim` it needs no GPU.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["safetensors", "sim"] }
//! fastrand = "2"
//! tempfile = "3"
//! ```

use std::error::Error;
use std::io::{Read, Write};
use std::process::ExitCode;

use cuda_pinned::safetensors::{Checkpoint, Dtype, encode_header};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, Stager, Stream};
use tempfile::NamedTempFile;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    let gpu = &match std::env::args_os().any(|argument| argument == "--sim") {
        true => Sim::new().device(0)?,
        false => Device::open(0)?,
    };
    let checkpoint = match std::env::args_os().skip(1).find(|word| word != "--sim") {
        Some(path) => Checkpoint::open(path)?,
        None => Checkpoint::open(generate()?)?,
    };

    let (stager, stream) = (Stager::new(gpu)?, Stream::new(gpu)?);
    let (mut job, mut loaded) = (stager.uploads(&stream), Vec::new());
    for tensor in checkpoint.tensors() {
        let dev = DeviceBuf::<u8>::zeroed(gpu, tensor.bytes())?;
        job.tensor(tensor, dev.view());
        loaded.push((tensor, dev));
    }
    job.run()?;

    for (tensor, dev) in &loaded {
        let mut stored = Vec::with_capacity(tensor.bytes());
        tensor.reader().read_to_end(&mut stored)?;
        if stager.download_vec(&stream, dev)? != stored {
            return Err(format!("{:?} came back changed", tensor.name()).into());
        }
    }
    let bytes: usize = loaded.iter().map(|(_, dev)| dev.len()).sum();
    println!(
        "loaded and checked {} tensors, {bytes} bytes, on {}",
        loaded.len(),
        gpu.info().name
    );
    Ok(())
}

/// A model of 24 layers with random weights, in a temporary file.
fn generate() -> Result<NamedTempFile> {
    let shapes = [
        ("weight", vec![1024, 769]),
        ("bias", vec![1024]),
        ("scale", vec![3]),
    ];
    let (mut tensors, mut elements) = (Vec::new(), 0);
    for layer in 0..24 {
        for (name, shape) in &shapes {
            tensors.push((format!("layers.{layer}.{name}"), Dtype::BF16, shape.clone()));
            elements += shape.iter().product::<usize>();
        }
    }
    let (mut file, mut data) = (NamedTempFile::new()?, vec![0; 2 * elements]);
    fastrand::fill(&mut data);
    file.write_all(&encode_header(tensors, [])?)?;
    file.write_all(&data)?;
    Ok(file)
}
