//! Downloads to files, which several threads write.

use std::fs::File;
use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::thread;

use cuda_pinned::sim::Failure;
use cuda_pinned::{DeviceBuf, ErrorKind, Progress, Result, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{sim, unwind, unwinds};
use crate::harness::{Outcome, skip};
use crate::staging::files::{contents, file_of};
use crate::staging::{MIB, on_device};

cases![
    both(several_files_are_written_in_one_job),
    sim(only_a_large_file_that_can_be_read_is_mapped),
    sim(other_file_systems_are_not_mapped),
    both(a_file_is_short_until_it_is_whole),
    both(a_stopped_job_leaves_what_it_counted),
    both(a_byte_that_is_held_back_is_not_counted),
    both(a_stopped_job_keeps_what_others_wrote),
    both(a_cancelled_job_keeps_what_a_retry_saved),
    sim(a_full_disk_leaves_what_was_counted),
    both(a_file_that_is_truncated_meanwhile_is_an_error),
    both(a_truncation_is_an_error_once_the_file_is_long_again),
    both(truncating_a_file_that_is_finished_fails_the_job),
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

const BACKWARDS: &Pieces = &[(0, 5 * MIB, 4 * MIB), (0, 3, 5 * MIB - 3)];

/// It is written in this order, since it overwrites. Two of its pieces end the file.
const OVERWRITING: &Pieces = &[(0, 5 * MIB, 4 * MIB), (0, 8 * MIB, MIB), (0, 0, 5 * MIB)];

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

    /// What a file holds once all its pieces are written.
    fn whole(&self, file: usize, pieces: &Pieces) -> Vec<u8> {
        let mut model = b"old".to_vec();
        for &(_, offset, len) in pieces.iter().filter(|piece| piece.0 == file) {
            model.resize(model.len().max(offset + len), 0);
            model[offset..][..len].copy_from_slice(&self.bytes[LEN - len..]);
        }
        model
    }

    /// Requires each file to be the start of its whole self, and to have its share of `done` bytes.
    fn check(&self, files: &[File], pieces: &Pieces, done: Option<u64>) -> Outcome {
        let mut left = done.map_or(usize::MAX, |done| done as usize);
        let mut least = vec![3; files.len()];
        for &(file, offset, len) in pieces {
            if left > 0 {
                least[file] = least[file].max(offset + len.min(left));
            }
            left = left.saturating_sub(len);
        }
        for (index, file) in files.iter().enumerate() {
            let (found, mut model) = (contents(file)?, self.whole(index, pieces));
            model.truncate(found.len().max(least[index]));
            data::compare(&found, &model)
                .map_err(|error| format!("file {index} after {done:?}: {error}"))?;
        }
        Ok(())
    }
}

fn file_system(file: &File) -> u32 {
    // SAFETY: zeroes are a valid `statfs`, which the call overwrites.
    unsafe {
        let mut facts: libc::statfs = std::mem::zeroed();
        assert_eq!(libc::fstatfs(file.as_raw_fd(), &raw mut facts), 0);
        facts.f_type as u32
    }
}

const EXT4: u32 = libc::EXT4_SUPER_MAGIC as u32;

fn can_be_mapped(file: &File) -> bool {
    [
        EXT4,
        libc::OVERLAYFS_SUPER_MAGIC as u32,
        libc::TMPFS_MAGIC as u32,
    ]
    .contains(&file_system(file))
}

/// A progress function that calls `act` once, when `bytes` are done.
fn once_at(bytes: usize, act: impl FnOnce()) -> impl FnMut(Progress) -> ControlFlow<()> {
    let mut act = Some(act);
    move |progress| {
        if let Some(act) = act.take_if(|_| progress.done >= bytes as u64) {
            act();
        }
        ControlFlow::Continue(())
    }
}

#[track_caller]
fn assert_truncated(ran: Result<()>) {
    let error = ran.unwrap_err();
    let is_named = error.to_string().contains("truncated");
    assert!(error.kind() == ErrorKind::Io && is_named, "{error}");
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
    for pieces in [ONE, SEVERAL, BACKWARDS] {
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
    for (handle, len, suits) in [(0, LEN, true), (1, LEN, false), (0, MIB, false)] {
        let (handles, before) = (two_handles()?, sim(rig).calls("process_vm_readv"));
        saver.save(&handles[handle..], &[(0, 3, len)], go_on)?;
        let was_mapped = sim(rig).calls("process_vm_readv") > before;
        assert_eq!(was_mapped, suits && can_be_mapped(&handles[0]));
    }
    Ok(())
}

fn other_file_systems_are_not_mapped(rig: &Rig) -> Outcome {
    let (saver, folder) = (Saver::new(rig)?, tempfile::tempdir()?);
    // The mount is the shell's own, and ends with it when its input is closed.
    let script = r#"mount -t ramfs none "$0" && printf old > "$0/file" && echo && read _"#;
    let mut command = Command::new("unshare");
    command
        .args(["-Urm", "sh", "-c", script])
        .arg(folder.path());
    let Ok(mut shell) = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() else {
        return skip("there is no `unshare` here");
    };
    let is_mounted = shell.stdout.take().unwrap().read(&mut [0])? == 1;
    let path = format!("/proc/{}/root{}/file", shell.id(), folder.path().display());
    let file = File::options().read(true).write(true).open(path);
    shell.wait()?;
    if !is_mounted {
        return skip("nothing can be mounted here");
    }
    let (files, before) = ([file?], sim(rig).calls("mmap"));
    saver.save(&files, ONE, go_on)?;
    assert_eq!(sim(rig).calls("mmap"), before);
    saver.check(&files, ONE, None)
}

/// What can be seen of a file at any moment is what a killed process would leave.
fn a_file_is_short_until_it_is_whole(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    for (pieces, handle) in [ONE, BACKWARDS, OVERWRITING]
        .into_iter()
        .flat_map(|p| [(p, 0), (p, 1)])
    {
        let (handles, whole) = (two_handles()?, saver.whole(0, pieces));
        let look = || {
            if handles[0].metadata().unwrap().len() >= whole.len() as u64 {
                // The end is read first, since it is written last.
                for (index, part) in whole.chunks(MIB).enumerate().rev() {
                    let (mut found, offset) = (vec![0; part.len()], (index * MIB) as u64);
                    handles[0].read_exact_at(&mut found, offset).unwrap();
                    data::compare(&found, part).unwrap();
                }
            }
        };
        let watch = |progress| {
            look();
            go_on(progress)
        };
        thread::scope(|threads| {
            let job = threads.spawn(|| saver.save(&handles[handle..], pieces, watch));
            while !job.is_finished() {
                look();
                thread::yield_now();
            }
            job.join().unwrap()
        })?;
        saver.check(&handles[..1], pieces, None)?;
    }
    Ok(())
}

fn a_stopped_job_leaves_what_it_counted(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    for (pieces, after) in [(ONE, MIB), (SEVERAL, 0), (SEVERAL, 3 * MIB), (BACKWARDS, 0)] {
        let cancelled = files()?;
        let error = saver
            .save(&cancelled, pieces, stop_after(after))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        saver.check(&cancelled, pieces, error.transferred())?;
        if pieces == ONE {
            assert_eq!(
                error.transferred(),
                Some(cancelled[0].metadata()?.len() - 3)
            );
        }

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

fn a_byte_that_is_held_back_is_not_counted(rig: &Rig) -> Outcome {
    let (saver, files) = (Saver::new(rig)?, files()?);
    let stopped = saver.save(&files, OVERWRITING, stop_after(6 * MIB));
    assert_eq!(stopped.unwrap_err().transferred(), Some(4 * MIB as u64 - 1));
    assert_eq!(files[0].metadata()?.len(), 9 * MIB as u64 - 1);

    let (mut output, dev) = (Vec::new(), &saver.dev);
    let mut job = saver.stager.downloads(&saver.stream);
    job.file(dev.slice(..MIB)?, &files[1], 16)
        .writer(dev, &mut output);
    job.file(dev.slice(..16)?, &files[1], 0);
    let stopped = job.on_progress(stop_after(3 * MIB)).run().unwrap_err();
    drop(job);
    assert_eq!(stopped.transferred(), Some((MIB + output.len()) as u64));
    Ok(())
}

fn a_stopped_job_keeps_what_others_wrote(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    // Before the pieces, between them, in one that is never reached, and beyond them.
    let pieces = &[(0, 5000, LEN), (0, 6000 + LEN, LEN)];
    for offset in [100, 5500 + LEN, 2 * LEN, 3 * LEN] {
        let files = files()?;
        let neighbour = |progress| {
            files[0].write_all_at(b"theirs", offset as u64).unwrap();
            stop_after(0)(progress)
        };
        let error = saver.save(&files, pieces, neighbour).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Cancelled);
        assert!(contents(&files[0])?[offset..].starts_with(b"theirs"));
    }
    Ok(())
}

fn a_cancelled_job_keeps_what_a_retry_saved(rig: &Rig) -> Outcome {
    let (stuck, retry, handles) = (Saver::new(rig)?, Saver::new(rig)?, two_handles()?);
    let hold = rig.hold(&stuck.stream)?;
    let give_up = |_| {
        retry.save(&handles[1..], ONE, go_on).unwrap();
        ControlFlow::Break(())
    };
    let error = stuck.save(&handles, ONE, give_up).unwrap_err();
    hold.release();
    assert_eq!(
        (error.kind(), error.transferred()),
        (ErrorKind::Cancelled, Some(0))
    );
    retry.check(&handles[..1], ONE, None)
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
            let is_mapped = pieces == ONE && can_be_mapped(&files[0]);
            assert!(injected.fired() || !is_mapped);
            let code = error.as_ref().and_then(|error| error.io()?.raw_os_error());
            assert_eq!(code, pwrite.map(|_| libc::ENOSPC));
            let done = error.and_then(|error| error.transferred());
            if let Some(done) = done.filter(|_| call == "process_vm_readv") {
                // Room was made for bytes that could then be written in neither way.
                let (file, whole) = (usize::from(pieces == SEVERAL), saver.whole(0, pieces));
                let len = files[file].metadata()?.len() as usize;
                assert!(len < saver.whole(file, pieces).len());
                let good = 3 + pieces[0].2.min(done as usize);
                data::compare(&contents(&files[0])?[..good], &whole[..good])?;
            } else {
                saver.check(&files, pieces, done)?;
            }
        }
    }
    Ok(())
}

fn a_file_that_is_truncated_meanwhile_is_an_error(rig: &Rig) -> Outcome {
    let saver = Saver::new(rig)?;
    // A file that grows, one that is overwritten, and one that is both.
    for (old, handle) in [3, LEN + 3, MIB]
        .into_iter()
        .flat_map(|old| [(old, 0), (old, 1)])
    {
        for after in [0, 1, 6 * MIB] {
            let handles = two_handles()?;
            handles[0].set_len(old as u64)?;
            let truncate = once_at(after, || handles[0].set_len(1).unwrap());
            assert_truncated(saver.save(&handles[handle..], ONE, truncate));
        }
    }
    Ok(())
}

/// As when a write of the job's own lands just after the truncation.
fn a_truncation_is_an_error_once_the_file_is_long_again(rig: &Rig) -> Outcome {
    if !can_be_mapped(&two_handles()?[0]) {
        return skip("the temporary folder is not on ext4, overlayfs or tmpfs");
    }
    let saver = Saver::new(rig)?;
    for (old, handle) in [(3, 0), (3, 1), (LEN + 3, 0), (LEN + 3, 1)] {
        let handles = two_handles()?;
        if file_system(&handles[0]) != EXT4 && handle == 1 {
            continue;
        }
        handles[0].set_len(old as u64)?;
        let hide = once_at(MIB, || {
            handles[0].set_len(0).unwrap();
            handles[0].set_len(LEN as u64 + 3).unwrap();
        });
        assert_truncated(saver.save(&handles[handle..], ONE, hide));
    }
    Ok(())
}

fn truncating_a_file_that_is_finished_fails_the_job(rig: &Rig) -> Outcome {
    let (saver, files) = (Saver::new(rig)?, files()?);
    let truncate = once_at(10, || files[0].set_len(5).unwrap());
    assert_truncated(saver.save(&files, &[(0, 3, 10), (1, 3, LEN)], truncate));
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
