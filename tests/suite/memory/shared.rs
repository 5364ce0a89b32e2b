//! Making, opening and passing shared memory, and using it from other processes.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, ptr};

use cuda_pinned::{AllocOptions, DeviceBuf, ErrorKind, SharedMemory, SharedPool, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::device::process::fork;
use crate::fixture::{PAGE, eventually, kind, read, refused};
use crate::harness::{Outcome, child, skip};

cases![
    both(the_fixed_surface_works),
    sim(new_memory_is_zeroed_and_has_its_pages),
    sim(pages_are_huge_in_every_mapping_where_the_kernel_can),
    sim(pages_go_to_the_chosen_node),
    sim(a_bad_offset_is_an_error),
    sim(a_bad_size_is_an_error),
    sim(limits_are_errors_and_not_signals).own_process(),
    sim(nobody_can_resize_or_seal_it),
    sim(other_descriptors_are_refused_and_come_back),
    sim(a_vast_empty_file_is_an_error_and_takes_no_pages),
    sim(it_passes_over_a_socket_between_other_bytes).own_process(),
    sim(a_socket_that_brings_none_is_an_error).own_process(),
    both(a_forked_child_makes_opens_and_writes_it).own_process(),
    both(two_processes_pin_it_and_see_each_others_copies).own_process(),
    both(a_peer_killed_in_mid_write_harms_only_its_block).own_process(),
    both(holes_that_a_peer_punches_raise_no_signal),
];

const MIB: usize = 1 << 20;
/// Set in a process that a case has started as its peer.
const PEER: &str = "CUDA_PINNED_SUITE_PEER";

pub fn contents(memory: &SharedMemory) -> Vec<u8> {
    let mut bytes = vec![0xee; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

fn file_of(memory: &SharedMemory) -> io::Result<File> {
    Ok(memory.as_fd().try_clone_to_owned()?.into())
}

fn present_bytes(memory: &SharedMemory) -> io::Result<usize> {
    Ok(file_of(memory)?.metadata()?.blocks() as usize * 512)
}

/// Runs the case again in a new process, with a socket as its standard input.
fn start_peer(rig: &Rig, case: &str) -> io::Result<(Child, UnixStream)> {
    let (socket, theirs) = UnixStream::pair()?;
    let target = rig.as_sim().map_or("gpu", |_| "sim");
    let name = format!("{target}::memory::shared::{case}");
    let peer = Command::new(env::current_exe()?)
        .envs([(child::CASE_VARIABLE, &*name), (PEER, "1")])
        .stdin(OwnedFd::from(theirs))
        .spawn()?;
    Ok((peer, socket))
}

/// `None` unless this process is a peer.
fn socket_to_parent() -> Option<UnixStream> {
    env::var_os(PEER).map(|_| io::stdin().as_fd().try_clone_to_owned().unwrap().into())
}

fn memfd(flags: libc::c_uint, bytes: usize, seals: libc::c_int) -> io::Result<OwnedFd> {
    // SAFETY: the name ends in a zero, and the descriptor is new.
    let file = unsafe {
        match libc::memfd_create(c"test".as_ptr(), libc::MFD_CLOEXEC | flags) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => File::from_raw_fd(descriptor),
        }
    };
    file.set_len(bytes as u64)?;
    if seals != 0 {
        add_seals(&file, seals)?;
    }
    Ok(file.into())
}

fn add_seals(file: &File, seals: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the command takes an integer.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn the_fixed_surface_works(rig: &Rig) -> Outcome {
    let (gpu, bytes) = (rig.device(), data::random::<u8>(5000, 1));
    let memory = SharedMemory::create(3 * MIB + 1)?;
    let same = SharedMemory::open(memory.as_fd().try_clone_to_owned()?)?;
    same.write(4096, &bytes[..])?;
    let view: cuda_pinned::HostView<u8> = memory.pin(gpu)?;
    assert_eq!((same.len(), view.len()), (3 * MIB + 1, 3 * MIB + 1));
    drop(memory);

    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 5000)?);
    stream.upload(view.slice(4096..9096)?, &dev)?.wait()?;
    stream
        .download(&dev, view.slice(view.len() - 5000..)?)?
        .wait()?;
    let mut back = vec![0u8; 5000];
    same.read(same.len() - 5000, &mut back)?;
    Ok(data::compare(&back, &bytes)?)
}

fn new_memory_is_zeroed_and_has_its_pages(_: &Rig) -> Outcome {
    let options = AllocOptions::new();
    for options in [options.clone(), options.huge_pages(false).threads(3)] {
        for bytes in [1, PAGE + 1, 2 * MIB, 7 * MIB + 5] {
            let memory = SharedMemory::create_with(bytes, &options)?;
            assert!(present_bytes(&memory)? >= bytes);
            data::compare(&contents(&memory), &vec![0; bytes])?;
        }
    }
    Ok(())
}

/// The bytes of the mapping at `start` that are in huge pages.
fn huge_bytes(start: *const u8) -> io::Result<usize> {
    let (maps, heading) = (
        fs::read_to_string("/proc/self/smaps")?,
        format!("{:x}-", start.addr()),
    );
    let mut lines = maps.lines().skip_while(|line| !line.starts_with(&heading));
    let kib = lines.find_map(|line| line.strip_prefix("ShmemPmdMapped:")?.strip_suffix("kB"));
    Ok(kib.map_or(0, |kib| kib.trim().parse::<usize>().unwrap() << 10))
}

fn pages_are_huge_in_every_mapping_where_the_kernel_can(rig: &Rig) -> Outcome {
    const MADV_COLLAPSE: libc::c_int = 25;
    let witness = SharedMemory::create_with(2 * MIB, &AllocOptions::new().huge_pages(false))?;
    // SAFETY: the range is the mapping, and the advice keeps its contents.
    let can = unsafe { libc::madvise(witness.as_ptr().cast(), 2 * MIB, MADV_COLLAPSE) } == 0
        && huge_bytes(witness.as_ptr())? > 0;
    let memory = SharedMemory::create(8 * MIB + PAGE)?;
    let view = memory.pin(rig.device())?;
    let huge = huge_bytes(memory.as_ptr())?;
    assert_eq!(huge_bytes(view.as_ptr())?, huge);
    if !can {
        return skip("this system gives shared memory no huge pages");
    }
    assert!(huge > 0);
    Ok(())
}

fn pages_go_to_the_chosen_node(_: &Rig) -> Outcome {
    const MPOL_F_ADDR: usize = 2;
    let on = |node| SharedMemory::create_with(PAGE, &AllocOptions::new().numa_node(node));
    let memory = on(0)?;
    // The policy belongs to the file, so it shows in a peer's mapping too.
    let same = SharedMemory::open(file_of(&memory)?.into())?;
    let (mut mode, none) = (-1, ptr::null_mut::<u64>());
    // SAFETY: with no mask, the kernel writes `mode` alone.
    let status = unsafe {
        let call = libc::SYS_get_mempolicy;
        libc::syscall(
            call,
            &raw mut mode,
            none,
            0usize,
            same.as_ptr(),
            MPOL_F_ADDR,
        )
    };
    if fs::exists("/sys/devices/system/node")? {
        assert_eq!(kind(on(1000)), ErrorKind::InvalidArgument);
    }
    // Containers often forbid the call, and `mbind` with it. The memory is made all the same.
    if status != 0 {
        return skip("no NUMA policy can be read here");
    }
    assert_eq!(mode, libc::MPOL_PREFERRED);
    Ok(())
}

fn a_bad_offset_is_an_error(_: &Rig) -> Outcome {
    let memory = SharedMemory::create(100)?;
    for offset in [93, 100, 101, usize::MAX - 3, usize::MAX] {
        assert_eq!(kind(memory.write(offset, &[1u64])), ErrorKind::OutOfBounds);
        assert_eq!(
            kind(memory.read(offset, &mut [0u64])),
            ErrorKind::OutOfBounds
        );
    }
    assert_eq!(contents(&memory), [0; 100]);
    memory.write::<u8>(100, &[])?;
    memory.write(91, &[u64::MAX])?;
    assert_eq!(
        contents(&memory)[90..],
        [0, 255, 255, 255, 255, 255, 255, 255, 255, 0]
    );
    Ok(())
}

fn a_bad_size_is_an_error(_: &Rig) -> Outcome {
    assert_eq!(kind(SharedMemory::create(0)), ErrorKind::InvalidArgument);
    assert_eq!(kind(SharedMemory::create(1 << 50)), ErrorKind::OutOfMemory);
    assert_eq!(kind(SharedMemory::create(usize::MAX)), ErrorKind::TooLarge);
    Ok(())
}

fn limits_are_errors_and_not_signals(rig: &Rig) -> Outcome {
    let sealed = libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL;
    let sparse = SharedMemory::open(memfd(libc::MFD_ALLOW_SEALING, 64 * MIB, sealed)?)?;
    let whole = SharedMemory::create(64 * MIB)?;
    // SAFETY: this case has the process to itself, and no other thread reads the environment.
    unsafe { env::set_var("CUDA_PINNED_AVAILABLE_MEMORY", "32M") };
    assert_eq!(kind(SharedMemory::create(64 * MIB)), ErrorKind::OutOfMemory);
    assert_eq!(kind(sparse.pin(rig.device())), ErrorKind::OutOfMemory);
    assert_eq!(present_bytes(&sparse)?, 0);
    whole.pin(rig.device())?;

    let limit = libc::rlimit {
        rlim_cur: MIB as _,
        rlim_max: MIB as _,
    };
    // SAFETY: the call reads only `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) }, 0);
    let error = SharedMemory::create(MIB + 1).unwrap_err();
    assert!(error.to_string().contains("RLIMIT_FSIZE"), "{error}");
    assert_eq!(SharedMemory::create(MIB)?.len(), MIB);
    Ok(())
}

fn nobody_can_resize_or_seal_it(_: &Rig) -> Outcome {
    let file = file_of(&SharedMemory::create(2 * PAGE)?)?;
    for result in [
        file.set_len(PAGE as u64),
        file.set_len(3 * PAGE as u64),
        add_seals(&file, libc::F_SEAL_FUTURE_WRITE),
    ] {
        assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::EPERM));
    }
    Ok(())
}

