//! The packed transfers.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Pod;

use super::kernels::{Cursor, Kernels};
use super::launch::Blocks;
use super::part::Cut;
use super::{Format, Packed, PackedSource};
use crate::error::{Failed, Result};
use crate::pool::Pool;
use crate::runtime::Direction;
use crate::transfer::sealed::Token;
use crate::transfer::{DeviceDestination, DeviceSource, Stream, Transfer, Upload};

impl Stream {
    /// Starts packing `source` into memory from `pool`. See [`packed`](crate::packed) for an
    /// example.
    ///
    /// It takes [`Packed::room_for`] its bytes at once, and returns what it did not need when the
    /// transfer gives its result. If the GPU faults, the error comes with an empty [`Packed`].
    ///
    /// Device addresses that are not multiples of 16 are slower. A device allows 32768 downloads
    /// that have not given their results, and then fails with `OutOfMemory`. A download of several
    /// launches (each takes up to 4096 blocks) keeps its place for good if a launch fails.
    ///
    /// # Errors
    /// As [`Pool::alloc`], [`load_kernels`](super::load_kernels) and [`download`](Self::download).
    /// [`TooLarge`](crate::ErrorKind::TooLarge) beyond 256 GiB.
    pub fn download_packed<T: Pod>(
        &self,
        source: impl DeviceSource<T>,
        format: Format,
        pool: &Pool,
    ) -> Result<Transfer<Packed>> {
        let blocks = Blocks::whole::<T>(source.elements(Token(())))?;
        self.pack(source, blocks, format, pool)
    }

    /// As [`download_packed`](Self::download_packed), for some blocks of `cache`, in the order of
    /// `indices`. Block `i` is the `block_len` elements from `i * block_len`.
    ///
    /// # Errors
    /// As [`download_packed`](Self::download_packed).
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if a block does not lie within `cache`, and
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if blocks are under 16 bytes.
    pub fn download_packed_blocks<T: Pod>(
        &self,
        cache: impl DeviceSource<T>,
        block_len: usize,
        indices: &[usize],
        format: Format,
        pool: &Pool,
    ) -> Result<Transfer<Packed>> {
        let blocks = Blocks::within::<T>(cache.elements(Token(())), block_len, indices)?;
        self.pack(cache, blocks, format, pool)
    }

    /// Starts unpacking `packed` into `destination`, which has as many bytes as were packed. It
    /// takes `packed` until that has ended.
    ///
    /// # Errors
    /// As [`upload`](Self::upload) and [`load_kernels`](super::load_kernels). `packed` comes back.
    pub fn upload_packed<T: Pod, B: PackedSource>(
        &self,
        packed: B,
        destination: impl DeviceDestination<T>,
    ) -> Result<Upload<B>, Failed<B>> {
        let blocks = Blocks::whole::<T>(destination.elements(Token(())));
        self.unpack(packed, destination, blocks)
    }

    /// As [`upload_packed`](Self::upload_packed), into some blocks of `cache`, in the order of
    /// `indices`. They need not be the blocks that were packed, or of their length.
    ///
    /// # Errors
    /// As [`upload_packed`](Self::upload_packed), and for the blocks as
    /// [`download_packed_blocks`](Self::download_packed_blocks).
    /// [`Overlap`](crate::ErrorKind::Overlap) if an index comes twice.
    pub fn upload_packed_blocks<T: Pod, B: PackedSource>(
        &self,
        packed: B,
        cache: impl DeviceDestination<T>,
        block_len: usize,
        indices: &[usize],
    ) -> Result<Upload<B>, Failed<B>> {
        let blocks = Blocks::within::<T>(cache.elements(Token(())), block_len, indices);
        self.unpack(packed, cache, blocks)
    }

    /// `blocks` were checked against `view`.
    fn pack<T>(
        &self,
        view: impl DeviceSource<T>,
        blocks: Blocks<'_>,
        format: Format,
        pool: &Pool,
    ) -> Result<Transfer<Packed>> {
        let bytes = blocks.bytes;
        let take = || {
            self.device()
                .with_reclaiming(|| Cursor::take(self.device()))
        };
        let cursor = (bytes > 0).then(take).transpose()?;
        let kernels = Kernels::of(self.device())?;
        let cut = Cut::new(bytes, kernels.part_bytes.load(Relaxed));
        let (cut, parts) = cut.take(kernels.expected_share(format), pool)?;
        let packed = Packed {
            cursor,
            parts,
            cut,
            format,
        };
        Ok(Transfer::start(self, packed, |submission, packed| {
            let exposed = |buffer: &mut [u8]| buffer.as_mut_ptr().expose_provenance();
            let parts = packed.parts.iter_mut();
            let hosts = parts.map(|part| [exposed(&mut part.main), exposed(&mut part.spare)]);
            let (hosts, mut cut_short) = (Vec::from_iter(hosts), false);
            // SAFETY: the transfer owns `packed` until the work ends, and shows none of it.
            let launched = unsafe {
                let packed = (&*packed, &hosts[..]);
                blocks.launch(submission, Direction::Down, view, packed, &mut cut_short)
            };
            if let Some(cursor) = packed.cursor.as_mut().filter(|_| cut_short) {
                cursor.retire();
            }
            launched
        })?)
    }

    /// `blocks` were checked against `view`.
    fn unpack<T, B: PackedSource>(
        &self,
        packed: B,
        view: impl DeviceDestination<T>,
        blocks: Result<Blocks<'_>>,
    ) -> Result<Upload<B>, Failed<B>> {
        Transfer::start(self, packed, |submission, packed| {
            let (blocks, packed): (_, &Packed) = (blocks?, (*packed).borrow());
            blocks.require_destination_for(packed)?;
            let exposed = |buffer: &[u8]| buffer.as_ptr().expose_provenance();
            let parts = packed.parts.iter();
            let hosts = parts.map(|part| [exposed(&part.main), exposed(&part.spare)]);
            let packed = (packed, &Vec::from_iter(hosts)[..]);
            // SAFETY: the lengths are equal. The transfer owns `packed`, which nothing writes.
            unsafe { blocks.launch(submission, Direction::Up, view, packed, &mut false) }
        })
    }
}

#[test]
fn a_finished_download_gives_up_its_cursor_without_a_thread() -> Result<()> {
    use crate::sim::{Failure, Sim};
    let sim = Sim::new();
    let gpu = sim.device(0)?;
    let (stream, dev) = (
        Stream::new(&gpu)?,
        crate::DeviceBuf::<u8>::zeroed(&gpu, 16)?,
    );
    let pool = Pool::builder(&gpu).limit(1 << 20).build()?;
    let download = || stream.download_packed(&dev, Format::Bf16, &pool);
    sim.inject(Failure::of("pthread_create").for_good());
    let (hold, dropped) = (sim.hold(&stream)?, download()?);
    let _others = Vec::from_iter(std::iter::from_fn(|| Cursor::take(&gpu).ok()));
    drop(dropped);
    assert_eq!(
        download().unwrap_err().kind(),
        crate::ErrorKind::OutOfMemory
    );
    hold.release();
    stream.synchronize()?;
    assert_eq!(download()?.wait()?.unpacked_bytes(), 16);
    Ok(())
}
