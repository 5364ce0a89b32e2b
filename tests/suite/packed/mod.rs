//! Lossless packing.

pub mod scratch;

use std::sync::Arc;
use std::time::Duration;

use cuda_pinned::packed::{Format, Packed, load_kernels, set_max_blocks};
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{CudaError, DeviceBuf, DeviceView, ErrorKind, Pool, Result, Stream};
use cuda_pinned_rig::{Rig, data};
use fastrand::Rng;

use crate::fixture::{Flag, block_on, eventually, is_pending, kind, read, refused, sim};
use crate::harness::Outcome;

cases![
    both(any_length_and_alignment_comes_back),
    both(every_bit_pattern_comes_back),
    both(blocks_come_back_to_other_blocks),
    both(only_the_packed_size_stays_in_the_pool),
    both(one_packed_serves_many_uploads),
    both(downloads_on_many_streams_keep_apart),
    both(dropped_and_cancelled_transfers_keep_their_memory),
    both(bad_input_is_refused_and_loses_nothing),
    both(a_fault_gives_an_empty_download_and_a_whole_upload).own_process(),
    gpu(the_kernels_give_the_simulators_bytes_with_any_grid),
    gpu(a_source_that_is_being_written_gives_mixed_values),
    sim(kernels_that_do_not_load_are_an_error),
    sim(a_table_of_blocks_takes_one_launch),
    sim(it_works_where_the_device_has_addresses_of_its_own)
        .machine(|| Sim::builder().host_addresses(false)),
];

const TILE: usize = 16 << 10;
const FORMATS: [Format; 2] = [Format::Bf16, Format::F32];

fn setup(rig: &Rig) -> Result<(Stream, Pool)> {
    let gpu = rig.device();
    load_kernels(gpu)?;
    let pool = Pool::builder(gpu).limit(32 << 20).build()?;
    Ok((Stream::new(gpu)?, pool))
}

fn filled(stream: &Stream, bytes: &[u8]) -> Result<DeviceView<u8>> {
    let view = DeviceBuf::zeroed(stream.device(), bytes.len())?.view();
    stream.scope(|s| s.upload(bytes, &view))?;
    Ok(view)
}

/// Values that are distributed roughly as weights are.
fn weights(rng: &mut Rng, bytes: usize, format: Format) -> Vec<u8> {
    let (mut all, skipped) = (Vec::new(), if format == Format::F32 { 0 } else { 2 });
    let scale = 2f32.powi(rng.i32(-126..120));
    while all.len() < bytes {
        let value = (rng.f32() + rng.f32() + rng.f32() - 1.5) * scale;
        all.extend_from_slice(&value.to_le_bytes()[skipped..]);
    }
    all.truncate(bytes);
    all
}

/// Stretches of weights, of zeros and of noise.
fn mixed(rng: &mut Rng, bytes: usize, format: Format) -> Vec<u8> {
    let mut all = Vec::new();
    while all.len() < bytes {
        let len = 4 * rng.usize(1..TILE / 2);
        all.extend(match rng.u32(..5) {
            0 => vec![0; len],
            1 => data::random(len, rng.u64(..)),
            _ => weights(rng, len, format),
        });
    }
    all.truncate(bytes);
    all
}

/// Packs from one offset, and unpacks at another between bytes that must stay.
fn round_trip(
    both: &(Stream, Pool),
    bytes: &[u8],
    format: Format,
    skews: [usize; 2],
) -> Result<Packed> {
    let packed = there_and_back(both, bytes, format, skews)?;
    assert!(packed.pinned_bytes() <= Packed::room_for(bytes.len()));
    Ok(packed)
}

fn there_and_back(
    (stream, pool): &(Stream, Pool),
    bytes: &[u8],
    format: Format,
    [from, to]: [usize; 2],
) -> Result<Packed> {
    let source = filled(stream, &[&vec![1; from], bytes, &[1; 16]].concat())?;
    let source = source.slice(from..from + bytes.len())?;
    let packed = stream.download_packed(source, format, pool)?.wait()?;
    assert_eq!(packed.unpacked_bytes(), bytes.len());

    let around = filled(stream, &vec![0xee; to + bytes.len() + 16])?;
    let destination = around.slice(to..to + bytes.len())?;
    let packed = block_on(stream.upload_packed(packed, destination)?)?;
    let expected = [&vec![0xee; to], bytes, &[0xee; 16]].concat();
    let right = read(stream, &around)? == expected;
    assert!(right, "{packed:?}, from offset {from} to {to}");
    Ok(packed)
}

