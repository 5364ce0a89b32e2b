//! Lending memory to a kernel.

use std::sync::Arc;

use cuda_pinned::sim::Sim;
use cuda_pinned::{
    AllocFlags, AllocOptions, DeviceBuf, ErrorKind, Loan, PinnedBuf, RegisterFlags, Stream, raw,
    register, register_with,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    Flag, MOMENT, Owner, PAGE, Pages, eventually, kind, read, refused, sim, unwind, unwinds, values,
};
use crate::harness::Outcome;
use crate::memory::raw_calls::Registration;

cases![
    both(a_kernel_reads_and_writes_lent_memory),
    both(a_scope_lends_parts_of_a_buffer),
    both(a_loan_says_what_may_be_written),
    both(pageable_memory_is_not_lent),
    both(a_borrower_that_panics_parks_the_memory),
    both(a_block_from_raw_alloc_can_be_lent),
    both(an_unaligned_raw_registration_can_be_lent),
    both(a_slice_a_page_past_a_raw_registration_is_not_lent),
    both(a_slice_a_byte_past_a_raw_registration_is_not_lent),
    both(a_shared_pin_waits_for_a_loan_from_a_clone),
    both(a_borrower_cannot_unpin_what_it_was_lent),
    sim(memory_that_is_not_portable_is_not_lent_to_another_device)
        .machine(|| Sim::builder().devices(2)),
];

/// Queues `to = 2 * from + 1`.
fn launch(rig: &Rig, stream: &Stream, from: Loan, to: Loan) {
    assert!(from.len == to.len && to.bytes == 8 * to.len && to.writable);
    // SAFETY: every caller lends `f64`s, and both loans last until the stream has passed.
    unsafe {
        rig.axpb(
            stream,
            2.0,
            from.device_address,
            1.0,
            to.device_address,
            to.len,
        )
    }
    .unwrap();
}

fn a_kernel_reads_and_writes_lent_memory(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<f64>::zeroed(gpu, 2)?);
    let lent = (
        PinnedBuf::from_slice(gpu, &[1.0, 2.0])?,
        dev.view(),
        register(gpu, vec![0.0; 2])?,
    );
    let hold = rig.hold(&stream)?;
    let (kernels, answer) = stream.lend(lent, |(from, middle, to)| {
        launch(rig, &stream, from, middle);
        launch(rig, &stream, middle, to);
        42
    })?;
    assert!(answer == 42 && !kernels.is_done());
    hold.release();
    assert_eq!(kernels.wait()?.2[..], [7.0, 11.0]);
    assert_eq!(read(&stream, &dev)?, [3.0, 5.0]);
    Ok(())
}

/// Has a kernel compute the second half of `memory`, at least four values, from the first.
fn expect_lendable(rig: &Rig, memory: &mut [f64]) -> Outcome {
    let (stream, half) = (Stream::new(rig.device())?, memory.len() / 2);
    memory.fill(3.0);
    let (from, to) = memory.split_at_mut(half);
    let lent = (&*from, &mut to[..half]);
    rig.busy(&stream, MOMENT)?;
    stream.scope(|s| s.lend(lent, |(from, to)| launch(rig, &stream, from, to)))?;
    assert_eq!(
        memory[..2 * half],
        [vec![3.0; half], vec![7.0; half]].concat()
    );
    Ok(())
}

fn try_lending(rig: &Rig, slice: &[u8]) -> cuda_pinned::Result<Loan> {
    Stream::new(rig.device())?.scope(|s| s.lend(slice, |loan| loan))
}

fn a_scope_lends_parts_of_a_buffer(rig: &Rig) -> Outcome {
    expect_lendable(rig, &mut cuda_pinned::alloc(rig.device(), 1001)?[1..])
}

fn a_loan_says_what_may_be_written(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    let lent = (
        Arc::new(PinnedBuf::from_slice(gpu, &values())?),
        register_with(gpu, values(), RegisterFlags::READ_ONLY)?,
        register(gpu, Arc::<[u32]>::from(values()))?,
        vec![PinnedBuf::<u8>::default()],
    );
    let (transfer, (shared, read_only, arc, empty)) = stream.lend(lent, |loans| loans)?;
    assert!(!shared.writable && !read_only.writable && !arc.writable);
    assert_eq!((empty[0].device_address, empty[0].bytes), (0, 0));
    Ok(transfer.wait().map(drop)?)
}

fn pageable_memory_is_not_lent(rig: &Rig) -> Outcome {
    assert_eq!(kind(try_lending(rig, &[0; 64])), ErrorKind::NotPinned);
    Ok(())
}

