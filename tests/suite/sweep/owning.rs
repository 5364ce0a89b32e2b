//! Operations whose memory the library owns while the GPU has it, so that none may abort.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use cuda_pinned::dlpack::{self, Export};
use cuda_pinned::gather::{Method, Piece, Plan};
use cuda_pinned::image::{Image, Layout, ReadMode, Sampling, Texture};
use cuda_pinned::packed::Format;
use cuda_pinned::sim::Sim;
use cuda_pinned::{
    AllocFlags, AllocOptions, DeviceBuf, DeviceView, ErrorKind, MemoryKind, PinnedBuf, Pool,
    RegisterFlags, Result, Ring, Stager, Stream, WaitMode, alloc, query, raw, register,
};
use cuda_pinned_rig::data;

use super::Run;
pub use super::graphs::{enqueue_views, record_a_graph};
pub use super::servers::{
    await_staged_copies, cancel_staged_copies, cross_threads, follow_a_raw_event, split_a_buffer,
};
use crate::fixture::{PAGE, block_on};
use crate::staging::files::{contents, file_of};

pub const LEN: usize = 256;
const LONG: Duration = Duration::from_secs(20);

/// Bytes that no earlier attempt has left anywhere.
pub fn fresh(len: usize) -> Vec<u8> {
    static SEED: AtomicU64 = AtomicU64::new(0);
    data::random(len, SEED.fetch_add(1, Relaxed))
}

pub fn setup(run: &Run, len: usize) -> Result<(Stream, DeviceBuf<u8>)> {
    Ok((Stream::new(&run.gpu)?, DeviceBuf::zeroed(&run.gpu, len)?))
}

pub fn pinned(run: &Run) -> Result<PinnedBuf<u8>> {
    PinnedBuf::from_slice(&run.gpu, &fresh(LEN))
}

/// Reads the device back with an owned transfer, which never has to abort.
pub fn expect(run: &Run, stream: &Stream, dev: &DeviceView<u8>, bytes: &[u8]) -> Result<()> {
    let download = run.back(stream.download(dev, alloc(&run.gpu, dev.len())?))?;
    assert!(run.back(download.wait())?[..] == *bytes, "wrong bytes");
    Ok(())
}

pub fn open_a_device(run: &Run) -> Result<()> {
    run.attempt(|| Stream::legacy(&run.sim.device(0)?).synchronize())
}

pub fn allocate(run: &Run) -> Result<()> {
    let options = AllocOptions::new();
    let all = [
        options.clone(),
        options.clone().driver_allocated(true),
        options.clone().flags(AllocFlags::WRITE_COMBINED),
        options.numa_node(0).align(2 * PAGE),
    ];
    run.attempt(|| {
        for options in &all {
            let host = options.alloc::<u8>(&run.gpu, LEN)?;
            assert_eq!(host[..], [0; LEN]);
            assert_eq!(query(&run.gpu, &host[0])?.kind, MemoryKind::Pinned);
            run.back(host.free())?;
        }
        Ok(())
    })
}

pub fn register_in_place(run: &Run) -> Result<()> {
    run.attempt(|| {
        let bytes = fresh(LEN);
        let registered = run.back(register(&run.gpu, bytes.clone()))?;
        assert_eq!(run.back(registered.unregister())?, bytes);
        let shared = Arc::<[u8]>::from(bytes);
        let first = run.back(register(&run.gpu, shared.clone()))?;
        assert_eq!(first[..], shared[..]);
        Ok(())
    })
}

pub fn raw_calls(run: &Run) -> Result<()> {
    let (gpu, mut bytes) = (&run.gpu, fresh(LEN));
    // A release that failed has released nothing, and a faulted context takes its memory along.
    let release = |call: &dyn Fn() -> Result<()>| {
        call().inspect_err(|_| {
            run.sim.clear_failures();
            assert!(
                call()
                    .err()
                    .is_none_or(|e| e.cuda().is_some_and(|c| c.is_fatal()))
            );
        })
    };
    // SAFETY: each pointer is released once, unused, and `bytes` outlives its registration.
    run.attempt(|| unsafe {
        let ptr = raw::alloc(gpu, LEN, AllocFlags::PORTABLE)?;
        release(&|| raw::free(gpu, ptr))?;
        let ptr = bytes.as_mut_ptr();
        raw::register(gpu, ptr, LEN, RegisterFlags::PORTABLE)?;
        release(&|| raw::unregister(gpu, ptr))
    })
}

