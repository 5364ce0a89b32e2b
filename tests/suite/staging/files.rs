//! Files, readers and writers through the stager.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::ControlFlow;

use cuda_pinned::sim::Failure;
use cuda_pinned::{DeviceBuf, ErrorKind, Progress, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::sim;
use crate::harness::Outcome;
use crate::staging::{read_back, round_trip, small};

cases![
    both(pieces_of_a_file_arrive_from_odd_offsets),
    both(a_short_file_says_how_far_it_got),
    both(a_file_that_shrinks_meanwhile_says_how_far_it_got),
    both(a_file_that_cannot_be_read_is_an_error),
    both(a_reader_is_read_to_the_byte_through_interruptions),
    both(a_failing_reader_says_how_far_it_got),
    both(a_reader_never_sees_what_a_slice_left_in_the_ring),
    both(device_memory_is_written_to_files_and_writers_in_order),
    both(a_full_writer_says_how_far_it_got),
    both(an_error_names_the_piece_that_failed),
    sim(a_progress_function_may_use_the_stager),
    sim(a_file_that_appends_is_not_written_at_an_offset),
    sim(a_full_disk_says_how_far_it_got),
];

const MIB: usize = 1 << 20;

pub fn contents(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn file_of(bytes: &[u8]) -> io::Result<File> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

/// Gives a few bytes at a time, with interruptions, and then `end` for good.
struct Trickle<'a> {
    bytes: &'a [u8],
    calls: usize,
    end: io::ErrorKind,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.calls += 1;
        match (self.bytes.is_empty(), self.calls % 3) {
            (true, _) => Err(self.end.into()),
            (_, 0) => Err(io::ErrorKind::Interrupted.into()),
            _ => (&mut self.bytes).take(30_011).read(buffer),
        }
    }
}

fn pieces_of_a_file_arrive_from_odd_offsets(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let contents = data::random::<u8>(5 * MIB + 123, 1);
    let mut file = file_of(&contents)?;
    let end = contents.len();
    let mut ranges = vec![
        0..1,
        4095..4097,
        4096..8192,
        77..3 * MIB + 1,
        9..9,
        end - 5000..end,
        end - 1..end,
    ];
    ranges.extend((0..80).map(|i| i * 50_021..i * 50_021 + i * i + 2048));
    for direct in [false, true] {
        let devs: Vec<_> = ranges
            .iter()
            .map(|range| DeviceBuf::<u8>::zeroed(rig.device(), range.len()))
            .collect::<Result<_, _>>()?;
        let mut job = stager.uploads(&stream);
        for (index, (range, dev)) in ranges.iter().zip(&devs).enumerate() {
            match index % 9 {
                8 => job.slice(&contents[range.clone()], dev),
                _ => job.file(&file, range.start as u64, dev),
            };
        }
        job.direct_io(direct).run()?;
        for (range, dev) in ranges.iter().zip(&devs) {
            data::compare(&read_back(&stream, dev)?, &contents[range.clone()])?;
        }
    }
    assert!(cfg!(windows) || file.stream_position()? == 0);
    Ok(())
}

fn a_short_file_says_how_far_it_got(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let contents = data::random::<u8>(MIB + 4321, 2);
    let file = file_of(&contents)?;
    for (offset, direct) in [
        (0, false),
        (1001, false),
        (1001, true),
        (MIB + 4321, false),
        (9 * MIB, true),
    ] {
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), 3 * MIB)?;
        let error = stager
            .uploads(&stream)
            .slice(&[7; 10], dev.slice(..10)?)
            .file(&file, offset as u64, dev.slice(10..3 * MIB - 10)?)
            .slice(&[8; 10], dev.slice(3 * MIB - 10..)?)
            .direct_io(direct)
            .run()
            .unwrap_err();
        let mut expected = [&[7; 10], contents.get(offset..).unwrap_or_default()].concat();
        assert_eq!(
            error.io().map(io::Error::kind),
            Some(io::ErrorKind::UnexpectedEof),
            "{error}"
        );
        assert_eq!(error.transferred(), Some(expected.len() as u64));
        expected.resize(3 * MIB, 0);
        data::compare(&read_back(&stream, &dev)?, &expected)?;
    }
    round_trip(&stager, &stream, 2 * MIB, 3)
}

