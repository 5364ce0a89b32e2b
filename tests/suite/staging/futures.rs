//! Staged copies that own their memory, and are awaited.

use std::sync::Arc;
use std::thread;

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{DeviceBuf, Error, ErrorKind, PinnedBuf, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use super::{KIB, MIB, on_device, small};
use crate::fixture::{
    Flag, LEN, MOMENT, OnDrop, block_on, elsewhere, eventually, foreign_view, is_pending, read,
    refused, sim, unwind, values, waker,
};
use crate::harness::Outcome;

cases![
    both(any_owner_of_a_slice_makes_the_round_trip),
    both(any_size_makes_the_round_trip),
    both(tokio_tasks_share_a_stager),
    both(a_copy_starts_after_the_work_before_it),
    both(a_copy_waits_for_no_later_work_and_needs_no_polling),
    both(a_busy_stream_holds_up_no_other),
    both(the_per_thread_stream_is_that_of_the_call),
    both(a_refused_call_gives_the_owner_back),
    both(cancelling_behind_a_busy_stream_blocks_nobody),
    both(a_waker_that_panics_stops_no_other_copy),
    both(a_fault_gives_the_owner_back).own_process(),
    sim(waiting_copies_hold_no_thread_and_no_block),
    sim(a_cancelled_copy_stops_early),
    sim(a_long_copy_lets_a_short_one_by),
    sim(a_failure_says_how_far_it_got),
    sim(short_copies_go_together_and_outlive_a_failure_of_that),
    sim(a_crowd_of_short_copies_needs_no_kernel),
    sim(without_threads_the_owner_comes_back),
    sim(memory_of_another_device_is_refused).machine(|| Sim::builder().devices(2)),
];

/// Tells of its end.
pub struct Body<T>(
    pub Vec<T>,
    #[expect(dead_code, reason = "it is for its drop")] pub OnDrop<'static>,
);

impl<T> AsRef<[T]> for Body<T> {
    fn as_ref(&self) -> &[T] {
        &self.0
    }
}

fn any_owner_of_a_slice_makes_the_round_trip(rig: &Rig) -> Outcome {
    fn there_and_back<A, B>(rig: &Rig, source: A, destination: B) -> Outcome
    where
        A: AsRef<[u32]> + Send + 'static,
        B: AsMut<[u32]> + Send + 'static,
    {
        let (stager, stream) = small(rig)?;
        let dev = DeviceBuf::zeroed_on(&stream, source.as_ref().len())?;
        let source = block_on(stager.upload_async(&stream, source, &dev))?;
        let mut back = block_on(stager.download_async(&stream, &dev, destination))?;
        Ok(data::compare(back.as_mut(), source.as_ref())?)
    }
    there_and_back(rig, values(), vec![0; LEN])?;
    there_and_back(
        rig,
        Arc::<[u32]>::from(values()),
        Box::<[u32]>::from([0; LEN]),
    )?;
    // These lie within their owners, which the futures move.
    there_and_back(rig, [7; LEN], [0; LEN])?;
    let pinned = |seed| PinnedBuf::from_slice(rig.device(), &data::random(MIB, seed));
    there_and_back(rig, pinned(1)?, pinned(2)?)
}

fn any_size_makes_the_round_trip(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    // A step is 2 MiB here, and ends in the middle of no element.
    for len in [0, 1, 100 * KIB, 2 * MIB / 3, 2 * MIB / 3 + 1, 3 * MIB] {
        let source = data::random::<[u8; 3]>(len, len as u64);
        let dev = DeviceBuf::zeroed(rig.device(), len)?;
        let source = block_on(stager.upload_async(&stream, source, &dev))?;
        data::compare(&read(&stream, &dev)?, &source)?;
        let back = block_on(stager.download_async(&stream, &dev, vec![[0; 3]; len]))?;
        data::compare(&back, &source)?;
    }
    let nothing = DeviceBuf::<()>::zeroed(rig.device(), 5)?;
    let units = block_on(stager.upload_async(&stream, vec![(); 5], &nothing))?;
    assert_eq!(units.len(), 5);
    Ok(())
}

fn tokio_tasks_share_a_stager(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let runtime = tokio::runtime::Builder::new_multi_thread().build()?;
    let tasks = Vec::from_iter((0..16).map(|task| {
        let (stager, stream, len) = (stager.clone(), stream.clone(), 1 + task * 200 * KIB);
        runtime.spawn(async move {
            let dev = DeviceBuf::<u8>::zeroed_on(&stream, len)?;
            let body = data::random(len, task as u64);
            let body = stager.upload_async(&stream, body, &dev).await?;
            let back = stager.download_async(&stream, &dev, vec![0; len]).await?;
            Ok::<_, Error>(back == body)
        })
    }));
    for task in tasks {
        assert!(runtime.block_on(task)??);
    }
    Ok(())
}

fn a_copy_starts_after_the_work_before_it(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let earlier = PinnedBuf::from_slice(rig.device(), &[1u8; 300 * KIB])?;
    let [read_later, written_later] = [0, 0].map(|_| on_device(&stream, &[0; 300 * KIB]));
    let (read_later, written_later, earlier) = (read_later?, written_later?, Arc::new(earlier));
    let hold = rig.hold(&stream)?;
    for dev in [&read_later, &written_later] {
        drop(stream.upload(Arc::clone(&earlier), dev)?);
    }
    let mut down = stager.download_async(&stream, &read_later, vec![9; 300 * KIB]);
    let mut up = stager.upload_async(&stream, vec![2; 300 * KIB], &written_later);
    thread::sleep(MOMENT);
    let waker = Flag::default().waker();
    assert!(is_pending(&mut down, &waker) && is_pending(&mut up, &waker));
    hold.release();
    data::compare(&block_on(down)?, &earlier)?;
    let source = block_on(up)?;
    Ok(data::compare(&read(&stream, &written_later)?, &source)?)
}

fn a_copy_waits_for_no_later_work_and_needs_no_polling(rig: &Rig) -> Outcome {
    let ((stager, stream), other) = (small(rig)?, Stream::new(rig.device())?);
    let dev = DeviceBuf::zeroed(rig.device(), LEN)?;
    rig.busy(&stream, MOMENT)?;
    let upload = stager.upload_async(&stream, values(), &dev);
    let hold = rig.hold(&stream)?;
    eventually(|| stager.download_vec(&other, &dev).unwrap() == values());
    assert_eq!(block_on(upload)?, values());
    assert!(!hold.timed_out());
    Ok(())
}

fn a_busy_stream_holds_up_no_other(rig: &Rig) -> Outcome {
    let ((stager, busy), free) = (small(rig)?, Stream::new(rig.device())?);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 3 * MIB)?;
    let hold = rig.hold(&busy)?;
    let waiting =
        Vec::from_iter((0..8).map(|_| stager.upload_async(&busy, vec![1; 3 * MIB], &dev)));
    let source = block_on(stager.upload_async(&free, data::random(3 * MIB, 1), &dev))?;
    let back = block_on(stager.download_async(&free, &dev, vec![0; 3 * MIB]))?;
    assert!(back == source && !hold.timed_out());
    hold.release();
    Ok(waiting
        .into_iter()
        .try_for_each(|one| block_on(one).map(drop))?)
}

