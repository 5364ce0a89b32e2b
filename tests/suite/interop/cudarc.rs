//! cudarc, which needs a driver: it cannot run on the simulator.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{mem, thread};

use cuda_pinned::gather::{Piece, Plan};
use cuda_pinned::image::Layout;
use cuda_pinned::sim::Sim;
use cuda_pinned::{
    CudaError, Device, DeviceView, ErrorKind, PinnedBuf, RegisterFlags, Stager, Stream,
};
use cuda_pinned_rig::{Rig, data};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, sys};

use crate::fixture::{LEN, MOMENT, eventually, kind, refused, values};
use crate::harness::Outcome;

cases![
    gpu(contexts_and_streams_become_ours),
    gpu(another_context_and_its_slices_are_refused).own_process(),
    gpu(owned_transfers_take_slices_in_every_mode),
    gpu(scopes_take_views),
    gpu(the_stager_takes_slices_in_every_mode),
    gpu(a_column_shard_goes_into_one_slice),
    gpu(gather_takes_slices),
    gpu(image_copies_take_slices),
    gpu(a_copy_follows_the_allocation_in_every_mode),
    gpu(a_slice_dropped_in_flight_is_freed_after_the_copy_in_every_mode),
    gpu(a_use_on_a_third_stream_follows_our_write),
    gpu(our_read_follows_a_write_on_a_third_stream),
    gpu(the_thread_is_left_without_a_context),
    gpu(a_slice_whose_stream_captures_is_refused),
    gpu(an_error_that_cudarc_stored_is_returned),
    gpu(its_copies_take_our_buffers_and_wait),
    gpu(its_copies_never_write_a_read_only_registration),
    gpu(its_wait_is_not_skipped_for_a_stored_error),
    gpu(its_copies_wait_with_a_slice_of_another_context).own_process(),
    gpu(a_slice_last_written_in_a_capture_is_refused).own_process(),
    gpu(a_slice_that_a_view_owns_is_freed_in_its_context),
];

type Made<T> = Result<T, Box<dyn Error>>;

/// A stream of cudarc's in multi-stream mode, the same as ours, and `LEN` zeroes on it.
fn setup() -> Made<(Arc<CudaStream>, Stream, CudaSlice<u32>)> {
    let theirs = CudaContext::new(0)?.new_stream()?;
    let (stream, dev) = (Stream::from_cudarc(&theirs)?, theirs.alloc_zeros(LEN)?);
    Ok((theirs, stream, dev))
}

/// Runs `case` on a stream that slices live on: the default one in single-stream mode, and a created
/// one with event tracking and without.
fn in_every_mode(case: impl Fn(&Arc<CudaStream>) -> Outcome) -> Outcome {
    for (created, tracking) in [(false, true), (true, true), (true, false)] {
        let context = CudaContext::new(0)?;
        if !tracking {
            // SAFETY: the cases use cudarc on the one stream.
            unsafe { context.disable_event_tracking() };
        }
        let home = if created {
            context.new_stream()?
        } else {
            context.default_stream()
        };
        case(&home).map_err(|error| format!("created {created}, tracking {tracking}: {error}"))?;
        home.synchronize()?;
    }
    Ok(())
}

fn pinned(rig: &Rig) -> Made<PinnedBuf<u32>> {
    Ok(PinnedBuf::from_slice(rig.device(), &values())?)
}

fn contents(stream: &Arc<CudaStream>, dev: &CudaSlice<u32>) -> Made<Vec<u32>> {
    let host = stream.clone_dtoh(dev)?;
    stream.synchronize()?;
    Ok(host)
}

fn contexts_and_streams_become_ours(rig: &Rig) -> Outcome {
    let context = CudaContext::new(0)?;
    assert_eq!(&Device::from_cudarc(&context)?, rig.device());
    let default = Stream::from_cudarc(&context.default_stream())?;
    assert_eq!(default.as_raw(), Stream::legacy(rig.device()).as_raw());

    let theirs = context.new_stream()?;
    let (stream, alive) = (Stream::from_cudarc(&theirs)?, Arc::downgrade(&theirs));
    assert_eq!(stream.as_raw(), theirs.cu_stream().cast());
    drop((theirs, context));
    stream.synchronize()?;
    assert_eq!(alive.strong_count(), 1);
    drop(stream);
    assert_eq!(alive.strong_count(), 0);
    Ok(())
}

