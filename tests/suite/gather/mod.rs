//! Scatter and gather.

use std::sync::Arc;
use std::thread;

use cuda_pinned::gather::{Method, Piece, Plan, load_kernel};
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    AllocFlags, AllocOptions, CudaError, DeviceBuf, DeviceView, ErrorKind, PinnedBuf, Pool,
    RegisterFlags, Stream, raw, register, register_with, with_registered_mut,
};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{PAGE, Pages};
use crate::harness::Outcome;

cases![
    both(each_method_moves_any_mix_of_sizes_and_alignments),
    both(the_kernel_is_right_with_any_grid_and_table),
    both(one_plan_runs_both_ways_with_other_buffers),
    both(the_kernel_reaches_every_kind_of_pinned_memory),
    both(the_method_follows_size_options_stream_and_memory),
    both(bad_pieces_are_refused_and_move_nothing),
    both(views_that_alias_are_refused_only_where_pieces_meet),
    both(read_only_memory_is_refused_in_any_buffer),
    both(a_dropped_transfer_keeps_its_buffers_until_the_stream_passes),
    both(a_buffer_that_is_pinned_in_part_is_kept_from_the_kernel),
    sim(an_empty_job_makes_no_call),
    sim(pool_buffers_cost_no_calls_of_their_own),
    sim(a_kernel_that_does_not_load_is_done_without),
    sim(an_old_driver_gets_a_loop).machine(|| Sim::builder().batch_copy(false)),
    sim(each_device_has_its_own_kernel_and_pins).machine(|| Sim::builder().devices(2)),
    sim(a_registration_that_is_ending_waits_for_the_kernel),
    sim(each_method_works_where_the_device_has_addresses_of_its_own)
        .machine(|| Sim::builder().host_addresses(false)),
];

const METHODS: [Method; 3] = [Method::Kernel, Method::Batch, Method::Loop];

fn filled(stream: &Stream, values: &[u8]) -> cuda_pinned::Result<DeviceView<u8>> {
    let device = DeviceBuf::zeroed(stream.device(), values.len())?.view();
    stream.scope(|s| s.upload(values, &device))?;
    Ok(device)
}

fn read(stream: &Stream, device: &DeviceView<u8>) -> cuda_pinned::Result<Vec<u8>> {
    let mut values = vec![0; device.len()];
    stream.scope(|s| s.download(device, &mut values))?;
    Ok(values)
}

/// What `method` comes to on this machine.
fn offered(rig: &Rig, method: Method) -> Method {
    match method {
        Method::Batch if rig.device().info().driver_version < (12, 8) => Method::Loop,
        _ => method,
    }
}

/// Swaps the halves of eight elements.
fn swap() -> Plan {
    Plan::new([Piece::new(4).device(0, 4), Piece::new(4).host(0, 4)])
}

const EIGHT: [u8; 8] = [1, 2, 3, 4, 5, 6, 7, 8];
const SWAPPED: [u8; 8] = [5, 6, 7, 8, 1, 2, 3, 4];

