//! Times the example against candle's own loader on the safetensors file that it is given, and
//! checks every dtype. Each load is the earliest in a process of its own.

#[path = "load.rs"]
#[expect(dead_code)]
mod example;

use std::io::Read;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::{Device, Storage, Tensor};
use cuda_pinned::safetensors::{Checkpoint, Dtype, encode_header};

fn bytes_of(tensor: &Tensor) -> Result<Vec<u8>> {
    let (storage, _) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else {
        anyhow::bail!("it is not on the GPU")
    };
    macro_rules! download {
        ($($kind:ident)*) => {
            match &storage.slice {
                $(Slice::$kind(slice) => {
                    // SAFETY: the view has the slice's size, and any bytes are valid.
                    let bytes = unsafe { slice.transmute::<u8>(slice.num_bytes()) };
                    slice.stream().clone_dtoh(&bytes.context("it has that many")?)?
                })*
            }
        };
    }
    Ok(download!(U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0))
}

/// Loads `path` in one of the ways, checks every byte, and gives the GB/s.
fn measure(way: &str, path: &str) -> Result<f64> {
    let (device, began) = (Device::new_cuda(0)?, Instant::now());
    let loaded = match way {
        "ours" => example::load(&Checkpoint::open(path)?, &device)?,
        _ => {
            // SAFETY: nobody changes the file meanwhile. `VarBuilder` loads it in this way.
            let mapped = unsafe { candle_core::safetensors::MmapedSafetensors::new(path) }?;
            let load = |(name, _): (String, _)| Ok((name.clone(), mapped.load(&name, &device)?));
            mapped
                .tensors()
                .into_iter()
                .map(load)
                .collect::<Result<_>>()?
        }
    };
    device.synchronize()?;
    let (seconds, mut total) = (began.elapsed().as_secs_f64(), 0);
    let mut stored = Vec::new();
    for tensor in Checkpoint::open(path)?.tensors() {
        let got = &loaded[tensor.name()];
        stored.clear();
        total += tensor.reader().read_to_end(&mut stored)?;
        ensure!(got.dims() == tensor.shape() && got.dtype() == tensor.dtype().try_into()?);
        ensure!(bytes_of(got)? == stored, "{tensor:?} differs");
    }
    Ok(total as f64 / 1e9 / seconds)
}

fn check_every_dtype() -> Result<()> {
    use Dtype::*;
    let all = [
        U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8_E4M3, F6_E2M3, F6_E3M2, F4, F8_E8M0,
    ];
    let mut file = encode_header(all.map(|dtype| (dtype.to_string(), dtype, vec![3, 8])), [])?;
    file.extend(
        (0..all.iter().map(|dtype| 3 * dtype.bitsize()).sum()).map(|i: usize| (i % 251) as u8),
    );
    let path = std::env::temp_dir().join(format!("dtypes-{}.safetensors", std::process::id()));
    std::fs::write(&path, file)?;
    let checked = measure("ours", path.to_str().context("the path is not text")?);
    std::fs::remove_file(path)?;
    checked.map(|_| println!("all {} dtypes load", all.len()))
}

fn main() -> Result<()> {
    let path = std::env::args().nth(1).context("name a safetensors file")?;
    if let Some(way) = std::env::args().nth(2) {
        print!("{}", measure(&way, &path)?);
        return Ok(());
    }
    check_every_dtype()?;
    let run = |way: &str| -> Result<f64> {
        let output = Command::new(std::env::current_exe()?)
            .args([&path, way])
            .output()?;
        ensure!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?.parse()?)
    };
    let (ours, theirs) = (run("ours")?, run("candle")?);
    println!(
        "{ours:.1} GB/s, candle's loader {theirs:.1}; {:.2}x, target 4x",
        ours / theirs
    );
    Ok(())
}
