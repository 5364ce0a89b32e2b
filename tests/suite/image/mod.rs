//! Layouts, images and 2D copies.

pub mod texture_lifetimes;
pub mod textures;

use std::sync::Arc;

use bytemuck::Pod;
use cuda_pinned::image::{Image, Layout, Limits};
use cuda_pinned::{DeviceBuf, DeviceView, ErrorKind, PinnedBuf, RegisterFlags, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;

cases![
    sim(a_layout_that_overflows_or_overlaps_itself_is_refused),
    both(an_image_has_the_alignment_that_the_device_asks_for),
    sim(storage_that_does_not_suit_the_layout_comes_back),
    both(any_rectangle_is_copied_and_nothing_around_it),
    both(both_planes_of_nv12_travel_through_foreign_memory),
    sim(a_bad_plane_stops_the_copy_before_any_is_enqueued),
    both(a_copy_into_read_only_memory_is_refused),
    sim(an_empty_rectangle_makes_no_call),
    sim(a_dropped_copy_keeps_both_sides_until_it_has_run),
];

/// Fills each row from a seed of its own, counting up from `first_seed`.
fn fill_rows<'a, P: Pod>(rows: impl Iterator<Item = &'a mut [P]>, first_seed: u64) {
    for (seed, row) in (first_seed..).zip(rows) {
        data::fill(row, seed);
    }
}

fn a_layout_that_overflows_or_overlaps_itself_is_refused(rig: &Rig) -> Outcome {
    let kind = |layout: cuda_pinned::Result<Layout<u32>>| layout.unwrap_err().kind();
    let good = Layout::new(4, 4, 16)?;
    assert_eq!(kind(Layout::packed(usize::MAX / 2, 0)), ErrorKind::TooLarge);
    assert_eq!(
        kind(Layout::aligned(rig.device(), usize::MAX / 4, 1)),
        ErrorKind::TooLarge
    );
    assert_eq!(kind(Layout::new(4, usize::MAX, 16)), ErrorKind::TooLarge);
    assert_eq!(kind(good.at(usize::MAX - 8)), ErrorKind::TooLarge);
    assert_eq!(kind(Layout::new(4, 4, 12)), ErrorKind::InvalidArgument);
    assert_eq!(kind(Layout::new(4, 4, 18)), ErrorKind::Misaligned);
    assert_eq!(kind(good.crop(1..5, ..)), ErrorKind::OutOfBounds);
    assert!(Layout::<()>::packed(1, 1).is_err());
    Ok(())
}

fn an_image_has_the_alignment_that_the_device_asks_for(rig: &Rig) -> Outcome {
    let limits = Limits::of(rig.device());
    let mut image = Image::alloc(
        rig.device(),
        Layout::<[u8; 3]>::aligned(rig.device(), 33, 5)?,
    )?;
    assert_eq!(image.row(0).as_ptr().addr() % limits.base_alignment, 0);
    let pitch = image.layout().pitch();
    assert_eq!(pitch, 99usize.next_multiple_of(limits.pitch_alignment));
    (1..)
        .zip(image.rows_mut())
        .for_each(|(y, row)| row.fill([y; 3]));
    assert_eq!(image.rows().len(), 5);
    for (y, row) in (1..).zip(image.as_bytes().chunks(pitch)) {
        assert_eq!(row[..99], [y; 99]);
        assert!(row[99..].iter().all(|&padding| padding == 0));
    }
    Ok(())
}

fn storage_that_does_not_suit_the_layout_comes_back(rig: &Rig) -> Outcome {
    let (storage, plane) = (
        cuda_pinned::alloc::<u8>(rig.device(), 64)?,
        Layout::<u16>::packed(4, 4)?,
    );
    let mut storage = Some(storage);
    for (offset, kind) in [
        (34, ErrorKind::OutOfBounds),
        (30, ErrorKind::InvalidArgument),
    ] {
        let failed = Image::new(storage.ok_or("lost")?, (plane, plane.at(offset)?)).unwrap_err();
        assert_eq!(failed.error().kind(), kind);
        storage = failed.into_inner();
    }
    let failed = Image::new(storage.ok_or("lost")?, plane.at(1)?).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::Misaligned);
    Image::new(failed.into_inner().ok_or("lost")?, (plane, plane.at(32)?))?;
    Ok(())
}

fn copy_on_cpu<P: bytemuck::Pod>(
    source: &[u8],
    from: Layout<P>,
    destination: &mut [u8],
    to: Layout<P>,
) {
    let row = from.width() * size_of::<P>();
    for y in (0..from.height()).filter(|_| row > 0) {
        destination[to.offset() + y * to.pitch()..][..row]
            .copy_from_slice(&source[from.offset() + y * from.pitch()..][..row]);
    }
}

