//! cudarc's per-thread stream, which candle runs on, and loans of cudarc's slices.

use std::sync::Arc;
use std::thread;

use cuda_pinned::{PinnedBuf, Stager, Stream};
use cuda_pinned_rig::{Rig, data};
use cudarc::driver::{CudaContext, CudaSlice};

use crate::fixture::{LEN, MOMENT, elsewhere, eventually, read, setup, values};
use crate::harness::Outcome;

cases![
    gpu(a_call_that_borrows_its_slice_finishes_first),
    gpu(the_stager_takes_its_slices_on_any_thread),
    gpu(a_kernel_is_lent_an_owned_slice),
    gpu(a_scope_lends_borrowed_slices),
    gpu(a_dropped_loan_frees_its_slice_in_its_context),
    gpu(a_thread_that_had_slices_ends_before_its_transfer).own_process(),
];

fn a_call_that_borrows_its_slice_finishes_first(rig: &Rig) -> Outcome {
    let home = CudaContext::new(0)?.per_thread_stream();
    let same = Stream::from_cudarc(&home)?;
    assert_eq!(same.as_raw(), Stream::per_thread(rig.device()).as_raw());
    for stream in [same, Stream::new(rig.device())?] {
        let host = PinnedBuf::from_slice(rig.device(), &values())?;
        let mut dev = home.alloc_zeros::<u32>(LEN)?;
        rig.busy(&stream, MOMENT)?;
        let upload = stream.upload(host, &mut dev)?;
        assert!(upload.is_done());
        let mut host = upload.wait()?;
        host.fill(0);
        rig.busy(&stream, MOMENT)?;
        let download = stream.download(&dev, host)?;
        assert!(download.is_done());
        data::check(&download.wait()?, 1)?;
    }
    Ok(home.synchronize()?)
}

fn the_stager_takes_its_slices_on_any_thread(rig: &Rig) -> Outcome {
    let home = CudaContext::new(0)?.per_thread_stream();
    let (stream, stager) = (Stream::from_cudarc(&home)?, Stager::new(rig.device())?);
    for len in [3, (1 << 22) + 1] {
        let (host, mut dev) = (data::random::<u32>(len, 3), home.alloc_zeros::<u32>(len)?);
        rig.busy(&stream, MOMENT)?;
        stager.upload(&stream, &host, &mut dev)?;
        let download = || stager.download_vec(&stream, &dev);
        let back = thread::scope(|threads| threads.spawn(download).join().unwrap())?;
        data::compare(&back, &host)?;
    }
    Ok(home.synchronize()?)
}

fn a_kernel_is_lent_an_owned_slice(rig: &Rig) -> Outcome {
    let (context, stream) = (CudaContext::new(0)?, Stream::new(rig.device())?);
    for home in [context.per_thread_stream(), context.new_stream()?] {
        let mut dev = home.clone_htod(&vec![5.0f64; LEN])?;
        // The kernel must follow this.
        rig.busy(&Stream::from_cudarc(&home)?, MOMENT)?;
        home.memset_zeros(&mut dev)?;
        let (kernel, launched) = stream.lend(dev, |loan| {
            assert_eq!((loan.len, loan.bytes, loan.writable), (LEN, 8 * LEN, true));
            let address = loan.device_address;
            // SAFETY: the loan is of `LEN` values, to this stream alone.
            unsafe { rig.axpb(&stream, 2.0, address, 1.0, address, LEN) }
        })?;
        launched?;
        assert_eq!(home.clone_dtoh(&kernel.wait()?)?, [1.0; LEN]);
        home.synchronize()?;
    }
    Ok(())
}

fn a_scope_lends_borrowed_slices(rig: &Rig) -> Outcome {
    let home = CudaContext::new(0)?.per_thread_stream();
    let stream = Stream::from_cudarc(&home)?;
    let x = home.clone_htod(&vec![5.0f64; LEN])?;
    let mut y: CudaSlice<f64> = home.alloc_zeros(LEN)?;
    stream.scope(|s| {
        s.lend((&x, &mut y), |(x, y)| {
            assert!(!x.writable && y.writable);
            // SAFETY: both loans are of `LEN` values, to this stream alone.
            unsafe { rig.axpb(&stream, 2.0, x.device_address, 1.0, y.device_address, LEN) }
        })
    })??;
    assert_eq!(home.clone_dtoh(&y)?, [11.0; LEN]);
    Ok(home.synchronize()?)
}

fn a_dropped_loan_frees_its_slice_in_its_context(rig: &Rig) -> Outcome {
    let home = CudaContext::new(0)?.per_thread_stream();
    let stream = Stream::from_cudarc(&home)?;
    let (dev, holders) = (home.alloc_zeros::<u32>(LEN)?, Arc::strong_count(&home));
    let (kernel, launched) = stream.lend(vec![dev], |_| rig.busy(&stream, MOMENT))?;
    launched?;
    drop(kernel);
    eventually(|| Arc::strong_count(&home) < holders);
    // cudarc would report a free that failed here.
    Ok(home.synchronize()?)
}

/// In a new process, where the driver has not yet started its thread for host functions.
fn a_thread_that_had_slices_ends_before_its_transfer(rig: &Rig) -> Outcome {
    let (other, host, dev) = setup(rig)?;
    let home = CudaContext::new(0)?.per_thread_stream();
    let stream = Stream::from_cudarc(&home)?;
    let upload = elsewhere(|| {
        drop(home.alloc_zeros::<u32>(LEN).unwrap());
        rig.busy(&stream, 5 * MOMENT).unwrap();
        stream.upload(host, &dev)
    })?;
    upload.wait()?;
    Ok(data::check(&read(&other, &dev)?, 1)?)
}