fn another_context_and_its_slices_are_refused(rig: &Rig) -> Outcome {
    let (theirs, stream, mut dev) = setup()?;
    let simulated = Stream::new(&Sim::new().device(0)?)?;
    let (host, device) = (values(), theirs.context().cu_device());
    assert_eq!(
        kind(simulated.scope(|s| s.upload(&host, &mut dev))),
        ErrorKind::WrongDevice
    );

    let other = rig.foreign_context()?;
    // SAFETY: the context is live, and is forgotten below, so that the rig alone destroys it.
    let context = unsafe { CudaContext::from_raw_context(0, device, other.handle() as _) }?;
    mem::forget(context.clone());
    assert_eq!(kind(Device::from_cudarc(&context)), ErrorKind::WrongDevice);
    assert_eq!(
        kind(Stream::from_cudarc(&context.default_stream())),
        ErrorKind::WrongDevice
    );
    let mut foreign = context.default_stream().alloc_zeros::<u32>(LEN)?;
    assert_eq!(
        kind(stream.scope(|s| s.upload(&host, &mut foreign))),
        ErrorKind::WrongDevice
    );
    drop(foreign);
    Ok(context.synchronize()?)
}

fn owned_transfers_take_slices_in_every_mode(rig: &Rig) -> Outcome {
    in_every_mode(|home| {
        for stream in [Stream::from_cudarc(home)?, Stream::new(rig.device())?] {
            let mut dev = home.alloc_zeros::<u32>(LEN)?;
            let upload = stream.upload(pinned(rig)?, &mut dev)?;
            data::check(&contents(home, &dev)?, 1)?;
            let host = upload.wait()?;
            home.memset_zeros(&mut dev)?;
            data::compare(&stream.download(&dev, host)?.wait()?, &[0; LEN])?;
        }
        Ok(())
    })
}

fn scopes_take_views(rig: &Rig) -> Outcome {
    let (_, stream, mut dev) = setup()?;
    let (host, mut back) = (pinned(rig)?, vec![0; LEN]);
    let (front, rest) = back.split_at_mut(10);
    stream.scope(|s| {
        s.upload(&host[..10], dev.slice_mut(LEN - 10..))?;
        let mut view = dev.slice_mut(..LEN - 10);
        s.upload(&host[10..], &mut view)?;
        s.download(&view, rest)?;
        s.download(dev.slice(LEN - 10..), front)
    })?;
    assert_eq!(back, values());
    refused(
        stream.upload(host, dev.slice_mut(1..)),
        ErrorKind::LengthMismatch,
    );
    Ok(())
}

fn the_stager_takes_slices_in_every_mode(rig: &Rig) -> Outcome {
    let stager = Stager::new(rig.device())?;
    in_every_mode(|home| {
        for stream in [Stream::from_cudarc(home)?, Stream::new(rig.device())?] {
            for len in [0, 3, (1 << 20) + 1] {
                let host = data::random::<u32>(len, 3);
                let mut whole = home.alloc_zeros::<u32>(len + 1)?;
                stager.upload(&stream, &host, whole.slice_mut(1..))?;
                data::compare(&contents(home, &whole)?[1..], &host)?;
                data::compare(&stager.download_vec(&stream, whole.slice(1..))?, &host)?;
            }
        }
        Ok(())
    })
}

