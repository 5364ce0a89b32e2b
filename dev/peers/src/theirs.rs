//! cudarc.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Seek, SeekFrom};
use std::mem;
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, PinnedHostSlice, result, sys};
use memmap2::Mmap;

use crate::{Down, DownNew, HEADER, PIECE, Peer, Scatter, Up, Ways};

pub struct Cudarc {
    stream: Arc<CudaStream>,
    device: CudaSlice<u8>,
    pinned: PinnedHostSlice<u8>,
}

fn alloc(stream: &CudaStream, bytes: usize) -> Result<PinnedHostSlice<u8>> {
    // No flags, since `alloc_pinned` gives write-combined memory, which the CPU reads very slowly.
    // SAFETY: the jobs write every byte before they read it.
    Ok(unsafe { stream.context().alloc_pinned_with_flags(bytes, 0) }?)
}

impl Cudarc {
    fn upload(&mut self, host: &[u8]) -> Result<()> {
        self.stream.memcpy_htod(host, &mut self.device)?;
        Ok(self.stream.synchronize()?)
    }
}

impl Peer for Cudarc {
    type Pinned = PinnedHostSlice<u8>;
    const ALLOC: &str = "alloc_pinned_with_flags";
    const RECYCLE: &str = "alloc_pinned_with_flags";
    const PINNED_UP: &str = "memcpy_htod";
    const PINNED_DOWN: &str = "memcpy_dtoh";

    fn new(bytes: usize) -> Result<Self> {
        let context = CudaContext::new(0)?;
        // SAFETY: every copy is waited for before its buffers are used again or dropped.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let (device, pinned) = (stream.alloc_zeros(bytes)?, alloc(&stream, bytes)?);
        stream.synchronize()?;
        Ok(Self {
            stream,
            device,
            pinned,
        })
    }

    fn about(&self) -> Result<String> {
        let lock = include_str!("../../../Cargo.lock").lines();
        let version = lock.skip_while(|&line| line != r#"name = "cudarc""#).nth(1);
        let version = version.and_then(|line| line.split('"').nth(1));
        Ok(version.unwrap_or("of an unknown version").to_owned())
    }

    fn alloc(&self, bytes: usize) -> Result<Self::Pinned> {
        alloc(&self.stream, bytes)
    }

    fn bytes(pinned: &mut Self::Pinned) -> Result<&mut [u8]> {
        Ok(pinned.as_mut_slice()?)
    }

    fn recycle(&self, bytes: usize) -> Result<()> {
        black_box(self.alloc(bytes)?);
        Ok(())
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        Self::bytes(&mut self.pinned)
    }

    fn pinned_up(&mut self) -> Result<()> {
        self.stream.memcpy_htod(&self.pinned, &mut self.device)?;
        Ok(self.stream.synchronize()?)
    }

    fn pinned_down(&mut self) -> Result<()> {
        self.stream.memcpy_dtoh(&self.device, &mut self.pinned)?;
        Ok(self.stream.synchronize()?)
    }

    fn up() -> Ways<Up<Self, [u8]>> {
        vec![
            ("memcpy_htod", Self::upload),
            ("through a kept pinned buffer", |this, host| {
                this.pinned()?.copy_from_slice(host);
                this.pinned_up()
            }),
        ]
    }

    fn down() -> Ways<Down<Self>> {
        vec![
            ("memcpy_dtoh", |this, host| {
                this.stream.memcpy_dtoh(&this.device, host)?;
                Ok(this.stream.synchronize()?)
            }),
            ("through a kept pinned buffer", |this, host| {
                this.pinned_down()?;
                host.copy_from_slice(this.pinned()?);
                Ok(())
            }),
        ]
    }

    fn down_new() -> Ways<DownNew<Self>> {
        vec![("clone_dtoh", |this| {
            let host = this.stream.clone_dtoh(&this.device)?;
            this.stream.synchronize()?;
            Ok(host)
        })]
    }

    fn file() -> Ways<Up<Self, File>> {
        vec![
            ("mmap, memcpy_htod", |this, file| {
                // SAFETY: the script wrote the file before it started this, and does not change it.
                this.upload(&unsafe { Mmap::map(file) }?[HEADER..])
            }),
            ("read into a kept pinned buffer", |this, mut file| {
                file.seek(SeekFrom::Start(HEADER as u64))?;
                file.read_exact(this.pinned()?)?;
                this.pinned_up()
            }),
        ]
    }

    fn pieces(&mut self, offsets: &[(usize, usize)]) -> Result<Ways<Scatter<Self>>> {
        let host = self.pinned.as_ptr()? as u64;
        let (device, _) = self.device.device_ptr(&self.stream);
        let address = |&(from, to): &(usize, usize)| (host + from as u64, device + to as u64);
        let (mut from, mut to): (Vec<_>, Vec<_>) = offsets.iter().map(address).unzip();
        let (offsets, mut sizes) = (offsets.to_vec(), vec![PIECE; offsets.len()]);

        let looped = move |this: &mut Self| {
            let (host, stream) = (this.pinned.as_slice()?, this.stream.cu_stream());
            let enqueued = offsets.iter().try_for_each(|&(from, to)| {
                let piece = &host[from..][..PIECE];
                // SAFETY: the piece lies in the device buffer, and both outlive the wait below.
                unsafe { result::memcpy_htod_async(device + to as u64, piece, stream) }
            });
            Ok(this.stream.synchronize().and(enqueued)?)
        };
        let batched = move |this: &mut Self| {
            // SAFETY: the lists are of one length, and their ranges are as in the loop. Zeros are
            // valid attributes once the order is set, which comes before they are read.
            let status = unsafe {
                let mut attributes = mem::MaybeUninit::<sys::CUmemcpyAttributes>::zeroed();
                let attributes = attributes.as_mut_ptr();
                (&raw mut (*attributes).srcAccessOrder)
                    .write(sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM);
                sys::cuMemcpyBatchAsync_v2(
                    to.as_mut_ptr(),
                    from.as_mut_ptr(),
                    sizes.as_mut_ptr(),
                    sizes.len(),
                    attributes,
                    &mut 0,
                    1,
                    this.stream.cu_stream(),
                )
            };
            Ok(this.stream.synchronize().and(status.result())?)
        };
        Ok(vec![
            ("a loop of memcpy_htod_async", Box::new(looped)),
            ("sys::cuMemcpyBatchAsync_v2", Box::new(batched)),
        ])
    }
}