fn any_length_and_alignment_comes_back(rig: &Rig) -> Outcome {
    let (both, rng) = (setup(rig)?, &mut Rng::with_seed(1));
    for len in [0, 1, 15, 17, 129, TILE - 1, TILE, TILE + 1, 5 * TILE + 2] {
        for format in FORMATS {
            for offsets in [[0, 0], [rng.usize(1..16), 0], [0, rng.usize(1..16)]] {
                round_trip(&both, &mixed(rng, len, format), format, offsets)?;
            }
        }
    }
    Ok(())
}

/// NaN payloads, infinities and subnormals among them: on their own, and as outliers.
fn every_bit_pattern_comes_back(rig: &Rig) -> Outcome {
    let both = setup(rig)?;
    let alone = Vec::from_iter(0..=u16::MAX);
    let among_ones = Vec::from_iter(alone.iter().flat_map(|&v| [0x3f80, v, 0x3f80, 0x3f80]));
    for (values, format) in [
        (&alone, Format::Bf16),
        (&among_ones, Format::Bf16),
        (&among_ones, Format::F32),
    ] {
        let packed = round_trip(&both, bytemuck::cast_slice(values), format, [0, 0])?;
        // On their own they have too many exponents to shrink. As outliers they must be coded.
        let shrank = packed.pinned_bytes() < packed.unpacked_bytes();
        assert_eq!(shrank, values == &among_ones);
    }
    Ok(())
}

fn blocks_come_back_to_other_blocks(rig: &Rig) -> Outcome {
    let ((stream, pool), rng) = (setup(rig)?, &mut Rng::with_seed(2));
    // The first two take several launches.
    for (len, count) in [
        (17, 9000),
        (48, 4097),
        (4096, 9),
        (TILE + 2, 3),
        (2 * TILE, 4),
    ] {
        let bytes = mixed(rng, len * (count + 2), Format::Bf16);
        let mut expected = vec![0xee; bytes.len()];
        let (old, new) = (filled(&stream, &bytes)?, filled(&stream, &expected)?);
        let from = Vec::from_iter((0..count).map(|_| rng.usize(..count + 2)));
        let mut to = Vec::from_iter(0..count + 2);
        rng.shuffle(&mut to);
        to.truncate(count);
        let download = stream.download_packed_blocks(&old, len, &from, Format::Bf16, &pool)?;
        let upload = stream.upload_packed_blocks(download.wait()?, &new, len, &to)?;
        upload.wait()?;
        for (from, to) in from.iter().zip(&to) {
            expected[to * len..][..len].copy_from_slice(&bytes[from * len..][..len]);
        }
        assert!(read(&stream, &new)? == expected, "blocks of {len}");
    }
    Ok(())
}

fn only_the_packed_size_stays_in_the_pool(rig: &Rig) -> Outcome {
    let (both, rng, len) = (setup(rig)?, &mut Rng::with_seed(3), 16 * TILE);
    let mut kept = Vec::new();
    for (bytes, format, shares) in [
        (weights(rng, len, Format::Bf16), Format::Bf16, 0.6..0.7),
        (weights(rng, len, Format::F32), Format::F32, 0.8..0.86),
        (data::random(len, 1), Format::Bf16, 1.0..1.002),
        (vec![0; len], Format::Bf16, 0.0..0.002),
        // From a large block of the pool to a small one.
        (vec![0; 3 << 20], Format::F32, 0.0..0.002),
    ] {
        let packed = round_trip(&both, &bytes, format, [0, 0])?;
        let share = packed.pinned_bytes() as f64 / bytes.len() as f64;
        assert!(shares.contains(&share), "{packed:?}");
        kept.push(packed);
        let all: usize = kept.iter().map(Packed::pinned_bytes).sum();
        assert_eq!(both.1.stats().used_bytes, all);
    }
    drop(kept);
    both.1.trim()?;
    assert_eq!(both.1.stats().pinned_bytes, 0);
    Ok(())
}

fn one_packed_serves_many_uploads(rig: &Rig) -> Outcome {
    let ((stream, pool), gpu) = (setup(rig)?, rig.device());
    let bytes = weights(&mut Rng::with_seed(4), 3 * TILE, Format::Bf16);
    let values = filled(&stream, &bytes)?.cast::<u16>()?;
    let packed: Packed = stream
        .download_packed(&values, Format::Bf16, &pool)?
        .wait()?;
    let packed = Arc::new(packed);
    let mut uploads = Vec::new();
    for stream in [stream.clone(), Stream::new(gpu)?, Stream::legacy(gpu)] {
        let words = DeviceBuf::<u32>::zeroed(gpu, bytes.len() / 4)?;
        uploads.push((stream.upload_packed(packed.clone(), &words)?, words));
    }
    for (upload, words) in uploads {
        assert!(Arc::ptr_eq(&upload.wait()?, &packed));
        assert!(read(&stream, &words.as_bytes())? == bytes);
    }
    Ok(())
}