fn any_rectangle_is_copied_and_nothing_around_it(rig: &Rig) -> Outcome {
    const WIDTH: usize = 9;
    const HEIGHT: usize = 5;
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    for (host_pitch, device_pitch) in [(27, 27), (32, 27), (29, 512)] {
        let host = Layout::<[u8; 3]>::new(WIDTH, HEIGHT, host_pitch)?.at(5)?;
        let device = Layout::new(WIDTH, HEIGHT, device_pitch)?;
        // Neither side has a byte to spare behind its last pixel.
        let mut image = Image::new(cuda_pinned::alloc::<u8>(gpu, host.end())?, host)?;
        let dev = DeviceBuf::<u8>::zeroed(gpu, device.end())?;
        let (mut on_device, mut read_back) = (vec![0; dev.len()], vec![0; dev.len()]);
        for seed in 0..45 {
            let dice = data::random::<usize>(6, seed);
            let (width, height) = match seed {
                0..3 => (WIDTH, HEIGHT),
                _ => (dice[0] % (WIDTH + 1), dice[1] % (HEIGHT + 1)),
            };
            let place = |layout: Layout<_>, dice: &[usize]| {
                let (x, y) = (
                    dice[0] % (WIDTH - width + 1),
                    dice[1] % (HEIGHT - height + 1),
                );
                layout.crop(x..x + width, y..y + height)
            };
            let (from, there, back) = (
                place(host, &dice[2..])?,
                place(device, &dice[3..])?,
                place(host, &dice[4..])?,
            );
            data::fill(image.as_bytes_mut(), seed);
            let mut expected = image.as_bytes().to_vec();
            let mut pageable = expected.clone();
            copy_on_cpu(&expected, from, &mut on_device, there);
            copy_on_cpu(&on_device, there, &mut expected, back);
            if seed % 3 == 0 {
                image = stream.upload_2d(image, from, &dev, there)?.wait()?;
                image = stream.download_2d(&dev, there, image, back)?.wait()?;
                data::compare(image.as_bytes(), &expected)?;
            } else {
                let bytes = if seed % 3 == 1 {
                    image.as_bytes_mut()
                } else {
                    &mut pageable[..]
                };
                stream.scope(|s| s.upload_2d(bytes, from, &dev, there))?;
                stream.scope(|s| s.download_2d(&dev, there, bytes, back))?;
                data::compare(bytes, &expected)?;
            }
            stream.scope(|s| s.download(&dev, &mut read_back))?;
            data::compare(&read_back, &on_device)?;
        }
    }
    Ok(())
}

fn both_planes_of_nv12_travel_through_foreign_memory(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    let luma = Layout::<u8>::aligned(gpu, 50, 20)?;
    let host = (
        luma,
        Layout::<[u8; 2]>::aligned(gpu, 25, 10)?.after(gpu, luma)?,
    );
    let device = (
        Layout::new(50, 20, 256)?,
        Layout::new(25, 10, 256)?.at(20 * 256)?,
    );
    let memory = rig.foreign_memory(30 * 256)?;
    // SAFETY: the memory is that long, and lives as long as its owner.
    let dev = unsafe { DeviceView::<u8>::from_raw(gpu, memory.address(), 30 * 256, memory) }?;

    let mut frame = Image::alloc(gpu, host)?;
    let (y, uv) = frame.planes_mut();
    fill_rows(y.rows_mut(), 0);
    fill_rows(uv.rows_mut(), 100);
    let shared = Arc::new(frame.into_parts().0);
    let upload = stream.upload_2d(Image::new(shared, host)?, host, &dev, device)?;
    let back = stream
        .download_2d(&dev, device, Image::alloc(gpu, host)?, host)?
        .wait()?;
    data::compare(back.as_bytes(), upload.wait()?.as_bytes())?;
    data::check(back.planes().0.row(19), 19)?;
    Ok(data::check(back.planes().1.row(9), 109)?)
}

fn a_bad_plane_stops_the_copy_before_any_is_enqueued(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<u8>::zeroed(gpu, 64)?);
    let (mut host, good) = (
        cuda_pinned::alloc::<u8>(gpu, 64)?,
        Layout::<u8>::new(4, 4, 8)?,
    );
    let calls = sim.total_calls();
    for (from, to, kind) in [
        (good, good.crop(1.., ..)?, ErrorKind::LengthMismatch),
        (good.at(37)?, good, ErrorKind::OutOfBounds),
        (good, good.at(37)?, ErrorKind::OutOfBounds),
    ] {
        let failed = stream
            .upload_2d(host, (good, from), &dev, (good, to))
            .unwrap_err();
        assert_eq!(failed.error().kind(), kind);
        host = failed.into_inner().ok_or("lost")?;
    }
    assert_eq!(sim.total_calls(), calls);
    Ok(())
}

fn a_copy_into_read_only_memory_is_refused(rig: &Rig) -> Outcome {
    let (gpu, layout) = (rig.device(), Layout::<u8>::new(4, 4, 8)?);
    let host = cuda_pinned::register_with(gpu, vec![7u8; 32], RegisterFlags::READ_ONLY)?;
    let dev = DeviceBuf::<u8>::zeroed(gpu, 32)?;
    let failed = Stream::new(gpu)?
        .download_2d(&dev, layout, host, layout)
        .unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::ReadOnly);
    Ok(())
}

fn an_empty_rectangle_makes_no_call(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<u8>::zeroed(gpu, 0)?);
    let (calls, layout) = (sim.total_calls(), Layout::<f32>::new(0, 3, 32)?);
    let mut image = Image::new(PinnedBuf::<u8>::default(), layout)?;
    assert_eq!(image.rows_mut().filter(|row| row.is_empty()).count(), 3);
    assert!(
        stream
            .upload_2d(image, layout, &dev, layout)?
            .wait()?
            .row(2)
            .is_empty()
    );
    assert_eq!(sim.total_calls(), calls);
    Ok(())
}

fn a_dropped_copy_keeps_both_sides_until_it_has_run(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let (stream, layout) = (Stream::new(gpu)?, Layout::<u8>::new(4, 4, 8)?);
    let (image, dev) = (
        Image::alloc(gpu, layout)?,
        DeviceBuf::<u8>::zeroed(gpu, 32)?,
    );
    let _hold = sim.hold(&stream)?;
    drop(stream.download_2d(&dev, layout, image, layout)?);
    drop(dev);
    let report = sim.report();
    assert_eq!((report.pinned_bytes, report.device_bytes), (32, 32));
    Ok(())
}
