//! Small copies, which take one block and no pipeline.

use cuda_pinned::sim::Sim;
use cuda_pinned::{DeviceBuf, PinnedBuf};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;
use crate::staging::{KIB, MIB, read_back, small};

cases![
    sim(each_size_takes_its_own_way),
    sim(a_run_of_small_uploads_frees_each_destination_once_it_has_passed),
    sim(a_small_source_is_free_again_even_if_the_driver_reads_late)
        .machine(|| Sim::builder().pageable_access(true)),
    both(a_small_source_is_free_again_behind_a_busy_stream),
    sim(small_uploads_behind_a_busy_stream_keep_a_bounded_copy),
];

fn each_size_takes_its_own_way(rig: &Rig) -> Outcome {
    let ((stager, stream), sim) = (small(rig)?, rig.as_sim().unwrap());
    let (ordinary, pinned) = (
        vec![1u8; 4 * MIB],
        cuda_pinned::alloc::<u8>(rig.device(), 4 * MIB)?,
    );
    let dev = DeviceBuf::zeroed(rig.device(), 4 * MIB)?;
    let copies = |source: &[u8]| {
        let before = sim.calls("cudaMemcpyAsync");
        stager
            .upload(&stream, source, dev.slice(..source.len()).unwrap())
            .unwrap();
        sim.calls("cudaMemcpyAsync") - before
    };
    let small = [0, 64, 4 * KIB, 128 * KIB].map(|len| copies(&ordinary[..len]));
    assert_eq!((small, copies(&pinned)), ([0, 1, 1, 1], 1));
    // A chunk is an eighth of the ring, or less where the ring is short of room.
    let chunks = copies(&ordinary);
    assert!((32..=64).contains(&chunks), "{chunks}");
    assert_eq!(
        sim.calls("cuMemcpyBatchAsync") + sim.calls("cuLaunchKernel"),
        0
    );
    Ok(stream.synchronize()?)
}

fn a_run_of_small_uploads_frees_each_destination_once_it_has_passed(rig: &Rig) -> Outcome {
    let ((stager, stream), sim) = (small(rig)?, rig.as_sim().unwrap());
    let upload = |len| {
        stager.upload(
            &stream,
            &vec![1u8; len],
            &DeviceBuf::zeroed(rig.device(), len)?,
        )
    };
    for passed in 0..4 {
        for _ in 0..passed {
            upload(1000)?;
            stream.synchronize()?;
        }
        let hold = rig.hold(&stream)?;
        upload(256)?;
        upload(512)?;
        assert_eq!(sim.report().device_bytes, 768);
        hold.release();
        stream.synchronize()?;
        assert_eq!(sim.report().device_bytes, 0);
    }
    Ok(())
}

fn a_small_source_is_free_again_even_if_the_driver_reads_late(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for len in [64, 24 * KIB, 100 * KIB] {
        let (mut source, dev) = (vec![1u8; len], DeviceBuf::zeroed(rig.device(), len)?);
        let hold = rig.hold(&stream)?;
        stager.upload(&stream, &source, &dev)?;
        source.fill(2);
        stager.upload(&stream, &source[..len / 2], dev.slice(..len / 2)?)?;
        source.fill(3);
        assert!(!hold.timed_out());
        hold.release();
        let expected = [vec![2; len / 2], vec![1; len / 2]].concat();
        data::compare(&read_back(&stream, &dev)?, &expected)?;
    }
    Ok(())
}

fn a_small_source_is_free_again_behind_a_busy_stream(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for (len, pinned) in [64, 4 * KIB, 24 * KIB]
        .into_iter()
        .flat_map(|len| [(len, false), (len, true)])
    {
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), len)?;
        let mut ordinary = data::random::<u8>(len, 21);
        let mut buffer = PinnedBuf::from_slice(rig.device(), &ordinary)?;
        let source = if pinned {
            &mut buffer[..]
        } else {
            &mut ordinary[..]
        };
        let before = cuda_pinned::alloc(rig.device(), len)?;
        let hold = rig.hold_at_most(&stream, std::time::Duration::from_millis(200))?;
        let before = stream.download(&dev, before)?;
        stager.upload(&stream, source, &dev)?;
        source.fill(0);
        hold.release();
        data::compare(&before.wait()?, &vec![0; len])?;
        data::check(&read_back(&stream, &dev)?, 21)?;
    }
    Ok(())
}

fn small_uploads_behind_a_busy_stream_keep_a_bounded_copy(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for len in [20 * KIB, 40 * KIB] {
        let (source, dev) = (
            data::random::<u8>(len, 20),
            DeviceBuf::zeroed(rig.device(), len)?,
        );
        let hold = rig.hold_at_most(&stream, std::time::Duration::from_secs(1))?;
        let mut unwaited = 0;
        while !hold.timed_out() && unwaited < 64 * MIB {
            stager.upload(&stream, &source, &dev)?;
            unwaited += len;
        }
        // They fill three quarters of the ring, and the one after that waits.
        assert!(
            (3 * MIB / 4 - len..=3 * MIB / 4 + len).contains(&unwaited),
            "{unwaited}"
        );
        data::check(&read_back(&stream, &dev)?, 20)?;
        rig.device().reclaim();
    }
    Ok(())
}
