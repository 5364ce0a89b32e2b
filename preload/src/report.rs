//! What was taken over, and what was passed on and why, for printing at exit.

use std::fmt::Write as _;
use std::process;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::gpu::CUDA;
use crate::{objects, settings};

macro_rules! fates {
    ($($fate:ident = $text:literal,)*) => {
        /// What became of a copy or an allocation.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fate { $($fate,)* }

        const TEXTS: &[&str] = &[$($text,)*];
    };
}

fates! {
    Uploaded = "took over: uploads",
    Downloaded = "took over: downloads",
    Allocated = "took over: pinned allocations",
    Off = "passed on: CUDA_PINNED_PRELOAD is 0",
    Small = "passed on: small",
    Pinned = "passed on: pinned already",
    OtherMemory = "passed on: not between ordinary memory and one allocation of the current GPU",
    Flags = "passed on: write-combined, or unknown flags",
    Capturing = "passed on: in a capture",
    NoContext = "passed on: the thread had no context yet",
    Starting = "passed on: cuda-pinned was still setting up",
    OtherContext = "passed on: not the primary context, or after a reset",
    PendingError = "passed on: an earlier error had not been read",
    Ending = "passed on: in a forked child or an exit handler",
    Failed = "passed on: cuda-pinned could not do it",
}

impl From<cuda_pinned::Error> for Fate {
    fn from(error: cuda_pinned::Error) -> Self {
        if error.kind() == cuda_pinned::ErrorKind::Capturing {
            return Self::Capturing;
        }
        if settings::get().reports && COUNTS[Self::Failed as usize][0].load(Relaxed) == 0 {
            say(&format!("cuda-pinned: passing a call on: {error}\n"));
        }
        Self::Failed
    }
}

impl<T> From<cuda_pinned::Failed<T>> for Fate {
    fn from(failed: cuda_pinned::Failed<T>) -> Self {
        cuda_pinned::Error::from(failed).into()
    }
}

/// Calls and bytes.
static COUNTS: [[AtomicU64; 2]; TEXTS.len()] =
    [const { [const { AtomicU64::new(0) }; 2] }; TEXTS.len()];

/// The process that they are of. A forked child starts afresh.
static COUNTER: AtomicU32 = AtomicU32::new(0);

#[inline]
pub fn count(fate: Fate, bytes: usize) {
    if settings::get().reports {
        let me = process::id();
        if ![0, me].contains(&COUNTER.swap(me, Relaxed)) {
            COUNTS
                .iter()
                .flatten()
                .for_each(|one| one.store(0, Relaxed));
        }
        COUNTS[fate as usize][0].fetch_add(1, Relaxed);
        let add = |sum: u64| Some(sum.saturating_add(bytes as u64));
        _ = COUNTS[fate as usize][1].fetch_update(Relaxed, Relaxed, add);
    }
}

/// With no lock, and in one write, so that the lines of several processes do not mix.
pub fn say(text: &str) {
    // SAFETY: the bytes are the text's.
    unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
}

extern "C" fn print() {
    if !settings::get().reports {
        return;
    }
    let (me, mut text) = (process::id(), String::new());
    match COUNTER.load(Relaxed) {
        0 if objects::is_loaded(CUDA) => {
            text += "  no call came here: libcudart may be linked statically, or not be used\n";
        }
        counter if counter == me => {
            for (what, counts) in TEXTS.iter().zip(&COUNTS) {
                if let [calls @ (1..), bytes] = counts.each_ref().map(|one| one.load(Relaxed)) {
                    let mib = bytes as f64 / f64::from(1 << 20);
                    _ = writeln!(text, "{calls:>10} calls {mib:>12.1} MiB  {what}");
                }
            }
        }
        _ => return,
    }
    say(&format!("cuda-pinned, in process {me}:\n{text}"));
}

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_END: extern "C" fn() = print;