/// Moves `count` random pieces up and then down, between three buffers on each side, and compares
/// every byte, those in the gaps too.
fn random_trip(rig: &Rig, count: usize, method: Method, tune: impl Fn(Plan) -> Plan) -> Outcome {
    let (mut ends, mut moves) = ([[0; 3]; 2], Vec::new());
    for dice in data::random::<[u32; 8]>(count, count as u64) {
        let [scale, size, order, dice @ ..] = dice.map(|die| die as usize);
        let len = size
            % if scale % 61 == 0 {
                200_000
            } else {
                2 << (scale % 12)
            };
        let [host, device] = [0, 1].map(|side| {
            let index = dice[side] % 3;
            let offset = ends[side][index] + dice[2 + side] % 3;
            ends[side][index] = offset + len;
            (index, offset)
        });
        moves.push((order, host, device, len));
    }
    moves.sort_unstable();
    let piece = |&(_, (h, at_h), (d, at_d), len)| Piece::new(len).host(h, at_h).device(d, at_d);
    let plan = tune(moves.iter().map(piece).collect::<Plan>().prefer(method));

    let stream = Stream::new(rig.device())?;
    let noise =
        |side: usize, seed| ends[side].map(|end| data::random::<u8>(end + 20, seed + end as u64));
    let (sent, mut on_device, mut on_host) = (noise(0, 1), noise(1, 2), noise(0, 3));
    let (mut hosts, mut devices) = (Vec::new(), Vec::new());
    for (host, device) in sent.iter().zip(&on_device) {
        hosts.push(PinnedBuf::from_slice(rig.device(), host)?);
        devices.push(filled(&stream, device)?);
    }
    assert_eq!(plan.method(&stream, &hosts)?, offered(rig, method));

    let mut hosts = stream.upload_pieces(hosts, &devices, &plan)?.wait()?;
    for (host, other) in hosts.iter_mut().zip(&on_host) {
        host.copy_from_slice(other);
    }
    stream.scope(|s| s.download_pieces(&devices, &mut hosts, &plan))?;

    for &(_, (h, at_h), (d, at_d), len) in &moves {
        on_device[d][at_d..][..len].copy_from_slice(&sent[h][at_h..][..len]);
        on_host[h][at_h..][..len].copy_from_slice(&sent[h][at_h..][..len]);
    }
    for index in 0..3 {
        data::compare(&read(&stream, &devices[index])?, &on_device[index])?;
        data::compare(&hosts[index], &on_host[index])?;
    }
    Ok(())
}

fn each_method_moves_any_mix_of_sizes_and_alignments(rig: &Rig) -> Outcome {
    for method in METHODS {
        random_trip(rig, 9, method, |plan| plan)?;
        random_trip(rig, 400, method, |plan| plan)?;
    }
    Ok(())
}

fn the_kernel_is_right_with_any_grid_and_table(rig: &Rig) -> Outcome {
    for (count, blocks, threads, per_launch) in [
        (3200, 64, 256, usize::MAX),
        (300, 1, 0, 128),
        (301, u32::MAX, 33, 129),
        (30, 3, u32::MAX, 0),
    ] {
        random_trip(rig, count, Method::Kernel, |plan| {
            let plan = plan.max_blocks(blocks).threads_per_block(threads);
            plan.pieces_per_launch(per_launch)
        })?;
    }
    Ok(())
}

fn one_plan_runs_both_ways_with_other_buffers(rig: &Rig) -> Outcome {
    let (gpu, plan) = (rig.device(), swap());
    let stream = Stream::new(gpu)?;
    let bytes = filled(&stream, &[0; 8])?;
    stream.scope(|s| s.upload_pieces([&EIGHT], [&bytes], &plan))?;
    assert_eq!(read(&stream, &bytes)?, SWAPPED);

    // Offsets count elements, and a view starts where it was sliced.
    let wide = DeviceBuf::<[u16; 3]>::zeroed(gpu, 10)?;
    let source = Arc::new(PinnedBuf::from_fn(gpu, 9, |i| [i as u16 + 1; 3])?);
    let upload = stream.upload_pieces(vec![source], [wide.slice(1..)?], &plan)?;
    let back = vec![PinnedBuf::from_slice(gpu, &[[99; 3]; 9])?];
    let back = stream.download_pieces([&wide], back, &plan)?.wait()?;
    assert_eq!(back[0][..], [8, 1, 2, 3, 0, 5, 6, 7, 99].map(|n| [n; 3]));
    assert_eq!(upload.source()[0][8], [9; 3]);

    let error = stream.scope(|s| s.upload_pieces([&EIGHT[..7]], [&bytes], &plan));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::OutOfBounds);
    Ok(())
}

