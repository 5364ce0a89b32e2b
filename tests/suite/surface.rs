//! The library's main calls, written as a new user would write them.

use std::collections::HashSet;
use std::io;

use cuda_pinned::image::Layout;
use cuda_pinned::{
    AllocFlags, CudaError, DeviceBuf, DeviceView, Error, ErrorKind, HostSource, PinnedBuf, Pool,
    RegisterFlags, Registered, Ring, Stager, Stream, raw,
};
use cuda_pinned_rig::Rig;

use crate::harness::Outcome;

cases![
    both(the_main_calls_work_together),
    both(a_view_goes_up_and_down),
    both(a_loader_takes_shards_and_converts),
    sim(a_failure_converts_to_other_errors_in_generic_code),
    sim(registered_memory_iterates_like_a_slice),
    sim(a_slot_that_is_too_short_is_named_and_comes_back),
    sim(equal_devices_and_layouts_are_one_key),
];

fn the_main_calls_work_together(rig: &Rig) -> Outcome {
    let gpu = rig.device().clone();
    let host: PinnedBuf<f64> = cuda_pinned::alloc(&gpu, 1024)?;
    assert_eq!(host[..], [0.0; 1024]);
    let pinned: Registered<Vec<u32>> = cuda_pinned::register(&gpu, vec![7; 1024])?;
    assert_eq!(pinned[..], [7; 1024]);
    let vec = pinned.unregister()?;
    assert_eq!(vec, [7; 1024]);

    let stream = Stream::new(&gpu)?;
    let dev = DeviceBuf::<f64>::zeroed(&gpu, 1024)?;
    let host = filled(host, 1.5);
    let host = stream.upload(host, &dev)?.wait()?;
    let host = filled(host, 0.0);
    let mut host = stream.download(&dev, host)?.wait()?;
    assert_eq!(host[..], [1.5; 1024]);
    host.fill(0.0);
    stream.scope(|s| s.download(&dev, &mut host))?;
    assert_eq!(host[..], [1.5; 1024]);
    stream.synchronize()?;
    host.free()?;

    let pool = Pool::builder(&gpu).limit(1 << 30).build()?;
    let zeroed: PinnedBuf<u8> = pool.alloc(4096)?;
    assert_eq!(zeroed[..], [0; 4096]);
    let reused: PinnedBuf<u8> = pool.alloc_dirty(4096)?;
    let pinned_bytes: usize = pool.stats().pinned_bytes;
    assert!(pinned_bytes >= zeroed.len() + reused.len());
    drop((zeroed, reused));
    pool.trim()?;
    assert_eq!(pool.stats().pinned_bytes, 0);

    let stager = Stager::new(&gpu)?;
    let mut ordinary = vec![2.5f64; 1024];
    stager.upload(&stream, &ordinary[..], &dev)?;
    ordinary.fill(0.0);
    stager.download(&stream, &dev, &mut ordinary[..])?;
    assert_eq!(ordinary, [2.5; 1024]);

    // SAFETY: nothing is in flight, and `ordinary` outlives its registration.
    unsafe {
        let ptr: *mut u8 = raw::alloc(&gpu, 72, AllocFlags::PORTABLE)?;
        raw::free(&gpu, ptr)?;
        let ptr = ordinary.as_mut_ptr().cast::<u8>();
        raw::register(&gpu, ptr, 64, RegisterFlags::PORTABLE)?;
        raw::unregister(&gpu, ptr)?;
        let error: cuda_pinned::Error = raw::unregister(&gpu, ptr).unwrap_err();
        assert_eq!(error.cuda(), Some(CudaError::HostMemoryNotRegistered));
    }
    Ok(())
}

fn a_view_goes_up_and_down(rig: &Rig) -> Outcome {
    let gpu = rig.device().clone();
    let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, 16)?);
    let mut ordinary = vec![0; 32];

    let view: cuda_pinned::HostView<u32> = cuda_pinned::alloc::<u32>(&gpu, 1024)?.into();
    let part = view.slice(..16)?;
    part.write(&[7; 16])?;
    stream.upload(part.clone(), &dev)?.wait()?;
    stream.enqueue_upload(&part, &dev)?;
    stream.enqueue_download(&dev, &part)?;
    stream.synchronize()?;
    part.read(&mut ordinary[..16])?;
    assert_eq!(ordinary, [[7; 16], [0; 16]].concat());
    Ok(())
}

