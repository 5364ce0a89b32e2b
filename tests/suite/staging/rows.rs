//! Rows with gaps between them, and many small pieces.

use std::io;
use std::ops::{ControlFlow, Range};

use cuda_pinned::image::Layout;
use cuda_pinned::{DeviceBuf, ErrorKind, Stager, Stream};
use cuda_pinned_rig::{Rig, data};
use fastrand::Rng;

use crate::fixture::kind;
use crate::harness::Outcome;
use crate::staging::files::{contents, file_of};
use crate::staging::{KIB, MIB, on_device, read_back, small};

cases![
    both(random_layouts_go_both_ways_and_come_from_files),
    both(layouts_that_do_not_fit_are_refused),
    both(rows_of_a_short_or_truncated_file_say_how_far_they_got),
    both(thousands_of_small_pieces_take_few_calls),
    both(overlapping_pieces_keep_their_order_on_the_device),
    both(overlapping_pieces_keep_their_order_in_a_file),
];

fn rows(layout: Layout<u8>) -> impl Iterator<Item = Range<usize>> {
    let starts = (0..layout.height()).map(move |y| layout.offset() + y * layout.pitch());
    let rows = starts.map(move |start| start..start + layout.width());
    rows.filter(|row| !row.is_empty())
}

fn packed(bytes: &[u8], layout: Layout<u8>) -> Vec<u8> {
    Vec::from_iter(rows(layout).map(|row| &bytes[row])).concat()
}

fn random_layouts_go_both_ways_and_come_from_files(rig: &Rig) -> Outcome {
    let ((tight, stream), roomy) = (
        small(rig)?,
        Stager::builder(rig.device()).threads(3).build()?,
    );
    let (source, mut rng) = (data::random::<u8>(2 * MIB, 1), Rng::with_seed(1));
    let file = file_of(&[b"head!", &source[..]].concat())?;
    for round in 0..36 {
        let stager = [&tight, &roomy][rng.usize(..2)];
        let width = rng.usize(
            [
                0..1,
                1..4,
                4..300,
                4090..4100,
                32_760..32_780,
                200_000..400_000,
            ][round % 6]
                .clone(),
        );
        let (gap, offset) = ([0, 1, rng.usize(..5000)][round / 6 % 3], rng.usize(..9000));
        let most = ((source.len() - offset) / (width + gap).max(1)).min(3000);
        let height = [0, 1, most, most, rng.usize(..=most)][round % 5];
        let layout = Layout::<u8>::new(width, height, width + gap)?.at(offset)?;
        let expected = packed(&source, layout);
        let len = expected.len();
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), 2 * len + 2)?;
        let (first, second) = (dev.slice(1..1 + len)?, dev.slice(len + 1..2 * len + 1)?);
        stager
            .uploads(&stream)
            .slice_2d(&source[..layout.end()], layout, &first)
            .file_2d(&file, 5, layout, &second)
            .direct_io(rng.bool())
            .run()?;
        let all = [&[0], &expected[..], &expected, &[0]].concat();
        data::compare(&read_back(&stream, &dev)?, &all).map_err(|e| format!("{layout:?}: {e}"))?;

        let mut back = vec![0xeeu8; layout.end() + 64];
        let mut expected = back.clone();
        rows(layout).for_each(|row| expected[row.clone()].copy_from_slice(&source[row]));
        stager
            .downloads(&stream)
            .slice_2d(&second, &mut back, layout)
            .run()?;
        data::compare(&back, &expected).map_err(|e| format!("{layout:?}: {e}"))?;
    }
    Ok(())
}

fn layouts_that_do_not_fit_are_refused(rig: &Rig) -> Outcome {
    let ((stager, stream), file) = (small(rig)?, file_of(&[1; 64])?);
    let (layout, host, mut back) = (Layout::<u16>::new(2, 3, 8)?, [1u16; 10], [1u16; 10]);
    let dev = DeviceBuf::<u16>::zeroed(rig.device(), 6)?;
    let (up, short) = (|| stager.uploads(&stream), dev.slice(1..)?);
    let outside = [
        kind(up().slice_2d(&host[..9], layout, &dev).run()),
        kind(up().slice_2d(&host, layout.at(2)?, &dev).run()),
        kind(up().file_2d(&file, u64::MAX - 4, layout.at(8)?, &dev).run()),
        kind(
            stager
                .downloads(&stream)
                .slice_2d(&dev, &mut back[..9], layout)
                .run(),
        ),
    ];
    let unequal = [
        kind(up().slice_2d(&host, layout, &short).run()),
        kind(up().file_2d(&file, 0, layout, &short).run()),
        kind(
            stager
                .downloads(&stream)
                .slice_2d(&short, &mut back, layout)
                .run(),
        ),
    ];
    assert_eq!(
        (outside, unequal),
        ([ErrorKind::OutOfBounds; 4], [ErrorKind::LengthMismatch; 3])
    );
    assert_eq!(
        (back, stager.download_vec(&stream, &dev)?),
        ([1; 10], vec![0; 6])
    );
    Ok(())
}

