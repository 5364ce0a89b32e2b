//! What Linux does with mappings: huge pages of files, missing pages, and hugetlb.

use std::fs::{self, File};
use std::io::{self, Write};

use cuda_pinned::sim::Failure;
use cuda_pinned::{
    DeviceBuf, ErrorKind, HostInfo, RegisterFlags, Stream, register, register_with,
    with_registered, with_registered_mut,
};
use cuda_pinned_rig::{Rig, data};
use memmap2::{Advice, Mmap, MmapOptions};

use crate::fixture::{PAGE, is_pinned, kind, read, refused, sim};
use crate::harness::{Outcome, skip};

const LARGE: usize = 64 << 20;
const READ_ONLY: RegisterFlags = RegisterFlags::READ_ONLY;

/// In the working directory, since the temporary one may be a tmpfs. One large write gets huge
/// pages in the page cache where the file system has them.
fn file_of(bytes: &[u8]) -> io::Result<File> {
    let mut file = tempfile::tempfile_in(".")?;
    file.write_all(bytes)?;
    Ok(file)
}

fn private(file: &File) -> io::Result<Mmap> {
    // SAFETY: the file has no name, so nothing else changes it.
    let mapping = unsafe { MmapOptions::new().map_copy_read_only(file) }?;
    _ = mapping.advise(Advice::HugePage);
    Ok(mapping)
}

/// Reads a whole mapping, and gives the KiB of it that are then huge pages of its file.
fn huge_kib(mapping: &[u8]) -> usize {
    std::hint::black_box(mapping.iter().step_by(PAGE).max());
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let start = format!("\n{:x}-", mapping.as_ptr().addr());
    let (_, entry) = smaps.split_once(&start).unwrap();
    let lines = entry
        .lines()
        .take_while(|line| !line.starts_with("VmFlags"));
    let sizes = lines.filter_map(|line| line.split_once("PmdMapped:"));
    sizes
        .map(|(_, size)| size.trim_end_matches("kB").trim().parse::<usize>().unwrap())
        .sum()
}

pub fn large_mappings_of_a_file_are_pinned_read_only(rig: &Rig) -> Outcome {
    let (gpu, values) = (rig.device(), data::random::<u8>(1 << 20, 1));
    let values = values.repeat(LARGE >> 20);
    let (file, stream) = (file_of(&values)?, Stream::new(gpu)?);
    let uploads = |pinned: &[u8], is_private: bool| -> Outcome {
        // The simulator does not hang on these as the kernel does.
        assert!(!is_private || huge_kib(pinned) == 0);
        let dev = DeviceBuf::zeroed(gpu, LARGE)?;
        stream.scope(|s| s.upload(pinned, &dev))?;
        assert!(is_pinned(rig, pinned.as_ptr())? && read(&stream, &dev)? == values);
        Ok(())
    };
    // SAFETY: the file has no name, so nothing else changes it.
    let writable = || unsafe { MmapOptions::new().map_copy(&file) };

    let mapping = private(&file)?;
    huge_kib(&mapping);
    uploads(&register(gpu, mapping)?, true)?;
    with_registered(gpu, &private(&file)?, READ_ONLY, |all| uploads(all, true))??;
    with_registered(gpu, &writable()?, READ_ONLY, |all| uploads(all, true))??;
    let mapping = writable()?;
    huge_kib(&mapping);
    uploads(&register_with(gpu, mapping, READ_ONLY)?, true)?;
    // SAFETY: as above.
    uploads(&register(gpu, unsafe { Mmap::map(&file) }?)?, false)
}

pub fn one_page_of_a_large_private_mapping_is_pinned_read_only(rig: &Rig) -> Outcome {
    let (gpu, mapping) = (rig.device(), private(&file_of(&vec![7; LARGE])?)?);
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, PAGE)?);
    for start in [(4 << 20) + PAGE, (8 << 20) + 5] {
        let before = huge_kib(&mapping);
        with_registered(gpu, &mapping[start..][..PAGE], READ_ONLY, |page| {
            stream.scope(|s| s.upload(page, &dev))
        })??;
        assert_eq!(read(&stream, &dev)?, [7; PAGE]);
        assert!(before < LARGE >> 10 || huge_kib(&mapping) < before);
    }
    Ok(())
}

pub fn huge_file_pages_that_cannot_be_split_are_refused(rig: &Rig) -> Outcome {
    let mapping = private(&file_of(&vec![7; LARGE])?)?;
    let would_hang = huge_kib(&mapping) > 0;
    let injected = sim(rig).inject(Failure::of("pwrite"));
    let error = register(rig.device(), mapping)
        .err()
        .map(cuda_pinned::Error::from);
    assert!(injected.fired());
    let told = error.map(|error| {
        (
            error.kind(),
            error.to_string().contains("map the file shared"),
        )
    });
    assert_eq!(told, would_hang.then_some((ErrorKind::Unsupported, true)));
    if !would_hang {
        return skip("the working directory's files get no huge pages");
    }
    Ok(())
}

/// A page past the end of a file raises the same `SIGBUS` as one that a full tmpfs lacks.
pub fn a_page_that_the_file_cannot_supply_is_an_error(rig: &Rig) -> Outcome {
    let (gpu, file) = (rig.device(), file_of(&[7; PAGE])?);
    for len in [1 << 20, LARGE] {
        let mut options = MmapOptions::new();
        options.len(len);
        // SAFETY: the file has no name, and no page past its end is read.
        let (shared, private, read_only) = unsafe {
            (
                options.map_mut(&file)?,
                options.map_copy(&file)?,
                options.map(&file)?,
            )
        };
        for mut mapping in [shared, private] {
            let borrowed = with_registered_mut(gpu, &mut mapping, READ_ONLY, |_| ());
            assert_eq!(kind(borrowed), ErrorKind::Io);
            assert_eq!(
                refused(register_with(gpu, mapping, READ_ONLY), ErrorKind::Io)[0],
                7
            );
        }
        assert_eq!(refused(register(gpu, read_only), ErrorKind::Io)[0], 7);
    }
    Ok(())
}

/// The mapping reserves nothing and the simulator touches nothing, so no hugetlb page is needed.
pub fn hugetlb_pages_are_not_charged_to_free_memory(rig: &Rig) -> Outcome {
    // SAFETY: the case has the process to itself, and no other thread reads the environment.
    unsafe { std::env::set_var("CUDA_PINNED_AVAILABLE_MEMORY", "32M") };
    assert_eq!(HostInfo::read().available_bytes, Some(32 << 20));
    let mut options = MmapOptions::new();
    options.len(1 << 30).no_reserve_swap();
    refused(
        register(rig.device(), options.map_anon()?),
        ErrorKind::OutOfMemory,
    );
    let Ok(huge) = options.huge(None).map_anon() else {
        return skip("this system gives no hugetlb mapping");
    };
    let pinned = register(rig.device(), huge)?;
    assert!(is_pinned(rig, pinned.as_ptr())?);
    Ok(())
}