fn a_borrower_that_panics_parks_the_memory(rig: &Rig) -> Outcome {
    let (stream, gone) = (Stream::new(rig.device())?, Flag::default());
    let host = register(rig.device(), Owner::new(gone.on_drop()))?;
    let hold = rig.hold(&stream)?;
    assert!(unwinds(|| stream.lend(host, |_| unwind::<()>())));
    rig.device().reclaim();
    assert!(!gone.is_raised() && !hold.timed_out());
    hold.release();
    eventually(|| gone.is_raised());
    Ok(())
}

fn a_block_from_raw_alloc_can_be_lent(rig: &Rig) -> Outcome {
    const LEN: usize = 1001;
    // SAFETY: the second block holds `LEN` values once zeroed, and is freed after its last use.
    unsafe {
        // Small blocks share a slab, and the one under test is not to start it.
        let before = raw::alloc(rig.device(), 72, AllocFlags::PORTABLE)?;
        let block = raw::alloc(rig.device(), 8 * LEN, AllocFlags::PORTABLE)?;
        block.write_bytes(0, 8 * LEN);
        expect_lendable(
            rig,
            &mut std::slice::from_raw_parts_mut(block.cast(), LEN)[1..],
        )?;
        raw::free(rig.device(), block)?;
        Ok(raw::free(rig.device(), before)?)
    }
}

const START: usize = 104;
const END: usize = PAGE + 1003;

fn with_raw_registration(rig: &Rig, case: impl FnOnce(&mut [u8]) -> Outcome) -> Outcome {
    let mut pages = Pages::random();
    // SAFETY: the pages outlive the registration, and every case waits for its work.
    let _registration = unsafe { Registration::of(rig, &mut pages.0[START - 1..END]) }?;
    case(&mut pages.0)
}

fn an_unaligned_raw_registration_can_be_lent(rig: &Rig) -> Outcome {
    with_raw_registration(rig, |memory| {
        let (whole, last) = (
            try_lending(rig, &memory[START - 1..END])?,
            try_lending(rig, &memory[END - 1..END])?,
        );
        assert_eq!(
            last.device_address - whole.device_address,
            (END - START) as u64
        );
        expect_lendable(
            rig,
            bytemuck::cast_slice_mut(&mut memory[START..END / 8 * 8]),
        )
    })
}

fn a_slice_a_page_past_a_raw_registration_is_not_lent(rig: &Rig) -> Outcome {
    with_raw_registration(rig, |memory| {
        assert_eq!(
            kind(try_lending(rig, &memory[START..END + PAGE])),
            ErrorKind::NotPinned
        );
        Ok(())
    })
}

fn a_slice_a_byte_past_a_raw_registration_is_not_lent(rig: &Rig) -> Outcome {
    with_raw_registration(rig, |memory| {
        assert_eq!(
            kind(try_lending(rig, &memory[START..=END])),
            ErrorKind::NotPinned
        );
        assert_eq!(
            kind(try_lending(rig, &memory[START - 2..END])),
            ErrorKind::NotPinned
        );
        Ok(())
    })
}

fn a_shared_pin_waits_for_a_loan_from_a_clone(rig: &Rig) -> Outcome {
    let (stream, dev) = (
        Stream::new(rig.device())?,
        DeviceBuf::<f64>::zeroed(rig.device(), 2)?,
    );
    let shared = Arc::<[f64]>::from([1.0, 2.0]);
    let pinned = register(rig.device(), shared.clone())?;
    let hold = rig.hold_at_most(&stream, MOMENT)?;
    stream.scope(|s| {
        s.lend((&shared[..], &dev), |(from, to)| {
            launch(rig, &stream, from, to)
        })?;
        pinned.unregister()?;
        assert!(hold.timed_out());
        Ok(())
    })?;
    assert_eq!(read(&stream, &dev)?, [3.0, 5.0]);
    Ok(())
}

fn a_borrower_cannot_unpin_what_it_was_lent(rig: &Rig) -> Outcome {
    let (stream, shared) = (Stream::new(rig.device())?, Arc::<[u32]>::from(values()));
    let pinned = register(rig.device(), shared.clone())?;
    let result = stream.scope(|s| s.lend(&shared[..], |_| pinned.unregister()))?;
    Ok(refused(result, ErrorKind::InvalidArgument)
        .unregister()
        .map(drop)?)
}

fn memory_that_is_not_portable_is_not_lent_to_another_device(rig: &Rig) -> Outcome {
    let host = AllocOptions::new()
        .flags(AllocFlags::empty())
        .alloc::<u8>(rig.device(), 8)?;
    let stream = Stream::new(&sim(rig).device(1)?)?;
    assert_eq!(
        refused(stream.lend(host, drop), ErrorKind::NotPinned).len(),
        8
    );
    Ok(())
}
