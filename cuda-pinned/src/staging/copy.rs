//! Copies between ordinary memory and the ring, with the widest vectors that the CPU has.
//!
//! The loops are assembly because the bytes may be padding, which Rust forbids loading into an
//! integer vector.

/// One way to copy. The vector ways exist only where [`Copier::vector`] finds the CPU's support.
#[derive(Clone, Copy, Debug)]
pub(super) struct Copier(Option<Lines>);

/// Copies `count` cache lines to an aligned address.
type Lines = unsafe fn(from: *const u8, to: *mut u8, count: usize);

const LINE: usize = 64;

/// What a copy does to the CPU's caches. A line that a core holds is slow for the GPU to read or
/// write: an upload from such lines measured a quarter of the link's speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    /// Go around the caches, which also spares reading the destination.
    Streaming,
    /// The same, and each source line is then pushed out of the core, for the GPU to write again.
    StreamingAndDemoting,
}

impl Copier {
    /// The C library's `memcpy`. With ordinary stores no vector loop measured faster.
    pub const PLAIN: Self = Self(None);

    /// With vectors of `bits`, if the CPU has them.
    pub fn vector(bits: usize, stores: Stores) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        let lines: Option<[Lines; 2]> = match bits {
            512 if is_x86_feature_detected!("avx512f") => Some([x86::avx512, x86::avx512_demoting]),
            256 if is_x86_feature_detected!("avx2") => Some([x86::avx2, x86::avx2_demoting]),
            _ => None,
        };
        #[cfg(not(target_arch = "x86_64"))]
        let (lines, _): (Option<[Lines; 2]>, _) = (None, bits);
        let demotes = stores == Stores::StreamingAndDemoting;
        lines.map(|lines| Self(Some(lines[usize::from(demotes)])))
    }

    /// With the widest vectors of at most `bits` that the CPU has, or else plain.
    pub fn widest(bits: usize, stores: Stores) -> Self {
        let mut widths = [512, 256].into_iter().filter(|&width| width <= bits);
        widths
            .find_map(|width| Self::vector(width, stores))
            .unwrap_or(Self::PLAIN)
    }

    /// # Safety
    /// As [`std::ptr::copy_nonoverlapping`].
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, bytes: usize) {
        let head = (to.addr().wrapping_neg() % LINE).min(bytes);
        let count = (bytes - head) / LINE;
        let tail = head + count * LINE;
        // SAFETY: head, lines and tail tile the caller's ranges, and the lines start aligned in
        // `to`. A `Lines` is here only if the CPU has its instructions.
        unsafe {
            match self.0.filter(|_| count > 0) {
                None => from.copy_to_nonoverlapping(to, bytes),
                Some(lines) => {
                    from.copy_to_nonoverlapping(to, head);
                    lines(from.add(head), to.add(head), count);
                    from.add(tail)
                        .copy_to_nonoverlapping(to.add(tail), bytes - tail);
                }
            }
        }
    }
}

/// Starts fetching a range into this core's cache. It is a hint, so any address will do.
pub(super) fn prefetch(address: usize, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (address..address + bytes).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 CPU has the instruction, which cannot fault.
        unsafe { _mm_prefetch(std::ptr::without_provenance(line), _MM_HINT_T1) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (address, bytes);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    /// Goes through four pages at a time, since the hardware prefetches within a page, and then
    /// through the lines that are left. `$line` copies the line at `rax` past `rsi` and `rdi`.
    macro_rules! lines {
        ($name:ident, $($line:literal),+) => {
            pub unsafe fn $name(from: *const u8, to: *mut u8, count: usize) {
                // SAFETY: it reads and writes `count` lines, and a prefetch cannot fault. The
                // fence orders streaming stores before whatever publishes the copy.
                unsafe {
                    std::arch::asm!(
                        "jmp 5f",
                        "2:",
                        "xor eax, eax",
                        "3:",
                        "prefetcht1 [rsi + rax + 16384]",
                        $($line,)+
                        "add rax, 4096",
                        "cmp rax, 16384",
                        "jb 3b",
                        "sub rax, 16384 - 64",
                        "cmp rax, 4096",
                        "jb 3b",
                        "add rsi, 16384",
                        "add rdi, 16384",
                        "sub rcx, 256",
                        "5:",
                        "cmp rcx, 256",
                        "jae 2b",
                        "xor eax, eax",
                        "jmp 7f",
                        "6:",
                        $($line,)+
                        "add rax, 64",
                        "7:",
                        "sub rcx, 1",
                        "jae 6b",
                        "sfence",
                        "vzeroupper",
                        inout("rsi") from => _,
                        inout("rdi") to => _,
                        inout("rcx") count => _,
                        clobber_abi("sysv64"),
                        options(nostack),
                    );
                }
            }
        };
    }

    /// `cldemote` is a hint, and a no-op on CPUs from before it.
    macro_rules! plain_and_demoting {
        ($plain:ident, $demoting:ident, $($line:literal),+) => {
            lines!($plain, $($line),+);
            lines!($demoting, $($line,)+ "cldemote [rsi + rax]");
        };
    }

    plain_and_demoting!(
        avx512,
        avx512_demoting,
        "vmovdqu64 zmm0, [rsi + rax]",
        "vmovntdq [rdi + rax], zmm0"
    );
    plain_and_demoting!(
        avx2,
        avx2_demoting,
        "vmovdqu ymm0, [rsi + rax]",
        "vmovdqu ymm1, [rsi + rax + 32]",
        "vmovntdq [rdi + rax], ymm0",
        "vmovntdq [rdi + rax + 32], ymm1"
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_copier_of_this_cpu_matches_the_plain_copy_at_all_alignments() {
        let kinds = [Stores::Streaming, Stores::StreamingAndDemoting]
            .map(|stores| [(256, stores), (512, stores)]);
        let vectors = kinds
            .into_iter()
            .flatten()
            .filter_map(|(bits, stores)| Copier::vector(bits, stores));
        let mut source = vec![0u8; 50_000];
        fastrand::Rng::with_seed(1).fill(&mut source);
        for copier in vectors.chain([Copier::PLAIN]) {
            for (from, to) in (0..LINE).flat_map(|from| (0..LINE).map(move |to| (from, to))) {
                for bytes in [
                    0,
                    1,
                    63,
                    64,
                    129,
                    16383 + from,
                    16384 + 2 * to,
                    2 * 16384 + 4097,
                ] {
                    let mut got = vec![0xee; to + bytes + LINE];
                    let mut expected = got.clone();
                    expected[to..to + bytes].copy_from_slice(&source[from..from + bytes]);
                    // SAFETY: both vectors have `bytes` from these offsets.
                    unsafe { copier.copy(source[from..].as_ptr(), got[to..].as_mut_ptr(), bytes) };
                    assert!(
                        got == expected,
                        "{copier:?}: {bytes} bytes from +{from} to +{to}"
                    );
                }
            }
        }
    }
}
