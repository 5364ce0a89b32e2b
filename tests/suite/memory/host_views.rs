//! Pinned memory that others may write.

use std::thread;

use cuda_pinned::dlpack::Export;
use cuda_pinned::gather::Piece;
use cuda_pinned::image::Layout;
use cuda_pinned::{
    DeviceBuf, Error, ErrorKind, HostView, PinnedBuf, Pool, RegisterFlags, Registered, Stream,
    alloc, register, register_with,
};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{
    BYTES, Flag, LEN, OnDrop, Owner, eventually, kind, read, refused, setup, values,
};
use crate::harness::Outcome;

cases![
    both(parts_and_casts_share_the_memory),
    both(bad_ranges_lengths_and_casts_are_refused),
    both(a_view_of_nothing_works),
    both(only_the_last_whole_view_gives_its_owner_back),
    both(a_view_stands_wherever_a_buffer_does),
    both(many_transfers_use_one_view_at_once),
    both(pieces_that_meet_through_two_views_are_refused),
    both(a_dropped_transfer_keeps_the_owner),
    both(a_pool_takes_its_block_back_from_a_dropped_transfer),
    both(foreign_memory_must_be_pinned_and_aligned),
    both(a_foreign_owner_is_dropped_in_its_context),
    both(a_read_only_registration_takes_no_download),
    both(a_view_cannot_be_exported),
    both(racing_copies_only_mix_bytes),
];

fn parts_and_casts_share_the_memory(rig: &Rig) -> Outcome {
    let view = HostView::from(alloc::<u32>(rig.device(), 4)?);
    view.slice(1..3)?.write(&[1, 2])?;
    view.as_bytes().slice(12..)?.write(&3u32.to_ne_bytes())?;
    let pairs = view.cast::<[u32; 2]>()?;
    drop(view);
    let mut back = [[9; 2]; 2];
    pairs.read(&mut back)?;
    assert_eq!(back, [[0, 1], [2, 3]]);
    let mut last = pairs.slice(1..)?;
    // SAFETY: nothing else uses the memory while either slice lives.
    unsafe {
        last.as_mut_slice()[0][0] = 7;
        assert_eq!(pairs.as_slice(), [[0, 1], [7, 3]]);
    }
    assert_eq!(last.as_ptr(), pairs.as_ptr().wrapping_add(1));
    Ok(())
}

fn bad_ranges_lengths_and_casts_are_refused(rig: &Rig) -> Outcome {
    let view = HostView::from(alloc::<u8>(rig.device(), 8)?);
    assert_eq!(kind(view.slice(4..9)), ErrorKind::OutOfBounds);
    assert_eq!(kind(view.write(&[1; 7])), ErrorKind::LengthMismatch);
    assert_eq!(kind(view.read(&mut [1; 9])), ErrorKind::LengthMismatch);
    assert_eq!(kind(view.slice(..6)?.cast::<u32>()), ErrorKind::Misaligned);
    assert_eq!(kind(view.slice(1..5)?.cast::<u32>()), ErrorKind::Misaligned);
    assert_eq!(view.to_vec(), [0; 8]);
    Ok(())
}

fn a_view_of_nothing_works(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    let odd = HostView::from(alloc::<u8>(gpu, 8)?).slice(1..1)?;
    for empty in [odd.cast::<u64>()?, PinnedBuf::default().into()] {
        assert!(empty.is_empty() && empty.as_ptr().is_aligned());
        empty.write(&[])?;
        stream.enqueue_upload(&empty, &DeviceBuf::zeroed(gpu, 0)?)?;
        assert_eq!(empty.to_vec(), [0u64; 0]);
    }
    Ok(())
}

fn only_the_last_whole_view_gives_its_owner_back(rig: &Rig) -> Outcome {
    type Whole = Registered<Vec<u32>>;
    let refusal = ErrorKind::InvalidArgument;
    let (stream, _, dev) = setup(rig)?;
    let view = HostView::from(register(rig.device(), values())?);
    drop(refused(view.clone().into_owner::<Whole>(), refusal));
    let view = refused(view.into_owner::<PinnedBuf<u32>>(), refusal);

    let hold = rig.hold(&stream)?;
    stream.enqueue_download(&dev, &view)?;
    let view = refused(view.into_owner::<Whole>(), refusal);
    hold.release();
    stream.synchronize()?;
    rig.device().reclaim();
    let whole: Whole = view.into_owner()?;
    assert_eq!(whole[..], [0; LEN]);

    let part = HostView::from(whole).slice(1..)?;
    assert_eq!(refused(part.into_owner::<Whole>(), refusal).len(), LEN - 1);
    Ok(())
}