fn other_descriptors_are_refused_and_come_back(_: &Rig) -> Outcome {
    let (may_seal, sealed) = (
        libc::MFD_ALLOW_SEALING,
        libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL,
    );
    let memory = SharedMemory::create(PAGE)?;
    let read_only = File::open(format!("/proc/self/fd/{}", memory.as_fd().as_raw_fd()))?;
    let mut others = vec![
        (tempfile::tempfile()?.into(), "it is not"),
        (io::pipe()?.0.into(), "not a memfd"),
        (memfd(0, PAGE, 0)?, "not sealed"),
        (memfd(may_seal, PAGE, libc::F_SEAL_SHRINK)?, "not sealed"),
        (
            memfd(may_seal, PAGE, sealed | libc::F_SEAL_WRITE)?,
            "against writing",
        ),
        (memfd(may_seal, 0, sealed)?, "empty"),
        (read_only.into(), "reading and writing"),
    ];
    let hugetlb = memfd(may_seal | libc::MFD_HUGETLB, 1 << 30, sealed);
    others.extend(hugetlb.map(|descriptor| (descriptor, "hugetlb")));
    for (descriptor, why) in others {
        let number = descriptor.as_raw_fd();
        let result = SharedMemory::open(descriptor);
        let message = result.as_ref().unwrap_err().to_string();
        assert!(message.contains(why), "{message}");
        assert_eq!(
            refused(result, ErrorKind::InvalidArgument).as_raw_fd(),
            number
        );
    }
    Ok(())
}

