//! Downloads to files, which several threads write.

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;

use cuda_pinned::sim::Failure;
use cuda_pinned::{DeviceBuf, ErrorKind, Progress, Result, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{sim, unwind, unwinds};
use crate::harness::Outcome;
use crate::staging::files::{contents, file_of};
use crate::staging::{MIB, on_device};

cases![
    both(several_files_are_written_in_one_job),
    sim(only_a_large_file_that_can_be_read_is_mapped),
    both(a_stopped_job_leaves_what_it_counted),
    both(a_stopped_job_keeps_what_others_wrote_before_its_range),
    sim(a_full_disk_leaves_what_was_counted),
    both(a_file_that_is_truncated_meanwhile_is_an_error),
    both(a_stopped_job_leaves_the_rest_of_an_old_file),
];

/// Enough for a file to be mapped.
const LEN: usize = 9 * MIB + 77;

/// For each piece: its file, its offset there, and its length. Files start as `b"old"`.
type Pieces = [(usize, usize, usize)];

const ONE: &Pieces = &[(0, 3, LEN)];
const SEVERAL: &Pieces = &[
    (0, 3, MIB + 1),
    (1, 5000, 8 * MIB + 5),
    (2, 3, 10),
    (0, MIB + 4, 4097),
    (2, 9000, MIB),
    (3, 70_000, MIB),
];

struct Saver {
    stager: Stager,
    stream: Stream,
    bytes: Vec<u8>,
    dev: DeviceBuf<u8>,
}

impl Saver {
    fn new(rig: &Rig) -> Result<Self> {
        let builder = Stager::builder(rig.device()).pinned_bytes(4 * MIB);
        let (stream, bytes) = (Stream::new(rig.device())?, data::random(LEN, 1));
        let (stager, dev) = (builder.threads(4).build()?, on_device(&stream, &bytes)?);
        Ok(Self {
            stager,
            stream,
            bytes,
            dev,
        })
    }

    fn save(
        &self,
        files: &[File],
        pieces: &Pieces,
        watch: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut job = self.stager.downloads(&self.stream);
        for &(file, offset, len) in pieces {
            job.file(self.dev.slice(LEN - len..)?, &files[file], offset as u64);
        }
        job.on_progress(watch).run()
    }

    /// Requires the files to be as writing `done` bytes in order would have left them. The gap
    /// before a file's first missing piece may be there too, since others may have written in it.
    fn check(&self, files: &[File], pieces: &Pieces, done: Option<u64>) -> Outcome {
        let mut left = done.map_or(usize::MAX, |done| done as usize);
        let mut models = vec![b"old".to_vec(); files.len()];
        let mut stopped = vec![false; files.len()];
        for &(file, offset, len) in pieces {
            let (model, written) = (&mut models[file], len.min(left));
            let has_gap = !stopped[file] && files[file].metadata()?.len() == offset as u64;
            stopped[file] |= written < len;
            if written > 0 || has_gap {
                model.resize(offset, 0);
                model.extend_from_slice(&self.bytes[LEN - len..][..written]);
            }
            left -= written;
        }
        for (index, (file, model)) in files.iter().zip(models).enumerate() {
            data::compare(&contents(file)?, &model)
                .map_err(|error| format!("file {index} after {done:?}: {error}"))?;
        }
        Ok(())
    }
}

fn files() -> io::Result<Vec<File>> {
    (0..4).map(|_| file_of(b"old")).collect()
}

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn stop_after(bytes: usize) -> impl Fn(Progress) -> ControlFlow<()> {
    move |progress| match progress.done > bytes as u64 {
        true => ControlFlow::Break(()),
        false => ControlFlow::Continue(()),
    }
}

/// A handle to read and write a new file, and one only to write it.
fn two_handles() -> io::Result<[File; 2]> {
    let path = tempfile::NamedTempFile::new()?;
    std::fs::write(&path, b"old")?;
    Ok([path.reopen()?, File::options().write(true).open(&path)?])
}

fn several_files_are_written_in_one_job(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    for pieces in [ONE, SEVERAL] {
        let files = files()?;
        saver.save(&files, pieces, go_on)?;
        saver.check(&files, pieces, None)?;
    }
    let handles = two_handles()?;
    saver.save(&handles[1..], ONE, go_on)?;
    saver.check(&handles[..1], ONE, None)
}

fn only_a_large_file_that_can_be_read_is_mapped(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    let calls = || ["process_vm_readv", "pwrite"].map(|name| sim(rig).calls(name));
    for (handle, len, mapped) in [(0, LEN, true), (1, LEN, false), (0, MIB, false)] {
        let before = calls();
        saver.save(&two_handles()?[handle..], &[(0, 3, len)], go_on)?;
        assert_eq!(
            [0, 1].map(|call| calls()[call] > before[call]),
            [mapped, !mapped]
        );
    }
    Ok(())
}

fn a_stopped_job_leaves_what_it_counted(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    for (pieces, after) in [(ONE, MIB), (SEVERAL, 0), (SEVERAL, 3 * MIB)] {
        let cancelled = files()?;
        let error = saver
            .save(&cancelled, pieces, stop_after(after))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        saver.check(&cancelled, pieces, error.transferred())?;

        let (unwound, mut heard) = (files()?, 0);
        let panic = |progress: Progress| {
            heard = progress.done;
            stop_after(after)(progress).map_break(|()| unwind())
        };
        assert!(unwinds(|| saver.save(&unwound, pieces, panic)));
        saver.check(&unwound, pieces, Some(heard))?;
    }
    Ok(())
}

fn a_stopped_job_keeps_what_others_wrote_before_its_range(rig: &Rig) -> Outcome {
    let (saver, files) = (Saver::new(rig)?, files()?);
    let neighbour = |progress| {
        files[1].write_all_at(b"theirs", 100).unwrap();
        stop_after(0)(progress)
    };
    let error = saver
        .save(&files, &[(0, 3, LEN), (1, 5000, MIB)], neighbour)
        .unwrap_err();
    assert!(error.transferred() < Some(LEN as u64));
    let left = contents(&files[1])?;
    assert!(left.len() <= 5000 && left[100..].starts_with(b"theirs"));
    Ok(())
}

fn a_full_disk_leaves_what_was_counted(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    let full =
        |call, nth| sim(rig).inject(Failure::of(call).nth(nth).for_good().os_error(libc::ENOSPC));
    for (call, nth) in [("mmap", 1), ("fallocate", 1), ("process_vm_readv", 3)] {
        // By itself each of these only makes the job fall back on `pwrite`.
        for (pieces, pwrite) in [(ONE, None), (ONE, Some(1)), (SEVERAL, Some(7))] {
            let (files, injected) = (files()?, full(call, nth));
            if let Some(nth) = pwrite {
                full("pwrite", nth);
            }
            let error = saver.save(&files, pieces, go_on).err();
            sim(rig).clear_failures();
            assert!(injected.fired() || pieces == SEVERAL);
            let code = error.as_ref().and_then(|error| error.io()?.raw_os_error());
            assert_eq!(code, pwrite.map(|_| libc::ENOSPC));
            saver.check(&files, pieces, error.and_then(|error| error.transferred()))?;
        }
    }
    Ok(())
}

fn a_file_that_is_truncated_meanwhile_is_an_error(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    for handle in 0..2 {
        let (handles, mut truncated) = (two_handles()?, false);
        let truncate = |progress: Progress| {
            if progress.done > 0 && !std::mem::replace(&mut truncated, true) {
                handles[0].set_len(1).unwrap();
            }
            ControlFlow::Continue(())
        };
        let error = saver.save(&handles[handle..], ONE, truncate).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Io && error.to_string().contains("truncated"),
            "{error}"
        );
        assert_eq!(handles[0].metadata()?.len(), 1);
    }
    Ok(())
}

fn a_stopped_job_leaves_the_rest_of_an_old_file(rig: &Rig) -> Outcome {
    let (saver, mut expected) = (Saver::new(rig)?, vec![0xee; LEN + 100]);
    let files = [file_of(&expected)?];
    let done = saver
        .save(&files, ONE, stop_after(MIB))
        .unwrap_err()
        .transferred()
        .unwrap() as usize;
    expected[3..][..done].copy_from_slice(&saver.bytes[..done]);
    data::compare(&contents(&files[0])?, &expected)?;
    saver.save(&files, ONE, go_on)?;
    expected[3..][..LEN].copy_from_slice(&saver.bytes);
    Ok(data::compare(&contents(&files[0])?, &expected)?)
}
