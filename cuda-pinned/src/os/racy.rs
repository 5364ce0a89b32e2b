//! Copying to or from memory that others may write at the same time.
//!
//! A `memcpy` that races is undefined behaviour. The assembly here acts as a relaxed atomic load
//! and store of each byte would, so a race only mixes old and new bytes.

/// Copies `bytes` from one address to the other, in no particular order.
///
/// # Safety
/// Both ranges stay mapped during the call, `from` readable and `to` writable. Whatever else uses
/// either range meanwhile is this function, a device or another process, or only reads `from`.
pub(crate) unsafe fn copy(from: usize, to: usize, bytes: usize) {
    // SAFETY: the caller's promise.
    unsafe { arch::copy(from, to, bytes) }
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;

    /// A copy of this size would not stay in a core's cache, and is faster going around it: 64 MiB
    /// took half the time of `rep movsb` on an H200's host (`bench view`).
    const STREAMED: usize = 2 << 20;

    pub(super) unsafe fn copy(mut from: usize, mut to: usize, mut bytes: usize) {
        if bytes >= STREAMED {
            let head = to.wrapping_neg() % 64;
            // SAFETY: the head, and then each turn's 64 bytes, lie within the caller's ranges. The
            // stores are aligned, and the fence orders them before whatever publishes the copy.
            unsafe {
                copy(from, to, head);
                asm!(
                    "2:",
                    "prefetcht1 [{from} + 4096]",
                    "movups {a}, [{from}]",
                    "movups {b}, [{from} + 16]",
                    "movups {c}, [{from} + 32]",
                    "movups {d}, [{from} + 48]",
                    "movntps [{to}], {a}",
                    "movntps [{to} + 16], {b}",
                    "movntps [{to} + 32], {c}",
                    "movntps [{to} + 48], {d}",
                    "add {from}, 64",
                    "add {to}, 64",
                    "sub {bytes}, 64",
                    "cmp {bytes}, 64",
                    "jae 2b",
                    "sfence",
                    from = inout(reg) from + head => from,
                    to = inout(reg) to + head => to,
                    bytes = inout(reg) bytes - head => bytes,
                    a = out(xmm_reg) _,
                    b = out(xmm_reg) _,
                    c = out(xmm_reg) _,
                    d = out(xmm_reg) _,
                    options(nostack),
                );
            }
        }
        // SAFETY: it copies what is left of the caller's ranges. The direction flag is clear on
        // entry to inline assembly.
        unsafe {
            asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") bytes => _,
                options(nostack, preserves_flags),
            );
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    pub(super) unsafe fn copy(from: usize, to: usize, bytes: usize) {
        // SAFETY: it copies 64 bytes, then 8, then 1 at a time, each while that many are left of
        // the caller's ranges.
        unsafe {
            asm!(
                "b 3f",
                "2:",
                "ldp {a:q}, {b:q}, [{from}], #32",
                "ldp {c:q}, {d:q}, [{from}], #32",
                "stp {a:q}, {b:q}, [{to}], #32",
                "stp {c:q}, {d:q}, [{to}], #32",
                "sub {bytes}, {bytes}, #64",
                "3:",
                "cmp {bytes}, #64",
                "b.hs 2b",
                "b 5f",
                "4:",
                "ldr {word}, [{from}], #8",
                "str {word}, [{to}], #8",
                "sub {bytes}, {bytes}, #8",
                "5:",
                "cmp {bytes}, #8",
                "b.hs 4b",
                "b 7f",
                "6:",
                "ldrb {word:w}, [{from}], #1",
                "strb {word:w}, [{to}], #1",
                "sub {bytes}, {bytes}, #1",
                "7:",
                "cbnz {bytes}, 6b",
                from = inout(reg) from => _,
                to = inout(reg) to => _,
                bytes = inout(reg) bytes => _,
                word = out(reg) _,
                a = out(vreg) _,
                b = out(vreg) _,
                c = out(vreg) _,
                d = out(vreg) _,
                options(nostack),
            );
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    use std::ptr::with_exposed_provenance;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    /// Always single bytes, since atomics of different widths must not race.
    pub(super) unsafe fn copy(from: usize, to: usize, bytes: usize) {
        for offset in 0..bytes {
            let [from, to] = [from, to].map(|at| with_exposed_provenance::<AtomicU8>(at + offset));
            // SAFETY: both bytes lie in the caller's ranges, where any racing access is like this.
            unsafe { (*to).store((*from).load(Relaxed), Relaxed) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::copy;

    #[test]
    fn a_large_copy_is_exact_at_its_ends() {
        let source = Vec::from_iter((0..(2 << 20) + 200u32).map(|i| (i % 251) as u8));
        for (at, extra) in [(0, 0), (1, 63), (17, 64), (48, 129)] {
            let (mut actual, bytes) = (vec![0xff; source.len() + 64], (2 << 20) + extra);
            let to = actual.as_mut_ptr().expose_provenance() + at;
            // SAFETY: both ranges lie in their vectors, which nothing else uses.
            unsafe { copy(source.as_ptr().expose_provenance() + 3, to, bytes) };
            let mut expected = vec![0xff; actual.len()];
            expected[at..at + bytes].copy_from_slice(&source[3..3 + bytes]);
            assert!(actual == expected, "{bytes} bytes to +{at}");
        }
    }

    #[test]
    fn every_length_and_distance_is_copied_exactly() {
        let before = Vec::from_iter((0..3 * 4096u32).map(|i| (i % 251) as u8));
        for distance in [4095, 4096, 4097, 4112, 4159, 4160] {
            for bytes in (0..200).chain([4000]) {
                let (mut actual, mut expected) = (before.clone(), before.clone());
                expected.copy_within(3..3 + bytes, 3 + distance);
                let from = actual.as_mut_ptr().expose_provenance() + 3;
                // SAFETY: both ranges lie in `actual`, which nothing else uses.
                unsafe { copy(from, from + distance, bytes) };
                assert!(actual == expected, "{bytes} bytes, {distance} apart");
            }
        }
    }
}
