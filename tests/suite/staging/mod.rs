//! Ordinary memory through the stager: results, stream order and failures.

pub mod cancelling;
#[cfg(target_os = "linux")]
pub mod checkpoints;
pub mod files;
pub mod fill;
#[cfg(target_os = "linux")]
mod forks;
pub mod futures;
pub mod jobs;
#[cfg(target_os = "linux")]
pub mod linux;
#[cfg(target_os = "linux")]
pub mod process;
pub mod ring;
pub mod rows;
pub mod sharing;
pub mod small;

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    CudaError, DeviceBuf, ErrorKind, PinnedBuf, RegisterFlags, Stager, StagerBuilder, Stream,
    register, register_with, with_registered, with_registered_mut,
};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;

cases![
    both(any_size_and_alignment_makes_the_round_trip),
    both(the_smallest_ring_carries_a_large_job),
    both(faulting_in_a_new_vec_overwrites_nothing_that_arrived),
    both(an_upload_keeps_its_place_in_the_stream_and_frees_its_source),
    both(a_download_follows_the_work_before_it),
    both(a_pinned_source_is_free_again_on_return),
    both(a_range_that_is_partly_registered_is_copied_right),
    both(a_wrapped_stream_and_the_legacy_stream_work),
    both(padded_and_zero_sized_elements_make_the_round_trip),
    both(many_pieces_go_in_one_call),
    both(bad_input_is_refused_before_anything_is_enqueued),
    both(memory_in_flight_outlives_the_stager_and_the_device_buffer),
    both(a_fault_ends_a_job_with_an_error).own_process(),
    sim(jobs_of_unknown_fate_leave_slots_for_later_ones).leaks(),
    both(a_large_job_on_many_threads_makes_the_round_trip),
    sim(no_download_of_ordinary_memory_aborts)
        .leaks()
        .own_process(),
    sim(pinned_memory_stays_within_the_limit),
    sim(one_stager_serves_two_devices).machine(|| Sim::builder().devices(2)),
    sim(a_job_finishes_without_worker_threads).own_process(),
];

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// A small ring, so that modest jobs go round it many times.
pub fn small(rig: &Rig) -> cuda_pinned::Result<(Stager, Stream)> {
    let builder = Stager::builder(rig.device()).pinned_bytes(MIB).threads(4);
    Ok((builder.build()?, Stream::new(rig.device())?))
}

pub fn tuned(builder: StagerBuilder, values: &[(&str, usize)]) -> cuda_pinned::Result<Stager> {
    let tune = |builder: StagerBuilder, &(name, value)| builder.tune(name, value).expect(name);
    values.iter().fold(builder, tune).build()
}

/// Fills device memory by another way than the stager's.
pub fn on_device(stream: &Stream, bytes: &[u8]) -> cuda_pinned::Result<DeviceBuf<u8>> {
    let dev = DeviceBuf::zeroed(stream.device(), bytes.len())?;
    stream.scope(|s| s.upload(bytes, &dev))?;
    Ok(dev)
}

/// Reads device memory by another way than the stager's.
pub fn read_back(
    stream: &Stream,
    dev: &cuda_pinned::DeviceView<u8>,
) -> cuda_pinned::Result<Vec<u8>> {
    let mut bytes = vec![0xa5; dev.len()];
    stream.scope(|s| s.download(dev, &mut bytes))?;
    Ok(bytes)
}

pub fn round_trip(stager: &Stager, stream: &Stream, len: usize, seed: u64) -> Outcome {
    let dev = DeviceBuf::<u8>::zeroed(stream.device(), len)?;
    stager.upload(stream, &data::random(len, seed), &dev)?;
    Ok(data::check(&stager.download_vec(stream, &dev)?, seed)?)
}

