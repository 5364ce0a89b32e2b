//! Children that are forked in the user's code, and return from it into the job. The cases
//! are listed in [`linux`](super::linux).

use std::io::{self, BufWriter, Read, Write};
use std::ops::ControlFlow;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{mem, process, thread};

use cuda_pinned::{DeviceBuf, ErrorKind, PinnedBuf, Progress, Result, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;
use crate::staging::files::{contents, file_of};
use crate::staging::{MIB, on_device, read_back, small};

/// A few children, each held back until the parent's job is over.
struct Children {
    parent: u32,
    gate: (io::PipeReader, io::PipeWriter),
    ids: Mutex<Vec<libc::pid_t>>,
}

impl Children {
    const MOST: usize = 16;

    fn new() -> io::Result<Self> {
        Ok(Self {
            parent: process::id(),
            gate: io::pipe()?,
            ids: Mutex::default(),
        })
    }

    /// Forks, unless there are enough children. A child that comes here has failed.
    fn fork(&self) {
        if process::id() != self.parent {
            // SAFETY: it ends the child.
            unsafe { libc::_exit(2) };
        }
        let mut ids = self.ids.lock().unwrap();
        if ids.len() == Self::MOST {
            return;
        }
        // SAFETY: the child only returns from the job, and then ends.
        match unsafe { libc::fork() } {
            0 => {
                let no_core = libc::rlimit {
                    rlim_cur: 0,
                    rlim_max: 0,
                };
                // SAFETY: the limit is a valid one, and is only read.
                unsafe {
                    libc::alarm(30);
                    libc::setrlimit(libc::RLIMIT_CORE, &raw const no_core);
                }
                (&self.gate.0).read_exact(&mut [0]).unwrap();
            }
            id => ids.push(id),
        }
    }

    /// Ends a child, with status 0 if its job was refused. The parent gets all their statuses.
    fn reap(&self, ran: Result<()>) -> Vec<libc::c_int> {
        if process::id() != self.parent {
            let is_refused = ran.is_err_and(|error| error.kind() == ErrorKind::Forked);
            // SAFETY: it ends the child.
            unsafe { libc::_exit((!is_refused).into()) };
        }
        (&self.gate.1).write_all(&[0; Self::MOST]).unwrap();
        ran.unwrap();
        let wait = |&id: &libc::pid_t| {
            let mut status = -1;
            // SAFETY: it writes only the status.
            assert_eq!(unsafe { libc::waitpid(id, &raw mut status, 0) }, id);
            status
        };
        self.ids.lock().unwrap().iter().map(wait).collect()
    }

    #[track_caller]
    fn assert_refused(&self, ran: Result<()>) {
        let statuses = self.reap(ran);
        assert_eq!(statuses, vec![0; statuses.len().max(1)]);
    }
}

/// Forks after each short read or write, and in each flush.
struct Forking<'a, T>(T, &'a Children);

impl<T: Read> Read for Forking<'_, T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = (&mut self.0).take(30_011).read(buffer);
        self.1.fork();
        read
    }
}

impl<T: Write> Write for Forking<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(&bytes[..bytes.len().min(30_011)]);
        self.1.fork();
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = self.0.flush();
        self.1.fork();
        flushed
    }
}

pub fn a_child_of_the_progress_function_writes_no_file(rig: &Rig) -> Outcome {
    let stager = Stager::builder(rig.device()).threads(2).build()?;
    let stream = Stream::new(rig.device())?;
    let dev = on_device(&stream, &data::random(17 * MIB, 1))?;
    let (children, files) = (
        Children::new()?,
        [file_of(&[])?, file_of(&[])?, file_of(&[])?],
    );
    let mut heard = u64::MAX;
    let mut job = stager.downloads(&stream);
    for file in &files {
        job.file(&dev, file, 0);
    }
    let watch = |progress: Progress| {
        // A call that reports nothing new may find tasks waiting for a thread.
        if mem::replace(&mut heard, progress.done) == progress.done
            || progress.done == progress.total
        {
            children.fork();
        }
        ControlFlow::Continue(())
    };
    children.assert_refused(job.on_progress(watch).run());
    for file in &files {
        data::check(&contents(file)?, 1)?;
    }
    Ok(())
}

pub fn a_child_of_the_progress_function_waits_for_no_copy(rig: &Rig) -> Outcome {
    let ((stager, stream), children) = (small(rig)?, Children::new()?);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), MIB)?;
    let pinned = PinnedBuf::from_fn(rig.device(), MIB, |_| 3u8)?;
    let watch = |_| {
        children.fork();
        ControlFlow::Continue(())
    };
    let mut job = stager.uploads(&stream);
    job.slice(&pinned, &dev).slice(&pinned, &dev);
    children.assert_refused(job.on_progress(watch).run());
    Ok(data::compare(&read_back(&stream, &dev)?, &pinned)?)
}

pub fn a_child_of_a_writer_writes_no_more(rig: &Rig) -> Outcome {
    let ((stager, stream), children) = (small(rig)?, Children::new()?);
    let dev = on_device(&stream, &data::random(200_000, 2))?;
    let files = [file_of(&[])?, file_of(&[])?];
    // Dropping it in a child would write what it holds.
    let writer = Forking(BufWriter::with_capacity(MIB, &files[0]), &children);
    let mut job = stager.downloads(&stream);
    children.assert_refused(job.writer(&dev, writer).file(&dev, &files[1], 0).run());
    for file in &files {
        data::compare(&contents(file)?, &data::random(200_000, 2))?;
    }
    Ok(())
}

pub fn a_child_of_a_reader_reads_no_more(rig: &Rig) -> Outcome {
    let ((stager, stream), children) = (small(rig)?, Children::new()?);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 200_000)?;
    let reader = Forking(file_of(&data::random(200_000, 3))?, &children);
    children.assert_refused(stager.uploads(&stream).reader(reader, &dev).run());
    Ok(data::check(&read_back(&stream, &dev)?, 3)?)
}

pub fn a_child_of_a_fill_function_fills_no_more(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let (dev, caller) = (
        DeviceBuf::<u8>::zeroed(rig.device(), 4 * MIB)?,
        thread::current().id(),
    );
    for threads in [1, 4] {
        let stager = Stager::builder(rig.device()).threads(threads).build()?;
        let (children, turn, on_workers) = (Children::new()?, Mutex::new(0), AtomicUsize::new(0));
        let fill = |_, out: &mut [u8]| {
            out.fill(7);
            let mut calls = turn.lock().unwrap();
            *calls += 1;
            if *calls <= Children::MOST && thread::current().id() != caller {
                on_workers.fetch_add(1, Relaxed);
            }
            children.fork();
        };
        let statuses = children.reap(stager.uploads(&stream).fill(&dev, fill).run());
        let count = |status| {
            statuses
                .iter()
                .filter(|&&one| one & !0x80 == status)
                .count()
        };
        let aborted = on_workers.load(Relaxed);
        assert_eq!(
            (count(0), count(libc::SIGABRT)),
            (Children::MOST - aborted, aborted)
        );
        data::compare(&read_back(&stream, &dev)?, &vec![7; 4 * MIB])?;
    }
    Ok(())
}