fn the_kernel_reaches_every_kind_of_pinned_memory(rig: &Rig) -> Outcome {
    let (gpu, plan) = (rig.device(), swap());
    let stream = Stream::new(gpu)?;
    let up = |host: &[u8]| -> Outcome {
        let device = filled(&stream, &[0; 8])?;
        assert_eq!(plan.method(&stream, [host])?, Method::Kernel);
        stream.scope(|s| s.upload_pieces([host], [&device], &plan))?;
        assert_eq!(read(&stream, &device)?, SWAPPED);
        Ok(())
    };
    let both_ways = |host: &mut [u8]| -> Outcome {
        let device = filled(&stream, &SWAPPED)?;
        stream.scope(|s| s.download_pieces([&device], [&mut *host], &plan))?;
        assert_eq!(host, EIGHT);
        up(host)
    };
    let combined = AllocOptions::new().flags(AllocFlags::PORTABLE | AllocFlags::WRITE_COMBINED);
    for options in [AllocOptions::new().driver_allocated(true), combined] {
        both_ways(&mut options.alloc(gpu, 8)?)?;
    }
    both_ways(&mut Pool::builder(gpu).limit(1 << 20).build()?.alloc(8)?)?;
    both_ways(&mut register(gpu, vec![0; 11])?[3..])?;
    up(&register(gpu, Arc::<[u8]>::from(EIGHT))?)?;
    // SAFETY: the block has eight bytes, which are written first, and is freed after their use.
    unsafe {
        let block: *mut u8 = raw::alloc(gpu, 8, AllocFlags::PORTABLE)?;
        block.write_bytes(0, 8);
        both_ways(std::slice::from_raw_parts_mut(block, 8))?;
        raw::free(gpu, block)?;
    }
    Ok(())
}

fn the_method_follows_size_options_stream_and_memory(rig: &Rig) -> Outcome {
    let (gpu, batch) = (rig.device(), offered(rig, Method::Batch));
    let (stream, legacy) = (Stream::new(gpu)?, Stream::legacy(gpu));
    let pinned = PinnedBuf::from_slice(gpu, &EIGHT)?;
    for (plan, stream, host, expected) in [
        (swap(), &stream, &pinned[..], Method::Kernel),
        (swap(), &legacy, &pinned, Method::Kernel),
        (swap().max_blocks(0), &stream, &pinned, batch),
        (
            swap().max_blocks(0).prefer(Method::Kernel),
            &stream,
            &pinned,
            batch,
        ),
        (swap().max_blocks(0), &legacy, &pinned, Method::Loop),
        (swap().prefer(Method::Kernel), &stream, &EIGHT, Method::Loop),
    ] {
        assert_eq!(plan.method(stream, [host])?, expected, "{plan:?}");
        let device = filled(stream, &[0; 8])?;
        stream.scope(|s| s.upload_pieces([host], [&device], &plan))?;
        assert_eq!(read(stream, &device)?, SWAPPED);
    }

    let large = cuda_pinned::alloc::<u64>(gpu, 1 << 20)?;
    let method = |pieces: &[Piece]| Plan::new(pieces).method(&stream, [&large]);
    assert_eq!(method(&[Piece::new(1 << 20); 2])?, batch);
    assert_eq!(method(&[Piece::new(512); 2])?, Method::Kernel);
    assert_eq!(method(&[Piece::new(512)])?, Method::Loop);

    // One buffer in ordinary memory, beside one that is pinned.
    let (device, mut ordinary) = (filled(&stream, &EIGHT)?, [0; 4]);
    with_registered_mut(gpu, &mut [0; 4], RegisterFlags::default(), |pinned| {
        let pieces = [Piece::new(4), Piece::new(4).host(1, 0).device(0, 4)];
        let hosts = [&mut *pinned, &mut ordinary[..]];
        let moved = stream.scope(|s| s.download_pieces([&device], hosts, pieces));
        assert_eq!([&*pinned, &ordinary[..]].concat(), EIGHT);
        moved
    })??;
    Ok(())
}

