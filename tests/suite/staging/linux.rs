//! What the stager leaves alone in its process: flags, locks, descriptors, signals, forks and CPUs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;
use std::{mem, ptr, thread};

use cuda_pinned::image::Layout;
use cuda_pinned::{AllocOptions, DeviceBuf, ErrorKind, Ring, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::device::process::fork;
use crate::fixture::{PAGE, kind};
use crate::harness::{Outcome, skip};
use crate::staging::files::file_of;
use crate::staging::fill::ask;
use crate::staging::forks::*;
use crate::staging::{KIB, MIB, on_device, read_back, round_trip, small};

cases![
    both(a_handle_for_direct_io_takes_any_offset_and_length),
    both(direct_io_keeps_the_callers_lock),
    both(direct_io_opens_few_files_at_a_time).own_process(),
    both(a_timer_signal_does_not_fail_an_idle_reader).own_process(),
    both(a_fork_copies_none_of_the_stagers_memory).own_process(),
    both(a_child_of_the_progress_function_writes_no_file).own_process(),
    both(a_child_of_the_progress_function_waits_for_no_copy).own_process(),
    both(a_child_of_a_writer_writes_no_more).own_process(),
    both(a_child_of_a_reader_reads_no_more).own_process(),
    both(a_child_of_a_fill_function_fills_no_more).own_process(),
    both(a_ring_can_be_shared_across_a_fork).own_process(),
    both(workers_do_not_keep_a_bound_callers_cpu).own_process(),
    both(workers_follow_the_callers_numa_policy).own_process(),
];

fn a_handle_for_direct_io_takes_any_offset_and_length(rig: &Rig) -> Outcome {
    let ((stager, stream), source) = (small(rig)?, data::random::<u8>(MIB + 28, 1));
    let dev = on_device(&stream, &source)?;
    for (offset, len) in [
        (0, MIB + 28),
        (4097, MIB),
        (512, 1),
        (PAGE, PAGE),
        (PAGE - 1, 2),
    ] {
        let path = tempfile::NamedTempFile::new()?;
        let file = match File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_DIRECT)
            .open(&path)
        {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                return skip("the temporary folder has no direct I/O");
            }
            file => file?,
        };
        (stager
            .downloads(&stream)
            .file(dev.slice(..len)?, &file, offset as u64))
        .run()?;
        data::compare(
            &fs::read(&path)?,
            &[&vec![0; offset], &source[..len]].concat(),
        )?;
        for direct in [false, true] {
            let back = DeviceBuf::<u8>::zeroed(rig.device(), len + 2)?;
            let ends = Layout::<u8>::new(1, 2.min(len), (len - 1).max(1))?;
            stager
                .uploads(&stream)
                .file(&file, offset as u64, back.slice(..len)?)
                .file_2d(
                    &file,
                    offset as u64,
                    ends,
                    back.slice(len..len + ends.height())?,
                )
                .direct_io(direct)
                .run()?;
            let last = if len > 1 { source[len - 1] } else { 0 };
            data::compare(
                &read_back(&stream, &back)?,
                &[&source[..len], &[source[0], last]].concat(),
            )?;
        }
        // SAFETY: `F_GETFL` takes no argument.
        let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
        assert_ne!(flags & libc::O_DIRECT, 0);
    }
    Ok(())
}

/// Gives `fcntl` a write lock on the whole file, and says whether it leaves that as one.
fn lock(file: &File, command: libc::c_int) -> bool {
    // SAFETY: zeroes are a valid `flock`, which is what the commands take.
    unsafe {
        let mut lock: libc::flock = mem::zeroed();
        lock.l_type = libc::F_WRLCK as _;
        assert_eq!(libc::fcntl(file.as_raw_fd(), command, &raw mut lock), 0);
        lock.l_type == libc::F_WRLCK as libc::c_short
    }
}

fn direct_io_keeps_the_callers_lock(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for before in [true, false] {
        let (file, dev) = (
            file_of(&data::random(MIB, 2))?,
            DeviceBuf::<u8>::zeroed(rig.device(), MIB)?,
        );
        let mut locked = before && lock(&file, libc::F_SETLK);
        let watch = |_| {
            locked = locked || lock(&file, libc::F_SETLK);
            ControlFlow::Continue(())
        };
        (stager
            .uploads(&stream)
            .file(&file, 0, &dev)
            .direct_io(true)
            .on_progress(watch))
        .run()?;
        assert!(lock(&file, libc::F_OFD_GETLK));
        // A later job tidies up after this one.
        let other = file_of(&data::random(MIB, 2))?;
        stager
            .uploads(&stream)
            .file(&other, 0, dev.slice(..9)?)
            .direct_io(true)
            .run()?;
        assert!(lock(&file, libc::F_OFD_GETLK));
        data::check(&read_back(&stream, &dev)?, 2)?;
    }
    Ok(())
}