fn rows_of_a_short_or_truncated_file_say_how_far_they_got(rig: &Rig) -> Outcome {
    let ((stager, stream), source) = (small(rig)?, data::random::<u8>(4 * MIB, 2));
    for (width, meanwhile) in [(1000, false), (1000, true), (40_000, false), (40_000, true)] {
        let layout = Layout::<u8>::new(width, source.len() / (width + 7), width + 7)?;
        // The file ends in a row, and in a page whose rest a mapping would show as zeroes.
        let whole = layout.height() - 1;
        let (end, good) = (
            whole * layout.pitch() + width - 1,
            whole * width + width - 1,
        );
        let file = file_of(&source[..if meanwhile { source.len() } else { end }])?;
        let mut expected = packed(&source, layout);
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), expected.len())?;
        let truncate = |_| {
            file.set_len(end as u64).unwrap();
            ControlFlow::Continue(())
        };
        let mut job = stager.uploads(&stream);
        let error = (job.file_2d(&file, 0, layout, &dev).on_progress(truncate))
            .run()
            .unwrap_err();
        assert_eq!(
            error.io().map(io::Error::kind),
            Some(io::ErrorKind::UnexpectedEof)
        );
        assert_eq!(error.transferred(), Some(good as u64));
        expected[good..].fill(0);
        data::compare(&read_back(&stream, &dev)?, &expected)?;
    }
    Ok(())
}

fn thousands_of_small_pieces_take_few_calls(rig: &Rig) -> Outcome {
    const COUNT: usize = 4000;
    let (stager, stream) = (Stager::new(rig.device())?, Stream::new(rig.device())?);
    let (source, mut rng) = (data::random::<u8>(COUNT * 512, 3), Rng::with_seed(3));
    let file = file_of(&source)?;
    let calls = || {
        rig.as_sim().map_or(0, |sim| {
            sim.calls("cudaMemcpyAsync") + sim.calls("cuLaunchKernel")
        })
    };
    // Side by side on the device, and then apart.
    for least in [512, 1] {
        let ranges = Vec::from_iter((0..COUNT).map(|i| i * 512..i * 512 + rng.usize(least..=512)));
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), source.len())?;
        let (mut expected, mut back) = (vec![0; source.len()], vec![0; source.len()]);
        let (mut up, mut down) = (stager.uploads(&stream), stager.downloads(&stream));
        for (range, cell) in ranges.iter().zip(back.chunks_mut(512)) {
            let view = dev.slice(range.clone())?;
            match rng.bool() {
                true => up.slice(&source[range.clone()], view.clone()),
                false => up.file(&file, range.start as u64, view.clone()),
            };
            down.slice(view, &mut cell[..range.len()]);
            expected[range.clone()].copy_from_slice(&source[range.clone()]);
        }
        let before = calls();
        up.run().and_then(|()| down.run())?;
        assert!(calls() - before < COUNT as u64 / 20, "{}", calls() - before);
        drop(down);
        data::compare(&read_back(&stream, &dev)?, &expected)?;
        data::compare(&back, &expected)?;
    }
    Ok(())
}

/// Where a piece comes from, where it goes, and its length. A few are large.
fn overlapping(rng: &mut Rng) -> impl Iterator<Item = (usize, usize, usize)> {
    (0..400).map(|index| {
        let len = if index % 67 == 5 {
            300 * KIB
        } else {
            rng.usize(..3000)
        };
        (rng.usize(..MIB - len), rng.usize(..50 * KIB), len)
    })
}

fn overlapping_pieces_keep_their_order_on_the_device(rig: &Rig) -> Outcome {
    let ((stager, stream), source) = (small(rig)?, &data::random::<u8>(MIB, 4));
    let (file, pinned) = (
        file_of(source)?,
        cuda_pinned::register(rig.device(), source.clone())?,
    );
    let (dev, mut expected) = (DeviceBuf::<u8>::zeroed(rig.device(), MIB)?, vec![0; MIB]);
    let mut job = stager.uploads(&stream);
    for (index, (from, to, len)) in overlapping(&mut Rng::with_seed(4)).enumerate() {
        let (bytes, view) = (&source[from..from + len], dev.slice(to..to + len)?);
        expected[to..to + len].copy_from_slice(bytes);
        match index % 4 {
            _ if index % 50 == 0 => job.reader(bytes, view),
            0 => job.slice(bytes, view),
            1 => job.slice(&pinned[from..from + len], view),
            2 => job.file(&file, from as u64, view),
            _ => job.fill(view, move |first, out| {
                out.copy_from_slice(&bytes[first..][..out.len()])
            }),
        };
    }
    job.run()?;
    Ok(data::compare(&read_back(&stream, &dev)?, &expected)?)
}

fn overlapping_pieces_keep_their_order_in_a_file(rig: &Rig) -> Outcome {
    let ((stager, stream), source) = (small(rig)?, data::random::<u8>(MIB, 5));
    let dev = on_device(&stream, &source)?;
    for handles in 1..=2 {
        let (file, mut expected) = (tempfile::tempfile()?, Vec::new());
        let files = [file.try_clone()?, file];
        let mut job = stager.downloads(&stream);
        for (index, (from, to, len)) in overlapping(&mut Rng::with_seed(5)).enumerate() {
            job.file(
                dev.slice(from..from + len)?,
                &files[index % handles],
                to as u64,
            );
            expected.resize(expected.len().max(to + len), 0);
            expected[to..to + len].copy_from_slice(&source[from..from + len]);
        }
        job.run()?;
        data::compare(&contents(&files[0])?, &expected)?;
    }
    Ok(())
}