pub fn allocate_on_the_device(run: &Run) -> Result<()> {
    let (stream, other) = (Stream::new(&run.gpu)?, Stream::new(&run.gpu)?);
    run.attempt(|| {
        run.back(DeviceBuf::<u8>::zeroed(&run.gpu, LEN)?.free())?;
        run.delay(&other)?;
        let ordered = DeviceBuf::zeroed_on(&other, LEN)?;
        expect(run, &stream, &ordered, &[0; LEN])
    })
}

pub fn wrap_foreign_handles(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, LEN)?;
    run.attempt(|| {
        // SAFETY: the owner keeps the stream alive.
        let theirs = unsafe { Stream::from_raw(&run.gpu, stream.as_raw(), stream.clone()) };
        let theirs = run.back(theirs)?;
        let owner = dev.view();
        // SAFETY: the owner keeps `LEN` bytes of this device alive.
        let view = unsafe { DeviceView::from_raw(&run.gpu, dev.device_address(), LEN, owner) };
        expect(run, &theirs, &run.back(view)?, &[0; LEN])
    })
}

pub fn wait_for_transfers(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, LEN)?;
    let sleepy = stream.clone().with_wait_mode(WaitMode::Sleep);
    run.attempt(|| {
        let source = run.back(register(&run.gpu, Arc::<[u8]>::from(fresh(LEN))))?;
        run.delay(&stream)?;
        let upload = run.back(stream.upload(source, &dev))?;
        expect(run, &sleepy, &dev, upload.source())?;
        run.back(run.back(upload.wait())?.unregister()).map(drop)
    })
}

pub fn await_transfers(run: &Run) -> Result<()> {
    let ((up, dev), down) = (setup(run, LEN)?, Stream::new(&run.gpu)?);
    run.attempt(|| {
        let (source, back) = (pinned(run)?, pinned(run)?);
        run.delay(&up)?;
        let upload = run.back(up.upload(source, &dev))?;
        down.wait_for(&upload)?;
        let back = run.back(block_on(run.back(down.download(&dev, back))?))?;
        assert_eq!(back[..], upload.source()[..]);
        Ok(())
    })
}

pub fn drop_transfers(run: &Run) -> Result<()> {
    run.attempt(|| {
        let ((stream, dev), source, back) = (setup(run, LEN)?, pinned(run)?, pinned(run)?);
        run.delay(&stream)?;
        drop(run.back(stream.upload_range(source, 1.., dev.slice(1..)?))?);
        drop(run.back(stream.download_range(dev.slice(1..)?, back, 1..))?);
        Ok(())
    })
}

pub fn events(run: &Run) -> Result<()> {
    let (stream, other) = (Stream::new(&run.gpu)?, Stream::new(&run.gpu)?);
    run.attempt(|| {
        let start = stream.record()?;
        run.delay(&stream)?;
        let end = stream.record()?;
        other.wait_for(&end)?;
        let behind = other.record()?;
        assert!(behind.wait_timeout(LONG));
        block_on(behind)?;
        end.wait()?;
        end.elapsed_since(&start)?;
        other.synchronize()
    })
}

pub fn lend(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, LEN)?;
    run.attempt(|| {
        let lent = stream.lend((pinned(run)?, dev.view()), |(host, _)| {
            fill_later(run, &stream, host.device_address)
        });
        let (transfer, launched) = run.back(lent)?;
        launched?;
        assert_eq!(run.back(transfer.wait())?.0[..], [7; LEN]);
        Ok(())
    })
}

