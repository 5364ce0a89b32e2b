//! Awaited copies across `fork` and at exit.

use std::process;
use std::sync::Mutex;
use std::task::Waker;

use cuda_pinned::{DeviceBuf, ErrorKind, Stream};
use cuda_pinned_rig::{Rig, data};

use super::futures::{Body, long_job};
use super::{MIB, small};
use crate::device::process::fork;
use crate::fixture::{Flag, LEN, MOMENT, block_on, is_pending, kind, read, refused, values};
use crate::harness::{Exit, Outcome};

cases![
    both(a_child_is_refused_and_leaks_the_copies_that_wait).exits(Exit::silent),
    both(a_fork_disturbs_no_running_copy).exits(Exit::silent),
    both(exit_with_copies_waiting_and_running_is_silent).exits(Exit::silent),
    both(copies_dropped_in_an_exit_handler_are_silent).exits(Exit::silent),
];

fn complain_of_drop_errors(rig: &Rig) {
    rig.device().on_drop_error(|error| eprintln!("{error}"));
}

fn a_child_is_refused_and_leaks_the_copies_that_wait(rig: &Rig) -> Outcome {
    complain_of_drop_errors(rig);
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    let (gone, hold) = (Flag::default(), rig.hold(&stream)?);
    let start = || stager.upload_async(&stream, Body(values(), gone.on_drop()), &dev);
    let mut uploads = Some([start(), start()]);
    for upload in uploads.iter_mut().flatten() {
        assert!(is_pending(upload, Waker::noop()));
    }
    fork(|| {
        let [awaited, dropped] = uploads.take().unwrap();
        assert_eq!(kind(block_on(awaited)), ErrorKind::Forked);
        drop((dropped, start()));
        let upload = stager.upload_async(&stream, values(), &dev);
        let body = refused(block_on(upload), ErrorKind::Forked);
        let download = stager.download_async(&stream, &dev, body);
        assert_eq!(refused(block_on(download), ErrorKind::Forked), values());
        assert!(!gone.is_raised());
    });
    hold.release();
    for upload in uploads.ok_or("the parent keeps its copies")? {
        block_on(upload)?;
    }
    Ok(data::compare(&read(&stream, &dev)?, &values())?)
}

/// Whether a copy has begun or ended by a fork makes no difference to the child.
fn a_fork_disturbs_no_running_copy(rig: &Rig) -> Outcome {
    complain_of_drop_errors(rig);
    let ((stager, stream), source) = (small(rig)?, data::random::<u8>(16 * MIB, 1));
    let from = super::on_device(&stream, &source)?;
    let to = DeviceBuf::zeroed(rig.device(), source.len())?;
    let (body, back) = (source.clone(), vec![0; source.len()]);
    let up = stager.upload_async(&stream, body, &to);
    let mut copies = Some([up, stager.download_async(&stream, &from, back)]);
    for awaited in 0..20 {
        fork(|| {
            let mut copies = copies.take().unwrap();
            assert_eq!(kind(block_on(&mut copies[awaited % 2])), ErrorKind::Forked);
        });
    }
    for copy in copies.ok_or("the parent keeps its copies")? {
        data::compare(&block_on(copy)?, &source)?;
    }
    Ok(data::compare(&read(&stream, &to)?, &source)?)
}

/// Long copies that have had a turn, and one behind a busy stream, with all that they use.
fn copies_under_way(rig: &Rig) -> Result<impl Send + use<>, Box<dyn std::error::Error>> {
    complain_of_drop_errors(rig);
    let ((stager, stream, dev), busy) = (long_job(rig)?, Stream::new(rig.device())?);
    let (little, other) = (
        dev.slice(..LEN)?,
        DeviceBuf::zeroed(rig.device(), dev.len())?,
    );
    let up = stager.upload_async(&stream, vec![1; dev.len()], &other);
    let down = stager.download_async(&stream, &dev, vec![0; dev.len()]);
    block_on(stager.upload_async(&stream, vec![0; LEN], other.slice(..LEN)?))?;
    block_on(stager.download_async(&stream, &little, vec![0; LEN]))?;
    rig.busy(&busy, MOMENT)?;
    let waiting = stager.download_async(&busy, &little, vec![0; LEN]);
    Ok(([up, down, waiting], stager, [stream, busy], [dev, other]))
}

fn exit_with_copies_waiting_and_running_is_silent(rig: &Rig) -> Outcome {
    let _copies = copies_under_way(rig)?;
    process::exit(0)
}

fn copies_dropped_in_an_exit_handler_are_silent(rig: &Rig) -> Outcome {
    static LAST: Mutex<Option<Box<dyn Send>>> = Mutex::new(None);
    extern "C" fn drop_last() {
        drop(LAST.lock().unwrap().take());
    }
    *LAST.lock()? = Some(Box::new(copies_under_way(rig)?));
    // SAFETY: the handler is a plain function that lives as long as the process.
    assert_eq!(unsafe { libc::atexit(drop_last) }, 0);
    process::exit(0)
}
