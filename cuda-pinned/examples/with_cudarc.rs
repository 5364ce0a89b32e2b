//! A program that uses cudarc, before and after one line of its upload is changed.
//!
//! This example needs a GPU. Build it with `--release`.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["cudarc-fallback"] }
//! cudarc = { version = "0.19", default-features = false, features = ["driver", "std"] }
//! fastrand = "2"
//! ```

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use cuda_pinned::{Device, Stager, Stream};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const LEN: usize = 128 << 20;
const RUNS: usize = 5;

/// The median speed of `upload` in GB/s, to the end of the copy. Every run's bytes are checked.
fn speed(
    stream: &Arc<CudaStream>,
    host: &[u32],
    upload: impl Fn(&mut CudaSlice<u32>) -> Result<()>,
) -> Result<f64> {
    let (mut dev, mut back) = (stream.alloc_zeros(LEN)?, vec![0; LEN]);
    let mut seconds = [0.0; RUNS];
    for took in &mut seconds {
        stream.memset_zeros(&mut dev)?;
        stream.synchronize()?;
        let start = Instant::now();
        upload(&mut dev)?;
        stream.synchronize()?;
        *took = start.elapsed().as_secs_f64();

        stream.memcpy_dtoh(&dev, &mut back)?;
        stream.synchronize()?;
        assert!(back == host, "other values came back");
    }
    seconds.sort_by(f64::total_cmp);
    Ok(size_of_val(host) as f64 / seconds[RUNS / 2] / 1e9)
}

fn main() -> Result<()> {
    if std::env::args_os().any(|argument| argument == "--sim") {
        return Err("this example needs a GPU: cudarc cannot run on the simulator".into());
    }
    // Asked before cudarc is, which panics without a driver.
    let gpu = Device::open(0).map_err(|why| format!("this example needs a GPU: {why}"))?;

    let stream = CudaContext::new(0)?.default_stream();
    let host = Vec::from_iter((0..LEN).map(|_| fastrand::u32(..)));

    // Once, as the program starts.
    let (stager, ours) = (Stager::new(&gpu)?, Stream::from_cudarc(&stream)?);

    let before = speed(&stream, &host, |dev| Ok(stream.memcpy_htod(&host, dev)?))?;
    let after = speed(&stream, &host, |dev| Ok(stager.upload(&ours, &host, dev)?))?;

    let (mebibytes, name) = (size_of_val(&host[..]) >> 20, gpu.info().name);
    println!("{mebibytes} MiB from a Vec to a CudaSlice on {name}, every byte checked");
    println!("stream.memcpy_htod(&host, dev)    {before:6.1} GB/s");
    println!(
        "stager.upload(&ours, &host, dev)  {after:6.1} GB/s  {:.1}x",
        after / before
    );
    Ok(())
}