fn a_view_stands_wherever_a_buffer_does(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (source, back) = (
        HostView::from(host),
        HostView::from(alloc::<u32>(rig.device(), LEN)?),
    );
    let part = |index: usize| dev.slice(index * 200..(index + 1) * 200);
    let piece = [Piece::new(200).host(0, 400).device(0, 400)];
    let rows = Layout::<u32>::packed(20, 50)?;
    let (left, right) = (rows.crop(..8, 30..)?, rows.crop(8.., 30..)?);

    stream.upload(source.slice(..200)?, part(0)?)?.wait()?;
    stream
        .upload_range(source.clone(), 200..400, part(1)?)?
        .wait()?;
    stream
        .upload_pieces(vec![source.clone()], [&dev], piece)?
        .wait()?;
    for half in [left, right] {
        stream.upload_2d(source.clone(), half, &dev, half)?.wait()?;
    }
    data::compare(&read(&stream, &dev)?, &values())?;

    stream.download(part(0)?, back.slice(..200)?)?.wait()?;
    stream
        .download_range(part(1)?, back.clone(), 200..400)?
        .wait()?;
    stream
        .download_pieces([&dev], vec![back.clone()], piece)?
        .wait()?;
    for half in [left, right] {
        stream.download_2d(&dev, half, back.clone(), half)?.wait()?;
    }
    data::compare(&back.to_vec(), &values())?;

    let reals = HostView::from(PinnedBuf::from_slice(rig.device(), &[1.0, 2.0, 3.0])?);
    let (kernel, launched) = stream.lend(reals.slice(1..)?, |loan| {
        assert!(loan.writable);
        let at = loan.device_address;
        // SAFETY: the loan is of `len` values, which nothing else uses until the wait.
        unsafe { rig.axpb(&stream, 2.0, at, 1.0, at, loan.len) }
    })?;
    launched?;
    kernel.wait()?;
    assert_eq!(reals.to_vec(), [1.0, 5.0, 7.0]);
    Ok(())
}

fn many_transfers_use_one_view_at_once(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let view = HostView::from(host);
    let (front, back, half) = (
        view.slice(..LEN / 2)?,
        view.slice(LEN / 2..)?,
        dev.slice(..LEN / 2)?,
    );
    let hold = rig.hold(&stream)?;
    let upload = stream.upload(front.clone(), &half)?;
    let download = stream.download(&half, back)?;
    front.write(&[5; LEN / 2])?;
    hold.release();
    download.wait()?;
    upload.wait()?;
    assert_eq!(view.to_vec(), [5; LEN]);
    Ok(())
}

fn pieces_that_meet_through_two_views_are_refused(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let view = HostView::from(host);
    let views = vec![view.clone(), view.slice(10..)?];
    let pieces = |len| [Piece::new(len), Piece::new(4).host(1, 0)];
    let enqueued = stream.enqueue_download_pieces([&dev], &views, pieces(11));
    assert_eq!(kind(enqueued), ErrorKind::Overlap);
    let views = refused(
        stream.download_pieces([&dev], views, pieces(11)),
        ErrorKind::Overlap,
    );
    stream.download_pieces([&dev], views, pieces(10))?.wait()?;
    let mut expected = values();
    expected[..14].fill(0);
    Ok(data::compare(&view.to_vec(), &expected)?)
}

fn a_dropped_transfer_keeps_the_owner(rig: &Rig) -> Outcome {
    let ((stream, _host, dev), dropped) = (setup(rig)?, Flag::default());
    let owner = register(rig.device(), Owner::new(dropped.on_drop()));
    let view = HostView::from(owner.map_err(Error::from)?);
    let hold = rig.hold(&stream)?;
    drop(stream.upload(view, &dev)?);
    rig.device().reclaim();
    assert!(!dropped.is_raised());
    hold.release();
    eventually(|| dropped.is_raised());
    Ok(data::compare(&read(&stream, &dev)?, &values())?)
}