fn a_file_that_shrinks_meanwhile_says_how_far_it_got(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let contents = data::random::<u8>(8 * MIB, 4);
    let (file, dev) = (
        file_of(&contents)?,
        DeviceBuf::<u8>::zeroed(rig.device(), 8 * MIB)?,
    );
    let shrink = |_| {
        file.set_len(5 * MIB as u64 + 1).unwrap();
        ControlFlow::Continue(())
    };
    let error = stager
        .uploads(&stream)
        .file(&file, 0, &dev)
        .on_progress(shrink)
        .run()
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.transferred()),
        (ErrorKind::Io, Some(5 * MIB as u64 + 1))
    );
    Ok(data::compare(
        &read_back(&stream, &dev)?[..=5 * MIB],
        &contents[..=5 * MIB],
    )?)
}

fn a_file_that_cannot_be_read_is_an_error(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (folder, dev) = (
        tempfile::tempdir()?,
        DeviceBuf::<u8>::zeroed(rig.device(), 4)?,
    );
    let mut write_only = File::create(folder.path().join("file"))?;
    write_only.write_all(b"data")?;
    for direct in [false, true] {
        let error = stager
            .uploads(&stream)
            .file(&write_only, 0, &dev)
            .direct_io(direct)
            .run()
            .unwrap_err();
        assert_eq!(
            (error.kind(), error.transferred()),
            (ErrorKind::Io, Some(0))
        );
    }
    let error = stager
        .uploads(&stream)
        .file(&write_only, u64::MAX - 1, &dev)
        .run()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfBounds);
    Ok(())
}

fn a_reader_is_read_to_the_byte_through_interruptions(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let contents = data::random::<u8>(2 * MIB + 100, 5);
    let dev = DeviceBuf::<u32>::zeroed(rig.device(), MIB / 2)?;
    let mut reader = Trickle {
        bytes: &contents,
        calls: 0,
        end: io::ErrorKind::Other,
    };
    stager.uploads(&stream).reader(&mut reader, &dev).run()?;
    assert_eq!(reader.bytes.len(), 100);
    Ok(data::compare(
        &read_back(&stream, &dev.as_bytes())?,
        &contents[..2 * MIB],
    )?)
}

fn a_failing_reader_says_how_far_it_got(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let contents = data::random::<u8>(MIB + 99, 6);
    for end in [io::ErrorKind::ConnectionReset, io::ErrorKind::Interrupted] {
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), 2 * MIB)?;
        let reader = Trickle {
            bytes: &contents,
            calls: 0,
            end,
        };
        let error = stager
            .uploads(&stream)
            .reader(reader, &dev)
            .run()
            .unwrap_err();
        assert_eq!(error.io().map(io::Error::kind), Some(end));
        assert_eq!(error.transferred(), Some(contents.len() as u64));
        assert!(
            error.to_string().contains(&contents.len().to_string()),
            "{error}"
        );
        data::compare(&read_back(&stream, &dev)?[..contents.len()], &contents)?;
    }
    round_trip(&stager, &stream, 2 * MIB, 7)
}

fn a_reader_never_sees_what_a_slice_left_in_the_ring(rig: &Rig) -> Outcome {
    struct Prying;
    impl Read for Prying {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            assert!(buffer.iter().all(|&byte| byte == 0));
            Ok(buffer.len())
        }
    }
    let (stager, stream) = small(rig)?;
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 2 * MIB)?;
    let ones = vec![0xff; 2 * MIB];
    stager.upload(&stream, &ones, &dev)?;
    stager.uploads(&stream).reader(Prying, &dev).run()?;
    // A small download takes one slot by a way of its own, and a large one takes several.
    for len in [100, 2 * MIB] {
        stream.scope(|s| s.upload(&ones[..len], dev.slice(..len)?))?;
        let (stager, _) = small(rig)?;
        stager.download_vec(&stream, dev.slice(..len)?)?;
        stager.uploads(&stream).reader(Prying, &dev).run()?;
    }
    Ok(data::compare(
        &read_back(&stream, &dev)?,
        &vec![0; 2 * MIB],
    )?)
}

fn device_memory_is_written_to_files_and_writers_in_order(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let contents = data::random::<u8>(3 * MIB + 7, 8);
    let (mut file, dev) = (
        file_of(b"head")?,
        DeviceBuf::<u8>::zeroed(rig.device(), contents.len())?,
    );
    stager.upload(&stream, &contents, &dev)?;
    let (mut writer, mut slice) = (
        io::BufWriter::with_capacity(4 * MIB, Vec::new()),
        vec![0; MIB],
    );
    stager
        .downloads(&stream)
        .slice(dev.slice(..MIB)?, &mut slice)
        .file(&dev, &file, 3)
        .writer(&dev, &mut writer)
        .run()?;
    let mut saved = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut saved)?;
    data::compare(&saved, &[b"hea", &contents[..]].concat())?;
    data::compare(&slice, &contents[..MIB])?;
    Ok(data::compare(writer.get_ref(), &contents)?)
}