fn any_size_and_alignment_makes_the_round_trip(rig: &Rig) -> Outcome {
    let (stager, stream) = (Stager::new(rig.device())?, Stream::new(rig.device())?);
    let sizes = [
        0,
        1,
        63,
        4096,
        16 * KIB,
        16 * KIB + 1,
        24 * KIB,
        24 * KIB + 1,
        64 * KIB,
        64 * KIB + 1,
        128 * KIB + 1,
        256 * KIB,
        256 * KIB + 1,
        MIB + 17,
        9 * MIB + 4099,
    ];
    for (seed, len) in sizes.into_iter().enumerate() {
        let (from, on, to) = (seed * 7 % 64, seed * 13 % 64 + 1, seed * 29 % 64 + 1);
        let source = data::random::<u8>(from + len, seed as u64);
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), on + len + 64)?;
        stager.upload(&stream, &source[from..], dev.slice(on..on + len)?)?;
        let expected = [&vec![0; on], &source[from..], &[0; 64]].concat();
        data::compare(&read_back(&stream, &dev)?, &expected)?;

        let mut back = vec![0xee; to + len + 64];
        stager.download(&stream, dev.slice(on..on + len)?, &mut back[to..to + len])?;
        data::compare(
            &back,
            &[&vec![0xee; to], &source[from..], &[0xee; 64]].concat(),
        )?;
        data::compare(&stager.download_vec(&stream, &dev)?, &expected)?;
    }
    Ok(())
}

fn the_smallest_ring_carries_a_large_job(rig: &Rig) -> Outcome {
    let builder = Stager::builder(rig.device());
    for bad in [
        builder.clone().pinned_bytes(16 * KIB - 1),
        builder.clone().threads(0),
    ] {
        assert_eq!(bad.build().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let stager = builder.pinned_bytes(16 * KIB).threads(1).build()?;
    round_trip(&stager, &Stream::new(rig.device())?, MIB + 5, 1)
}

fn faulting_in_a_new_vec_overwrites_nothing_that_arrived(rig: &Rig) -> Outcome {
    let (stream, len) = (Stream::new(rig.device())?, 7 * MIB + 4097);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), len)?;
    // Faults write zeros, so every one that came late would show.
    let ones = vec![0xff; len];
    stream.scope(|s| s.upload(&ones, &dev))?;
    // Chunks far smaller than a huge page, not a divisor of one, and larger than one.
    for (pinned, threads) in [(64 * KIB, 3), (6 * MIB, 8), (64 * MIB, 1), (64 * MIB, 16)] {
        let builder = Stager::builder(rig.device()).pinned_bytes(pinned);
        let stager = builder.threads(threads).build()?;
        for len in [4 * MIB, len] {
            data::compare(
                &stager.download_vec(&stream, dev.slice(..len)?)?,
                &ones[..len],
            )?;
        }
    }
    Ok(())
}

fn an_upload_keeps_its_place_in_the_stream_and_frees_its_source(rig: &Rig) -> Outcome {
    let (stager, stream) = (Stager::new(rig.device())?, Stream::new(rig.device())?);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), MIB)?;
    let (before, after) = (
        PinnedBuf::from_fn(rig.device(), MIB, |_| 1)?,
        cuda_pinned::alloc(rig.device(), MIB)?,
    );
    let mut source = data::random(MIB, 2);
    let hold = rig.hold(&stream)?;
    let before = stream.download(&dev, before)?;
    stager.upload(&stream, &source, &dev)?;
    source.fill(0xff);
    let after = stream.download(&dev, after)?;
    assert!(!hold.timed_out());
    hold.release();
    data::compare(&before.wait()?, &vec![0; MIB])?;
    Ok(data::check(&after.wait()?, 2)?)
}

fn a_download_follows_the_work_before_it(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for len in [100, 3 * MIB] {
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), len)?;
        let source = PinnedBuf::from_slice(rig.device(), &data::random(len, 3))?;
        rig.busy(&stream, std::time::Duration::from_millis(20))?;
        let upload = stream.upload(source, &dev)?;
        data::check(&stager.download_vec(&stream, &dev)?, 3)?;
        upload.wait()?;
    }
    Ok(())
}

