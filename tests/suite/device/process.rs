//! The life of a Linux process: `fork`, `exit`, and threads that rest.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::task::Waker;
use std::time::Duration;
use std::{fs, process, thread};

use cuda_pinned::{
    AllocOptions, DeviceBuf, ErrorKind, SharedMemory, Stager, Stream, WaitMode, alloc, register,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    Flag, LEN, MOMENT, OnDrop, Owner, block_on, eventually, foreign_view, is_pending, kind, read,
    refused, setup, values,
};
use crate::harness::{Exit, Outcome};

cases![
    both(a_forked_child_is_refused_and_drops_in_silence).exits(Exit::silent),
    both(buffers_stay_private_across_a_fork).exits(Exit::silent),
    both(exit_with_work_in_flight_is_silent).exits(Exit::silent),
    both(a_drop_in_an_exit_handler_is_silent).exits(Exit::silent),
    both(idle_threads_end_and_come_back).own_process(),
    both(jobs_of_rising_size_share_their_workers).own_process(),
    both(jobs_that_move_to_other_cpus_leave_no_workers_behind).own_process(),
    sim(a_stream_used_in_a_late_destructor_leaves_no_thread).own_process(),
    both(sleeping_waits_leave_the_cpu_alone),
    sim(a_variable_overrides_the_estimate_of_free_memory).own_process(),
];

/// Runs `child` in a forked process, which must not panic. The parent's copy is never called.
pub fn fork(child: impl FnOnce()) {
    // SAFETY: the child takes no lock but the allocator's, which the C library resets, and ends
    // without returning.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(child)).is_err().into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(pid, &raw mut status, 0), status), (pid, 0));
    }
}

fn complain_of_drop_errors(rig: &Rig) {
    rig.device().on_drop_error(|error| eprintln!("{error}"));
}

fn a_forked_child_is_refused_and_drops_in_silence(rig: &Rig) -> Outcome {
    complain_of_drop_errors(rig);
    let (gpu, gone) = (rig.device(), Flag::default());
    let ((stream, host, dev), spare) = (setup(rig)?, alloc::<u32>(gpu, LEN)?);
    let owners = (
        register(gpu, Owner::new(gone.on_drop()))?,
        foreign_view(rig, gone.on_drop())?,
    );
    let hold = rig.hold(&stream)?;
    let (mut upload, event) = (stream.upload(host, &dev)?, stream.record()?);
    assert!(is_pending(&mut upload, Waker::noop()));
    let mut all = Some((stream, dev, upload, spare, owners));
    fork(|| {
        let (stream, dev, upload, spare, owners) = all.take().unwrap();
        let spare = refused(stream.upload(spare, &dev), ErrorKind::Forked);
        assert_eq!(
            refused(register(gpu, values()), ErrorKind::Forked),
            values()
        );
        for result in [
            alloc::<u8>(gpu, 4 << 20).map(drop),
            DeviceBuf::<u8>::zeroed(gpu, 1).map(drop),
            Stream::new(gpu).map(drop),
            stream.scope(|s| s.upload(&spare, &dev)),
            stream.synchronize(),
            event.wait(),
            block_on(event.clone()),
        ] {
            assert_eq!(kind(result), ErrorKind::Forked);
        }
        drop((stream, dev, upload, spare, owners));
        gpu.reclaim();
        assert!(!gone.is_raised());
    });
    hold.release();
    let (stream, dev, upload, ..) = all.ok_or("the parent keeps its values")?;
    assert_eq!(block_on(upload)?[..], read(&stream, &dev)?);
    Ok(())
}

fn buffers_stay_private_across_a_fork(rig: &Rig) -> Outcome {
    let (stream, mut host, dev) = setup(rig)?;
    fork(|| host.fill(0));
    assert_eq!(host[..], values());
    // The parent's next write must not move it to a frame that the GPU does not see.
    host.fill(5);
    stream.upload(host, &dev)?.wait()?;
    assert_eq!(read(&stream, &dev)?, [5; LEN]);
    Ok(())
}

fn exit_with_work_in_flight_is_silent(rig: &Rig) -> Outcome {
    complain_of_drop_errors(rig);
    let (stream, host, dev) = setup(rig)?;
    rig.busy(&stream, MOMENT)?;
    drop(stream.download(&dev, host)?);
    let mut passed = stream.record()?.into_future();
    is_pending(&mut passed, Waker::noop());
    process::exit(0)
}

fn a_drop_in_an_exit_handler_is_silent(rig: &Rig) -> Outcome {
    static LAST: Mutex<Option<Box<dyn Send>>> = Mutex::new(None);
    extern "C" fn drop_last() {
        drop(LAST.lock().unwrap().take());
    }
    complain_of_drop_errors(rig);
    let ((stream, host, dev), spare) = (setup(rig)?, alloc::<u8>(rig.device(), 1)?);
    rig.busy(&stream, MOMENT)?;
    *LAST.lock()? = Some(Box::new((stream.upload(host, &dev)?, stream, dev, spare)));
    // SAFETY: the handler is a plain function that lives as long as the process.
    assert_eq!(unsafe { libc::atexit(drop_last) }, 0);
    process::exit(0)
}

fn threads_named(wanted: &[&str]) -> usize {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    // The kernel keeps 15 bytes of a name.
    names.filter(|name| wanted.contains(&name.trim())).count()
}

fn background_threads() -> usize {
    threads_named(&["cuda-pinned-wat", "cuda-pinned-fre"])
}

fn workers() -> usize {
    threads_named(&["cuda-pinned-wor"])
}