fn the_per_thread_stream_is_that_of_the_call(rig: &Rig) -> Outcome {
    let ((stager, _), stream) = (small(rig)?, Stream::per_thread(rig.device()));
    let (dev, source) = (DeviceBuf::zeroed(rig.device(), LEN)?, values());
    let source = PinnedBuf::from_slice(rig.device(), &source)?;
    rig.busy(&stream, MOMENT)?;
    let upload = stream.upload(source, &dev)?;
    let download = stager.download_async(&stream, &dev, vec![0; LEN]);
    assert_eq!(elsewhere(|| block_on(download))?, upload.wait()?[..]);
    Ok(())
}

fn a_refused_call_gives_the_owner_back(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    let short = stager.upload_async(&stream, values(), dev.slice(1..)?);
    assert_eq!(
        refused(block_on(short), ErrorKind::LengthMismatch),
        values()
    );
    let capture = rig.begin_capture(&stream)?;
    let captured = stager.download_async(&stream, &dev, values());
    capture.end()?;
    assert_eq!(refused(block_on(captured), ErrorKind::Capturing), values());
    Ok(())
}

fn cancelling_behind_a_busy_stream_blocks_nobody(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (host_gone, device_gone) = (Flag::default(), Flag::default());
    let dev = foreign_view(rig, device_gone.on_drop())?;
    let hold = rig.hold(&stream)?;
    let mut upload = stager.upload_async(&stream, Body(values(), host_gone.on_drop()), dev);
    assert!(is_pending(&mut upload, &Flag::default().waker()));
    drop(upload);
    eventually(|| host_gone.is_raised());
    thread::sleep(MOMENT);
    assert!(!device_gone.is_raised() && !hold.timed_out());
    hold.release();
    eventually(|| device_gone.is_raised());
    Ok(())
}