fn bad_pieces_are_refused_and_move_nothing(rig: &Rig) -> Outcome {
    use ErrorKind::{OutOfBounds, Overlap};
    let stream = Stream::new(rig.device())?;
    let device = filled(&stream, &[0; 8])?;
    let mut hosts = vec![PinnedBuf::from_slice(rig.device(), &EIGHT)?];
    let (good, two) = (Piece::new(2).host(0, 3).device(0, 3), Piece::new(2));
    for (bad, up, kind) in [
        (two.host(0, 7), true, OutOfBounds),
        (two.device(0, 7), false, OutOfBounds),
        (two.host(1, 0), false, OutOfBounds),
        (two.device(usize::MAX, 0), true, OutOfBounds),
        (two.host(0, usize::MAX), true, OutOfBounds),
        (Piece::new(usize::MAX).device(0, 5), true, OutOfBounds),
        (two.device(0, 4), true, Overlap),
        (two.host(0, 2), false, Overlap),
        (good, true, Overlap),
    ] {
        let plan = Plan::new([good, bad]);
        // The second time, the plan answers from memory.
        for _ in 0..2 {
            let failed = match up {
                true => stream.upload_pieces(hosts, [&device], &plan).unwrap_err(),
                false => stream.download_pieces([&device], hosts, &plan).unwrap_err(),
            };
            assert_eq!(failed.error().kind(), kind, "{failed}");
            let named = if kind == Overlap {
                "pieces 0 and 1 "
            } else {
                "piece 1 "
            };
            assert!(failed.to_string().starts_with(named), "{failed}");
            hosts = failed.into_inner().ok_or("the buffers were lost")?;
        }
    }
    assert_eq!(hosts[0][..], EIGHT);
    assert_eq!(read(&stream, &device)?, [0; 8]);

    // Sources may overlap.
    stream
        .upload_pieces(hosts, [&device], [good, two.host(0, 3)])?
        .wait()?;
    assert_eq!(read(&stream, &device)?, [4, 5, 0, 4, 5, 0, 0, 0]);
    Ok(())
}

fn views_that_alias_are_refused_only_where_pieces_meet(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let (device, host) = (
        filled(&stream, &[0; 8])?,
        PinnedBuf::from_slice(rig.device(), &EIGHT)?,
    );
    let (views, two) = ([device.clone(), device.slice(1..)?], Piece::new(2));
    let upload = |at| {
        let pieces = [two, two.device(0, 6), two.host(0, 2).device(1, at)];
        stream.scope(|s| s.upload_pieces([&host], &views, pieces))
    };
    for at in [0, 4] {
        assert_eq!(upload(at).unwrap_err().kind(), ErrorKind::Overlap);
    }
    assert_eq!(read(&stream, &device)?, [0; 8]);
    upload(1)?;
    assert_eq!(read(&stream, &device)?, [1, 2, 3, 4, 0, 0, 1, 2]);
    Ok(())
}

fn read_only_memory_is_refused_in_any_buffer(rig: &Rig) -> Outcome {
    let (gpu, flags) = (
        rig.device(),
        RegisterFlags::PORTABLE | RegisterFlags::READ_ONLY,
    );
    let stream = Stream::new(gpu)?;
    let device = filled(&stream, &EIGHT)?;
    let mut read_only = register_with(gpu, vec![0u8; 4], flags)?;
    for first in [&mut cuda_pinned::alloc(gpu, 4)?[..], &mut [0; 4]] {
        let pieces = [Piece::new(4), Piece::new(4).host(1, 0)];
        let hosts = [&mut *first, &mut read_only[..]];
        let refused = stream.scope(|s| s.download_pieces([&device], hosts, pieces));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::ReadOnly);
        assert_eq!(first, [0; 4]);
    }
    Ok(())
}

