//! Large transfers, which pass through device scratch. Here they are made to at small sizes.

use cuda_pinned::gather::{self, Piece, Plan};
use cuda_pinned::packed::{Format, Packed, set_part_bytes};
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{DeviceBuf, DeviceView, HostView, PinnedBuf, Pool, Result, Stream, alloc};
use cuda_pinned_rig::{Rig, data};
use fastrand::Rng;

use super::{FORMATS, TILE, filled, mixed, there_and_back, weights};
use crate::fixture::{MOMENT, eventually, read, sim};
use crate::harness::Outcome;

// Each changes its device's settings.
cases![
    both(parts_come_back_with_any_scratch).own_process(),
    both(blocks_cross_parts).own_process(),
    both(a_run_of_pieces_moves_in_any_order).own_process(),
    both(a_held_stream_holds_up_no_call_and_no_other_stream).own_process(),
    both(jobs_on_one_stream_share_the_scratch_in_order).own_process(),
    both(a_graph_takes_no_scratch).own_process(),
    both(a_full_pool_holds_more_packed_than_plain).own_process(),
    both(a_pool_of_exactly_its_room_takes_a_download).own_process(),
    gpu(full_size_jobs_come_back),
    sim(parts_come_back_at_other_addresses).machine(|| Sim::builder().host_addresses(false)),
    sim(scratch_is_bounded_and_given_back_when_idle),
    sim(a_finished_transfer_that_is_kept_holds_no_scratch),
    sim(uploads_of_nearly_one_size_share_a_lane),
    sim(data_that_shrinks_less_still_saves_room),
    sim(pieces_with_a_gap_or_a_cap_take_no_scratch),
    sim(a_transfer_works_when_the_device_is_full),
    #[cfg(target_os = "linux")]
    sim(a_run_crosses_the_seams_of_shared_memory),
];

const PIECE: usize = 3000;

fn setup(rig: &Rig) -> Result<(Stream, Pool)> {
    gather::load_kernel(rig.device())?;
    rig.device().tune_scratch([Some(1), None, None]);
    set_part_bytes(rig.device(), Some(2 * TILE))?;
    super::setup(rig)
}

/// Pieces in a row on the host, which lie backwards on the device. They are listed out of order.
fn backwards(count: usize, len: usize) -> Plan {
    let mut slots = Vec::from_iter(0..count);
    Rng::with_seed(1).shuffle(&mut slots);
    let piece = |slot: usize| {
        Piece::new(len)
            .host(0, slot * len)
            .device(0, (count - 1 - slot) * len)
    };
    Plan::from_iter(slots.into_iter().map(piece))
}

fn reversed(bytes: &[u8], len: usize) -> Vec<u8> {
    Vec::from_iter(bytes.rchunks(len)).concat()
}

fn pieces_round_trip(stream: &Stream, plan: &Plan, (count, len): (usize, usize)) -> Outcome {
    let (gpu, bytes) = (stream.device(), data::random::<u8>(count * len, 3));
    let (host, dev) = (
        PinnedBuf::from_slice(gpu, &bytes)?,
        DeviceBuf::zeroed(gpu, bytes.len())?,
    );
    drop(stream.upload_pieces(vec![host], [&dev], plan)?);
    let back = stream.download_pieces([&dev], vec![alloc(gpu, bytes.len())?], plan)?;
    data::compare(&back.wait()?[0], &bytes)?;
    Ok(data::compare(&read(stream, &dev)?, &reversed(&bytes, len))?)
}

fn parts_come_back_with_any_scratch(rig: &Rig) -> Outcome {
    let (both, rng) = (setup(rig)?, &mut Rng::with_seed(1));
    for limit in [0, 2 * TILE, 4 * TILE, 1 << 20] {
        rig.device().set_max_scratch(limit)?;
        for (format, len) in FORMATS.into_iter().zip([9 * TILE + 5, 3 * TILE]) {
            let skews = [rng.usize(..17), rng.usize(..17)];
            there_and_back(&both, &mixed(rng, len, format), format, skews)?;
            let noise = there_and_back(&both, &data::random(len, 2), format, skews)?;
            let zeros = there_and_back(&both, &vec![0; len], format, skews)?;
            assert!(noise.pinned_bytes() > len && zeros.pinned_bytes() < len / 50);
        }
    }
    Ok(())
}