fn a_waker_that_panics_stops_no_other_copy(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    let hold = rig.hold(&stream)?;
    let mut rude = stager.upload_async(&stream, values(), &dev);
    assert!(is_pending(&mut rude, &waker(unwind)));
    let polite = stager.upload_async(&stream, values(), &dev);
    hold.release();
    assert_eq!(block_on(polite)?, block_on(rude)?);
    Ok(())
}

fn a_fault_gives_the_owner_back(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    rig.busy(&stream, MOMENT)?;
    rig.fault(&stream)?;
    let failed = block_on(stager.upload_async(&stream, values(), &dev)).unwrap_err();
    assert!(failed.error().cuda().is_some(), "{failed}");
    assert_eq!(failed.into_inner(), Some(values()));
    Ok(())
}

fn waiting_copies_hold_no_thread_and_no_block(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    let calls = || ["pthread_create", "cudaMemcpyAsync"].map(|name| sim(rig).calls(name));
    let (hold, source) = (rig.hold(&stream)?, Arc::<[u32]>::from(values()));
    let start = || stager.upload_async(&stream, Arc::clone(&source), &dev);
    let (one, before) = (start(), calls());
    let many = Vec::from_iter((0..1000).map(|_| start()));
    thread::sleep(MOMENT);
    assert_eq!(calls(), before);
    drop(many);
    eventually(|| Arc::strong_count(&source) == 2);
    hold.release();
    block_on(one)?;
    assert_eq!(calls()[1], before[1] + 1);
    Ok(())
}

/// A stager whose steps are 32 KiB, and a thousand of those.
pub fn long_job(rig: &Rig) -> cuda_pinned::Result<(Stager, Stream, DeviceBuf<u8>)> {
    let (gpu, builder) = (rig.device(), Stager::builder(rig.device()));
    let stager = builder.pinned_bytes(16 * KIB).build()?;
    Ok((stager, Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 32 * MIB)?))
}

fn a_cancelled_copy_stops_early(rig: &Rig) -> Outcome {
    let ((stager, stream, dev), gone) = (long_job(rig)?, Flag::default());
    let before = sim(rig).calls("cudaMemcpyAsync");
    let upload = stager.upload_async(&stream, Body(vec![1; dev.len()], gone.on_drop()), &dev);
    eventually(|| sim(rig).calls("cudaMemcpyAsync") > before);
    drop((upload, stager));
    eventually(|| gone.is_raised());
    sim(rig).settle();
    let arrived = read(&stream, &dev)?;
    assert_eq!((arrived[0], arrived[dev.len() - 1]), (1, 0));
    Ok(())
}

fn a_long_copy_lets_a_short_one_by(rig: &Rig) -> Outcome {
    let (stager, stream, dev) = long_job(rig)?;
    let little = DeviceBuf::zeroed(rig.device(), LEN)?;
    let mut long = stager.upload_async(&stream, vec![1; dev.len()], &dev);
    block_on(stager.upload_async(&stream, values(), &little))?;
    assert!(is_pending(&mut long, &Flag::default().waker()));
    Ok(())
}

fn a_failure_says_how_far_it_got(rig: &Rig) -> Outcome {
    let (stager, stream, dev) = long_job(rig)?;
    sim(rig).inject(Failure::of("cudaMemcpyAsync").nth(100));
    let failed = block_on(stager.upload_async(&stream, vec![1; dev.len()], &dev)).unwrap_err();
    let transferred = failed.error().transferred().ok_or("it does not say")? as usize;
    let arrived = read(&stream, &dev)?.partition_point(|&byte| byte == 1);
    assert!(transferred > 32 * KIB && transferred == arrived, "{failed}");
    assert_eq!(failed.into_inner().map(|body| body.len()), Some(dev.len()));
    Ok(())
}

