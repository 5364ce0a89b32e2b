//! A pool in a forked child.

use cuda_pinned::ErrorKind;
use cuda_pinned_rig::Rig;

use crate::harness::Outcome;
use crate::pool::{PAGE, kind, limited};

cases![both(a_forked_child_is_refused_and_leaves_the_parent_whole).own_process(),];

fn a_forked_child_is_refused_and_leaves_the_parent_whole(rig: &Rig) -> Outcome {
    let pool = limited(rig, 4 * PAGE)?;
    let held = pool.alloc_from_slice(&[(4u8, 4u32); 8])?;
    drop(pool.alloc::<u8>(PAGE)?);
    // SAFETY: the child takes no lock but the allocator's, which `fork` resets, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let kinds = [
            kind(pool.alloc::<u8>(PAGE)),
            kind(pool.reserve(4 * PAGE)),
            kind(pool.trim()),
            kind(pool.regions()),
            held.free().err().map(|failed| failed.error().kind()),
        ];
        let quiet = kinds == [Some(ErrorKind::Forked); 5] && pool.stats().pinned_bytes == 0;
        drop(pool);
        // SAFETY: it ends the process, and runs none of the parent's exit handlers.
        unsafe { libc::_exit(i32::from(!quiet)) };
    }
    let mut status = -1;
    // SAFETY: the call writes only its output.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
    assert_eq!(held[..], [(4, 4); 8]);
    Ok(())
}