fn parts_come_back_at_other_addresses(rig: &Rig) -> Outcome {
    let both = setup(rig)?;
    there_and_back(&both, &data::random(5 * TILE, 2), Format::Bf16, [0, 0])?;
    pieces_round_trip(
        &both.0,
        &backwards(9, PIECE).pieces_per_launch(2),
        (9, PIECE),
    )
}

fn blocks_cross_parts(rig: &Rig) -> Outcome {
    let ((stream, pool), rng) = (setup(rig)?, &mut Rng::with_seed(2));
    set_part_bytes(rig.device(), Some(6 * TILE))?;
    // The second has more blocks in a part than one launch takes.
    for (count, len) in [(70, PIECE), (9000, 17)] {
        let bytes = mixed(rng, count * len, Format::Bf16);
        let (from, to) = (
            filled(&stream, &bytes)?,
            filled(&stream, &vec![0; bytes.len()])?,
        );
        let (forwards, backwards) = (Vec::from_iter(0..count), Vec::from_iter((0..count).rev()));
        let packed = stream.download_packed_blocks(&from, len, &backwards, Format::Bf16, &pool)?;
        drop(stream.upload_packed_blocks(packed.wait()?, &to, len, &forwards)?);
        data::compare(&read(&stream, &to)?, &reversed(&bytes, len))?;
    }
    Ok(())
}

fn a_run_of_pieces_moves_in_any_order(rig: &Rig) -> Outcome {
    let (stream, _pool) = setup(rig)?;
    for stream in [
        stream,
        Stream::per_thread(rig.device()),
        Stream::legacy(rig.device()),
    ] {
        for shape @ (count, len) in [(2, 1), (23, PIECE + 1), (3, 100_001)] {
            for per_launch in [2, 5, 1000] {
                let plan = backwards(count, len).pieces_per_launch(per_launch);
                pieces_round_trip(&stream, &plan, shape)?;
            }
        }
    }
    Ok(())
}

fn a_held_stream_holds_up_no_call_and_no_other_stream(rig: &Rig) -> Outcome {
    let ((stream, pool), other) = (setup(rig)?, Stream::new(rig.device())?);
    let [old, new] = [1, 2].map(|seed| weights(&mut Rng::with_seed(seed), 9 * TILE, Format::Bf16));
    let (dev, theirs) = (filled(&stream, &old)?, filled(&stream, &old)?);
    let (later, back) = (
        PinnedBuf::from_slice(rig.device(), &new)?,
        filled(&stream, &old)?,
    );
    pool.reserve(1 << 20)?;
    let hold = rig.hold(&stream)?;
    let written = stream.upload(later, &dev)?;
    let held = stream.download_packed(&dev, Format::Bf16, &pool)?;
    let free = other
        .download_packed(&theirs, Format::Bf16, &pool)?
        .wait()?;
    assert!(!held.wait_timeout(MOMENT));
    hold.release();
    for (packed, expected) in [(held.wait()?, &new), (free, &old)] {
        drop(other.upload_packed(packed, &back)?);
        data::compare(&read(&other, &back)?, expected)?;
    }
    assert!(!hold.timed_out());
    Ok(written.wait().map(drop)?)
}

fn jobs_on_one_stream_share_the_scratch_in_order(rig: &Rig) -> Outcome {
    let ((stream, pool), rng) = (setup(rig)?, &mut Rng::with_seed(4));
    let all = Vec::from_iter([7, 7, 3, 8].map(|tiles| mixed(rng, tiles * TILE, Format::Bf16)));
    let devs = Result::<Vec<_>>::from_iter(all.iter().map(|bytes| filled(&stream, bytes)))?;
    pool.reserve(1 << 20)?;
    let hold = rig.hold(&stream)?;
    let start = |dev: &DeviceView<u8>| stream.download_packed(dev, Format::Bf16, &pool);
    let downloads = Result::<Vec<_>>::from_iter(devs.iter().map(start))?;
    assert!(
        rig.as_sim()
            .is_none_or(|sim| sim.calls("cudaMallocAsync") == 1)
    );
    hold.release();
    for (download, bytes) in downloads.into_iter().zip(&all) {
        let back = filled(&stream, &vec![0; bytes.len()])?;
        drop(stream.upload_packed(download.wait()?, &back)?);
        data::compare(&read(&stream, &back)?, bytes)?;
    }
    Ok(())
}

