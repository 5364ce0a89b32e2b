//! What the process holds.

use std::error::Error;
use std::time::Duration;
use std::{fs, thread};

use cuda_pinned::Stream;
use cuda_pinned_rig::Rig;

use crate::fixture::eventually;
use crate::harness::Outcome;

/// Allocators, the driver's among them, keep some of what was freed.
const SLACK: usize = 32 << 20;

/// Left alone, glibc keeps ever more freed memory for each thread, which would look like a leak.
pub fn keep_little_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the setting changes only when free pages go back to the system.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 10)
    };
}

/// A name, an amount, and by how much that may grow.
pub struct Usage([(&'static str, usize, usize); 5]);

impl Usage {
    /// Measures once the threads that end by themselves have done so.
    pub fn at_rest(rig: &Rig) -> Result<Self, Box<dyn Error>> {
        // The driver gives stream-ordered memory back at a wait.
        Stream::new(rig.device())?.synchronize()?;
        let threads = || fs::read_dir("/proc/self/task").map_or(0, Iterator::count);
        eventually(|| {
            let before = threads();
            thread::sleep(Duration::from_millis(400));
            threads() == before
        });
        #[cfg(target_env = "gnu")]
        // SAFETY: the call only returns free pages to the system.
        unsafe {
            libc::malloc_trim(0)
        };
        let status = fs::read_to_string("/proc/self/status")?;
        let resident = (status.lines())
            .find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"))
            .ok_or("the system does not tell the resident size")?;
        Ok(Self([
            (
                "resident bytes",
                resident.trim().parse::<usize>()? << 10,
                SLACK,
            ),
            ("device bytes", rig.device_bytes_in_use()?, SLACK),
            ("threads", threads(), 0),
            (
                "file descriptors",
                fs::read_dir("/proc/self/fd")?.count(),
                0,
            ),
            ("leaked bytes", rig.device().leaked_bytes(), 0),
        ]))
    }

    pub fn require_flat(&self, end: &Self) -> Outcome {
        let mut grown = Vec::new();
        println!("{:<18}{:>14}{:>14}", "", "warm", "end");
        for (&(name, warm, slack), &(_, end, _)) in self.0.iter().zip(&end.0) {
            println!("{name:<18}{warm:>14}{end:>14}");
            if end > warm + slack {
                grown.push(name);
            }
        }
        if !grown.is_empty() {
            return Err(format!("these grew: {}", grown.join(", ")).into());
        }
        Ok(())
    }
}