fn a_column_shard_goes_into_one_slice(rig: &Rig) -> Outcome {
    let (stager, stream) = (Stager::new(rig.device())?, Stream::new(rig.device())?);
    let (matrix, columns) = (
        data::random::<u32>(4096 * 300, 4),
        Layout::<u32>::packed(4096, 300)?.crop(1024..2048, ..)?,
    );
    let shard = Vec::from_iter(matrix.chunks(4096).map(|row| &row[1024..2048])).concat();
    in_every_mode(|home| {
        let mut dev = home.alloc_zeros::<u32>(shard.len())?;
        stager
            .uploads(&stream)
            .slice_2d(&matrix, columns, &mut dev)
            .run()?;
        data::compare(&contents(home, &dev)?, &shard)?;
        let mut back = matrix.clone();
        back.chunks_mut(4096)
            .for_each(|row| row[1024..2048].fill(0));
        stager
            .downloads(&stream)
            .slice_2d(&dev, &mut back, columns)
            .run()?;
        Ok(data::compare(&back, &matrix)?)
    })
}

fn gather_takes_slices(rig: &Rig) -> Outcome {
    let (theirs, _, first) = setup()?;
    let mut layers = [first, theirs.alloc_zeros(LEN)?];
    let stream = Stream::new(rig.device())?;
    let plan = Plan::new([
        Piece::new(100).host(0, 0).device(1, 7),
        Piece::new(LEN - 100).host(0, 100).device(0, 0),
    ]);
    let upload = stream.upload_pieces(vec![pinned(rig)?], &mut layers, &plan)?;
    assert_eq!(contents(&theirs, &layers[1])?[7..107], values()[..100]);
    let mut hosts = upload.wait()?;
    hosts[0].fill(0);
    let hosts = stream.download_pieces(&layers, hosts, &plan)?.wait()?;
    Ok(data::check(&hosts[0], 1)?)
}

fn image_copies_take_slices(rig: &Rig) -> Outcome {
    let (theirs, stream, mut dev) = setup()?;
    let (packed, pitched) = (Layout::<u32>::packed(10, 20)?, Layout::new(10, 20, 64)?);
    let upload = stream.upload_2d(pinned(rig)?, packed, &mut dev, pitched)?;
    assert_eq!(contents(&theirs, &dev)?[16..26], values()[10..20]);
    let mut host = upload.wait()?;
    host[..200].fill(0);
    let host = stream.download_2d(&dev, pitched, host, packed)?.wait()?;
    Ok(data::check(&host, 1)?)
}

fn a_copy_follows_the_allocation_in_every_mode(rig: &Rig) -> Outcome {
    in_every_mode(|home| {
        let (stream, host) = (Stream::new(rig.device())?, pinned(rig)?);
        // Before the hold, since growing the driver's pool or loading its memset may wait.
        drop(home.alloc_zeros::<u32>(LEN)?);
        let hold = rig.hold(&Stream::from_cudarc(home)?)?;
        let mut dev = home.alloc_zeros::<u32>(LEN)?;
        let upload = stream.upload(host, &mut dev)?;
        let early = upload.wait_timeout(MOMENT);
        hold.release();
        upload.wait()?;
        assert!(!early || hold.timed_out());
        Ok(data::check(&contents(home, &dev)?, 1)?)
    })
}

fn a_slice_dropped_in_flight_is_freed_after_the_copy_in_every_mode(rig: &Rig) -> Outcome {
    in_every_mode(|home| {
        let stream = Stream::new(rig.device())?;
        let (dev, host) = (
            home.clone_htod(&values())?,
            cuda_pinned::alloc(rig.device(), LEN)?,
        );
        // It ends by itself, since a drop waits where there is no asynchronous allocation.
        let _hold = rig.hold_at_most(&stream, 3 * MOMENT)?;
        let download = stream.download(&dev, host)?;
        drop(dev);
        let _likely_the_same_memory = home.alloc_zeros::<u32>(LEN)?;
        home.synchronize()?;
        assert!(download.is_done());
        Ok(data::check(&download.wait()?, 1)?)
    })
}

fn a_use_on_a_third_stream_follows_our_write(rig: &Rig) -> Outcome {
    let (theirs, same, mut dev) = setup()?;
    let third = theirs.context().new_stream()?;
    for stream in [same, Stream::new(rig.device())?] {
        let host = pinned(rig)?;
        theirs.memset_zeros(&mut dev)?;
        let _hold = rig.hold_at_most(&stream, 3 * MOMENT)?;
        let upload = stream.upload(host, &mut dev)?;
        data::check(&contents(&third, &dev)?, 1)?;
        upload.wait()?;
    }
    Ok(())
}