fn downloads_on_many_streams_keep_apart(rig: &Rig) -> Outcome {
    let ((stream, pool), rng) = (setup(rig)?, &mut Rng::with_seed(5));
    let mut jobs = Vec::new();
    for _ in 0..6 {
        let bytes = mixed(rng, 8 * TILE, Format::Bf16);
        jobs.push((Stream::new(rig.device())?, filled(&stream, &bytes)?, bytes));
    }
    let back = filled(&stream, &[0; 8 * TILE])?;
    // The second round has the first one's cursors.
    for _ in 0..2 {
        let downloads =
            (jobs.iter()).map(|(own, dev, _)| own.download_packed(dev, Format::Bf16, &pool));
        for (download, (.., bytes)) in Vec::from_iter(downloads).into_iter().zip(&jobs) {
            stream.upload_packed(download?.wait()?, &back)?.wait()?;
            assert!(read(&stream, &back)? == *bytes);
        }
    }
    Ok(())
}

fn dropped_and_cancelled_transfers_keep_their_memory(rig: &Rig) -> Outcome {
    let (stream, pool) = setup(rig)?;
    let bytes = weights(&mut Rng::with_seed(6), 2 * TILE, Format::Bf16);
    let (source, back) = (filled(&stream, &bytes)?, filled(&stream, &[0; 2 * TILE])?);
    let packed = stream
        .download_packed(&source, Format::Bf16, &pool)?
        .wait()?;
    let in_flight = packed.pinned_bytes() + Packed::room_for(bytes.len());

    let hold = rig.hold(&stream)?;
    let mut download = stream.download_packed(source, Format::Bf16, &pool)?;
    assert!(is_pending(&mut download, &Flag::default().waker()));
    drop((download, stream.upload_packed(packed, &back)?));
    rig.device().reclaim();
    assert_eq!(pool.stats().parked_bytes, in_flight);
    hold.release();
    assert!(read(&stream, &back)? == bytes);
    eventually(|| pool.stats().parked_bytes + pool.stats().used_bytes == 0);
    Ok(())
}

fn bad_input_is_refused_and_loses_nothing(rig: &Rig) -> Outcome {
    let ((stream, pool), bytes) = (setup(rig)?, data::random::<u8>(TILE, 1));
    let (source, back) = (filled(&stream, &bytes)?, filled(&stream, &[0; TILE])?);
    let small = Pool::builder(rig.device()).limit(2 * TILE).build()?;
    let packed = stream
        .download_packed(&source, Format::F32, &small)?
        .wait()?;
    let full = stream.download_packed(&source, Format::F32, &small);
    assert_eq!(kind(full), ErrorKind::PoolFull);
    let down =
        |len, at: &[usize]| stream.download_packed_blocks(&source, len, at, Format::F32, &pool);
    assert_eq!(kind(down(TILE / 2, &[0, 2])), ErrorKind::OutOfBounds);
    assert_eq!(kind(down(usize::MAX, &[0])), ErrorKind::OutOfBounds);
    assert_eq!(kind(down(0, &[0])), ErrorKind::InvalidArgument);
    assert_eq!(down(16, &[])?.wait()?.pinned_bytes(), 0);
    let no_blocks = set_max_blocks(rig.device(), 0);
    assert_eq!(kind(no_blocks), ErrorKind::InvalidArgument);

    let short = stream.upload_packed(packed, back.slice(1..)?);
    let mut packed = refused(short, ErrorKind::LengthMismatch);
    for (indices, expected) in [
        (&[0][..], ErrorKind::LengthMismatch),
        (&[1, 1], ErrorKind::Overlap),
        (&[0, usize::MAX], ErrorKind::OutOfBounds),
    ] {
        let upload = stream.upload_packed_blocks(packed, &back, TILE / 2, indices);
        packed = refused(upload, expected);
    }
    assert!(read(&stream, &back)? == [0; TILE]);
    stream.upload_packed(packed, &back)?.wait()?;
    assert!(read(&stream, &back)? == bytes);
    Ok(())
}