fn foreign_memory_must_be_pinned_and_aligned(rig: &Rig) -> Outcome {
    let (gpu, mut pageable) = (rig.device(), values());
    let (stream, mut host, dev) = setup(rig)?;
    let (ptr, on_device) = (host.as_mut_ptr(), dev.device_address() as *mut u32);
    // SAFETY: the last call gives pinned memory with its owner, and the others make no view.
    let view = unsafe {
        for wrong in [pageable.as_mut_ptr(), on_device] {
            assert_eq!(
                refused(HostView::from_raw(gpu, wrong, LEN, 7), ErrorKind::NotPinned),
                7
            );
        }
        refused(
            HostView::from_raw(gpu, ptr.wrapping_byte_add(1), 1, ()),
            ErrorKind::Misaligned,
        );
        refused(
            HostView::from_raw(gpu, ptr, usize::MAX, ()),
            ErrorKind::TooLarge,
        );
        HostView::from_raw(gpu, ptr, LEN, host)?
    };
    let view = stream.upload(view, &dev)?.wait()?;
    assert_eq!(view.as_bytes().len(), BYTES);
    Ok(data::compare(
        &read(&stream, &dev)?,
        &view.into_owner::<PinnedBuf<u32>>()?,
    )?)
}

fn a_foreign_owner_is_dropped_in_its_context(rig: &Rig) -> Outcome {
    let (mut host, in_context) = (alloc::<u8>(rig.device(), 64)?, Flag::default());
    let (same, flag, primary) = (rig.clone(), in_context.clone(), rig.primary_context()?);
    let witness = OnDrop::new(move || {
        if same
            .current_context()
            .is_ok_and(|current| current == Some(primary))
        {
            flag.raise();
        }
    });
    // SAFETY: the owner keeps these bytes pinned, and nothing else uses them.
    let view = unsafe { HostView::from_raw(rig.device(), host.as_mut_ptr(), 64, (witness, host)) };
    let view = view.map_err(Error::from)?;
    thread::spawn(|| drop(view)).join().unwrap();
    assert!(in_context.is_raised());
    Ok(())
}

fn a_read_only_registration_takes_no_download(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let view = HostView::from(register_with(
        rig.device(),
        values(),
        RegisterFlags::READ_ONLY,
    )?);
    assert_eq!(
        kind(stream.enqueue_download(&dev, &view)),
        ErrorKind::ReadOnly
    );
    let by_kernel = stream.enqueue_download_pieces([&dev], [&view], [Piece::new(4)]);
    assert_eq!(kind(by_kernel), ErrorKind::ReadOnly);
    let view = refused(stream.download(&dev, view), ErrorKind::ReadOnly);
    Ok(data::compare(&view.to_vec(), &values())?)
}

fn a_view_cannot_be_exported(rig: &Rig) -> Outcome {
    let view = HostView::from(alloc::<u32>(rig.device(), LEN)?);
    let view = refused(
        Export::new().buffer(rig.device(), view),
        ErrorKind::InvalidArgument,
    );
    let buffer: PinnedBuf<u32> = view.into_owner()?;
    drop(Export::new().buffer(rig.device(), buffer)?);
    Ok(())
}

/// ThreadSanitizer runs this too.
fn racing_copies_only_mix_bytes(rig: &Rig) -> Outcome {
    let (stream, dev) = (
        Stream::new(rig.device())?,
        DeviceBuf::<u8>::zeroed(rig.device(), BYTES)?,
    );
    let view = HostView::from(alloc::<u8>(rig.device(), BYTES)?);
    thread::scope(|threads| {
        for byte in [0x0f, 0xf0] {
            let view = &view;
            threads.spawn(move || (0..2000).for_each(|_| view.write(&[byte; BYTES]).unwrap()));
        }
        for _ in 0..200 {
            stream.enqueue_upload(&view, &dev)?;
            stream.enqueue_download(&dev, &view)?;
            assert!(
                view.to_vec()
                    .iter()
                    .all(|byte| [0, 0x0f, 0xf0].contains(byte))
            );
        }
        Ok(stream.synchronize()?)
    })
}

fn a_pool_takes_its_block_back_from_a_dropped_transfer(rig: &Rig) -> Outcome {
    const ALL: usize = 2 << 20;
    let (stream, _host, dev) = setup(rig)?;
    let pool = Pool::builder(rig.device()).limit(ALL).build()?;
    let everything = || pool.request::<u32>(ALL / 4).now();
    for other_handles in [0, 1] {
        let part = everything()?.zeroed().into_chunks(ALL / 8).remove(1);
        let view = HostView::from(part).slice(..LEN)?;
        let (others, hold) = (vec![view.clone(); other_handles], rig.hold(&stream)?);
        drop(stream.upload(view, &dev)?);
        assert_eq!(pool.stats().parked_bytes, ALL * (1 - other_handles));
        assert!(everything().is_err());
        hold.release();
        stream.synchronize()?;
        assert_eq!(everything().is_ok(), others.is_empty());
    }
    rig.device().reclaim();
    Ok(())
}
