//! Copies between ordinary memory and pinned blocks, with the widest vectors that the CPU has.
//!
//! The loops are assembly because the bytes may be padding, which Rust forbids loading into an
//! integer vector.

use std::ptr;

const LINE: usize = 64;

/// How far ahead of the copy its source is fetched. The hardware stops at the end of each page.
const AHEAD: usize = 4096;

/// Bytes that are contiguous on both sides of a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CopyRange {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

/// What a copy does to the CPU's caches. A line that a core holds is slow for the GPU to read or
/// write: an upload from such lines measured a quarter of the PCIe bandwidth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    /// Go around the caches, which also spares reading the destination. The fastest on one thread.
    Streaming,
    /// The same, and each source line is then pushed out of the core, for the GPU to write again.
    DemotingSource,
    /// Ordinary stores, which are then pushed out to the shared cache, for the GPU to read there.
    DemotingDestination,
}

/// Copies `count` cache lines to an aligned address, and fetches those at `next` meanwhile.
type Lines = unsafe fn(from: usize, to: usize, count: usize, next: usize);

/// One way to copy. The vector ways exist only where [`Copier::widest`] finds the CPU's support.
#[derive(Clone, Copy, Debug)]
pub(super) struct Copier(Option<Lines>);

impl Copier {
    /// The C library's `memcpy`.
    pub const PLAIN: Self = Self(None);

    /// With the widest vectors of at most `bits` that the CPU has, or else plain.
    pub fn widest(_bits: usize, _stores: Stores) -> Self {
        #[cfg(target_arch = "x86_64")]
        if _bits >= 512 && is_x86_feature_detected!("avx512f") {
            return Self(Some(x86::AVX512[_stores as usize]));
        } else if _bits >= 256 && is_x86_feature_detected!("avx2") {
            return Self(Some(x86::AVX2[_stores as usize]));
        }
        Self::PLAIN
    }

