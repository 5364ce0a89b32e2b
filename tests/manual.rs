//! The manual's snippets, word for word, each with the values that its page takes for granted.

// A snippet names values to show what they are.
#![allow(unused_variables, unused_imports)]

use std::fs;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use cuda_pinned::image::{Image, Layout};
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{Device, DeviceBuf, PinnedBuf, Pool, Ring, Stager, Stream, alloc};

fn machine() -> Result<(Device, Stream)> {
    let gpu = Sim::new().device(0)?;
    let stream = Stream::new(&gpu)?;
    Ok((gpu, stream))
}

fn contents<T: bytemuck::Pod>(stream: &Stream, dev: &DeviceBuf<T>) -> Result<Vec<T>> {
    let mut values = vec![T::zeroed(); dev.len()];
    stream.scope(|s| s.download(dev, &mut values))?;
    Ok(values)
}

#[test]
fn every_snippet_of_the_manual_is_in_this_file() -> Result<()> {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let here = words(include_str!("manual.rs"));
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("docs"))? {
        let page = entry?.path();
        if page.extension() != Some("md".as_ref()) || page.ends_with("transfers.md") {
            continue;
        }
        for block in fs::read_to_string(&page)?.split("```") {
            if let Some(snippet) = words(block).strip_prefix("rust ") {
                assert!(
                    here.contains(snippet),
                    "{} has a snippet that is not here: {block}",
                    page.display()
                );
            }
        }
    }
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_dropped_upload_from_a_pool_arrives() -> Result<()> {
    let (gpu, stream) = machine()?;
    let dev = DeviceBuf::zeroed(&gpu, 4)?;
    let decode_into = |batch: &mut [f32]| batch.fill(1.5);

    let pool = Pool::builder(&gpu).limit(8 << 30).build()?;
    pool.reserve(64 << 20)?;                              // optional: pin ahead of time

    let mut batch: PinnedBuf<f32> = pool.alloc_dirty(dev.len())?;
    decode_into(&mut batch);
    drop(stream.upload(batch, &dev)?);                    // back in the pool once the copy is done

    assert_eq!(contents(&stream, &dev)?, [1.5; 4]);
    Ok(())
}

