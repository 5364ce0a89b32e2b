//! A new user's program, which dev/scripts/build-packaged.sh builds outside the checkout.
#![forbid(unsafe_code)]

use std::env;
use std::error::Error;

use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, PinnedBuf, Stager, Stream};

const LEN: usize = 1 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let gpu = match env::args().nth(1).as_deref() {
        Some("--sim") => Sim::new().device(0)?,
        Some("--gpu") => Device::open(0)?,
        _ => return Err("give --sim or --gpu".into()),
    };
    let stream = Stream::new(&gpu)?;
    let dev = DeviceBuf::<usize>::zeroed(&gpu, LEN)?;

    let host = PinnedBuf::from_fn(&gpu, LEN, |i| i)?;
    let mut host = stream.upload(host, &dev)?.wait()?;
    host.fill(0);
    stream.scope(|s| s.download(&dev, &mut host))?;
    assert!(host.iter().copied().eq(0..LEN));

    let mut ordinary = vec![0; LEN];
    Stager::new(&gpu)?.download(&stream, &dev, &mut ordinary[..])?;
    assert!(ordinary[..] == host[..]);

    println!("round trip on {}: ok", gpu.info().name);
    Ok(())
}