fn a_pinned_source_is_free_again_on_return(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for len in [64, 20 * KIB, 100 * KIB, 2 * MIB] {
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), len)?;
        let mut pinned = PinnedBuf::from_slice(rig.device(), &data::random(len, 4))?;
        rig.busy(&stream, std::time::Duration::from_millis(20))?;
        stager.upload(&stream, &pinned, &dev)?;
        pinned.fill(0);
        stager.download(&stream, &dev, &mut pinned)?;
        data::check(&pinned, 4)?;
    }
    Ok(())
}

fn a_range_that_is_partly_registered_is_copied_right(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let gpu = rig.device();
    for len in [8 * KIB, 24 * KIB, 96 * KIB, 2 * MIB] {
        for pinned in [0..len / 2, len / 2..len, len / 4..len / 2] {
            let (source, dev) = (data::random::<u8>(len, 5), DeviceBuf::zeroed(gpu, len)?);
            let flags = RegisterFlags::default();
            with_registered(gpu, &source[pinned.clone()], flags, |_| {
                stager.upload(&stream, &source, &dev)
            })??;
            let mut back = vec![0u8; len];
            let start = back[pinned.clone()].as_mut_ptr();
            // SAFETY: the range is unregistered below, while `back` lives and nothing is in flight.
            let downloaded = unsafe {
                cuda_pinned::raw::register(gpu, start, pinned.len(), flags)?;
                let downloaded = stager.download(&stream, &dev, &mut back);
                cuda_pinned::raw::unregister(gpu, start)?;
                downloaded
            };
            downloaded?;
            data::check(&back, 5)?;
            back.fill(0);
            with_registered_mut(gpu, &mut back, flags, |all| {
                stager.download(&stream, &dev, all)
            })??;
            data::check(&back, 5)?;
        }
    }
    Ok(())
}

fn a_wrapped_stream_and_the_legacy_stream_work(rig: &Rig) -> Outcome {
    let (stager, _) = small(rig)?;
    let foreign = rig.foreign_stream()?;
    // SAFETY: the owner keeps the stream alive, and nobody captures it.
    let wrapped = unsafe { Stream::from_raw(rig.device(), foreign.as_raw(), foreign) }?;
    for len in [4 * KIB, 3 * MIB] {
        round_trip(&stager, &wrapped, len, 6)?;
        round_trip(&stager, &Stream::legacy(rig.device()), len, 7)?;
    }
    Ok(())
}

fn padded_and_zero_sized_elements_make_the_round_trip(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let values = Vec::from_iter((0..50_000u64).map(|i| (i as u8, i * i)));
    let dev = DeviceBuf::zeroed(rig.device(), values.len())?;
    stager.upload(&stream, &values, &dev)?;
    // SAFETY: the memory holds the values that were just uploaded.
    assert!(stager.download_vec(&stream, unsafe { dev.assume_valid() })? == values);
    let nothing = DeviceBuf::<()>::zeroed(rig.device(), 9)?;
    stager.upload(&stream, &[(); 9], &nothing)?;
    assert_eq!(stager.download_vec(&stream, &nothing)?.len(), 9);
    Ok(())
}

fn many_pieces_go_in_one_call(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let sizes = Vec::from_iter((0..150).map(|i: usize| {
        if i % 50 == 7 {
            MIB + i
        } else {
            i * i * 37 % 9000
        }
    }));
    let sources = Vec::from_iter(sizes.iter().map(|&len| data::random::<u8>(len, len as u64)));
    let pinned = register(rig.device(), sources[57].clone())?;
    let devs: Vec<_> = sizes
        .iter()
        .map(|&len| DeviceBuf::zeroed(rig.device(), len))
        .collect::<Result<_, _>>()?;
    let mut job = stager.uploads(&stream);
    for (index, (source, dev)) in sources.iter().zip(&devs).enumerate() {
        job.slice(if index == 57 { &pinned[..] } else { source }, dev);
    }
    job.run()?;

    let mut backs = Vec::from_iter(sizes.iter().map(|&len| vec![0xee; len]));
    let mut pinned_back = cuda_pinned::alloc(rig.device(), sizes[7])?;
    {
        let mut job = stager.downloads(&stream);
        for (back, dev) in backs.iter_mut().zip(&devs) {
            job.slice(dev, back);
        }
        job.slice(&devs[7], &mut pinned_back).run()?;
    }
    assert!(backs == sources);
    Ok(data::compare(&pinned_back, &sources[7])?)
}