pub fn free_after(run: &Run) -> Result<()> {
    let stream = Stream::new(&run.gpu)?;
    run.attempt(|| {
        let mut host = pinned(run)?;
        let launched = fill_later(run, &stream, host.as_mut_ptr().expose_provenance() as u64);
        host.free_after(&stream).and(launched)
    })
}

/// Queues a kernel that writes sevens over `LEN` bytes that were lent to `stream`.
pub fn fill_later(run: &Run, stream: &Stream, address: u64) -> Result<()> {
    let start = address as usize;
    let range = start..start + LEN;
    run.delay(stream)?;
    // SAFETY: the bytes are on loan, and the simulator skips a kernel whose range was released.
    let fill = move || unsafe { (start as *mut u8).write_bytes(7, LEN) };
    run.sim.launch_over(stream, &[range], fill)
}

pub fn pool_grows_and_trims(run: &Run) -> Result<()> {
    let pool = Pool::builder(&run.gpu).limit(4 * PAGE).build()?;
    run.attempt(|| {
        pool.reserve(PAGE)?;
        drop(pool.regions()?);
        let mut whole = pool.alloc::<u8>(4 * PAGE)?;
        assert_eq!(whole[..], [0; 4 * PAGE]);
        whole.fill(1);
        run.back(whole.free())?;
        pool.trim()?;
        pool.alloc_from_slice(&fresh(LEN)).map(drop)
    })
}

pub fn pool_waits(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, PAGE)?;
    run.attempt(|| {
        let pool = Pool::builder(&run.gpu).limit(PAGE).build()?;
        let bytes = fresh(PAGE);
        let source = run.back(block_on(pool.request(PAGE))?.copy_from(&bytes))?;
        run.delay(&stream)?;
        drop(run.back(stream.upload(source, &dev))?);
        match pool.request::<u8>(PAGE).wait(Duration::from_millis(10)) {
            Ok(block) => block.dirty().fill(0),
            // The one block may be leaked, or the stream may just be slow.
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            Err(error) => return Err(error),
        }
        expect(run, &stream, &dev, &bytes)
    })
}

/// Enough for a stager to use its ring in both directions.
pub const STAGED: usize = 260 << 10;

fn stager(run: &Run) -> Result<Stager> {
    let builder = Stager::builder(&run.gpu);
    builder.pinned_bytes(256 << 10).threads(2).build()
}

pub fn build_a_stager(run: &Run) -> Result<()> {
    run.attempt(|| stager(run).map(drop))
}

pub fn stage(run: &Run, mut source: impl AsMut<[u8]>, mut back: impl AsMut<[u8]>) -> Result<()> {
    let (source, back) = (source.as_mut(), back.as_mut());
    let ((stream, dev), stager) = (setup(run, source.len())?, stager(run)?);
    let mut bytes = fresh(LEN).repeat(source.len() / LEN);
    run.attempt(|| {
        bytes.rotate_left(1);
        source.copy_from_slice(&bytes);
        run.delay(&stream)?;
        stager.upload(&stream, source, &dev)?;
        source[..LEN].fill(0);
        stager.download(&stream, &dev, back)?;
        assert!(*back == *bytes, "wrong bytes");
        Ok(())
    })
}

pub fn stage_through_the_ring(run: &Run) -> Result<()> {
    stage(run, vec![0; STAGED], vec![0; STAGED])
}

pub fn stage_small_slices(run: &Run) -> Result<()> {
    stage(run, vec![0; LEN], vec![0; LEN])
}

pub fn stage_through_one_block(run: &Run) -> Result<()> {
    stage(run, vec![0; 80 << 10], vec![0; 80 << 10])
}

/// An element that is larger than the ring gets no block of it.
pub fn stage_through_ordinary_memory(run: &Run) -> Result<()> {
    let (stream, dev) = (
        Stream::new(&run.gpu)?,
        DeviceBuf::<[[u8; PAGE]; 8]>::zeroed(&run.gpu, 2)?,
    );
    let stager = Stager::builder(&run.gpu).pinned_bytes(4 * PAGE).build()?;
    run.attempt(|| {
        let bytes = fresh(16 * PAGE);
        let elements = bytemuck::cast_slice(&bytes);
        run.delay(&stream)?;
        let fill = |first, out: &mut [_]| out.copy_from_slice(&elements[first..][..out.len()]);
        stager.uploads(&stream).fill(&dev, fill).run()?;
        expect(run, &stream, &dev.as_bytes(), &bytes)
    })
}