/// Has the uploads of `start` wait for their turns together, until the flag is raised.
fn all_in_the_queue<T>(
    rig: &Rig,
    stager: &Stager,
    stream: &Stream,
    start: impl FnOnce() -> T,
) -> Result<(T, Flag), Box<dyn std::error::Error>> {
    let nothing = DeviceBuf::<u8>::zeroed(rig.device(), 0)?;
    // The runner stays in this waker until all the others are in its queue.
    let (entered, queued, hold) = (Flag::default(), Flag::default(), rig.hold(stream)?);
    let flags = (entered.clone(), queued.clone());
    let stay = waker(move || {
        flags.0.raise();
        eventually(|| flags.1.is_raised());
    });
    let mut gatekeeper = stager.upload_async(stream, [], &nothing);
    assert!(is_pending(&mut gatekeeper, &stay));
    hold.release();
    eventually(|| entered.is_raised());
    let hold = rig.hold(stream)?;
    let uploads = start();
    let (mut behind_them, woken) = (stream.record()?.into_future(), Flag::default());
    assert!(is_pending(&mut behind_them, &woken.waker()));
    hold.release();
    eventually(|| woken.is_raised());
    Ok((uploads, queued))
}

fn short_copies_go_together_and_outlive_a_failure_of_that(rig: &Rig) -> Outcome {
    let ((stager, stream), (other, _)) = (small(rig)?, small(rig)?);
    let dev = DeviceBuf::<u32>::zeroed(rig.device(), 20 * LEN)?;
    for (seed, fails) in [(1, false), (2, true)] {
        let source = data::random(dev.len(), seed);
        let part = |n: usize| dev.slice(n * LEN..(n + 1) * LEN).unwrap();
        let (uploads, queued) = all_in_the_queue(rig, &stager, &stream, || {
            Vec::from_iter(source.chunks(LEN).enumerate().map(|(n, body)| {
                [&stager, &other][n / 15].upload_async(&stream, body.to_vec(), part(n))
            }))
        })?;
        let failure = fails.then(|| sim(rig).inject(Failure::of("cudaMemcpyAsync").nth(3)));
        queued.raise();
        for (upload, body) in uploads.into_iter().zip(source.chunks(LEN)) {
            assert_eq!(block_on(upload)?, body);
        }
        assert!(failure.is_none_or(|failure| failure.fired()));
        data::compare(&read(&stream, &dev)?, &source)?;
    }
    Ok(())
}

/// Loading one can wait for every kernel on the device, and running it for a free multiprocessor.
fn a_crowd_of_short_copies_needs_no_kernel(rig: &Rig) -> Outcome {
    let ((stager, stream), source) = (small(rig)?, values());
    let dev = DeviceBuf::zeroed(rig.device(), LEN)?;
    let start = |n: usize| stager.upload_async(&stream, [source[n]], dev.slice(n..=n).unwrap());
    let start_all = || Vec::from_iter((0..LEN).map(start));
    let (uploads, queued) = all_in_the_queue(rig, &stager, &stream, start_all)?;
    queued.raise();
    for upload in uploads {
        block_on(upload)?;
    }
    assert_eq!(sim(rig).calls("cuModuleLoadData"), 0);
    Ok(data::compare(&read(&stream, &dev)?, &source)?)
}

fn without_threads_the_owner_comes_back(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    sim(rig).inject(Failure::of("pthread_create").for_good());
    let hold = rig.hold(&stream)?;
    let upload = stager.upload_async(&stream, values(), &dev);
    let failed = block_on(upload).unwrap_err();
    assert_eq!(failed.error().call(), Some("pthread_create"));
    assert_eq!(failed.into_inner(), Some(values()));
    sim(rig).clear_failures();
    drop(hold);
    stream.synchronize()?;
    rig.device().reclaim();
    Ok(())
}

fn memory_of_another_device_is_refused(rig: &Rig) -> Outcome {
    let ((stager, stream), other) = (small(rig)?, sim(rig).device(1)?);
    let dev = DeviceBuf::zeroed(&other, LEN)?;
    let upload = stager.upload_async(&stream, values(), &dev);
    let source = refused(block_on(upload), ErrorKind::WrongDevice);
    let stream = Stream::new(&other)?;
    block_on(stager.upload_async(&stream, source, &dev))?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}