    /// # Safety
    /// As [`ptr::copy_nonoverlapping`] for each run, and no two write the same byte.
    pub unsafe fn copy(self, runs: impl IntoIterator<Item = CopyRange>) {
        let plain = |from: usize, to: usize, bytes| {
            let from = ptr::with_exposed_provenance::<u8>(from);
            // SAFETY: each call below is for a part of one of the caller's runs.
            unsafe { from.copy_to_nonoverlapping(ptr::with_exposed_provenance_mut(to), bytes) };
        };
        let mut runs = runs.into_iter().peekable();
        if let Some(first) = runs.peek().filter(|_| self.0.is_some()) {
            prefetch(first.from, first.bytes.min(AHEAD));
        }
        while let Some(CopyRange { from, to, bytes }) = runs.next() {
            let Some(lines) = self.0.filter(|_| bytes >= 4 * LINE) else {
                plain(from, to, bytes);
                continue;
            };
            let head = to.wrapping_neg() % LINE;
            let count = (bytes - head) / LINE;
            let early = count.saturating_sub(AHEAD / LINE);
            let (late, tail) = (head + early * LINE, head + count * LINE);
            // The last lines fetch the start of the next run, and never what lies behind this one:
            // another core or the GPU is about to use that.
            let next = runs.peek().map_or(from + late, |next| next.from);
            plain(from, to, head);
            // SAFETY: head, lines and tail tile the run, and the lines start aligned in `to`. A
            // `Lines` is here only if the CPU has its instructions.
            unsafe {
                lines(from + head, to + head, early, from + head + AHEAD);
                lines(from + late, to + late, count - early, next);
            }
            plain(from + tail, to + tail, bytes - tail);
        }
        #[cfg(target_arch = "x86_64")]
        // SAFETY: every x86-64 CPU has the instruction. It orders streaming stores before whatever
        // publishes the copy.
        unsafe {
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// Whether the CPU can push a line out to the shared cache. On others the hint does nothing.
pub(super) fn can_demote() -> bool {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "newer Rust calls these safe")]
    // SAFETY: every x86-64 CPU has the instruction, and leaf 7 is read only if it exists.
    unsafe {
        use std::arch::x86_64::{__cpuid, __cpuid_count};
        __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ecx & (1 << 25) != 0
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Starts fetching a range into this core's cache. It is a hint, so any address will do.
pub(super) fn prefetch(_address: usize, _bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (_address.._address + _bytes).step_by(LINE) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 CPU has the instruction, which cannot fault.
        unsafe { _mm_prefetch(ptr::without_provenance(line), _MM_HINT_T1) };
    }
}

/// Pushes a range out of this core's cache. It is a hint, so any address will do.
pub(super) fn demote(_address: usize, _bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in (_address.._address + _bytes).step_by(LINE) {
        // SAFETY: it changes no memory and cannot fault, and CPUs from before it do nothing.
        unsafe {
            std::arch::asm!("cldemote [{}]", in(reg) line, options(nostack, preserves_flags))
        };
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    /// The instructions copy the line at `rax` past `rsi` and `rdi`.
    macro_rules! lines {
        ($($line:literal),+) => {{
            unsafe fn lines(from: usize, to: usize, count: usize, next: usize) {
                // SAFETY: it reads and writes `count` lines, and the hints cannot fault.
                unsafe {
                    std::arch::asm!(
                        "xor eax, eax",
                        "jmp 3f",
                        "2:",
                        "prefetcht1 [rdx + rax]",
                        $($line,)+
                        "add rax, 64",
                        "3:",
                        "sub rcx, 1",
                        "jae 2b",
                        "vzeroupper",
                        in("rsi") from,
                        in("rdi") to,
                        in("rdx") next,
                        inout("rcx") count => _,
                        clobber_abi("sysv64"),
                        options(nostack),
                    );
                }
            }
            lines
        }};
    }

    /// In the order of [`Stores`](super::Stores). A line is demoted only once its store is done.
    macro_rules! all_stores {
        ([$($load:literal),+], [$($stream:literal),+], [$($store:literal),+]) => {[
            lines!($($load,)+ $($stream),+),
            lines!($($load,)+ $($stream,)+ "cldemote [rsi + rax]"),
            lines!(
                "prefetchw [rdi + rax + 1024]",
                $($load,)+
                $($store,)+
                "cldemote [rdi + rax - 512]"
            ),
        ]};
    }

    pub const AVX512: [super::Lines; 3] = all_stores!(
        ["vmovdqu64 zmm0, [rsi + rax]"],
        ["vmovntdq [rdi + rax], zmm0"],
        ["vmovdqa64 [rdi + rax], zmm0"]
    );
    pub const AVX2: [super::Lines; 3] = all_stores!(
        [
            "vmovdqu ymm0, [rsi + rax]",
            "vmovdqu ymm1, [rsi + rax + 32]"
        ],
        [
            "vmovntdq [rdi + rax], ymm0",
            "vmovntdq [rdi + rax + 32], ymm1"
        ],
        [
            "vmovdqa [rdi + rax], ymm0",
            "vmovdqa [rdi + rax + 32], ymm1"
        ]
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_copier_of_this_cpu_matches_the_plain_copy_at_all_alignments() {
        let kinds = [
            Stores::Streaming,
            Stores::DemotingSource,
            Stores::DemotingDestination,
        ];
        let kinds = kinds.map(|stores| [(256, stores), (512, stores)]);
        let vectors = kinds
            .into_iter()
            .flatten()
            .map(|(bits, stores)| Copier::widest(bits, stores));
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
                    AHEAD - 1 + from,
                    AHEAD + 2 * to,
                    3 * AHEAD + 1,
                ] {
                    let mut got = vec![0xee; to + bytes + LINE];
                    let mut expected = got.clone();
                    expected[to..to + bytes].copy_from_slice(&source[from..from + bytes]);
                    let run = CopyRange {
                        from: source[from..].as_ptr().expose_provenance(),
                        to: got[to..].as_mut_ptr().expose_provenance(),
                        bytes,
                    };
                    // SAFETY: both vectors have `bytes` from these offsets.
                    unsafe { copier.copy([run]) };
                    assert!(
                        got == expected,
                        "{copier:?}: {bytes} bytes from +{from} to +{to}"
                    );
                }
            }
        }
    }
}