fn bad_input_is_refused_before_anything_is_enqueued(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 10)?;
    assert_eq!(
        stager.upload(&stream, &[1; 9], &dev).unwrap_err().kind(),
        ErrorKind::LengthMismatch
    );
    assert_eq!(
        stager
            .download(&stream, &dev, &mut [1; 11])
            .unwrap_err()
            .kind(),
        ErrorKind::LengthMismatch
    );
    let error = stager
        .uploads(&stream)
        .slice(&[1; 10], &dev)
        .slice(&[1; 3], &dev)
        .run()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LengthMismatch);
    assert!(error.to_string().starts_with("piece 1:"), "{error}");

    let mut read_only = register_with(rig.device(), vec![3u8; 10], RegisterFlags::READ_ONLY)?;
    assert_eq!(
        stager
            .download(&stream, &dev, &mut read_only)
            .unwrap_err()
            .kind(),
        ErrorKind::ReadOnly
    );
    let error = stager
        .downloads(&stream)
        .slice(&dev, &mut read_only)
        .run()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ReadOnly);
    assert_eq!(read_only[..], [3; 10]);

    let capture = rig.begin_capture(&stream)?;
    assert_eq!(
        stager.upload(&stream, &[1; 10], &dev).unwrap_err().kind(),
        ErrorKind::Capturing
    );
    let error = stager
        .uploads(&stream)
        .reader(&[1; 10][..], &dev)
        .run()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Capturing);
    capture.end()?;
    assert_eq!(read_back(&stream, &dev)?, [0; 10]);
    Ok(())
}

fn memory_in_flight_outlives_the_stager_and_the_device_buffer(rig: &Rig) -> Outcome {
    let (stager, stream) = (Stager::new(rig.device())?, Stream::new(rig.device())?);
    let [kept, dropped, tiny] =
        [300 * KIB, 300 * KIB, 8].map(|len| DeviceBuf::<u8>::zeroed(rig.device(), len));
    let (kept, source) = (kept?, data::random(300 * KIB, 12));
    let hold = rig.hold(&stream)?;
    stager.upload(&stream, &source, &kept)?;
    stager.upload(&stream, &source, &dropped?)?;
    if rig.as_sim().is_some() {
        // On a GPU the driver may wait for the stream here.
        stager.upload(&stream, &source[..8], &tiny?)?;
    }
    drop(stager);
    assert!(!hold.timed_out());
    hold.release();
    Ok(data::check(&read_back(&stream, &kept)?, 12)?)
}

fn a_fault_ends_a_job_with_an_error(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (mut host, dev) = (
        vec![1u8; 4 * MIB],
        DeviceBuf::zeroed(rig.device(), 4 * MIB)?,
    );
    rig.busy(&stream, std::time::Duration::from_millis(30))?;
    rig.fault(&stream)?;
    let up = stager.upload(&stream, &host, &dev).unwrap_err();
    let down = stager.download(&stream, &dev, &mut host).unwrap_err();
    assert_eq!(
        [up.cuda(), down.cuda()],
        [Some(CudaError::IllegalAddress); 2]
    );
    Ok(())
}

