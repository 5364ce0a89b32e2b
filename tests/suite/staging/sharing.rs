//! No job waits for another's code, and none keeps the bus to itself.

use std::io::{self, Read, Write};
use std::ops::ControlFlow;
use std::sync::RwLock;
use std::thread;

use cuda_pinned::{DeviceBuf, Progress, Result, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{Flag, eventually};
use crate::harness::Outcome;
use crate::staging::files::contents;
use crate::staging::{KIB, MIB, on_device, read_back, round_trip, small, tuned};

cases![
    both(relays_through_one_stager_all_finish),
    both(blocked_user_code_delays_no_other_job),
    both(progress_functions_nest),
    both(a_large_job_lets_its_stream_run_dry),
];

fn relays_through_one_stager_all_finish(rig: &Rig) -> Outcome {
    const LEN: usize = MIB + 3;
    let (stager, stream) = small(rig)?;
    let source = on_device(&stream, &data::random(LEN, 1))?;
    let (stager, source, gpu) = (&stager, &source, rig.device());
    thread::scope(|threads| {
        // Every sender is stuck on a full pipe before any receiver starts.
        let mut pipes = Vec::new();
        for _ in 0..12 {
            let ((mut from, to), stream) = (io::pipe()?, Stream::new(gpu)?);
            threads.spawn(move || stager.downloads(&stream).writer(source, to).run().unwrap());
            let mut first = [0];
            from.read_exact(&mut first)?;
            pipes.push(io::Cursor::new(first).chain(from));
        }
        for pipe in pipes {
            let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<u8>::zeroed(gpu, LEN)?);
            threads.spawn(move || {
                stager.uploads(&stream).reader(pipe, &dev).run().unwrap();
                data::check(&read_back(&stream, &dev).unwrap(), 1).unwrap();
            });
        }
        Ok(())
    })
}

/// User code that says when it is reached, and then waits for the lock's writer.
#[derive(Clone, Copy)]
struct Blocked<'a>(&'a Flag, &'a RwLock<()>);

impl Blocked<'_> {
    fn wait(self) {
        self.0.raise();
        drop(self.1.read());
    }
}

impl Read for Blocked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.wait();
        Ok(buffer.len())
    }
}

impl Write for Blocked<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.wait();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn run_blocked(stager: &Stager, stream: &Stream, kind: usize, code: Blocked<'_>) -> Result<()> {
    let (mut host, dev) = (vec![0u8; MIB], DeviceBuf::zeroed(stream.device(), MIB)?);
    let watch = |progress: Progress| {
        if progress.done > 0 {
            code.wait();
        }
        ControlFlow::Continue(())
    };
    match kind {
        0 => stager.uploads(stream).reader(code, &dev).run(),
        1 => stager.downloads(stream).writer(&dev, code).run(),
        2 => stager.uploads(stream).fill(&dev, |_, _| code.wait()).run(),
        3 => (stager.uploads(stream).slice(&host, &dev).on_progress(watch)).run(),
        _ => (stager
            .downloads(stream)
            .slice(&dev, &mut host)
            .on_progress(watch))
        .run(),
    }
}

fn blocked_user_code_delays_no_other_job(rig: &Rig) -> Outcome {
    let ((stager, stream), gate) = (small(rig)?, RwLock::new(()));
    let reached = Vec::from_iter((0..30).map(|_| Flag::default()));
    let (file, dev) = (
        tempfile::tempfile()?,
        on_device(&stream, &data::random(2 * MIB, 2))?,
    );
    thread::scope(|threads| -> Outcome {
        let _closed = gate.write();
        for (index, flag) in reached.iter().enumerate() {
            let (stager, stream, code) =
                (&stager, Stream::new(rig.device())?, Blocked(flag, &gate));
            threads.spawn(move || run_blocked(stager, &stream, index % 5, code).unwrap());
        }
        eventually(|| reached.iter().all(Flag::is_raised));
        for len in [100, 100 * KIB, 3 * MIB] {
            round_trip(&stager, &stream, len, 3)?;
        }
        stager.downloads(&stream).file(&dev, &file, 0).run()?;
        for kind in 0..5 {
            let (ran, open) = (Flag::default(), RwLock::new(()));
            run_blocked(&stager, &stream, kind, Blocked(&ran, &open))?;
            assert!(ran.is_raised());
        }
        assert!(
            rig.as_sim()
                .is_none_or(|sim| sim.report().pinned_bytes == MIB)
        );
        Ok(())
    })?;
    Ok(data::check(&contents(&file)?, 2)?)
}

fn progress_functions_nest(rig: &Rig) -> Outcome {
    fn nest(stager: &Stager, stream: &Stream, depth: u64) -> Outcome {
        let (source, mut back) = (data::random::<u8>(MIB, depth), vec![0; MIB]);
        let (dev, mut deeper) = (on_device(stream, &source)?, depth.checked_sub(1));
        let watch = |progress: Progress| {
            if let Some(depth) = deeper.take_if(|_| progress.done > 0) {
                nest(stager, stream, depth).unwrap();
                round_trip(stager, stream, 600 * KIB, depth).unwrap();
            }
            ControlFlow::Continue(())
        };
        (stager
            .downloads(stream)
            .slice(&dev, &mut back)
            .on_progress(watch))
        .run()?;
        assert_eq!(deeper, None);
        Ok(data::compare(&back, &source)?)
    }
    let (stager, stream) = small(rig)?;
    nest(&stager, &stream, 8)
}

fn a_large_job_lets_its_stream_run_dry(rig: &Rig) -> Outcome {
    const CHUNK: usize = 64 * KIB;
    let (stream, source) = (Stream::new(rig.device())?, data::random::<u8>(6 * MIB, 4));
    // How much a job adds to a stream that has moved and then stops.
    let queued = |burst| -> Result<usize, Box<dyn std::error::Error>> {
        let builder = Stager::builder(rig.device()).threads(1);
        let stager = tuned(builder, &[("burst", burst), ("most_chunk", CHUNK)])?;
        let dev = DeviceBuf::zeroed(rig.device(), source.len())?;
        let (mut hold, mut last, mut stalls, mut queued) = (None, 0, 0, 0);
        let watch = |Progress { done, .. }| {
            if hold.is_none() && done > 0 {
                stream.synchronize().unwrap();
                hold = Some((rig.hold(&stream).unwrap(), done));
            }
            if let Some((hold, from)) = hold.as_ref().filter(|_| stalls < 5) {
                stalls = if done == last { stalls + 1 } else { 0 };
                (last, queued) = (done, done - from);
                if stalls == 5 {
                    hold.release();
                }
            }
            ControlFlow::Continue(())
        };
        (stager
            .uploads(&stream)
            .slice(&source, &dev)
            .on_progress(watch))
        .run()?;
        drop(hold);
        data::compare(&read_back(&stream, &dev)?, &source)?;
        Ok(queued as usize)
    };
    assert!(queued(512 * KIB)? <= 512 * KIB + CHUNK);
    assert!(queued(usize::MAX)? > 2 * MIB);
    Ok(())
}