fn a_fault_gives_an_empty_download_and_a_whole_upload(rig: &Rig) -> Outcome {
    let (stream, pool) = setup(rig)?;
    let dev = filled(&stream, &[7; TILE])?;
    let packed = stream.download_packed(&dev, Format::Bf16, &pool)?.wait()?;
    let hold = rig.hold(&stream)?;
    rig.fault(&stream)?;
    let download = stream.download_packed(&dev, Format::Bf16, &pool)?;
    let upload = stream.upload_packed(packed, &dev)?;
    hold.release();
    let empty = refused(download.wait(), ErrorKind::Cuda);
    assert_eq!((empty.unpacked_bytes(), empty.pinned_bytes()), (0, 0));
    let whole = refused(upload.wait(), ErrorKind::Cuda);
    assert_eq!(whole.unpacked_bytes(), TILE);
    Ok(())
}

fn the_kernels_give_the_simulators_bytes_with_any_grid(rig: &Rig) -> Outcome {
    let (real, simulated) = (setup(rig)?, setup(&Rig::sim())?);
    let rng = &mut Rng::with_seed(7);
    // One block fetches the entries of 256 tiles at a time.
    for (blocks, tiles) in [(1, 520), (3, 40), (64, 200), (u32::MAX, 200)] {
        let usual = set_max_blocks(rig.device(), blocks)?;
        for format in FORMATS {
            let len = tiles * TILE - rng.usize(..TILE);
            let bytes = mixed(rng, len, format);
            let ours = round_trip(&real, &bytes, format, [0, 0])?;
            let theirs = round_trip(&simulated, &bytes, format, [0, 0])?;
            let differing = ours.tiles().zip(theirs.tiles()).position(|(a, b)| a != b);
            assert_eq!(differing, None, "{format:?} with {blocks} blocks");
            assert_eq!(ours.pinned_bytes(), theirs.pinned_bytes());
        }
        set_max_blocks(rig.device(), usual)?;
    }
    Ok(())
}

fn a_source_that_is_being_written_gives_mixed_values(rig: &Rig) -> Outcome {
    let ((stream, pool), writer, len) = (setup(rig)?, Stream::new(rig.device())?, 256 * TILE);
    let calm = weights(&mut Rng::with_seed(8), len, Format::Bf16);
    let noise = data::random::<u8>(len, 1);
    let (source, back) = (filled(&stream, &calm)?, filled(&stream, &calm)?);
    let versions = [
        pool.alloc_from_slice(&noise)?,
        pool.alloc_from_slice(&calm)?,
    ]
    .map(Arc::new);
    for round in 0..8 {
        rig.busy(&stream, Duration::from_micros(40 * round))?;
        let download = stream.download_packed(&source, Format::Bf16, &pool)?;
        for version in versions.iter().cycle().take(8) {
            drop(writer.upload(version.clone(), &source)?);
        }
        stream.upload_packed(download.wait()?, &back)?.wait()?;
        let got = read(&stream, &back)?;
        assert!((0..len).all(|at| got[at] == calm[at] || got[at] == noise[at]));
    }
    Ok(writer.synchronize()?)
}

fn kernels_that_do_not_load_are_an_error(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), sim(rig));
    let (stream, pool) = (
        Stream::new(gpu)?,
        Pool::builder(gpu).limit(1 << 20).build()?,
    );
    let dev = filled(&stream, &[1; 100])?;
    let refusal = CudaError::UnsupportedPtxVersion;
    sim.inject(Failure::of("cuModuleLoadData").error(refusal).for_good());
    let download = stream.download_packed(&dev, Format::Bf16, &pool);
    assert_eq!(download.unwrap_err().cuda(), Some(refusal));
    assert_eq!(load_kernels(gpu).unwrap_err().cuda(), Some(refusal));
    assert_eq!(pool.stats().used_bytes, 0);

    sim.clear_failures();
    round_trip(&(stream, pool), &[1; 100], Format::Bf16, [0, 0])?;
    assert_eq!(sim.calls("cuModuleLoadData"), 3);
    Ok(())
}

fn a_table_of_blocks_takes_one_launch(rig: &Rig) -> Outcome {
    let (stream, pool) = setup(rig)?;
    let dev = filled(&stream, &[1; 16])?;
    for (count, launches) in [(4096, 1), (4097, 3)] {
        let download = stream.download_packed_blocks(&dev, 16, &vec![0; count], Format::F32, &pool);
        assert_eq!(download?.wait()?.unpacked_bytes(), 16 * count);
        assert_eq!(sim(rig).calls("cuLaunchKernel"), launches);
    }
    Ok(())
}

fn it_works_where_the_device_has_addresses_of_its_own(rig: &Rig) -> Outcome {
    let bytes = mixed(&mut Rng::with_seed(9), 3 * TILE, Format::Bf16);
    round_trip(&setup(rig)?, &bytes, Format::Bf16, [0, 0])?;
    Ok(())
}