pub fn stage_rows_and_fills(run: &Run) -> Result<()> {
    let ((stream, dev), stager) = (setup(run, 3 * LEN)?, stager(run)?);
    let (part, rows) = (
        |index| dev.slice(index * LEN..(index + 1) * LEN),
        Layout::<u8>::new(LEN / 2, 2, LEN)?,
    );
    run.attempt(|| {
        let (bytes, mut back) = (fresh(2 * LEN), vec![0u8; 2 * LEN]);
        let (file, packed) = (
            file_of(&bytes).unwrap(),
            [&bytes[..LEN / 2], &bytes[LEN..][..LEN / 2]].concat(),
        );
        run.delay(&stream)?;
        stager
            .uploads(&stream)
            .slice_2d(&bytes, rows, part(0)?)
            .file_2d(&file, 0, rows, part(1)?)
            .fill(part(2)?, |first, out| {
                out.copy_from_slice(&packed[first..][..out.len()])
            })
            .run()?;
        stager
            .downloads(&stream)
            .slice_2d(part(1)?, &mut back, rows)
            .run()?;
        assert_eq!(back[LEN..][..LEN / 2], packed[LEN / 2..]);
        expect(run, &stream, &dev, &packed.repeat(3))
    })
}

/// Enough pieces, and far enough apart, for the gather kernel.
pub fn stage_many_pieces(run: &Run) -> Result<()> {
    let ((stream, dev), stager) = (setup(run, 2 * LEN)?, stager(run)?);
    run.attempt(|| {
        let (bytes, mut back) = (fresh(LEN), vec![0; LEN]);
        let (mut up, mut down) = (stager.uploads(&stream), stager.downloads(&stream));
        for (index, (from, to)) in bytes.chunks(2).zip(back.chunks_mut(2)).enumerate() {
            let view = dev.slice(4 * index..4 * index + 2)?;
            up.slice(from, view.clone());
            down.slice(view, to);
        }
        run.delay(&stream)?;
        up.run().and_then(|()| down.run())?;
        drop(down);
        assert_eq!(back, bytes);
        Ok(())
    })
}

pub fn stage_to_new_files(run: &Run) -> Result<()> {
    let ((stream, dev), stager) = (setup(run, LEN)?, stager(run)?);
    run.attempt(|| {
        let (bytes, files) = (fresh(LEN), [(); 2].map(|()| tempfile::tempfile().unwrap()));
        stager.upload(&stream, &bytes, &dev)?;
        let ran = stager
            .downloads(&stream)
            .file(&dev, &files[0], 0)
            .file(&dev, &files[1], 0)
            .run();
        let done = ran.as_ref().map_or_else(
            |error| error.transferred().unwrap_or(0) as usize,
            |()| 2 * LEN,
        );
        assert_eq!(
            files.map(|file| contents(&file).unwrap()).concat(),
            bytes.repeat(2)[..done]
        );
        ran
    })
}

pub fn stage_jobs(run: &Run) -> Result<()> {
    let ((stream, dev), stager) = (setup(run, 2 * LEN)?, stager(run)?);
    let (front, rest) = (dev.slice(..LEN)?, dev.slice(LEN..)?);
    run.attempt(|| {
        let (bytes, mut written) = (fresh(2 * LEN), Vec::new());
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes[..LEN]).unwrap();
        run.delay(&stream)?;
        let mut up = stager.uploads(&stream);
        up.file(&file, 0, &front)
            .reader(&bytes[LEN..], &rest)
            .run()?;
        let down = (stager.downloads(&stream))
            .writer(&dev, &mut written)
            .file(&rest, &file, 0)
            .run();
        assert!(bytes.starts_with(&written), "wrong bytes");
        down?;
        assert_eq!(written, bytes);
        stager.uploads(&stream).file(&file, 0, &front).run()?;
        expect(run, &stream, &front, &bytes[LEN..])
    })
}