fn a_large_job_on_many_threads_makes_the_round_trip(rig: &Rig) -> Outcome {
    // The thresholds are lowered, so that a modest job takes every kind of copy.
    for (bits, demoting) in [(512, 1), (256, 1), (256, usize::MAX), (0, 1)] {
        let values = [
            ("vector_bits", bits),
            ("demoting_workers", demoting),
            ("long_job", MIB),
            ("burst", 2 * MIB),
            ("window", 2 * MIB),
        ];
        let stager = tuned(Stager::builder(rig.device()).threads(12), &values)?;
        round_trip(&stager, &Stream::new(rig.device())?, 6 * MIB + 3, 16)?;
    }
    Ok(())
}

fn jobs_of_unknown_fate_leave_slots_for_later_ones(rig: &Rig) -> Outcome {
    let (stream, sim) = (Stream::new(rig.device())?, rig.as_sim().unwrap());
    let stager = Stager::builder(rig.device())
        .pinned_bytes(16 * KIB)
        .build()?;
    let (source, dev) = (
        data::random::<u8>(KIB, 18),
        DeviceBuf::zeroed(rig.device(), KIB)?,
    );
    // Each of these loses one of the four slots.
    for _ in 0..3 {
        sim.inject(Failure::of("cudaStreamSynchronize").for_good());
        sim.inject(Failure::of("cudaEventRecord").for_good());
        assert!(stager.download_vec(&stream, &dev).is_err());
        sim.clear_failures();
    }
    stager.uploads(&stream).reader(&source[..], &dev).run()?;
    Ok(data::check(&read_back(&stream, &dev)?, 18)?)
}

fn pinned_memory_stays_within_the_limit(rig: &Rig) -> Outcome {
    let (stager, sim) = (Stager::new(rig.device())?, rig.as_sim().unwrap());
    round_trip(&stager, &Stream::new(rig.device())?, 70 * MIB, 13)?;
    assert_eq!(
        sim.calls("cudaHostRegister") + sim.calls("cudaHostAlloc"),
        1
    );
    assert_eq!(sim.report().pinned_bytes, 64 * MIB);
    Ok(())
}

fn one_stager_serves_two_devices(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let other = rig.as_sim().unwrap().device(1)?;
    round_trip(&stager, &Stream::new(&other)?, 2 * MIB, 14)?;
    let error = stager
        .upload(&stream, &[0u8; 4], &DeviceBuf::zeroed(&other, 4)?)
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WrongDevice);
    Ok(())
}

fn a_job_finishes_without_worker_threads(rig: &Rig) -> Outcome {
    let refusal = rig
        .as_sim()
        .unwrap()
        .inject(Failure::of("pthread_create").for_good());
    let (stager, stream) = small(rig)?;
    round_trip(&stager, &stream, 5 * MIB, 15)?;
    assert!(refusal.fired());
    Ok(())
}

fn no_download_of_ordinary_memory_aborts(rig: &Rig) -> Outcome {
    let sim = rig.as_sim().unwrap();
    for len in [1, 4 * KIB, 24 * KIB, 64 * KIB, 128 * KIB + 1, MIB] {
        let (mut failures, source) = (0, data::random::<u8>(len, 22));
        // The second ring is too small for most of these, which then go through ordinary memory.
        for (pinned, nth) in [MIB, 16 * KIB]
            .into_iter()
            .flat_map(|pinned| (1..16).map(move |nth| (pinned, nth)))
        {
            let (stager, stream) = (
                Stager::builder(rig.device()).pinned_bytes(pinned).build()?,
                Stream::new(rig.device())?,
            );
            let (dev, mut back) = (on_device(&stream, &source)?, vec![0; len]);
            sim.inject(Failure::any().nth(nth).for_good());
            let ran = stager.download(&stream, &dev, &mut back);
            sim.clear_failures();
            let on_return = back.clone();
            sim.settle();
            data::compare(&back, if ran.is_ok() { &source } else { &on_return })?;
            failures += usize::from(ran.is_err());
        }
        assert!(failures > 0);
    }
    Ok(())
}