/// A file's length costs its maker nothing.
fn a_vast_empty_file_is_an_error_and_takes_no_pages(rig: &Rig) -> Outcome {
    let sealed = libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL;
    let vast = |bytes| memfd(libc::MFD_ALLOW_SEALING, bytes, sealed);
    let unmapped = SharedMemory::open(vast(isize::MAX as usize)?);
    refused(unmapped, ErrorKind::OutOfMemory);
    // Some systems, and the sanitizers, have too few addresses even for this.
    match SharedMemory::open(vast(1 << 44)?) {
        Ok(memory) => {
            assert_eq!(kind(memory.pin(rig.device())), ErrorKind::OutOfMemory);
            assert_eq!(present_bytes(&memory)?, 0);
        }
        failed => drop(refused(failed, ErrorKind::OutOfMemory)),
    }
    Ok(())
}

fn it_passes_over_a_socket_between_other_bytes(_: &Rig) -> Outcome {
    let open_files = || fs::read_dir("/proc/self/fd").unwrap().count();
    let (mut here, mut there) = UnixStream::pair()?;
    let (memory, mut word) = (SharedMemory::create(PAGE)?, [0; 3]);
    let before = open_files();
    here.write_all(b"one")?;
    memory.send(&here)?;
    here.write_all(b"two")?;

    there.read_exact(&mut word)?;
    let same = SharedMemory::receive(&there)?;
    there.read_exact(&mut word)?;
    same.write(7, &word)?;
    assert_eq!(&contents(&memory)[7..10], b"two");
    // SAFETY: the descriptor is open, and the command takes no argument.
    let flags =
        [&memory, &same].map(|one| unsafe { libc::fcntl(one.as_fd().as_raw_fd(), libc::F_GETFD) });
    assert_eq!(flags, [libc::FD_CLOEXEC; 2]);
    drop(same);
    assert_eq!(open_files(), before);
    Ok(())
}

