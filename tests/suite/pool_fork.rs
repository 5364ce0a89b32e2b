//! A pool in a forked child.

use cuda_pinned::ErrorKind;
use cuda_pinned_rig::Rig;

use crate::harness::Outcome;
use crate::pool::{PAGE, kind, limited};
use crate::process::fork;

cases![both(a_forked_child_is_refused_and_leaves_the_parent_whole).own_process(),];

fn a_forked_child_is_refused_and_leaves_the_parent_whole(rig: &Rig) -> Outcome {
    let pool = limited(rig, 4 * PAGE)?;
    let held = pool.alloc_from_slice(&[(4u8, 4u32); 8])?;
    drop(pool.alloc::<u8>(PAGE)?);
    let mut both = Some((pool, held));
    fork(|| {
        let (pool, held) = both.take().unwrap();
        let kinds = [
            kind(pool.alloc::<u8>(PAGE)),
            kind(pool.reserve(PAGE)),
            kind(pool.trim()),
            kind(pool.regions()),
            held.free().err().map(|failed| failed.error().kind()),
        ];
        assert_eq!(kinds, [Some(ErrorKind::Forked); 5]);
        assert_eq!(pool.stats().pinned_bytes, 0);
    });
    assert_eq!(both.unwrap().1[..], [(4, 4); 8]);
    Ok(())
}