pub fn ring(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, 2 * LEN)?;
    run.attempt(|| {
        let (ring, bytes) = (Ring::<u8>::new(&run.gpu, 1, LEN)?, fresh(2 * LEN));
        run.delay(&stream)?;
        for part in [0..LEN, LEN..2 * LEN] {
            let mut slot = ring.acquire()?;
            slot.copy_from_slice(&bytes[part.clone()]);
            run.back(slot.upload(&stream, dev.slice(part)?))?;
        }
        expect(run, &stream, &dev, &bytes)
    })
}

/// Swaps the halves of a buffer, so that there and back changes nothing.
pub fn swap(method: Method) -> Plan {
    let half = Piece::new(LEN / 2);
    let pieces = [half.device(0, LEN / 2), half.host(0, LEN / 2)];
    Plan::new(pieces).prefer(method).pieces_per_launch(1)
}

fn gather(run: &Run, method: Method) -> Result<()> {
    let ((stream, dev), plan) = (setup(run, LEN)?, swap(method));
    run.attempt(|| {
        let (sources, back) = (vec![pinned(run)?], vec![pinned(run)?]);
        run.delay(&stream)?;
        let upload = run.back(stream.upload_pieces(sources, [&dev], &plan))?;
        let download = run.back(stream.download_pieces([&dev], back, &plan))?;
        assert_eq!(run.back(download.wait())?[0][..], upload.source()[0][..]);
        Ok(())
    })
}

pub fn gather_by_kernel(run: &Run) -> Result<()> {
    gather(run, Method::Kernel)
}

pub fn gather_by_batch(run: &Run) -> Result<()> {
    gather(run, Method::Batch)
}

pub fn gather_by_loop(run: &Run) -> Result<()> {
    gather(run, Method::Loop)
}

pub type Planes = (Layout<u8>, Layout<u8>);

/// Two planes that fill `LEN` bytes, and the same with padded rows in twice as many.
pub fn planes() -> Result<(Planes, Planes)> {
    let (packed, padded) = (Layout::packed(16, 8)?, Layout::new(16, 8, 32)?);
    Ok(((packed, packed.at(LEN / 2)?), (padded, padded.at(LEN)?)))
}

pub fn pack_and_unpack(run: &Run) -> Result<()> {
    let ((stream, dev), back) = (setup(run, LEN)?, DeviceBuf::<u8>::zeroed(&run.gpu, LEN)?);
    let pool = Pool::builder(&run.gpu).limit(1 << 20).build()?;
    let host = stream.upload(pinned(run)?, &dev)?.wait()?;
    run.attempt(|| {
        let download = stream.download_packed(&dev, Format::Bf16, &pool)?;
        let packed = run.back(download.wait())?;
        drop(stream.download_packed(&dev, Format::F32, &pool)?);
        run.back(run.back(stream.upload_packed(packed, &back))?.wait())?;
        expect(run, &stream, &back, &host)
    })
}

/// Two parts, which take turns in one slot. Only the last bytes are not zero, which keeps it quick.
pub fn pack_through_scratch(run: &Run) -> Result<()> {
    const PART: usize = 16 << 10;
    let ((stream, dev), bytes) = (setup(run, PART + LEN)?, fresh(LEN));
    let pool = Pool::builder(&run.gpu).limit(1 << 20).build()?;
    let back = DeviceBuf::<u8>::zeroed(&run.gpu, dev.len())?;
    stream.scope(|s| s.upload(&bytes, dev.slice(PART..)?))?;
    run.gpu.tune_scratch([Some(1), Some(1), None]);
    cuda_pinned::packed::set_part_bytes(&run.gpu, Some(PART))?;
    run.attempt(|| {
        run.delay(&stream)?;
        let packed = run.back(stream.download_packed(&dev, Format::Bf16, &pool)?.wait())?;
        drop(run.back(stream.upload_packed(packed, &back))?);
        expect(run, &stream, &back.slice(PART..)?, &bytes)
    })
}

