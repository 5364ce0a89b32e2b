//! Host and device memory for one side of a comparison of copies.

use std::mem;
use std::ops::DerefMut;

use anyhow::{Context as _, Result};
use cuda_pinned::{DeviceBuf, PinnedBuf, Stream, Transfer, Upload};
use cuda_pinned_rig::data;

use super::{Bare, BareBuffer, Context, Direction};

const SEED: u64 = 1;

/// Random bytes on the host and zeros on the device, to begin with. Each side has its own, so
/// that one side's copies cannot pass for the other's.
#[derive(Debug)]
pub struct Route<H> {
    pub host: H,
    pub dev: DeviceBuf<u8>,
}

impl<H: DerefMut<Target = [u8]>> Route<H> {
    fn new(cx: &Context, mut host: H) -> Result<Self> {
        data::fill(&mut host, SEED);
        let dev = DeviceBuf::zeroed(cx.device(), host.len())?;
        Ok(Self { host, dev })
    }

    /// Moves the bytes to the device and leaves zeros on the host, ready for downloads.
    pub fn reversed(mut self, stream: &Stream) -> Result<Self> {
        stream.scope(|s| s.upload(&self.host, &self.dev))?;
        self.host.fill(0);
        Ok(self)
    }

    /// Checks that downloads have brought every byte.
    pub fn check_host(&self) -> Result<()> {
        data::check(&self.host, SEED).context("the copied data is wrong")
    }

    /// Checks that uploads have brought every byte.
    pub fn check_device(&mut self, stream: &Stream) -> Result<()> {
        self.host.fill(0);
        stream.scope(|s| s.download(&self.dev, &mut self.host))?;
        self.check_host()
    }
}

impl Route<PinnedBuf<u8>> {
    pub fn ours(cx: &Context, bytes: usize) -> Result<Self> {
        Self::new(cx, cuda_pinned::alloc(cx.device(), bytes)?)
    }

    /// Starts an owned upload, which has the host buffer until [`finish`](Self::finish).
    pub fn upload(&mut self, stream: &Stream) -> Result<Upload<PinnedBuf<u8>>> {
        Ok(stream.upload(mem::take(&mut self.host), &self.dev)?)
    }

    /// The same for a download.
    pub fn download(&mut self, stream: &Stream) -> Result<Transfer<PinnedBuf<u8>>> {
        Ok(stream.download(&self.dev, mem::take(&mut self.host))?)
    }

    pub fn finish<A>(&mut self, transfer: Transfer<PinnedBuf<u8>, A>) -> Result<()> {
        self.host = transfer.wait()?;
        Ok(())
    }
}

impl<'a> Route<BareBuffer<'a>> {
    pub fn bare(cx: &Context, bare: &'a Bare, bytes: usize) -> Result<Self> {
        Self::new(cx, bare.host_alloc(bytes)?)
    }

    /// One `cudaMemcpyAsync`.
    ///
    /// # Safety
    /// The route is left alone until the stream has passed, or has failed.
    #[inline]
    pub unsafe fn start(&mut self, bare: &Bare, stream: &Stream, way: Direction) -> Result<()> {
        let address = self.dev.device_address();
        // SAFETY: the two sides have one size, and the rest is the caller's promise.
        unsafe {
            match way {
                Direction::Up => bare.upload(stream, &self.host, address),
                Direction::Down => bare.download(stream, address, &mut self.host),
            }
        }
    }

    /// `cudaMemcpyAsync`, then `cudaStreamSynchronize`.
    #[inline]
    pub fn copy(&mut self, bare: &Bare, stream: &Stream, way: Direction) -> Result<()> {
        // SAFETY: the next line waits for the stream.
        unsafe { self.start(bare, stream, way) }?;
        bare.synchronize(stream)
    }
}