#[tokio::test]
#[rustfmt::skip]
async fn requests_align_and_fill() -> Result<()> {
    let (gpu, stream) = machine()?;
    let pool = Pool::builder(&gpu).limit(4 << 20).build()?;
    let len = 2;

    let a = pool.request::<u8>(len).align(4096).now()?.dirty();
    let b = pool.request::<f32>(len).wait(Duration::from_secs(1))?.zeroed();
    let c = pool.request(len).await?.fill_with(|i| i as u32);

    assert_eq!((a.as_ptr().addr() % 4096, &b[..], &c[..]), (0, &[0.0; 2][..], &[0, 1][..]));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_block_lies_in_a_region() -> Result<()> {
    let (gpu, stream) = machine()?;
    let pool = Pool::builder(&gpu).limit(4 << 20).build()?;
    struct Card;
    impl Card {
        fn register(&self, _: *mut u8, _: usize) {}
    }
    let card = Card;

    pool.reserve(pool.stats().limit_bytes)?;    // with every region kept, the slabs never change
    let regions = pool.regions()?;
    for region in &regions {
        card.register(region.as_ptr(), region.bytes());
    }

    let block: PinnedBuf<u8> = pool.alloc_dirty(32 << 10)?;
    let place = regions.iter().enumerate().find_map(|(i, r)| Some((i, r.offset_of(&block)?)));

    assert!(place.is_some());
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_stager_makes_a_round_trip() -> Result<()> {
    let (gpu, stream) = machine()?;
    let (mut values, dev) = (vec![3u8; 4], DeviceBuf::zeroed(&gpu, 4)?);

    let stager = Stager::new(&gpu)?;                  // pins 64 MiB; make one and keep it
    stager.upload(&stream, &values, &dev)?;           // `values` is free again; the copy is in stream order
    stager.download(&stream, &dev, &mut values)?;     // the data is there
    let fresh = stager.download_vec(&stream, &dev)?;

    assert_eq!(fresh, [3; 4]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn jobs_move_every_kind_of_piece() -> Result<()> {
    let (gpu, stream) = machine()?;
    struct Tensor { offset: u64, dev: DeviceBuf<u8> }
    let pair = || DeviceBuf::<u8>::zeroed(&gpu, 2);
    let (stager, mut file, checkpoint) = (Stager::new(&gpu)?, tempfile::tempfile()?, tempfile::tempfile()?);
    file.write_all(&[0, 1, 2])?;
    let tensors = [Tensor { offset: 1, dev: pair()? }];
    let (bias, bias_dev, decompressor, rest_dev) = ([3, 4], pair()?, io::repeat(5), pair()?);
    let (dev, other, mut sent, stop) = (tensors[0].dev.view(), rest_dev.view(), Vec::new(), || false);
    let socket = &mut sent;

    let mut job = stager.uploads(&stream);
    for tensor in &tensors {
        job.file(&file, tensor.offset, &tensor.dev);
    }
    job.slice(&bias, &bias_dev)
        .reader(decompressor, &rest_dev)
        .on_progress(|p| if stop() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        .run()?;

    stager.downloads(&stream).file(&dev, &checkpoint, 0).writer(&other, socket).run()?;

    assert_eq!((contents(&stream, &bias_dev)?, sent), (vec![3, 4], vec![5, 5]));
    assert_eq!(checkpoint.metadata()?.len(), 2);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_slot_sends_what_was_decoded() -> Result<()> {
    let (gpu, stream) = machine()?;
    let (dev, at) = (DeviceBuf::zeroed(&gpu, 4)?, 1);
    let decode_into = |mut slot: &mut [u8]| slot.write(&[7, 8]);

    let ring = Ring::<u8>::new(&gpu, 8, 2 << 20)?;    // clone it for each thread
    let mut slot = ring.acquire()?;                   // waits while all 8 are in use
    let len = decode_into(&mut slot)?;
    slot.upload(&stream, dev.slice(at..at + len)?)?;  // sends `len` bytes; the slot returns by itself

    assert_eq!(contents(&stream, &dev)?, [0, 7, 8, 0]);
    Ok(())
}

#[tokio::test]
#[rustfmt::skip]
async fn a_plan_moves_blocks_both_ways() -> Result<()> {
    let (gpu, stream) = machine()?;
    const BLOCK: usize = 2;
    let (slots, cache) = ([1], DeviceBuf::<u8>::zeroed(&gpu, 4)?);
    stream.scope(|s| s.upload(&[1, 2, 3, 4], &cache))?;
    let blocks = vec![alloc(&gpu, BLOCK)?];

    use cuda_pinned::gather::{Piece, Plan};

    // Block i has a host buffer of its own, and lives in slots[i] on the device.
    let plan: Plan = slots.iter().enumerate()
        .map(|(i, slot)| Piece::new(BLOCK).host(i, 0).device(0, slot * BLOCK))
        .collect();

    let blocks = stream.download_pieces([&cache], blocks, &plan)?.await?;   // owned: one future
    stream.scope(|s| s.upload_pieces(&blocks, [&cache], &plan))?;           // borrowed

    assert_eq!(blocks[0][..], [3, 4]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_texture_takes_each_frame() -> Result<()> {
    let (gpu, stream) = machine()?;
    let mut frame = Image::alloc(&gpu, Layout::<[u8; 4]>::packed(1920, 1080)?)?;
    frame.row_mut(9)[5] = [1; 4];
    let (frames, launch) = ([frame], |_, handle: u64| assert_ne!(handle, 0));

    use cuda_pinned::image::{Filter, Image, Layout, ReadMode, Sampling, Texture};

    let layout = Layout::<[u8; 4]>::aligned(&gpu, 1920, 1080)?;
    let sampling = Sampling::new().filter(Filter::Linear).read(ReadMode::NormalizedFloat);
    let mut texture = Texture::new(&gpu, Image::alloc(&gpu, layout)?, sampling)?;
    for frame in frames {
        texture.rows_mut().zip(frame.rows()).for_each(|(to, from)| to.copy_from_slice(from));
        stream.scope(|s| s.lend(&texture, |loan| launch(stream.as_raw(), loan.handle)))?;
    }

    assert_eq!(texture.row(9)[5], [1; 4]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn nv12_has_two_planes() -> Result<()> {
    let (gpu, stream) = machine()?;

    let luma = Layout::<u8>::aligned(&gpu, 1920, 1080)?;
    let chroma = Layout::<[u8; 2]>::aligned(&gpu, 960, 540)?.after(&gpu, luma)?;
    let mut nv12 = Image::alloc(&gpu, (luma, chroma))?;
    let (mut y, mut uv) = nv12.planes_mut();

    assert_eq!((y.row_mut(0).len(), uv.row_mut(0).len()), (1920, 960));
    Ok(())
}

#[tokio::test]
#[rustfmt::skip]
async fn a_tile_makes_a_round_trip() -> Result<()> {
    let (gpu, stream) = machine()?;
    let mut image = Image::alloc(&gpu, Layout::<u8>::aligned(&gpu, 640, 480)?)?;
    image.row_mut(50)[100] = 7;

    let tile = Layout::aligned(&gpu, 256, 256)?;
    let dev = DeviceBuf::<u8>::zeroed(&gpu, tile.end())?;
    let part = image.layout().crop(100..356, 50..306)?;

    let mut image = stream.upload_2d(image, part, &dev, tile)?.wait()?;          // owned; or `.await`
    stream.scope(|s| s.download_2d(&dev, tile, image.as_bytes_mut(), part))?;    // borrowed

    assert_eq!((contents(&stream, &dev)?[0], image.row(50)[100]), (7, 7));
    Ok(())
}

#[cfg(feature = "interop")]
#[expect(dead_code, reason = "cudarc needs a GPU, so this is compiled and not run")]
#[rustfmt::skip]
fn copies_of_cudarc(
    theirs: std::sync::Arc<cudarc::driver::CudaStream>,
    stream: Stream,
    dev: cudarc::driver::CudaSlice<f32>,
    mut pinned: PinnedBuf<f32>,
) -> Result<()> {
    theirs.memcpy_dtoh(&dev, &mut pinned[..])?;   // wrong: a plain slice, so nothing waits
    theirs.memcpy_dtoh(&dev, &mut pinned)?;       // right: the buffer itself waits
    stream.scope(|s| s.download(&dev, &mut pinned[..100]))?;   // right, for a part
    Ok(())
}

#[cfg(feature = "interop")]
#[expect(dead_code, reason = "cudarc needs a GPU, so this is compiled and not run")]
#[rustfmt::skip]
async fn copies_with_the_handles_of_cudarc(
    theirs: std::sync::Arc<cudarc::driver::CudaStream>,
    host: Vec<f32>,
    mut dev: cudarc::driver::CudaSlice<f32>,
    pinned: PinnedBuf<f32>,
) -> Result<()> {
    let stream = Stream::from_cudarc(&theirs)?;       // once; `Device::from_cudarc` takes a context
    let stager = Stager::new(stream.device())?;

    stager.upload(&stream, &host, &mut dev)?;         // was: theirs.memcpy_htod(&host, &mut dev)?
    let pinned = stream.download(dev.slice(..100), pinned)?.await?;
    Ok(())
}

#[test]
#[rustfmt::skip]
fn buffers_and_images_are_exported() -> Result<()> {
    let (gpu, stream) = machine()?;
    let (host, bytes, other) = (alloc::<f32>(&gpu, 480 * 640)?, alloc::<u8>(&gpu, 4)?, alloc::<i32>(&gpu, 4)?);
    let image = Image::alloc(&gpu, Layout::<[u8; 4]>::aligned(&gpu, 64, 48)?)?;

    use cuda_pinned::dlpack::{Abi, DataType, DeviceType, Export};

    let tensor = Export::new().shape(&[480, 640]).buffer(&gpu, host)?;      // PinnedBuf or Registered
    let tensor = Export::new().image(&gpu, image)?;                         // rows keep their pitch
    let tensor = Export::new().buffer_as(&gpu, bytes, DataType::BOOL)?;     // any type, by its code
    let tensor = Export::new().device_type(DeviceType::CudaHost).abi(Abi::Legacy).buffer(&gpu, other)?;

    assert_eq!(tensor.abi(), Abi::Legacy);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn an_import_is_uploaded() -> Result<()> {
    let (gpu, stream) = machine()?;
    let (host, dev) = (PinnedBuf::from_slice(&gpu, &[1.5f32])?, DeviceBuf::zeroed(&gpu, 1)?);
    let pointer = dlpack::Export::new().buffer(&gpu, host)?.into_raw();

    use cuda_pinned::dlpack::{self, Abi, Tensor};

    // SAFETY: we own this tensor, and nothing writes its memory until the import is dropped.
    let batch = unsafe { dlpack::import::<f32>(&gpu, Tensor::from_raw(pointer, Abi::Versioned)) }?;
    println!("{:?}", batch.shape());
    let batch = stream.upload(batch, &dev)?.wait()?;

    assert_eq!(contents(&stream, &dev)?, [1.5]);
    Ok(())
}

#[cfg(feature = "interop")]
#[test]
#[rustfmt::skip]
fn bytes_go_both_ways() -> Result<()> {
    let (gpu, stream) = machine()?;
    use arrow_buffer::{Buffer, ScalarBuffer};
    use bytes::Bytes;
    let (dev, pinned) = (DeviceBuf::zeroed(&gpu, 4)?, alloc(&gpu, 4)?);
    let (message, dev_bytes) = (Bytes::from(vec![7; 18]), DeviceBuf::zeroed(&gpu, 2)?);

    let pinned: PinnedBuf<f32> = stream.download(&dev, pinned)?.wait()?;
    let bytes = Bytes::from(pinned);                               // no copy; `Registered` too
    let column = ScalarBuffer::<f32>::from(Buffer::from(bytes));   // arrow-buffer, no copy
    stream.scope(|s| s.upload(&column, &dev))?;                    // still pinned

    let body = cuda_pinned::register(&gpu, message.slice(16..))?;  // any `Bytes`, read-only
    stream.upload(body, &dev_bytes)?.wait()?;

    assert_eq!((column.len(), contents(&stream, &dev_bytes)?), (4, vec![7, 7]));
    Ok(())
}

#[cfg(feature = "interop")]
#[test]
#[rustfmt::skip]
fn mappings_are_registered() -> Result<()> {
    let (gpu, stream) = machine()?;
    use memmap2::{Mmap, MmapMut};
    let (mut file, len) = (tempfile::tempfile()?, 8);
    file.write_all(&[1, 2])?;

    // SAFETY: nothing changes or truncates the file while it is mapped.
    let weights = cuda_pinned::register(&gpu, unsafe { Mmap::map(&file) }?)?;   // read-only
    let scratch = cuda_pinned::register(&gpu, MmapMut::map_anon(len)?)?;        // read and write

    assert_eq!((&weights[..], scratch.len()), (&[1, 2][..], 8));
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_promise_allows_any_copy_type() -> Result<()> {
    let (gpu, stream) = machine()?;
    let (dev, back) = (DeviceBuf::zeroed(&gpu, 1)?, PinnedBuf::from_slice(&gpu, &[true])?);

    // SAFETY: only valid elements were written there, and in stream order.
    let back = stream.download(unsafe { dev.assume_valid() }, back)?.wait()?;

    assert_eq!(back[..], [false]);
    Ok(())
}

#[test]
#[rustfmt::skip]
fn a_hold_keeps_an_upload_in_flight() -> Result<()> {
    use cuda_pinned::sim::Sim;
    use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};

    let sim = Sim::new();
    {
        let gpu = sim.device(0)?;
        let stream = Stream::new(&gpu)?;
        let host: PinnedBuf<u32> = cuda_pinned::alloc(&gpu, 1024)?;
        let dev = DeviceBuf::<u32>::zeroed(&gpu, 1024)?;

        let hold = sim.hold(&stream)?;            // nothing queued after this can start
        let upload = stream.upload(host, &dev)?;
        assert!(!upload.is_done());
        hold.release();
        upload.wait()?;
    }
    sim.settle();                                 // let the streams finish
    assert!(sim.report().is_clean());             // no leak, nothing released in flight
    Ok(())
}

#[test]
#[rustfmt::skip]
fn each_call_fails_in_turn() -> Result<()> {
    let mut runs = 0;
    let mut my_operation = |gpu: &Device| {
        runs += 1;
        alloc::<u8>(gpu, 4).map(drop)
    };

    for n in 1.. {
        let sim = Sim::new();
        let gpu = sim.device(0)?;
        let injected = sim.inject(Failure::any().nth(n));
        let result = my_operation(&gpu);
        if !injected.fired() {
            result?;
            break;
        }
        // Check `result` and `sim.report()` here.
    }

    assert!(runs > 1);
    Ok(())
}
