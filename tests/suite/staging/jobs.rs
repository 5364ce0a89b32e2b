//! Jobs that share a stager, report their progress, or are stopped by their watcher.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use cuda_pinned::{DeviceBuf, ErrorKind, PinnedBuf, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;
use crate::staging::{KIB, MIB, read_back, round_trip, small};

cases![
    both(a_busy_stream_does_not_block_other_jobs),
    both(threads_share_one_stager),
    both(progress_rises_to_the_total),
    both(a_job_behind_a_busy_stream_can_be_cancelled),
    both(a_job_on_pinned_memory_behind_a_busy_stream_can_be_cancelled),
    both(a_failed_job_does_not_pass_for_done_when_run_again),
    both(a_panicking_watcher_leaves_the_stager_working),
];

fn a_busy_stream_does_not_block_other_jobs(rig: &Rig) -> Outcome {
    const LEN: usize = 4 * MIB;
    let (stager, free) = small(rig)?;
    let busy = [
        Stream::new(rig.device())?,
        Stream::new(rig.device())?,
        Stream::new(rig.device())?,
    ];
    let (source, dev) = (
        data::random::<u8>(LEN, 8),
        DeviceBuf::zeroed(rig.device(), 4 * LEN)?,
    );
    let part = |index: usize| dev.slice(index * LEN..(index + 1) * LEN).unwrap();
    let holds = [
        rig.hold(&busy[0])?,
        rig.hold(&busy[1])?,
        rig.hold(&busy[2])?,
    ];
    let back = thread::scope(|threads| {
        let (waiting, all_waiting) = std::sync::mpsc::channel();
        for (index, stream) in busy.iter().enumerate() {
            let (stager, source, dev, waiting) = (&stager, &source, part(index), waiting.clone());
            threads.spawn(move || {
                // Hearing the same count twice means that the job has all the slots it can get.
                let (mut last, mut waiting) = (None, Some(waiting));
                let watcher = |progress| {
                    if last.replace(progress) == Some(progress) {
                        waiting.take().inspect(|waiting| waiting.send(()).unwrap());
                    }
                    ControlFlow::Continue(())
                };
                stager
                    .uploads(stream)
                    .slice(source, dev)
                    .on_progress(watcher)
                    .run()
                    .unwrap();
            });
        }
        assert_eq!(all_waiting.iter().take(3).count(), 3);
        let back = stager
            .upload(&free, &source, part(3))
            .and_then(|()| stager.download_vec(&free, part(3)));
        assert!(holds.iter().all(|hold| !hold.timed_out()));
        holds.iter().for_each(|hold| hold.release());
        back
    })?;
    data::check(&back, 8)?;
    for (index, stream) in busy.iter().enumerate() {
        data::check(&read_back(stream, &part(index))?, 8)?;
    }
    Ok(())
}

fn threads_share_one_stager(rig: &Rig) -> Outcome {
    let (stager, _) = small(rig)?;
    thread::scope(|threads| {
        for seed in 0..12 {
            let stager = &stager;
            threads.spawn(move || {
                let stream = Stream::new(rig.device()).unwrap();
                for len in [seed * 1000, MIB + seed, 300 * KIB] {
                    round_trip(stager, &stream, len, (seed + len) as u64).unwrap();
                }
            });
        }
    });
    Ok(())
}

fn progress_rises_to_the_total(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (mut host, dev) = (vec![1u32; MIB], DeviceBuf::zeroed(rig.device(), MIB)?);
    let mut heard = [Vec::new(), Vec::new()];
    let [up, down] = heard.each_mut().map(|heard| {
        move |progress: cuda_pinned::Progress| {
            assert_eq!(progress.total, 4 * MIB as u64);
            heard.push(progress.done);
            ControlFlow::Continue(())
        }
    });
    stager
        .uploads(&stream)
        .slice(&host, &dev)
        .on_progress(up)
        .run()?;
    stager
        .downloads(&stream)
        .slice(&dev, &mut host)
        .on_progress(down)
        .run()?;
    for heard in heard {
        assert!(heard.len() > 4 && heard.is_sorted(), "{heard:?}");
        assert_eq!(heard.last(), Some(&(4 * MIB as u64)));
    }
    Ok(())
}

