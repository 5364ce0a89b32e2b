//! Loads every tensor of a safetensors file into a device buffer of its own, and checks it.
//!
//! Its arguments are `[FILE] [--sim]`. With no file it makes one, and with `--sim` it needs no GPU.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["sim"] }
//! fastrand = "2"
//! memmap2 = "0.9"
//! safetensors = "0.8"
//! tempfile = "3"
//! ```

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, Stager, Stream};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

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
    let file = match std::env::args_os().skip(1).find(|word| word != "--sim") {
        Some(path) => {
            File::open(&path).map_err(|error| format!("cannot open {path:?}: {error}"))?
        }
        None => generate()?,
    };
    // SAFETY: nobody changes the file meanwhile. The mapping serves the header and the check.
    let map = unsafe { memmap2::Mmap::map(&file) }?;
    let (header_bytes, header) = SafeTensors::read_metadata(&map)?;
    let data_start = size_of::<u64>() + header_bytes;

    let mut tensors = Vec::new();
    for (name, info) in header.tensors() {
        let range = data_start + info.data_offsets.0..data_start + info.data_offsets.1;
        tensors.push((name, DeviceBuf::<u8>::zeroed(gpu, range.len())?, range));
    }
    tensors.sort_by_key(|(_, _, range)| range.start);

    let (stager, stream) = (Stager::new(gpu)?, Stream::new(gpu)?);
    let mut job = stager.uploads(&stream);
    for (_, dev, range) in &tensors {
        job.file(&file, range.start as u64, dev);
    }
    job.run()?;

    for (name, dev, range) in &tensors {
        let back = stager.download_vec(&stream, dev)?;
        if back != map[range.clone()] {
            return Err(format!("{name:?} came back changed").into());
        }
    }
    let bytes: usize = tensors.iter().map(|(_, dev, _)| dev.len()).sum();
    println!(
        "loaded and checked {} tensors, {bytes} bytes, on {}",
        tensors.len(),
        gpu.info().name
    );
    Ok(())
}

/// A model of 24 layers with random weights, in a temporary file.
fn generate() -> Result<File> {
    let shapes = [
        ("weight", vec![1024, 769]),
        ("bias", vec![1024]),
        ("scale", vec![3]),
    ];
    let mut weights = Vec::new();
    for layer in 0..24 {
        for (name, shape) in &shapes {
            let mut bytes = vec![0; 2 * shape.iter().product::<usize>()];
            fastrand::fill(&mut bytes);
            weights.push((format!("layers.{layer}.{name}"), shape.clone(), bytes));
        }
    }
    let mut views = Vec::new();
    for (name, shape, bytes) in &weights {
        views.push((name, TensorView::new(Dtype::BF16, shape.clone(), bytes)?));
    }
    let mut file = tempfile::tempfile()?;
    file.write_all(&safetensors::serialize(views, None)?)?;
    Ok(file)
}
