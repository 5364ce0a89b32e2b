//! memmap2. A pin of a mapping can hang or raise a signal, so each case has a process of its own.

#[cfg(target_os = "linux")]
mod linux;

use std::fs::File;
use std::io::{self, Read, Seek, Write};

use cuda_pinned::{DeviceBuf, Stream, register};
use cuda_pinned_rig::{Rig, data};
use memmap2::{Mmap, MmapMut, MmapOptions};

use crate::fixture::{PAGE, is_pinned, read};
use crate::harness::Outcome;
#[cfg(target_os = "linux")]
use linux::*;

cases![
    both(a_read_only_mapping_of_a_file_is_uploaded_in_place)
        .own_process()
        .seconds(20),
    both(a_download_into_a_private_mapping_leaves_the_file_alone)
        .own_process()
        .seconds(20),
    both(an_anonymous_mapping_takes_a_download)
        .own_process()
        .seconds(20),
    #[cfg(target_os = "linux")]
    both(large_mappings_of_a_file_are_pinned_read_only).own_process(),
    #[cfg(target_os = "linux")]
    both(one_page_of_a_large_private_mapping_is_pinned_read_only).own_process(),
    #[cfg(target_os = "linux")]
    sim(huge_file_pages_that_cannot_be_split_are_refused).own_process(),
    #[cfg(target_os = "linux")]
    both(a_page_that_the_file_cannot_supply_is_an_error).own_process(),
    #[cfg(target_os = "linux")]
    sim(hugetlb_pages_are_not_charged_to_free_memory).own_process(),
];

const SIZE: usize = 4 * PAGE;

fn file(seed: u64) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(&data::random::<u8>(SIZE, seed))?;
    file.rewind()?;
    Ok(file)
}

fn a_read_only_mapping_of_a_file_is_uploaded_in_place(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, SIZE)?);
    // SAFETY: the file has no name, so nothing else changes it.
    let mapping = unsafe { Mmap::map(&file(1)?) }?;
    let address = mapping.as_ptr();
    let pinned = stream.upload(register(gpu, mapping)?, &dev)?.wait()?;
    assert!(pinned.as_ptr() == address && is_pinned(rig, address)?);
    data::check(&read(&stream, &dev)?, 1)?;
    data::check(&pinned.unregister()?[..], 1)?;
    Ok(())
}

fn takes_a_download(rig: &Rig, mapping: MmapMut) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, SIZE)?);
    let values = data::random::<u8>(SIZE, 2);
    stream.scope(|s| s.upload(&values, &dev))?;
    let pinned = stream.download(&dev, register(gpu, mapping)?)?.wait()?;
    Ok(data::check(&pinned.unregister()?[..], 2)?)
}

fn a_download_into_a_private_mapping_leaves_the_file_alone(rig: &Rig) -> Outcome {
    let mut file = file(1)?;
    // SAFETY: the file has no name, so nothing else changes it.
    takes_a_download(rig, unsafe { MmapOptions::new().map_copy(&file) }?)?;
    let mut contents = vec![0; SIZE];
    file.read_exact(&mut contents)?;
    Ok(data::check(&contents, 1)?)
}

fn an_anonymous_mapping_takes_a_download(rig: &Rig) -> Outcome {
    takes_a_download(rig, MmapMut::map_anon(SIZE)?)
}