fn a_socket_that_brings_none_is_an_error(_: &Rig) -> Outcome {
    // SAFETY: this restores the default, which Rust's runtime changes and C programs keep.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    let (mut here, there) = UnixStream::pair()?;
    let cause = |result: cuda_pinned::Result<()>| result.unwrap_err().io().map(io::Error::kind);
    let receive = || SharedMemory::receive(&there).map(drop);
    there.set_read_timeout(Some(Duration::from_millis(1)))?;
    assert_eq!(cause(receive()), Some(io::ErrorKind::WouldBlock));
    here.write_all(b"x")?;
    assert_eq!(kind(receive()), ErrorKind::InvalidArgument);
    drop(here);
    assert_eq!(cause(receive()), Some(io::ErrorKind::UnexpectedEof));
    let sent = SharedMemory::create(1)?.send(&there);
    assert_eq!(cause(sent), Some(io::ErrorKind::BrokenPipe));
    Ok(())
}

fn a_forked_child_makes_opens_and_writes_it(rig: &Rig) -> Outcome {
    let (gpu, bytes) = (rig.device(), data::random::<u8>(5 * MIB, 1));
    let (memory, (here, there)) = (SharedMemory::create(bytes.len())?, UnixStream::pair()?);
    let pool = SharedPool::new(gpu, memory.pin(gpu)?)?;
    let block = pool.alloc(bytes.len())?;
    let mut all = Some((pool, block));
    fork(|| {
        let same = SharedMemory::open(file_of(&memory).unwrap().into()).unwrap();
        same.write(0, &bytes).unwrap();
        let own = SharedMemory::create(bytes.len()).unwrap();
        own.write(0, &contents(&memory)).unwrap();
        own.send(&there).unwrap();
        assert_eq!(kind(own.pin(gpu)), ErrorKind::Forked);
        assert_eq!(kind(all.take().unwrap().0.alloc(1)), ErrorKind::Forked);
    });
    let stream = Stream::new(gpu)?;
    // The child's own memory has outlived the child.
    for view in [all.unwrap().1, SharedMemory::receive(&here)?.pin(gpu)?] {
        let dev = DeviceBuf::zeroed(gpu, bytes.len())?;
        stream.upload(view, &dev)?.wait()?;
        data::compare(&read(&stream, &dev)?, &bytes)?;
    }
    Ok(())
}