fn a_buffer_that_is_pinned_in_part_is_kept_from_the_kernel(rig: &Rig) -> Outcome {
    let (stream, pages) = (Stream::new(rig.device())?, Pages::random());
    let method = cuda_pinned::with_registered(
        rig.device(),
        &pages.0[..PAGE],
        RegisterFlags::default(),
        |_| {
            let pieces = [Piece::new(8), Piece::new(8).host(0, 2 * PAGE).device(0, 8)];
            Plan::new(pieces).method(&stream, [&pages.0[..]])
        },
    )??;
    assert_eq!(method, Method::Loop);
    Ok(())
}

fn a_dropped_transfer_keeps_its_buffers_until_the_stream_passes(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, pool) = (
        Stream::new(gpu)?,
        Pool::builder(gpu).limit(1 << 20).build()?,
    );
    let device = filled(&stream, &[0; 8])?;
    let hosts = vec![pool.alloc_from_slice(&EIGHT)?];
    load_kernel(gpu)?;

    let hold = rig.hold(&stream)?;
    let upload = stream.upload_pieces(hosts, [&device], swap())?;
    assert!(!upload.is_done());
    drop(upload);
    let next = pool.alloc_from_slice(&[0xffu8; 8])?;
    assert!(pool.stats().parked_bytes > 0);
    assert!(!hold.timed_out());
    hold.release();
    assert_eq!(read(&stream, &device)?, SWAPPED);
    drop(next);
    Ok(())
}

fn simulator(rig: &Rig) -> &Sim {
    rig.as_sim().expect("this case is for the simulator")
}

fn an_empty_job_makes_no_call(rig: &Rig) -> Outcome {
    let (stream, sim) = (Stream::new(rig.device())?, simulator(rig));
    let nothing = DeviceBuf::<()>::zeroed(rig.device(), 8)?;
    let before = sim.total_calls();
    let (hosts, devices) = (Vec::<PinnedBuf<u8>>::new(), Vec::<DeviceView<u8>>::new());
    let upload = stream.upload_pieces(hosts, devices, [Piece::new(0).host(9, 9)])?;
    assert!(upload.wait()?.is_empty());
    stream.scope(|s| s.upload_pieces([&[(); 8]], [&nothing], swap()))?;
    assert_eq!(sim.total_calls(), before);
    Ok(())
}

fn pool_buffers_cost_no_calls_of_their_own(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), simulator(rig));
    let (stream, pool) = (
        Stream::new(gpu)?,
        Pool::builder(gpu).limit(8 << 20).build()?,
    );
    let device = filled(&stream, &[0; 4096])?;
    let hosts = (0..4096).map(|i| pool.alloc_from_slice(&[i as u8]));
    let hosts = hosts.collect::<Result<Vec<_>, _>>()?;
    let plan: Plan = (0..4096)
        .map(|i| Piece::new(1).host(i, 0).device(0, i))
        .collect();
    let before = sim.total_calls();
    let _hosts = stream.upload_pieces(hosts, [&device], plan)?.wait()?;
    assert!(sim.total_calls() - before < 40);
    assert_eq!(sim.calls("cuLaunchKernel"), 4);
    assert!(
        read(&stream, &device)?
            .into_iter()
            .eq((0..4096).map(|i| i as u8))
    );
    Ok(())
}

/// Uploads by `plan` on `stream`, checks the result, and says how it went.
fn swap_up(stream: &Stream, host: &[u8], plan: &Plan) -> cuda_pinned::Result<Method> {
    let device = filled(stream, &[0; 8])?;
    stream.scope(|s| s.upload_pieces([host], [&device], plan))?;
    assert_eq!(read(stream, &device)?, SWAPPED);
    plan.method(stream, [host])
}

