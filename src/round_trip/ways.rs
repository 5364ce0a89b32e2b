//! The ways in which a chunk goes to the device and back.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cuda_pinned::{Device, DeviceBuf, DeviceView, PinnedBuf, Stager, Stream};
use cuda_pinned_rig::data;

/// What does the copying. Each call returns when the bytes have arrived.
trait Carrier {
    fn upload(&self, stream: &Stream, from: &[u8], to: &DeviceView<u8>) -> Result<()>;
    fn download(&self, stream: &Stream, from: &DeviceView<u8>, to: &mut [u8]) -> Result<()>;
}

/// One CUDA copy, straight from or to the memory as it is.
struct Direct;

impl Carrier for Direct {
    fn upload(&self, stream: &Stream, from: &[u8], to: &DeviceView<u8>) -> Result<()> {
        Ok(stream.scope(|s| s.upload(from, to))?)
    }

    fn download(&self, stream: &Stream, from: &DeviceView<u8>, to: &mut [u8]) -> Result<()> {
        Ok(stream.scope(|s| s.download(from, to))?)
    }
}

impl Carrier for Stager {
    fn upload(&self, stream: &Stream, from: &[u8], to: &DeviceView<u8>) -> Result<()> {
        Stager::upload(self, stream, from, to)?;
        Ok(stream.synchronize()?)
    }

    fn download(&self, stream: &Stream, from: &DeviceView<u8>, to: &mut [u8]) -> Result<()> {
        Ok(Stager::download(self, stream, from, to)?)
    }
}

struct Way {
    name: &'static str,
    host: Box<dyn DerefMut<Target = [u8]>>,
    carrier: Box<dyn Carrier>,
    /// The time spent going up and down.
    times: [Duration; 2],
}

impl Way {
    fn new(
        name: &'static str,
        host: impl DerefMut<Target = [u8]> + 'static,
        carrier: impl Carrier + 'static,
    ) -> Self {
        Self {
            name,
            host: Box::new(host),
            carrier: Box::new(carrier),
            times: Default::default(),
        }
    }

    /// Both destinations hold `poison` first, so a byte that is not copied cannot pass.
    fn send(
        &mut self,
        stream: &Stream,
        dev: &DeviceView<u8>,
        chunk: &[u8],
        poison: &[u8],
    ) -> Result<()> {
        let host = &mut self.host[..chunk.len()];
        host.copy_from_slice(chunk);
        Direct.upload(stream, poison, dev)?;
        let start = Instant::now();
        self.carrier.upload(stream, host, dev)?;
        self.times[0] += start.elapsed();

        host.copy_from_slice(poison);
        let start = Instant::now();
        self.carrier.download(stream, dev, host)?;
        self.times[1] += start.elapsed();
        data::compare(host, chunk).context("the data came back changed")
    }
}

pub struct Ways {
    stream: Stream,
    dev: DeviceBuf<u8>,
    poison: PinnedBuf<u8>,
    ways: Vec<Way>,
}

impl Ways {
    /// Gets the memory for chunks of up to `bytes`.
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        let ways = vec![
            Way::new("pinned", cuda_pinned::alloc::<u8>(device, bytes)?, Direct),
            Way::new("pageable", vec![0u8; bytes], Direct),
            Way::new("staged", vec![0u8; bytes], Stager::new(device)?),
        ];
        Ok(Self {
            stream: Stream::new(device)?,
            dev: DeviceBuf::zeroed(device, bytes)?,
            poison: cuda_pinned::alloc(device, bytes)?,
            ways,
        })
    }

    /// Sends `chunk` uncounted, since the driver sets itself up in a first copy.
    pub fn warm_up(&mut self, chunk: &[u8]) -> Result<()> {
        self.send(chunk)?;
        for way in &mut self.ways {
            way.times = Default::default();
        }
        Ok(())
    }

    /// Sends `chunk` there and back in each way, and checks it.
    pub fn send(&mut self, chunk: &[u8]) -> Result<()> {
        let dev = self.dev.slice(..chunk.len())?;
        let poison = &mut self.poison[..chunk.len()];
        invert(chunk, poison);
        self.ways.iter_mut().try_for_each(|way| {
            way.send(&self.stream, &dev, chunk, poison)
                .with_context(|| format!("the {} round trip failed", way.name))
        })
    }

    /// Each way's name, and its time going up and down.
    pub fn times(&self) -> impl Iterator<Item = (&'static str, [Duration; 2])> {
        self.ways.iter().map(|way| (way.name, way.times))
    }
}

/// Works on wide words, which keeps a debug build quick.
fn invert(from: &[u8], to: &mut [u8]) {
    let ((words, tail), (to_words, to_tail)) = (from.as_chunks(), to.as_chunks_mut());
    for (word, to) in words.iter().zip(to_words) {
        *to = (!u128::from_ne_bytes(*word)).to_ne_bytes();
    }
    for (byte, to) in tail.iter().zip(to_tail) {
        *to = !byte;
    }
}

#[cfg(test)]
mod tests {
    use cuda_pinned::sim::Sim;

    use super::*;

    /// Leaves out the last byte in one direction.
    struct Lossy {
        up: bool,
    }

    impl Carrier for Lossy {
        fn upload(&self, stream: &Stream, from: &[u8], to: &DeviceView<u8>) -> Result<()> {
            let end = from.len() - usize::from(self.up);
            Direct.upload(stream, &from[..end], &to.slice(..end)?)
        }

        fn download(&self, stream: &Stream, from: &DeviceView<u8>, to: &mut [u8]) -> Result<()> {
            let end = to.len() - usize::from(!self.up);
            Direct.download(stream, &from.slice(..end)?, &mut to[..end])
        }
    }

    #[test]
    fn a_byte_that_is_not_copied_is_found_although_earlier_ways_left_it_right() -> Result<()> {
        let device = Sim::new().device(0)?;
        for (up, bytes) in [(true, 32), (true, 33), (false, 32), (false, 33)] {
            let mut ways = Ways::new(&device, bytes)?;
            ways.ways
                .push(Way::new("lossy", vec![0u8; bytes], Lossy { up }));
            let error = format!("{:#}", ways.send(&vec![0; bytes]).unwrap_err());
            assert!(error.contains("lossy"), "{error}");
            assert!(error.contains(&format!("byte {}", bytes - 1)), "{error}");
        }
        Ok(())
    }
}
