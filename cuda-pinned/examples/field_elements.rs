//! Another crate's type, which implements none of bytemuck's traits: a `Vec` of arkworks field
//! elements is registered once, and goes to every GPU and back from a thread for each.
//!
//! With `--sim` it uses two simulated GPUs.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["sim"] }
//! ark-bn254 = { version = "0.6", default-features = false, features = ["scalar_field"] }
//! ```

use std::error::Error;
use std::sync::Arc;
use std::{env, iter, thread};

use ark_bn254::Fr;
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, PinnedBuf, Registered, Stream};

const LEN: usize = 1 << 16;

fn every_gpu() -> Result<Vec<Device>, Box<dyn Error>> {
    if env::args().any(|argument| argument == "--sim") {
        let sim = Sim::builder().devices(2).build();
        return Ok(vec![sim.device(0)?, sim.device(1)?]);
    }
    Ok((0..Device::count()?)
        .map(Device::open)
        .collect::<Result<_, _>>()?)
}

fn round_trip(
    gpu: &Device,
    powers: Arc<Registered<Vec<Fr>>>,
) -> cuda_pinned::Result<PinnedBuf<Fr>> {
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, powers.len())?);
    let back = PinnedBuf::from_fn(gpu, powers.len(), |_| Fr::default())?;
    let upload = stream.upload(powers, &dev)?;
    // SAFETY: the download follows an upload of valid elements, nothing else writes `dev`, and
    // after a failure `back` is dropped unread.
    let download = stream.download(unsafe { dev.assume_valid() }, back)?;
    upload.wait()?;
    Ok(download.wait()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let gpus = every_gpu()?;
    let seven = Fr::from(7);
    let powers = iter::successors(Some(seven), |power| Some(*power * seven));
    // One registration serves every GPU.
    let powers = Arc::new(cuda_pinned::register(
        &gpus[0],
        Vec::from_iter(powers.take(LEN)),
    )?);

    thread::scope(|threads| {
        let start = |gpu| {
            let powers = Arc::clone(&powers);
            (gpu, threads.spawn(move || round_trip(gpu, powers)))
        };
        for (gpu, trip) in Vec::from_iter(gpus.iter().map(start)) {
            let back = trip.join().map_err(|_| "a thread panicked")??;
            let (ordinal, name) = (gpu.ordinal(), gpu.info().name);
            if back[..] != powers[..] {
                return Err(format!("GPU {ordinal} gave other elements back").into());
            }
            println!("GPU {ordinal} ({name}): {LEN} field elements came back equal");
        }
        Ok(())
    })
}
