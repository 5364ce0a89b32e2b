//! Holding the process to a few CPUs.

use anyhow::Result;

/// Holds this thread, and those that it starts later, to at most `count` of its CPUs.
#[cfg(target_os = "linux")]
pub fn hold_to(count: usize) -> Result<()> {
    use anyhow::Context;
    use std::{io, mem};

    let size = size_of::<libc::cpu_set_t>();
    // SAFETY: a set is plain bits, each call is told its true size, and every index is within it.
    let held = unsafe {
        let (mut allowed, mut kept) = (mem::zeroed(), mem::zeroed());
        libc::sched_getaffinity(0, size, &mut allowed) == 0 && {
            let cpus = (0..size * 8).filter(|&cpu| libc::CPU_ISSET(cpu, &allowed));
            for cpu in cpus.take(count) {
                libc::CPU_SET(cpu, &mut kept);
            }
            libc::sched_setaffinity(0, size, &kept) == 0
        }
    };
    if held {
        return Ok(());
    }
    Err(io::Error::last_os_error()).with_context(|| format!("cannot keep to {count} CPUs"))
}

#[cfg(not(target_os = "linux"))]
pub fn hold_to(_: usize) -> Result<()> {
    anyhow::bail!("--cpus works only on Linux")
}