fn when_stuck() -> impl FnMut(cuda_pinned::Progress) -> ControlFlow<()> {
    let mut last = None;
    move |progress| match last.replace(progress) == Some(progress) {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    }
}

fn a_job_behind_a_busy_stream_can_be_cancelled(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (source, dev) = (
        data::random::<u8>(4 * MIB, 9),
        DeviceBuf::zeroed(rig.device(), 4 * MIB)?,
    );
    let mut back = vec![0xee; 4 * MIB];
    let hold = rig.hold(&stream)?;
    let up = stager
        .uploads(&stream)
        .slice(&source, &dev)
        .on_progress(when_stuck())
        .run()
        .unwrap_err();
    let down = stager
        .downloads(&stream)
        .slice(&dev, &mut back)
        .on_progress(when_stuck())
        .run()
        .unwrap_err();
    assert!(!hold.timed_out());
    hold.release();
    assert_eq!(
        (up.kind(), down.kind()),
        (ErrorKind::Cancelled, ErrorKind::Cancelled)
    );
    assert_eq!(down.transferred(), Some(0));
    let sent = up.transferred().unwrap() as usize;
    data::compare(
        &read_back(&stream, &dev)?,
        &[&source[..sent], &vec![0; 4 * MIB - sent]].concat(),
    )?;
    data::compare(&back, &vec![0xee; 4 * MIB])?;
    round_trip(&stager, &stream, 2 * MIB, 10)
}

fn a_job_on_pinned_memory_behind_a_busy_stream_can_be_cancelled(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let mut pinned = PinnedBuf::from_slice(rig.device(), &data::random::<u8>(MIB, 19))?;
    let dev = DeviceBuf::zeroed(rig.device(), MIB)?;
    let hold = rig.hold(&stream)?;
    let up = stager
        .uploads(&stream)
        .slice(&pinned, &dev)
        .on_progress(when_stuck())
        .run();
    let down = stager
        .downloads(&stream)
        .slice(&dev, &mut pinned)
        .on_progress(when_stuck())
        .run();
    assert!(!hold.timed_out());
    hold.release();
    for error in [up.unwrap_err(), down.unwrap_err()] {
        assert_eq!(
            (error.kind(), error.transferred()),
            (ErrorKind::Cancelled, Some(0))
        );
    }
    let go_on = |_| ControlFlow::Continue(());
    stager
        .uploads(&stream)
        .slice(&pinned, &dev)
        .on_progress(go_on)
        .run()?;
    Ok(data::check(&read_back(&stream, &dev)?, 19)?)
}

fn a_failed_job_does_not_pass_for_done_when_run_again(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 4)?;
    let mut job = stager.uploads(&stream);
    let kind = |ran: cuda_pinned::Result<()>| ran.unwrap_err().kind();
    assert_eq!(kind(job.reader(&[1; 3][..], &dev).run()), ErrorKind::Io);
    assert_eq!(kind(job.run()), ErrorKind::InvalidArgument);
    assert_eq!(
        kind(job.slice(&[1; 3], &dev).run()),
        ErrorKind::LengthMismatch
    );
    assert_eq!(kind(job.run()), ErrorKind::InvalidArgument);
    job.slice(&[2; 4], &dev).run()?;
    job.run()?;
    assert_eq!(read_back(&stream, &dev)?, [2; 4]);
    Ok(())
}

fn a_panicking_watcher_leaves_the_stager_working(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (mut host, dev) = (
        vec![1u8; 4 * MIB],
        DeviceBuf::zeroed(rig.device(), 4 * MIB)?,
    );
    let watcher = |progress: cuda_pinned::Progress| match progress.done {
        0 => ControlFlow::Continue(()),
        _ => std::panic::resume_unwind(Box::new(())),
    };
    // More rounds than slots, so that losing one in each would show.
    for _ in 0..9 {
        let up = || {
            stager
                .uploads(&stream)
                .slice(&host, &dev)
                .on_progress(watcher)
                .run()
        };
        assert!(catch_unwind(AssertUnwindSafe(up)).is_err());
        let down = || {
            stager
                .downloads(&stream)
                .slice(&dev, &mut host)
                .on_progress(watcher)
                .run()
        };
        assert!(catch_unwind(AssertUnwindSafe(down)).is_err());
    }
    round_trip(&stager, &stream, 2 * MIB, 11)
}