fn two_processes_pin_it_and_see_each_others_copies(rig: &Rig) -> Outcome {
    const HALF: usize = 3 * MIB;
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<u8>::zeroed(gpu, HALF)?);
    if let Some(socket) = socket_to_parent() {
        let memory = SharedMemory::receive(&socket)?;
        let view = memory.pinning(gpu).part_size(2 * MIB).run()?;
        stream.upload(view.slice(..HALF)?, &dev)?.wait()?;
        stream.download(&dev, view.slice(HALF..)?)?.wait()?;
        return Ok(());
    }
    let (memory, bytes) = (SharedMemory::create(2 * HALF)?, data::random::<u8>(HALF, 1));
    let view = memory.pin(gpu)?;
    stream.scope(|s| s.upload(&bytes, &dev))?;
    stream.download(&dev, view.slice(..HALF)?)?.wait()?;
    let (mut peer, socket) = start_peer(rig, "two_processes_pin_it_and_see_each_others_copies")?;
    memory.send(&socket)?;
    assert!(peer.wait()?.success());

    let again = DeviceBuf::zeroed(gpu, HALF)?;
    stream.upload(view.slice(HALF..)?, &again)?.wait()?;
    Ok(data::compare(&read(&stream, &again)?, &bytes)?)
}

fn a_peer_killed_in_mid_write_harms_only_its_block(rig: &Rig) -> Outcome {
    if let Some(mut socket) = socket_to_parent() {
        let (memory, mut offset) = (SharedMemory::receive(&socket)?, [0; 8]);
        socket.read_exact(&mut offset)?;
        let _view = memory.pin(rig.device())?;
        socket.set_nonblocking(true)?;
        // Until it is killed, or its parent has gone.
        for fill in [vec![1u8; MIB], vec![2; MIB]].iter().cycle() {
            memory.write(usize::from_ne_bytes(offset), fill)?;
            if socket.read(&mut [0]).is_ok() {
                return Ok(());
            }
        }
    }
    let (gpu, bytes) = (rig.device(), data::random::<u8>(MIB, 1));
    let memory = SharedMemory::create(3 * MIB)?;
    let pool = SharedPool::new(gpu, memory.pin(gpu)?)?;
    let blocks = [pool.alloc(MIB)?, pool.alloc(MIB)?, pool.alloc(MIB)?];
    blocks.iter().try_for_each(|block| block.write(&bytes))?;
    let [before, lent, after] = blocks;
    let (mut peer, mut socket) =
        start_peer(rig, "a_peer_killed_in_mid_write_harms_only_its_block")?;
    memory.send(&socket)?;
    let offset = lent.shared_offset().unwrap();
    socket.write_all(&offset.to_ne_bytes())?;
    let written = |byte: &u8| [1, 2].contains(byte);
    eventually(|| contents(&memory)[offset..][..MIB].iter().all(written));

    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, MIB)?);
    let racing = stream.upload(lent, &dev)?;
    peer.kill()?;
    peer.wait()?;
    drop(racing.wait()?);
    assert!(read(&stream, &dev)?.iter().all(written));
    let reused = pool.alloc(MIB)?;
    reused.write(&bytes)?;
    for block in [before, reused, after] {
        let dev = DeviceBuf::zeroed(gpu, MIB)?;
        stream.upload(block, &dev)?.wait()?;
        data::compare(&read(&stream, &dev)?, &bytes)?;
    }
    Ok(())
}

fn holes_that_a_peer_punches_raise_no_signal(rig: &Rig) -> Outcome {
    let (gpu, mut bytes) = (rig.device(), data::random::<u8>(4 * MIB, 1));
    let memory = SharedMemory::create(bytes.len())?;
    memory.write(0, &bytes)?;
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, bytes.len())?);
    let stale = memory.pin(gpu)?;
    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
    // SAFETY: the descriptor is open, and nothing holds a reference into its pages.
    let status = unsafe { libc::fallocate(memory.as_fd().as_raw_fd(), mode, 0, 2 * MIB as i64) };
    assert_eq!(status, 0);
    stream.upload(stale, &dev)?.wait()?;
    data::compare(&read(&stream, &dev)?[2 * MIB..], &bytes[2 * MIB..])?;

    // A new pin has the new pages.
    let view = memory.pin(gpu)?;
    bytes[..2 * MIB].fill(3);
    memory.write(0, &bytes[..2 * MIB])?;
    stream.upload(view, &dev)?.wait()?;
    Ok(data::compare(&read(&stream, &dev)?, &bytes)?)
}
