//! Where workers run, and where the pages that they fault in go.

use std::thread::JoinHandle;

/// Room for 1024 CPUs or NUMA nodes, as in the C library's own sets.
type Mask = [u64; 16];

/// The CPUs that workers may run on. Empty where the system does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cpus(Mask);

impl Cpus {
    /// This thread's CPUs. If they are fewer than `threads`, the main thread's are added: a
    /// thread that was bound to one core did not mean to bind its helpers there too.
    pub fn for_threads(threads: usize) -> Self {
        let own = Self::of(0);
        if own.count() >= threads {
            return own;
        }
        let main = Self::of(std::process::id());
        Self(std::array::from_fn(|word| own.0[word] | main.0[word]))
    }

    pub(super) fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    #[cfg(target_os = "linux")]
    fn of(thread: u32) -> Self {
        let mut mask = Mask::default();
        // SAFETY: the call writes no more than the size that it is told.
        unsafe {
            libc::sched_getaffinity(thread as _, size_of::<Mask>(), mask.as_mut_ptr().cast())
        };
        Self(mask)
    }

    #[cfg(not(target_os = "linux"))]
    fn of(_thread: u32) -> Self {
        Self::default()
    }

    /// Moves a new thread onto these CPUs. If the system refuses, it stays where it is.
    pub fn bind(&self, _thread: &JoinHandle<()>) {
        #[cfg(target_os = "linux")]
        // SAFETY: the handle keeps the thread's id valid, and the call reads only the mask.
        unsafe {
            libc::pthread_setaffinity_np(
                std::os::unix::thread::JoinHandleExt::as_pthread_t(_thread) as _,
                size_of::<Mask>(),
                self.0.as_ptr().cast(),
            );
        }
    }
}

/// A thread's NUMA policy. A new thread takes on that of the thread which starts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct MemoryPolicy {
    mode: std::ffi::c_int,
    nodes: Mask,
}

impl MemoryPolicy {
    #[cfg(target_os = "linux")]
    pub fn of_this_thread() -> Self {
        let mut policy = Self::default();
        let (mode, nodes) = (&raw mut policy.mode, policy.nodes.as_mut_ptr());
        let bits = 8 * size_of::<Mask>();
        // SAFETY: the kernel writes the mode, and no more than `bits` of the mask.
        unsafe { libc::syscall(libc::SYS_get_mempolicy, mode, nodes, bits, 0usize, 0usize) };
        policy
    }

    #[cfg(not(target_os = "linux"))]
    pub fn of_this_thread() -> Self {
        Self::default()
    }
}