fn our_read_follows_a_write_on_a_third_stream(rig: &Rig) -> Outcome {
    let (theirs, same, _) = setup()?;
    let third = theirs.context().new_stream()?;
    for stream in [same, Stream::new(rig.device())?] {
        let (mut dev, host) = (theirs.clone_htod(&values())?, pinned(rig)?);
        let _hold = rig.hold_at_most(&Stream::from_cudarc(&third)?, 3 * MOMENT)?;
        third.memset_zeros(&mut dev)?;
        assert_eq!(stream.download(&dev, host)?.wait()?[..], [0; LEN]);
    }
    Ok(())
}

fn the_thread_is_left_without_a_context(rig: &Rig) -> Outcome {
    let (theirs, _, mut dev) = setup()?;
    let (other, host) = (theirs.context().new_stream()?, pinned(rig)?);
    let work = || -> cuda_pinned_rig::Result<_> {
        let stream = Stream::from_cudarc(&other)?;
        drop(other);
        stream.scope(|s| s.upload(&host, &mut dev))?;
        // The last owner of cudarc's stream.
        drop(stream);
        rig.current_context()
    };
    assert_eq!(
        thread::scope(|threads| threads.spawn(work).join().unwrap())?,
        None
    );
    Ok(data::check(&contents(&theirs, &dev)?, 1)?)
}

fn a_slice_whose_stream_captures_is_refused(rig: &Rig) -> Outcome {
    let (theirs, same, mut dev) = setup()?;
    let (apart, mut host) = (Stream::new(rig.device())?, pinned(rig)?);
    let capture = rig.begin_capture(&same)?;
    assert_eq!(kind(Stream::from_cudarc(&theirs)), ErrorKind::Capturing);
    for stream in [&same, &apart] {
        host = refused(stream.upload(host, &mut dev), ErrorKind::Capturing);
    }
    capture.end()?;
    apart.upload(host, &mut dev)?.wait()?;
    Ok(data::check(&contents(&theirs, &dev)?, 1)?)
}

const STORED: Result<(), DriverError> = Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE));

fn an_error_that_cudarc_stored_is_returned(rig: &Rig) -> Outcome {
    let (theirs, stream, mut dev) = setup()?;
    theirs.context().record_err(STORED);
    let (error, host) = stream
        .upload(pinned(rig)?, &mut dev)
        .unwrap_err()
        .into_parts();
    assert_eq!(error.cuda(), Some(CudaError::InvalidValue));
    assert!(host.is_some());
    assert_eq!(contents(&theirs, &dev)?, [0; LEN]);
    Ok(())
}

fn its_copies_take_our_buffers_and_wait(rig: &Rig) -> Outcome {
    let (theirs, stream, mut dev) = setup()?;
    let (mut host, mut back) = (
        pinned(rig)?,
        cuda_pinned::register(rig.device(), vec![0; LEN])?,
    );
    let hold = rig.hold_at_most(&stream, MOMENT)?;
    theirs.memcpy_htod(&host, &mut dev)?;
    assert!(hold.timed_out());
    host.fill(0);

    let _hold = rig.hold_at_most(&stream, MOMENT)?;
    theirs.memcpy_dtoh(&dev, &mut back)?;
    data::check(&back, 1)?;
    theirs.memcpy_dtoh(&theirs.clone_htod(&back)?, &mut host)?;
    Ok(data::check(&host, 1)?)
}

fn its_copies_never_write_a_read_only_registration(rig: &Rig) -> Outcome {
    let (theirs, _, mut dev) = setup()?;
    let mut shared = cuda_pinned::register(rig.device(), Arc::<[u32]>::from(values()))?;
    let mut flagged = cuda_pinned::register_with(rig.device(), values(), RegisterFlags::READ_ONLY)?;
    assert!(catch_unwind(AssertUnwindSafe(|| theirs.memcpy_dtoh(&dev, &mut shared))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| theirs.memcpy_dtoh(&dev, &mut flagged))).is_err());
    data::check(&flagged, 1)?;
    theirs.memcpy_htod(&shared, &mut dev)?;
    Ok(data::check(&contents(&theirs, &dev)?, 1)?)
}

