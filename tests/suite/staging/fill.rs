//! Uploads whose elements a user's function computes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use cuda_pinned::{DeviceBuf, ErrorKind, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{Flag, eventually, kind, unwind, unwinds};
use crate::harness::Outcome;
use crate::staging::{KIB, MIB, read_back, round_trip, small};

cases![
    both(elements_of_any_size_are_filled_once_and_start_as_zeroes),
    both(nothing_is_asked_of_an_empty_or_overaligned_fill),
    both(a_panic_on_any_thread_reaches_the_caller),
    both(a_fill_function_may_use_the_stager),
];

macro_rules! aligned_bytes {
    ($name:ident, $align:literal, $bytes:expr) => {
        #[derive(Clone, Copy)]
        #[repr(C, align($align))]
        struct $name([u8; $bytes]);
        // SAFETY: it is bytes, as many as a multiple of its alignment.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl Pod for $name {}
    };
}

aligned_bytes!(Odd, 1, 4099);
aligned_bytes!(Huge, 1, 300_001);
aligned_bytes!(Paged, 4096, 3 * 4096);
aligned_bytes!(Overaligned, 8192, 8192);

fn fill_with<T: Pod>(stager: &Stager, stream: &Stream) -> Outcome {
    let len = MIB / size_of::<T>() + 1;
    let source = data::random::<u8>(len * size_of::<T>(), 1);
    let (dev, head) = (
        DeviceBuf::<T>::zeroed(stream.device(), len)?,
        DeviceBuf::zeroed(stream.device(), 3)?,
    );
    // This leaves the ring dirty.
    round_trip(stager, stream, MIB, 2)?;
    let filled = AtomicUsize::new(0);
    let fill = |first: usize, out: &mut [T]| {
        assert!(out.as_ptr().is_aligned());
        filled.fetch_add(out.len(), Relaxed);
        let out = bytemuck::cast_slice_mut::<T, u8>(out);
        assert!(*out == *vec![0; out.len()]);
        out.copy_from_slice(&source[first * size_of::<T>()..][..out.len()]);
    };
    stager
        .uploads(stream)
        .slice(&[9u8; 3], &head)
        .fill(&dev, fill)
        .run()?;
    assert_eq!(
        (filled.into_inner(), read_back(stream, &head)?),
        (len, vec![9; 3])
    );
    Ok(data::compare(
        &read_back(stream, &dev.as_bytes())?,
        &source,
    )?)
}

fn elements_of_any_size_are_filled_once_and_start_as_zeroes(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    // The first ring is smaller than the largest element.
    for pinned in [256 * KIB, 8 * MIB] {
        let stager = Stager::builder(rig.device())
            .pinned_bytes(pinned)
            .threads(4)
            .build()?;
        fill_with::<[u8; 3]>(&stager, &stream)?;
        fill_with::<[u64; 5]>(&stager, &stream)?;
        fill_with::<Odd>(&stager, &stream)?;
        fill_with::<Huge>(&stager, &stream)?;
        fill_with::<Paged>(&stager, &stream)?;
    }
    Ok(())
}

fn nothing_is_asked_of_an_empty_or_overaligned_fill(rig: &Rig) -> Outcome {
    let ((stager, stream), gpu, called) = (small(rig)?, rig.device(), Flag::default());
    let (units, none) = (
        DeviceBuf::<()>::zeroed(gpu, 9)?,
        DeviceBuf::<u32>::zeroed(gpu, 0)?,
    );
    let mut job = stager.uploads(&stream);
    job.fill(&units, |_, _| called.raise())
        .fill(&none, |_, _| called.raise())
        .run()?;
    let refusal = DeviceBuf::<Overaligned>::zeroed(gpu, 1).and_then(|dev| {
        stager
            .uploads(&stream)
            .fill(&dev, |_, _| called.raise())
            .run()
    });
    assert_eq!(
        (kind(refusal), called.is_raised()),
        (ErrorKind::Misaligned, false)
    );
    Ok(())
}

/// Runs jobs until one has called `probe` on a worker, or else on the leader.
pub fn ask<T: Send>(
    stager: &Stager,
    stream: &Stream,
    worker: bool,
    probe: impl Fn() -> T + Sync,
) -> T {
    let dev = DeviceBuf::<u8>::zeroed(stream.device(), MIB).unwrap();
    let (leader, answer, asked) = (thread::current().id(), Mutex::new(None), Flag::default());
    let fill = |_, _: &mut [u8]| {
        if (thread::current().id() != leader) == worker {
            asked.raise();
            let value = probe();
            *answer.lock().unwrap() = Some(value);
        } else if !asked.is_raised() {
            thread::sleep(Duration::from_millis(1));
        }
    };
    eventually(|| {
        stager.uploads(stream).fill(&dev, fill).run().unwrap();
        asked.is_raised()
    });
    answer.into_inner().unwrap().unwrap()
}

fn a_panic_on_any_thread_reaches_the_caller(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    // More rounds than the ring has blocks, so that losing one in each would show.
    for round in 0..20 {
        assert!(unwinds(|| ask(
            &stager,
            &stream,
            round % 2 == 0,
            unwind::<()>
        )));
    }
    let is_pinned = Flag::default();
    let check = |_, out: &mut [u8]| {
        if crate::fixture::is_pinned(rig, out.as_ptr()).unwrap() {
            is_pinned.raise();
        }
    };
    let dev = DeviceBuf::zeroed(rig.device(), MIB)?;
    stager.uploads(&stream).fill(&dev, check).run()?;
    assert!(is_pinned.is_raised());
    round_trip(&stager, &stream, 2 * MIB, 3)
}

fn a_fill_function_may_use_the_stager(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for worker in [false, true] {
        let entered = AtomicUsize::new(0);
        ask(&stager, &stream, worker, || {
            if entered.fetch_add(1, Relaxed) < 3 {
                round_trip(&stager, &stream, 700 * KIB, 4).unwrap();
            }
        });
        assert!(entered.into_inner() > 0);
    }
    Ok(())
}