fn a_full_writer_says_how_far_it_got(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (contents, dev) = (
        data::random::<u8>(3 * MIB, 9),
        DeviceBuf::zeroed(rig.device(), 3 * MIB)?,
    );
    stager.upload(&stream, &contents, &dev)?;
    let mut room = vec![0; MIB + 55];
    let error = stager
        .downloads(&stream)
        .writer(&dev, &mut room[..])
        .run()
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.transferred()),
        (ErrorKind::Io, Some(MIB as u64 + 55))
    );
    data::compare(&room, &contents[..MIB + 55])?;
    round_trip(&stager, &stream, 2 * MIB, 10)
}

fn a_progress_function_may_use_the_stager(rig: &Rig) -> Outcome {
    let ((stager, stream), other) = (small(rig)?, Stream::new(rig.device())?);
    let (dev, mut all) = (
        DeviceBuf::<u8>::zeroed(rig.device(), 4 * MIB)?,
        vec![1; 4 * MIB],
    );
    let (mut hold, mut last, mut stalls) = (Some(sim(rig).hold(&stream)?), None, 0);
    let mut saved = Vec::new();
    let watch = |progress: Progress| {
        if last.replace(progress.done) == Some(progress.done) {
            stalls += 1;
            match stalls {
                // The stream moves and then stops, so that the job takes all the slots that it may.
                1 => hold = Some(sim(rig).hold(&stream).unwrap()),
                5 => {
                    stager
                        .downloads(&other)
                        .writer(&dev, &mut saved)
                        .run()
                        .unwrap();
                    hold = None;
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    };
    stager
        .downloads(&stream)
        .slice(&dev, &mut all)
        .on_progress(watch)
        .run()?;
    assert!(hold.is_none() && all == saved);
    Ok(())
}

fn a_file_that_appends_is_not_written_at_an_offset(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::<u8>::zeroed(rig.device(), 8)?);
    let path = tempfile::NamedTempFile::new()?;
    let file = File::options().append(true).open(&path)?;
    let written = stager.downloads(&stream).file(&dev, &file, 100).run();
    if cfg!(unix) {
        assert_eq!(written.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(file.metadata()?.len(), 0);
    }
    stager.downloads(&stream).writer(&dev, &file).run()?;
    assert!(file.metadata()?.len() >= 8);
    Ok(())
}

fn a_full_disk_says_how_far_it_got(rig: &Rig) -> Outcome {
    const ENOSPC: i32 = 28;
    let (stager, stream) = small(rig)?;
    let (file, dev) = (
        file_of(&[])?,
        DeviceBuf::<u8>::zeroed(rig.device(), 3 * MIB)?,
    );
    rig.as_sim()
        .unwrap()
        .inject(Failure::of("pwrite").nth(4).os_error(ENOSPC));
    let error = stager
        .downloads(&stream)
        .file(&dev, &file, 0)
        .run()
        .unwrap_err();
    assert_eq!(error.io().and_then(io::Error::raw_os_error), Some(ENOSPC));
    assert_eq!(error.transferred(), Some(file.metadata()?.len()));
    assert!(error.transferred() > Some(0));
    round_trip(&stager, &stream, 2 * MIB, 11)
}

fn an_error_names_the_piece_that_failed(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    let (file, dev) = (file_of(b"abc")?, DeviceBuf::<u8>::zeroed(rig.device(), 10)?);
    let assert_starts = |ran: cuda_pinned::Result<()>, start: &str| {
        let message = ran.unwrap_err().to_string();
        assert!(message.starts_with(start), "{message}");
    };
    for (offset, good) in [(0, 3), (3, 0)] {
        let mut job = stager.uploads(&stream);
        job.slice(&[1; 10], &dev).slice(&[], dev.slice(..0)?);
        let expected = format!("piece 2, after {good} of its 10 bytes: pread failed");
        assert_starts(job.file(&file, offset, &dev).run(), &expected);
    }
    let mut room = [0; 4];
    let mut job = stager.downloads(&stream);
    job.writer(&dev, io::BufWriter::new(&mut room[..]));
    let ran = job.writer(&dev, io::sink()).run();
    assert_starts(ran, "piece 0, after 10 of its 10 bytes: flush failed");
    Ok(())
}