pub fn gather_through_scratch(run: &Run) -> Result<()> {
    run.gpu.tune_scratch([Some(1), None, None]);
    gather(run, Method::Kernel)
}

/// With more blocks than one launch takes. Only the last is not zero, which keeps it quick.
pub fn pack_blocks(run: &Run) -> Result<()> {
    const BLOCKS: usize = 4097;
    let ((stream, dev), bytes) = (setup(run, 16 * BLOCKS)?, fresh(16));
    let pool = Pool::builder(&run.gpu).limit(1 << 20).build()?;
    stream.scope(|s| s.upload(&bytes, dev.slice(16 * (BLOCKS - 1)..)?))?;
    let from = Vec::from_iter(0..BLOCKS);
    let to = Vec::from_iter((0..BLOCKS).rev());
    let back = DeviceBuf::<u8>::zeroed(&run.gpu, dev.len())?;
    run.attempt(|| {
        let download = stream.download_packed_blocks(&dev, 16, &from, Format::Bf16, &pool)?;
        let packed = Arc::new(run.back(download.wait())?);
        drop(run.back(stream.upload_packed_blocks(packed, &back, 16, &to))?);
        expect(run, &stream, &back.slice(..16)?, &bytes)
    })
}

pub fn copy_images(run: &Run) -> Result<()> {
    let ((stream, dev), (packed, padded)) = (setup(run, 2 * LEN)?, planes()?);
    run.attempt(|| {
        let (source, back) = (pinned(run)?, Image::alloc(&run.gpu, packed)?);
        run.delay(&stream)?;
        let upload = run.back(stream.upload_2d(source, packed, &dev, padded))?;
        let download = run.back(stream.download_2d(&dev, padded, back, packed))?;
        assert_eq!(run.back(download.wait())?.as_bytes(), &upload.source()[..]);
        Ok(())
    })
}

pub fn textures(run: &Run) -> Result<()> {
    let (gpu, stream) = (&run.gpu, Stream::new(&run.gpu)?);
    let first = Layout::<u8>::aligned(gpu, 16, 4)?;
    run.attempt(|| {
        let image = Image::alloc(gpu, (first, first.after(gpu, first)?))?;
        let texture = run.back(Texture::new(gpu, image, Sampling::new()))?;
        run.back(texture.into_image())?;
        let row = run.back(Image::from_row(pinned(run)?))?;
        let linear = run.back(Texture::linear(gpu, row, ReadMode::Element))?;
        let lent = stream.lend(linear, |loan| {
            let memory = run.sim.texture_memory(loan.handle).unwrap();
            run.delay(&stream)?;
            run.sim.launch_over(&stream, &[memory], || ())
        });
        run.back(lent)?.1
    })
}

pub fn export_and_import(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, LEN)?;
    run.attempt(|| {
        let tensor = run.back(Export::new().buffer(&run.gpu, pinned(run)?))?;
        // SAFETY: the export gave up the memory, so nothing else uses it.
        let imported = run.back(unsafe { dlpack::import_mut::<u8>(&run.gpu, tensor) })?;
        run.delay(&stream)?;
        let imported = run.back(run.back(stream.download(&dev, imported))?.wait())?;
        assert_eq!(imported[..], [0; LEN]);
        run.back(imported.into_tensor()).map(drop)
    })
}

pub fn import_pageable_memory(run: &Run) -> Result<()> {
    // What is pinned on another machine is pageable on this one.
    let (elsewhere, (stream, dev)) = (Sim::new().device(0)?, setup(run, LEN)?);
    run.attempt(|| {
        let bytes = fresh(LEN);
        let tensor =
            Export::new().buffer(&elsewhere, PinnedBuf::from_slice(&elsewhere, &bytes)?)?;
        // SAFETY: the export gave up the memory, so nothing else uses it.
        let imported = run.back(unsafe { dlpack::import::<u8>(&run.gpu, tensor) })?;
        run.delay(&stream)?;
        drop(run.back(stream.upload(imported, &dev))?);
        expect(run, &stream, &dev, &bytes)
    })
}