fn a_graph_takes_no_scratch(rig: &Rig) -> Outcome {
    let ((stream, _pool), bytes) = (setup(rig)?, data::random::<u8>(9 * PIECE, 1));
    let host = HostView::from(PinnedBuf::from_slice(rig.device(), &bytes)?);
    let (dev, plan) = (
        DeviceBuf::zeroed(rig.device(), bytes.len())?,
        backwards(9, PIECE),
    );
    let graph = rig.capture(&stream, || {
        Ok(stream.enqueue_upload_pieces([&host], [&dev], &plan)?)
    })?;
    graph.launch(&stream)?;
    assert!(
        rig.as_sim()
            .is_none_or(|sim| sim.calls("cudaMallocAsync") == 0)
    );
    Ok(data::compare(
        &read(&stream, &dev)?,
        &reversed(&bytes, PIECE),
    )?)
}

fn a_full_pool_holds_more_packed_than_plain(rig: &Rig) -> Outcome {
    const SIZE: usize = 4 * TILE;
    const LIMIT: usize = 64 * SIZE;
    let (stream, _) = super::setup(rig)?;
    let dev = filled(
        &stream,
        &weights(&mut Rng::with_seed(1), SIZE, Format::Bf16),
    )?;
    for (reserved, in_flight) in [(0, 1), (0, 8), (LIMIT, 1), (LIMIT, 8)] {
        let (pool, mut kept) = (
            Pool::builder(rig.device()).limit(LIMIT).build()?,
            Vec::new(),
        );
        pool.reserve(reserved)?;
        let start = |_| stream.download_packed(&dev, Format::Bf16, &pool).ok();
        while let some @ [_, ..] =
            &mut Vec::from_iter((0..in_flight).map(start).filter(Option::is_some))[..]
        {
            for download in some.iter_mut().filter_map(Option::take) {
                kept.push(download.wait()?);
            }
        }
        assert!(kept.len() >= 76, "{} of {in_flight} at a time", kept.len());
    }
    Ok(())
}

fn a_pool_of_exactly_its_room_takes_a_download(rig: &Rig) -> Outcome {
    let (stream, _) = setup(rig)?;
    for (len, part) in [(5 * TILE + 1, None), (5 * TILE + 1, Some(TILE)), (1, None)] {
        set_part_bytes(rig.device(), part)?;
        let limit = Packed::room_for(len).next_multiple_of(4096);
        let pool = Pool::builder(rig.device()).limit(limit).build()?;
        there_and_back(
            &(stream.clone(), pool),
            &data::random(len, 1),
            Format::Bf16,
            [0, 0],
        )?;
    }
    Ok(())
}

fn full_size_jobs_come_back(rig: &Rig) -> Outcome {
    let (stream, pool) = (
        Stream::new(rig.device())?,
        Pool::builder(rig.device()).build()?,
    );
    let some = mixed(&mut Rng::with_seed(5), (9 << 20) + 2, Format::Bf16);
    pieces_round_trip(&stream, &backwards(5000, 32 << 10), (5000, 32 << 10))?;
    there_and_back(&(stream, pool), &some.repeat(30), Format::Bf16, [0, 2])?;
    Ok(())
}

fn scratch_is_bounded_and_given_back_when_idle(rig: &Rig) -> Outcome {
    const LIMIT: usize = 8 * TILE;
    let ((stream, pool), sim) = (setup(rig)?, sim(rig));
    assert_eq!(rig.device().set_max_scratch(LIMIT)?, 256 << 20);
    let dev = filled(&stream, &vec![1; 9 * TILE])?;
    let mut flying = Vec::new();
    for _ in 0..4 {
        let stream = Stream::new(rig.device())?;
        flying.push((
            rig.hold(&stream)?,
            stream.download_packed(&dev, Format::Bf16, &pool)?,
        ));
    }
    let scratch = sim.report().device_bytes - dev.len();
    assert!(LIMIT / 2 < scratch && scratch <= LIMIT, "{scratch}");
    for (hold, download) in flying {
        hold.release();
        download.wait()?;
    }
    // A report would free it, and so is not asked for until it has gone by itself.
    drop(
        stream
            .download_packed(dev.slice(..TILE)?, Format::Bf16, &pool)?
            .wait()?,
    );
    eventually(|| sim.calls("cudaFreeAsync") == sim.calls("cudaMallocAsync"));
    assert_eq!(sim.report().device_bytes, dev.len());

    let _hold = rig.hold(&stream)?;
    let _small = stream.download_packed(dev.slice(..TILE)?, Format::Bf16, &pool)?;
    assert!((1..=TILE).contains(&(sim.report().device_bytes - dev.len())));
    Ok(())
}

