//! The process's mappings, as Linux lists them.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Mapping {
    pub range: Range<usize>,
    pub private: bool,
    pub of_file: bool,
    /// Only [`in_detail`] finds this.
    pub hugetlb: bool,
    /// Whether a part of the file is mapped as one huge page. Only [`in_detail`] finds this.
    pub huge_file_pages: bool,
}

/// The mappings that overlap `range`, in order. There are none if the system does not say.
pub(super) fn overlapping(range: Range<usize>) -> Vec<Mapping> {
    read("/proc/self/maps", range)
}

/// As [`overlapping`], but slow: the kernel walks the page tables of each mapping that it lists.
pub(super) fn in_detail(range: Range<usize>) -> Vec<Mapping> {
    read("/proc/self/smaps", range)
}

fn read(path: &str, range: Range<usize>) -> Vec<Mapping> {
    File::open(path).map_or(Vec::new(), |file| parse(BufReader::new(file), range))
}

fn parse(listing: impl BufRead, range: Range<usize>) -> Vec<Mapping> {
    let mut found: Vec<Mapping> = Vec::new();
    for line in listing.split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let mut words = line.split_ascii_whitespace();
        match (heading(&line), words.next(), found.last_mut()) {
            (Some(mapping), ..) if mapping.range.start >= range.end => break,
            (Some(mapping), ..) if mapping.range.end > range.start => found.push(mapping),
            (None, Some("VmFlags:"), Some(last)) => last.hugetlb = words.any(|flag| flag == "ht"),
            (None, Some("FilePmdMapped:" | "ShmemPmdMapped:"), Some(last)) => {
                last.huge_file_pages |= words.next() != Some("0");
            }
            _ => {}
        }
    }
    found
}

/// From a line of addresses, permissions, offset, device, inode and name.
fn heading(line: &str) -> Option<Mapping> {
    let mut words = line.split_ascii_whitespace();
    let (start, end) = words.next()?.split_once('-')?;
    let number = |hex| usize::from_str_radix(hex, 16).ok();
    Some(Mapping {
        range: number(start)?..number(end)?,
        private: words.next()?.ends_with('p'),
        of_file: words.nth(2)? != "0",
        ..Mapping::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SMAPS: &str = "\
1000-2000 rw-p 00000000 00:00 0
VmFlags: rd wr ht
2000-3000 rw-p 00000000 00:00 0    [heap]
FilePmdMapped:         0 kB
VmFlags: rd wr mr
3000-5000 rw-s 00000000 00:10 77   /anon_hugepage (deleted)
VmFlags: rd wr sh ht sd
5000-6000 r--p 00000000 fe:00 12   /a file
ShmemPmdMapped:        0 kB
FilePmdMapped:      2048 kB
VmFlags: rd mr
6000-7000 rw-p 00000000 00:10 78   /anon_hugepage (deleted)
VmFlags: rd wr ht
";

    #[test]
    fn each_mapping_in_the_range_gets_its_own_details() {
        let found = parse(SMAPS.as_bytes(), 0x2000..0x6000).into_iter();
        let facts = |m: Mapping| (m.range, m.private, m.of_file, m.hugetlb, m.huge_file_pages);
        let expected = [
            (0x2000..0x3000, true, false, false, false),
            (0x3000..0x5000, false, true, true, false),
            (0x5000..0x6000, true, true, false, true),
        ];
        assert_eq!(Vec::from_iter(found.map(facts)), expected);
    }
}
