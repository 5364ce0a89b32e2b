//! Start here: pinned memory goes to the GPU and comes back. With `--sim` it needs no GPU.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["sim"] }
//! ```

use cuda_pinned::{Device, DeviceBuf, PinnedBuf, Stream, sim::Sim};

fn main() -> cuda_pinned::Result<()> {
    let gpu = match std::env::args().any(|argument| argument == "--sim") {
        true => Sim::new().device(0)?,
        false => Device::open(0)?,
    };
    let stream = Stream::new(&gpu)?;
    let dev = DeviceBuf::<u32>::zeroed(&gpu, 1_000_000)?;
    let host = PinnedBuf::from_fn(&gpu, dev.len(), |index| index as u32)?;

    // This returns at once. The upload owns the buffer, so nothing can change it during the copy.
    let upload = stream.upload(host, &dev)?;
    let mut host = upload.wait()?;

    // A scope borrows the buffer instead, and waits for its copies before it returns.
    host.fill(0);
    stream.scope(|s| s.download(&dev, &mut host))?;

    assert!(host.iter().copied().eq(0..1_000_000));
    println!("{} values came back from {}", host.len(), gpu.info().name);
    Ok(())
}