fn a_finished_transfer_that_is_kept_holds_no_scratch(rig: &Rig) -> Outcome {
    let ((stream, _pool), sim) = (setup(rig)?, sim(rig));
    let (host, dev) = (
        alloc(rig.device(), 9 * PIECE)?,
        filled(&stream, &[0; 9 * PIECE])?,
    );
    let _kept = stream.upload_pieces(vec![host], [&dev], backwards(9, PIECE))?;
    eventually(|| sim.calls("cudaFreeAsync") == 1);
    Ok(())
}

fn uploads_of_nearly_one_size_share_a_lane(rig: &Rig) -> Outcome {
    let (stream, _pool) = setup(rig)?;
    let (dev, _hold) = (filled(&stream, &[0; 20 * PIECE])?, rig.hold(&stream)?);
    for len in (PIECE..PIECE + 60).step_by(20) {
        let host = alloc(rig.device(), 16 * len)?;
        drop(stream.upload_pieces(vec![host], [&dev], backwards(16, len))?);
    }
    assert_eq!(sim(rig).calls("cudaMallocAsync"), 1);
    Ok(())
}

fn data_that_shrinks_less_still_saves_room(rig: &Rig) -> Outcome {
    const SIZE: usize = 8 * TILE;
    let (stream, _) = super::setup(rig)?;
    let some = weights(&mut Rng::with_seed(1), 6 * TILE, Format::Bf16);
    let dev = filled(&stream, &[some, data::random(2 * TILE, 1)].concat())?;
    let pool = Pool::builder(rig.device()).limit(32 * SIZE).build()?;
    let download = || {
        stream
            .download_packed(&dev, Format::Bf16, &pool)
            .ok()?
            .wait()
            .ok()
    };
    let kept = Vec::from_iter(std::iter::from_fn(download));
    assert!(kept[0].pinned_bytes() > SIZE / 4 * 3);
    assert!(kept.len() >= 37, "{}", kept.len());
    Ok(())
}

fn pieces_with_a_gap_or_a_cap_take_no_scratch(rig: &Rig) -> Outcome {
    let ((stream, _pool), sim) = (setup(rig)?, sim(rig));
    pieces_round_trip(&stream, &backwards(9, PIECE).max_blocks(2), (9, PIECE))?;
    let (host, dev) = (
        PinnedBuf::from_slice(rig.device(), &[1, 2, 3])?,
        filled(&stream, &[0; 3])?,
    );
    // As long as their span, but with one byte twice and one not at all.
    let pieces =
        [(0, 0), (0, 1), (2, 2)].map(|(from, to)| Piece::new(1).host(0, from).device(0, to));
    drop(stream.upload_pieces(vec![host], [&dev], pieces)?);
    assert_eq!(read(&stream, &dev)?, [1, 1, 3]);
    assert_eq!(sim.calls("cudaMallocAsync"), 0);
    pieces_round_trip(&stream, &backwards(9, PIECE), (9, PIECE))?;
    assert!(sim.calls("cudaMallocAsync") > 0);
    Ok(())
}

fn a_transfer_works_when_the_device_is_full(rig: &Rig) -> Outcome {
    let both = setup(rig)?;
    let full = sim(rig).inject(Failure::of("cudaMallocAsync").for_good());
    there_and_back(&both, &data::random(5 * TILE, 2), Format::Bf16, [0, 0])?;
    pieces_round_trip(&both.0, &backwards(9, PIECE), (9, PIECE))?;
    assert!(full.fired());
    Ok(())
}

#[cfg(target_os = "linux")]
fn a_run_crosses_the_seams_of_shared_memory(rig: &Rig) -> Outcome {
    const LEN: usize = 300_000;
    let ((stream, _pool), bytes) = (setup(rig)?, data::random::<u8>(9 * LEN, 1));
    let memory = cuda_pinned::SharedMemory::create(bytes.len())?;
    let host = memory
        .pinning(rig.device())
        .part_size(2 << 20)
        .run()?
        .slice(..bytes.len())?;
    let dev = DeviceBuf::zeroed(rig.device(), bytes.len())?;
    host.write(&bytes)?;
    stream.enqueue_upload_pieces([&host], [&dev], backwards(9, LEN))?;
    assert_eq!(
        (host.seams().len(), sim(rig).calls("cudaMallocAsync")),
        (1, 1)
    );
    Ok(data::compare(
        &read(&stream, &dev)?,
        &reversed(&bytes, LEN),
    )?)
}