fn direct_io_opens_few_files_at_a_time(rig: &Rig) -> Outcome {
    const EACH: usize = 5000;
    let ((stager, stream), source) = (small(rig)?, data::random::<u8>(200 * EACH, 3));
    let files = source
        .chunks(EACH)
        .map(file_of)
        .collect::<io::Result<Vec<_>>>()?;
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), source.len())?;
    cuda_pinned::gather::load_kernel(rig.device())?;
    round_trip(&stager, &stream, MIB, 3)?;
    let open = || fs::read_dir("/proc/self/fd").unwrap().count();
    let (before, mut most) = (open(), 0);
    let mut job = stager.uploads(&stream);
    for (index, file) in files.iter().enumerate() {
        job.file(file, 0, dev.slice(index * EACH..(index + 1) * EACH)?);
    }
    let count = |_| {
        most = most.max(open());
        ControlFlow::Continue(())
    };
    job.direct_io(true).on_progress(count).run()?;
    drop(job);
    assert!(
        most <= before + 16 && open() == before,
        "{before}, then {most}"
    );
    Ok(data::compare(&read_back(&stream, &dev)?, &source)?)
}

fn a_timer_signal_does_not_fail_an_idle_reader(rig: &Rig) -> Outcome {
    extern "C" fn ignore(_: libc::c_int) {}
    let ((stager, stream), (from, mut to)) = (small(rig)?, io::pipe()?);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 4)?;
    // SAFETY: the handler does nothing. Without `SA_RESTART` it interrupts reads.
    let reader = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(_) as usize;
        assert_eq!(
            libc::sigaction(libc::SIGUSR1, &raw const action, ptr::null_mut()),
            0
        );
        libc::pthread_self() as usize
    };
    thread::scope(|threads| {
        threads.spawn(move || {
            for _ in 0..1200 {
                // SAFETY: that thread outlives this scope.
                unsafe { libc::pthread_kill(reader as _, libc::SIGUSR1) };
                thread::sleep(Duration::from_millis(1));
            }
            to.write_all(b"late")
        });
        stager.uploads(&stream).reader(from, &dev).run()
    })?;
    Ok(data::compare(&read_back(&stream, &dev)?, b"late")?)
}

fn a_fork_copies_none_of_the_stagers_memory(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::<u8>::zeroed(rig.device(), 8 * KIB)?);
    let fill = |_, out: &mut [u8]| {
        out.fill(7);
        // SAFETY: the byte is this call's.
        fork(|| assert_eq!(unsafe { out.as_ptr().read_volatile() }, 0));
    };
    stager.uploads(&stream).fill(&dev, fill).run()?;
    Ok(data::compare(&read_back(&stream, &dev)?, &[7; 8 * KIB])?)
}

fn a_ring_can_be_shared_across_a_fork(rig: &Rig) -> Outcome {
    let (stream, dev) = (
        Stream::new(rig.device())?,
        DeviceBuf::zeroed(rig.device(), PAGE)?,
    );
    for shared in [false, true] {
        let options = AllocOptions::new().shared_across_fork(shared);
        let ring = Ring::<u8>::with_options(rig.device(), 2, PAGE, &options)?;
        let mut slot = ring.acquire()?;
        slot.fill(5);
        fork(|| assert_eq!(kind(ring.acquire()), ErrorKind::Forked));
        let (maps, address) = (fs::read_to_string("/proc/self/maps")?, slot.as_ptr().addr());
        let is_shared = maps.lines().find_map(|line| {
            let (start, rest) = line.split_once('-')?;
            let (end, rest) = rest.split_once(' ')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
            (start..end)
                .contains(&address)
                .then(|| rest.starts_with("rw-s"))
        });
        assert_eq!(is_shared, Some(shared));
        slot.upload(&stream, &dev)?;
        data::compare(&read_back(&stream, &dev)?, &[5; PAGE])?;
    }
    Ok(())
}

fn cpus() -> libc::c_int {
    // SAFETY: zeroes are an empty set, and the call writes no more than its size.
    unsafe {
        let mut set = mem::zeroed();
        assert_eq!(
            libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &raw mut set),
            0
        );
        libc::CPU_COUNT(&set)
    }
}

fn workers_do_not_keep_a_bound_callers_cpu(rig: &Rig) -> Outcome {
    let all = cpus();
    if all == 1 {
        return skip("this process has only one CPU");
    }
    // The bound thread also builds the stager, and so is the first to start workers.
    let bound = || {
        // SAFETY: zeroes are an empty set, which has room for this CPU.
        unsafe {
            let mut one: libc::cpu_set_t = mem::zeroed();
            libc::CPU_SET(libc::sched_getcpu() as usize, &mut one);
            assert_eq!(
                libc::sched_setaffinity(0, size_of_val(&one), &raw const one),
                0
            );
        }
        let (stager, stream) = small(rig).unwrap();
        // The first job starts them, and binds each just after.
        ask(&stager, &stream, true, cpus);
        (ask(&stager, &stream, true, cpus), cpus())
    };
    assert_eq!(thread::scope(|s| s.spawn(bound).join()).unwrap(), (all, 1));
    Ok(())
}

fn workers_follow_the_callers_numa_policy(rig: &Rig) -> Outcome {
    const DEFAULT: libc::c_int = 0;
    const LOCAL: libc::c_int = 4;
    let policy = || {
        let mut mode: libc::c_int = -1;
        // SAFETY: with no mask the kernel writes only the mode.
        unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut mode,
                0usize,
                0usize,
                0usize,
                0usize,
            )
        };
        mode
    };
    let (stager, stream) = small(rig)?;
    for mode in [DEFAULT, LOCAL, DEFAULT] {
        // SAFETY: these modes take no mask.
        if unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, 0usize, 0usize) } != 0 {
            return skip("no NUMA policy can be set here");
        }
        assert_eq!(ask(&stager, &stream, true, policy), mode);
    }
    Ok(())
}