fn jobs_of_rising_size_share_their_workers(rig: &Rig) -> Outcome {
    const THREADS: usize = 48;
    let (gpu, bytes) = (rig.device(), vec![1u8; THREADS << 16]);
    let stager = Stager::builder(gpu).threads(THREADS).build()?;
    let (stream, dev) = (
        Stream::new(gpu)?,
        DeviceBuf::<u8>::zeroed(gpu, bytes.len())?,
    );
    for len in (32..=THREADS).map(|parts| parts << 16) {
        stager.upload(&stream, &bytes[..len], dev.slice(..len)?)?;
    }
    assert!(read(&stream, &dev)? == bytes);
    eventually(|| (1..THREADS).contains(&workers()));
    Ok(())
}

fn jobs_that_move_to_other_cpus_leave_no_workers_behind(_: &Rig) -> Outcome {
    // SAFETY: zeroes are an empty set, and each call keeps within the size that it is told.
    let cpus = unsafe {
        let mut set = std::mem::zeroed();
        assert_eq!(
            libc::sched_getaffinity(0, size_of_val(&set), &raw mut set),
            0
        );
        Vec::from_iter((0..1024).filter(|&cpu| libc::CPU_ISSET(cpu, &set)))
    };
    for &cpu in cpus.iter().take(4) {
        // Workers also get the main thread's CPUs, so that thread moves too.
        for thread in [0, process::id() as libc::pid_t] {
            // SAFETY: as above.
            unsafe {
                let mut set = std::mem::zeroed();
                libc::CPU_SET(cpu, &mut set);
                assert_eq!(libc::sched_setaffinity(thread, size_of_val(&set), &set), 0);
            }
        }
        SharedMemory::create_with(4 << 20, &AllocOptions::new().threads(2))?;
    }
    eventually(|| workers() == 1);
    Ok(())
}

fn idle_threads_end_and_come_back(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    for _ in 0..2 {
        let (gone, woken) = (Flag::default(), Flag::default());
        let host = register(rig.device(), Owner::new(gone.on_drop()))?;
        eventually(|| background_threads() == 0);
        let hold = rig.hold(&stream)?;
        drop(stream.upload(host, &dev)?);
        let mut passed = stream.record()?.into_future();
        assert!(is_pending(&mut passed, &woken.waker()));
        eventually(|| background_threads() > 0);
        hold.release();
        eventually(|| gone.is_raised() && woken.is_raised());
    }
    Ok(())
}

fn a_stream_used_in_a_late_destructor_leaves_no_thread(rig: &Rig) -> Outcome {
    thread_local!(static LAST: Cell<Option<OnDrop<'static>>> = const { Cell::new(None) });
    for _ in 0..8 {
        let (stream, ran) = (Stream::per_thread(rig.device()), Flag::default());
        let (late, flag) = (stream.clone(), ran.clone());
        let use_twice = move || {
            for _ in 0..2 {
                late.record().unwrap().wait().unwrap();
            }
            flag.raise();
        };
        // Set before the simulator's own thread-local, and so destroyed after it.
        let work = move || {
            LAST.set(Some(OnDrop::new(use_twice)));
            stream.record()?.wait()
        };
        thread::spawn(work).join().unwrap()?;
        assert!(ran.is_raised());
    }
    eventually(|| threads_named(&["sim-stream"]) == 0);
    Ok(())
}

fn cpu_time_of_this_thread() -> Duration {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the call writes only `time`.
    let status = unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut time) };
    assert_eq!(status, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

// It counts the thread's own CPU time, which a busy machine does not raise.
fn sleeping_waits_leave_the_cpu_alone(rig: &Rig) -> Outcome {
    const KERNEL: Duration = Duration::from_millis(150);
    let (stream, host, dev) = setup(rig)?;
    let stream = stream.with_wait_mode(WaitMode::Sleep);
    let waits: [&dyn Fn() -> cuda_pinned::Result<()>; 3] = [
        &|| stream.synchronize(),
        &|| stream.scope(|s| s.upload(&host, &dev)),
        &|| {
            stream
                .record()
                .map(|event| assert!(event.wait_timeout(Duration::MAX)))
        },
    ];
    for wait in waits {
        rig.busy(&stream, KERNEL)?;
        let before = cpu_time_of_this_thread();
        wait()?;
        assert!(cpu_time_of_this_thread() - before < KERNEL / 2);
    }
    Ok(())
}

fn a_variable_overrides_the_estimate_of_free_memory(rig: &Rig) -> Outcome {
    const NAME: &str = "CUDA_PINNED_AVAILABLE_MEMORY";
    // SAFETY: the case has the process to itself, and no other thread reads the environment.
    let set = |value| unsafe { std::env::set_var(NAME, value) };
    let gpu = rig.device();
    for (value, expected) in [
        ("12M", ErrorKind::OutOfMemory),
        ("lots", ErrorKind::InvalidArgument),
    ] {
        set(value);
        let error = alloc::<u8>(gpu, 16 << 20).unwrap_err();
        assert!(
            error.kind() == expected && error.to_string().contains(NAME),
            "{error}"
        );
    }
    refused(register(gpu, values()), ErrorKind::InvalidArgument);
    set("");
    alloc::<u8>(gpu, 16 << 20)?;
    set("100T");
    let host = cuda_pinned::HostInfo::read();
    assert_eq!(
        (host.available_bytes, host.limited_by),
        (Some(100 << 40), Some(NAME))
    );
    Ok(())
}
