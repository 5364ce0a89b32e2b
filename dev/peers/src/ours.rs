//! This library, with its default settings.
#![forbid(unsafe_code)]

use std::fs::File;
use std::hint::black_box;

use anyhow::Result;
use cuda_pinned::gather::{Piece, Pieces, Plan};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, PinnedBuf, Pool, Stager, Stream};

use crate::{Down, DownNew, HEADER, PIECE, Peer, Scatter, Up, Ways};

pub struct Ours<const SIMULATED: bool> {
    stream: Stream,
    stager: Stager,
    pool: Pool,
    device: DeviceBuf<u8>,
    pinned: PinnedBuf<u8>,
}

impl<const SIMULATED: bool> Ours<SIMULATED> {
    fn scatter(&self, pieces: impl Pieces) -> Result<()> {
        let (hosts, devices) = ([&self.pinned], [&self.device]);
        Ok(self
            .stream
            .scope(|s| s.upload_pieces(hosts, devices, pieces))?)
    }
}

impl<const SIMULATED: bool> Peer for Ours<SIMULATED> {
    type Pinned = PinnedBuf<u8>;
    const ALLOC: &str = "alloc";
    const RECYCLE: &str = "Pool::alloc_dirty";
    const PINNED_UP: &str = "Scope::upload";
    const PINNED_DOWN: &str = "Scope::download";

    fn new(bytes: usize) -> Result<Self> {
        let gpu = if SIMULATED {
            Sim::new().device(0)?
        } else {
            Device::open(0)?
        };
        Ok(Self {
            stream: Stream::new(&gpu)?,
            stager: Stager::new(&gpu)?,
            pool: Pool::builder(&gpu).build()?,
            device: DeviceBuf::zeroed(&gpu, bytes)?,
            pinned: cuda_pinned::alloc(&gpu, bytes)?,
        })
    }

    fn about(&self) -> Result<String> {
        let info = self.stream.device().info();
        let (version, (major, minor)) = (env!("CARGO_PKG_VERSION"), info.driver_version);
        Ok(format!(
            "{version} on {}, driver for CUDA {major}.{minor}",
            info.name
        ))
    }

    fn alloc(&self, bytes: usize) -> Result<PinnedBuf<u8>> {
        Ok(cuda_pinned::alloc(self.stream.device(), bytes)?)
    }

    fn bytes(pinned: &mut PinnedBuf<u8>) -> Result<&mut [u8]> {
        Ok(pinned)
    }

    fn recycle(&self, bytes: usize) -> Result<()> {
        black_box(self.pool.alloc_dirty::<u8>(bytes)?);
        Ok(())
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        Ok(&mut self.pinned)
    }

    fn pinned_up(&mut self) -> Result<()> {
        Ok(self
            .stream
            .scope(|s| s.upload(&self.pinned, &self.device))?)
    }

    fn pinned_down(&mut self) -> Result<()> {
        Ok(self
            .stream
            .scope(|s| s.download(&self.device, &mut self.pinned))?)
    }

    fn up() -> Ways<Up<Self, [u8]>> {
        vec![("Stager::upload", |this, host| {
            this.stager.upload(&this.stream, host, &this.device)?;
            Ok(this.stream.synchronize()?)
        })]
    }

    fn down() -> Ways<Down<Self>> {
        vec![("Stager::download", |this, host| {
            Ok(this.stager.download(&this.stream, &this.device, host)?)
        })]
    }

    fn down_new() -> Ways<DownNew<Self>> {
        vec![("Stager::download_vec", |this| {
            Ok(this.stager.download_vec(&this.stream, &this.device)?)
        })]
    }

    fn file() -> Ways<Up<Self, File>> {
        vec![("UploadJob::file", |this, file| {
            let mut job = this.stager.uploads(&this.stream);
            job.file(file, HEADER as u64, &this.device).run()?;
            Ok(this.stream.synchronize()?)
        })]
    }

    fn pieces(&mut self, offsets: &[(usize, usize)]) -> Result<Ways<Scatter<Self>>> {
        let piece = |&(host, device)| Piece::new(PIECE).host(0, host).device(0, device);
        let pieces = Vec::from_iter(offsets.iter().map(piece));
        let plan = Plan::new(pieces.clone());
        Ok(vec![
            ("upload_pieces", Box::new(move |this| this.scatter(&pieces))),
            (
                "upload_pieces with a Plan",
                Box::new(move |this| this.scatter(&plan)),
            ),
        ])
    }
}