fn a_loader_takes_shards_and_converts(rig: &Rig) -> Outcome {
    fn convert(from: &[f32], out: &mut [u16]) {
        for (out, value) in out.iter_mut().zip(from) {
            *out = (value.to_bits() >> 16) as u16;
        }
    }
    let (gpu, offset) = (rig.device(), 3);
    let (stager, stream) = (Stager::new(gpu)?, Stream::new(gpu)?);
    let matrix = Vec::from_iter((0..8192 * 16).map(|i| i as f32));
    let file = crate::staging::files::file_of(&[b"abc", bytemuck::cast_slice(&matrix)].concat())?;
    let (a, b) = (
        DeviceBuf::zeroed(gpu, 1024 * 16)?,
        DeviceBuf::zeroed(gpu, 1024 * 16)?,
    );
    let c = DeviceBuf::zeroed(gpu, matrix.len())?;

    let columns = Layout::<f32>::packed(8192, 16)?.crop(1024..2048, ..)?;
    stager
        .uploads(&stream)
        .slice_2d(&matrix, columns, &a)
        .file_2d(&file, offset, columns, &b)
        .fill(&c, |first: usize, out: &mut [u16]| {
            convert(&matrix[first..], out)
        })
        .run()?;

    let shard = Vec::from_iter(matrix.chunks(8192).map(|row| &row[1024..2048])).concat();
    assert!(
        stager.download_vec(&stream, &a)? == shard && stager.download_vec(&stream, &b)? == shard
    );
    let mut converted = vec![0; matrix.len()];
    convert(&matrix, &mut converted);
    assert!(stager.download_vec(&stream, &c)? == converted);
    Ok(())
}

fn filled(mut host: PinnedBuf<f64>, value: f64) -> PinnedBuf<f64> {
    host.fill(value);
    host
}

fn a_failure_converts_to_other_errors_in_generic_code(rig: &Rig) -> Outcome {
    // Nothing says that `B` is `Sync`.
    fn boxed<B: HostSource<u8>>(
        stream: &Stream,
        host: B,
        dev: &DeviceView<u8>,
    ) -> anyhow::Result<B> {
        Ok(stream.upload(host, dev)?.wait()?)
    }
    fn as_io<B: HostSource<u8>>(stream: &Stream, host: B, dev: &DeviceView<u8>) -> io::Result<B> {
        Ok(stream.upload(host, dev)?.wait()?)
    }

    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 2)?);
    let error = boxed(&stream, cuda_pinned::alloc(gpu, 3)?, &dev).unwrap_err();
    assert!(error.to_string().contains("3 elements"), "{error}");
    let error = as_io(&stream, cuda_pinned::alloc(gpu, 3)?, &dev).unwrap_err();
    assert_eq!(error.downcast::<Error>()?.kind(), ErrorKind::LengthMismatch);
    Ok(())
}

fn registered_memory_iterates_like_a_slice(rig: &Rig) -> Outcome {
    let mut host = cuda_pinned::register(rig.device(), vec![1, 2])?;
    for value in &mut host {
        *value *= 2;
    }
    assert_eq!(Vec::from_iter(&host), [&2, &4]);
    Ok(())
}

fn a_slot_that_is_too_short_is_named_and_comes_back(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 3)?);
    let mut slot = Ring::<u8>::new(gpu, 1, 2)?.acquire()?;
    slot.as_mut().fill(7);
    let failed = slot.upload(&stream, &dev).unwrap_err();
    assert!(failed.to_string().contains("the slot 2"), "{failed}");
    assert_eq!(failed.into_inner().unwrap().as_ref(), [7, 7]);
    Ok(())
}

fn equal_devices_and_layouts_are_one_key(rig: &Rig) -> Outcome {
    let key = |width| Layout::<u8>::packed(width, 2).map(|layout| (rig.device().clone(), layout));
    assert_eq!(HashSet::from([key(1)?, key(1)?, key(2)?]).len(), 2);
    Ok(())
}