fn its_wait_is_not_skipped_for_a_stored_error(rig: &Rig) -> Outcome {
    let (theirs, stream, _) = setup()?;
    let mut host = pinned(rig)?;
    // SAFETY: the slice is not used.
    let (lent, guard) =
        unsafe { cudarc::driver::HostSlice::stream_synced_mut_slice(&mut host, &theirs) };
    assert_eq!(lent.len(), LEN);
    let hold = rig.hold_at_most(&stream, 3 * MOMENT)?;
    theirs.context().record_err(STORED);
    drop(guard);
    assert!(hold.timed_out());
    assert_eq!(theirs.synchronize(), STORED);
    Ok(())
}

fn its_copies_wait_with_a_slice_of_another_context(rig: &Rig) -> Outcome {
    let (theirs, stream, _) = setup()?;
    let (mut host, device) = (pinned(rig)?, theirs.context().cu_device());
    // cudarc tells contexts apart by their ordinal too, so one GPU can play two.
    // SAFETY: the context is live, and is forgotten below, so that it is not destroyed.
    let other = unsafe { CudaContext::from_raw_context(1, device, theirs.context().cu_ctx()) }?;
    mem::forget(other.clone());
    let mut dev = other.default_stream().alloc_zeros::<u32>(LEN)?;
    other.synchronize()?;

    let hold = rig.hold_at_most(&stream, 3 * MOMENT)?;
    theirs.memcpy_htod(&host, &mut dev)?;
    assert!(hold.timed_out());
    host.fill(0);
    // cudarc could not record the slice's event, and stored that before our guard was dropped.
    let stored = Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_CONTEXT));
    assert_eq!(theirs.context().check_err(), stored);
    Ok(data::check(&contents(&other.default_stream(), &dev)?, 1)?)
}

fn a_slice_last_written_in_a_capture_is_refused(rig: &Rig) -> Outcome {
    let (theirs, same, mut untouched) = setup()?;
    let (third, apart) = (theirs.context().new_stream()?, Stream::new(rig.device())?);
    let (capturing, mut host) = (Stream::from_cudarc(&third)?, pinned(rig)?);
    // Not zeroed, since a capture may not wait for an event that was recorded outside it.
    // SAFETY: nothing reads the memory.
    let mut dev = unsafe { theirs.alloc::<u32>(LEN) }?;
    theirs.synchronize()?;

    let capture = rig.begin_capture(&capturing)?;
    third.memset_zeros(&mut dev)?;
    for stream in [&same, &apart] {
        host = refused(stream.upload(host, &mut dev), ErrorKind::Capturing);
        host = refused(stream.download(&dev, host), ErrorKind::Capturing);
        // Neither this stream nor the slices' own has joined the capture.
        host = stream.upload(host, &mut untouched)?.wait()?;
    }
    capture.end()?;
    Ok(data::check(&contents(&theirs, &untouched)?, 1)?)
}

fn a_slice_that_a_view_owns_is_freed_in_its_context(rig: &Rig) -> Outcome {
    let (gpu, theirs) = (rig.device(), CudaContext::new(0)?.default_stream());
    let (stream, stager) = (Stream::from_cudarc(&theirs)?, Stager::new(gpu)?);
    let slice = Arc::new(theirs.alloc_zeros::<u32>(LEN)?);
    let (address, streams) = (slice.device_ptr(&theirs).0, Arc::strong_count(&theirs));
    // SAFETY: the slice holds `LEN` values, and was allocated on the stream that uses the view.
    let dev = unsafe { DeviceView::<u32>::from_raw(gpu, address, LEN, slice) }?;
    let hold = rig.hold_at_most(&stream, 10 * MOMENT)?;
    stager.upload(&stream, &values(), &dev)?;
    drop(dev);
    hold.release();
    // Not `reclaim`, which would drop the slice on this thread, where cudarc has bound a context.
    eventually(|| Arc::strong_count(&theirs) < streams);
    Ok(theirs.synchronize()?)
}
