//! What the OS has mapped at an address. Only Linux is asked; elsewhere every range passes.

/// Whether the driver could pin the range: it has no hole and, if it is to be written, is
/// writable and not a shared mapping of a file on a disk.
#[cfg(target_os = "linux")]
pub(super) fn can_pin(address: usize, bytes: usize, writable: bool) -> bool {
    use std::io::{BufRead, BufReader};

    let Ok(maps) = std::fs::File::open("/proc/self/maps") else {
        return is_mapped(address, bytes);
    };
    let end = address.saturating_add(bytes);
    for line in BufReader::new(maps).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let Some((range, access, device)) = parse(&line) else {
            continue;
        };
        if range.start >= end {
            break;
        }
        let on_disk = access.ends_with('s') && !device.starts_with("00:");
        let allowed = if writable {
            access.starts_with("rw") && !on_disk
        } else {
            access.starts_with('r')
        };
        if range.end > address && !allowed {
            return false;
        }
    }
    // The listing is not a snapshot, so it cannot be trusted to show holes.
    is_mapped(address, bytes)
}

#[cfg(target_os = "linux")]
fn parse(line: &str) -> Option<(std::ops::Range<usize>, &str, &str)> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some((range, fields.next()?, fields.nth(1)?))
}

#[cfg(target_os = "linux")]
pub(super) fn is_mapped(address: usize, bytes: usize) -> bool {
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let offset = address % page;
    let start = std::ptr::without_provenance_mut(address - offset);
    // SAFETY: with `MS_ASYNC`, Linux only checks that the range is mapped.
    let status = unsafe { libc::msync(start, bytes.saturating_add(offset), libc::MS_ASYNC) };
    status == 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn can_pin(_address: usize, _bytes: usize, _writable: bool) -> bool {
    true
}

#[cfg(not(target_os = "linux"))]
pub(super) fn is_mapped(_address: usize, _bytes: usize) -> bool {
    true
}