fn a_kernel_that_does_not_load_is_done_without(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), simulator(rig));
    let (stream, host) = (Stream::new(gpu)?, PinnedBuf::from_slice(gpu, &EIGHT)?);
    swap_up(&stream, &host, &swap().max_blocks(0))?;
    assert_eq!(sim.calls("cuModuleLoadData"), 0);

    let refusal = CudaError::UnsupportedPtxVersion;
    sim.inject(Failure::of("cuModuleLoadData").error(refusal).for_good());
    assert_eq!(swap_up(&stream, &host, &swap())?, Method::Batch);
    assert_eq!(sim.calls("cuModuleLoadData"), 1);
    assert_eq!(load_kernel(gpu).unwrap_err().cuda(), Some(refusal));

    sim.clear_failures();
    load_kernel(gpu)?;
    load_kernel(gpu)?;
    assert_eq!(swap_up(&stream, &host, &swap())?, Method::Kernel);
    assert_eq!(sim.calls("cuModuleLoadData"), 3);
    Ok(())
}

fn an_old_driver_gets_a_loop(rig: &Rig) -> Outcome {
    let (stream, plan) = (Stream::new(rig.device())?, swap().prefer(Method::Batch));
    let host = PinnedBuf::from_slice(rig.device(), &EIGHT)?;
    assert_eq!(swap_up(&stream, &host, &plan)?, Method::Loop);
    Ok(())
}

fn each_device_has_its_own_kernel_and_pins(rig: &Rig) -> Outcome {
    let (gpu, plan) = (rig.device(), swap());
    let (near, far) = (Stream::new(gpu)?, Stream::new(&simulator(rig).device(1)?)?);
    let portable = PinnedBuf::from_slice(gpu, &EIGHT)?;
    let local = register_with(gpu, EIGHT.to_vec(), RegisterFlags::empty())?;
    assert_eq!(swap_up(&near, &local, &plan)?, Method::Kernel);
    assert_eq!(swap_up(&far, &portable, &plan)?, Method::Kernel);
    assert_eq!(swap_up(&far, &local, &plan)?, Method::Loop);

    let elsewhere = filled(&far, &[0; 8])?;
    let refused = near.scope(|s| s.upload_pieces([&portable], [&elsewhere], &plan));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::WrongDevice);
    Ok(())
}

/// A kernel faults on memory that was unregistered under it.
fn a_registration_that_is_ending_waits_for_the_kernel(rig: &Rig) -> Outcome {
    let (gpu, sim, plan) = (rig.device(), simulator(rig), swap());
    let (stream, shared) = (Stream::new(gpu)?, Arc::<[u8]>::from(EIGHT));
    let (device, registered) = (filled(&stream, &[0; 8])?, register(gpu, shared.clone())?);
    thread::scope(|threads| {
        stream.scope(|s| {
            let first = sim.hold(&stream)?;
            s.upload_pieces([&shared[..]], [&device], &plan)?;
            // It waits for that upload, so the memory stays pinned meanwhile.
            let ending = threads.spawn(|| drop(registered));
            thread::sleep(crate::fixture::MOMENT);
            let _second = sim.hold(&stream)?;
            s.upload_pieces([&shared[..]], [&device], &plan)?;
            assert_eq!(sim.calls("cuLaunchKernel"), 2);
            first.release();
            thread::sleep(crate::fixture::MOMENT);
            assert!(!ending.is_finished());
            Ok(())
        })
    })?;
    assert_eq!(read(&stream, &device)?, SWAPPED);
    Ok(())
}

fn each_method_works_where_the_device_has_addresses_of_its_own(rig: &Rig) -> Outcome {
    let host = PinnedBuf::from_slice(rig.device(), &EIGHT)?;
    let seen_at = cuda_pinned::query(rig.device(), host.as_ptr())?.device_address;
    assert!(seen_at.is_some_and(|address| address != host.as_ptr().addr() as u64));
    let trip = |method| random_trip(rig, 9, method, |plan| plan);
    METHODS.into_iter().try_for_each(trip)
}
