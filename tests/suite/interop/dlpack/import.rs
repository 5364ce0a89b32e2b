//! Tensors that arrive as pinned memory.

use std::ptr;
use std::sync::Arc;

use cuda_pinned::dlpack::{self, Abi, Imported, Tensor};
use cuda_pinned::sim::Failure;
use cuda_pinned::{
    AllocFlags, CudaError, Device, DeviceBuf, ErrorKind, Exclusive, Failed, RegisterFlags, Stager,
    Stream, raw, register_with,
};
use cuda_pinned_rig::Rig;

use super::producer::{ABIS, CPU, CUDA_HOST, Offer};
use crate::device::neighbours::witness;
use crate::fixture::{BYTES, LEN, eventually, is_pinned, read, refused, setup, sim, values};
use crate::harness::Outcome;

cases![
    both(a_cpu_tensor_is_registered_until_it_is_deleted),
    both(another_librarys_pinned_tensor_is_used_as_it_is),
    both(a_tensor_that_runs_out_of_its_pin_is_refused),
    both(a_bad_tensor_is_refused_and_deleted_once),
    both(offsets_scalars_empty_tensors_and_idle_strides_are_accepted),
    both(read_only_tensors_are_only_read),
    both(a_second_import_does_not_lean_on_the_first),
    both(imports_work_in_scopes_the_stager_and_loans),
    both(a_dropped_transfer_deletes_once_the_stream_has_passed),
    both(a_deleter_runs_in_the_devices_context),
    sim(a_failed_call_leaves_the_tensor_undeleted),
];

fn import(rig: &Rig, tensor: Tensor) -> Result<Imported<u32>, Failed<Tensor>> {
    // SAFETY: an offer that passes the checks owns its memory, and no case writes it.
    unsafe { dlpack::import(rig.device(), tensor) }
}

fn import_mut(rig: &Rig, tensor: Tensor) -> Result<Imported<u32, Exclusive>, Failed<Tensor>> {
    // SAFETY: an offer that passes the checks owns its memory alone.
    unsafe { dlpack::import_mut(rig.device(), tensor) }
}

/// `LEN` values from `cudaHostAlloc`, of which the library keeps no record.
struct HostAlloc(Device, usize);

impl HostAlloc {
    fn new(gpu: &Device) -> cuda_pinned::Result<Self> {
        // SAFETY: `BYTES` are allocated, and written before they are read.
        unsafe {
            let start = raw::alloc(gpu, BYTES, AllocFlags::PORTABLE)?.cast::<u32>();
            start.copy_from(values().as_ptr(), LEN);
            Ok(Self(gpu.clone(), start.expose_provenance()))
        }
    }
}

impl AsMut<[u32]> for HostAlloc {
    fn as_mut(&mut self) -> &mut [u32] {
        // SAFETY: `new` allocated and wrote them.
        unsafe { std::slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.1), LEN) }
    }
}

impl Drop for HostAlloc {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it, and its tensor is deleted.
        unsafe { raw::free(&self.0, ptr::with_exposed_provenance_mut(self.1)) }.unwrap();
    }
}

fn a_cpu_tensor_is_registered_until_it_is_deleted(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    for abi in ABIS {
        let mut offer = Offer::of(values());
        offer.shape(&[10, 100]);
        offer.strides(&[100, 1]);
        let data = offer.tensor.data;
        let (tensor, deleted) = offer.make(abi);
        let imported = import_mut(rig, tensor)?;
        assert_eq!(
            (imported.as_ptr().addr(), imported.shape()),
            (data.addr(), &[10, 100][..])
        );
        assert!(is_pinned(rig, data)?);
        let mut imported = stream.upload(imported, &dev)?.wait()?;
        imported.fill(0);
        let imported = stream.download(&dev, imported)?.wait()?;
        assert_eq!(imported[..], values());
        let tensor = imported.into_tensor()?;
        assert_eq!((is_pinned(rig, data)?, deleted.times()), (false, 0));
        drop(import(rig, tensor)?);
        assert_eq!((is_pinned(rig, data)?, deleted.times()), (false, 1));
    }
    Ok(())
}

fn another_librarys_pinned_tensor_is_used_as_it_is(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    for device_type in [CPU, CUDA_HOST] {
        let mut offer = Offer::of(HostAlloc::new(rig.device())?);
        offer.tensor.device_type = device_type;
        let data = offer.tensor.data;
        let (tensor, deleted) = offer.make(Abi::Versioned);
        let imported = stream.upload(import_mut(rig, tensor)?, &dev)?.wait()?;
        assert_eq!(read(&stream, &dev)?, values());
        let tensor = imported.into_tensor()?;
        assert!(is_pinned(rig, data)?);
        drop(import(rig, tensor)?);
        assert_eq!(deleted.times(), 1);
    }
    Ok(())
}

fn a_tensor_that_runs_out_of_its_pin_is_refused(rig: &Rig) -> Outcome {
    for (device_type, kind) in [(CPU, ErrorKind::Cuda), (CUDA_HOST, ErrorKind::NotPinned)] {
        let mut offer = Offer::of(values());
        offer.tensor.device_type = device_type;
        let (gpu, data) = (rig.device(), offer.tensor.data);
        // SAFETY: the tensor keeps the memory until it is unregistered below.
        unsafe { raw::register(gpu, data, BYTES / 2, RegisterFlags::PORTABLE) }?;
        let tensor = refused(import_mut(rig, offer.make(Abi::Legacy).0), kind);
        // SAFETY: no work uses it.
        unsafe { raw::unregister(gpu, data) }?;
        drop(tensor);
    }
    Ok(())
}

type Change = fn(&mut Offer);

fn a_bad_tensor_is_refused_and_deleted_once(rig: &Rig) -> Outcome {
    use ErrorKind::*;
    let spoilers: &[(Change, ErrorKind)] = &[
        (|o| o.major = 0, Unsupported),
        (|o| o.major = 2, Unsupported),
        (|o| o.tensor.device_type = 2, WrongDevice),
        (|o| o.tensor.device_type = -1, WrongDevice),
        (|o| o.tensor.device_type = CUDA_HOST, NotPinned),
        (|o| o.tensor.code = 0, TypeMismatch),
        (|o| o.tensor.code = 200, TypeMismatch),
        (|o| o.tensor.bits = 64, TypeMismatch),
        (|o| o.tensor.lanes = 2, TypeMismatch),
        (|o| o.tensor.ndim = -1, InvalidArgument),
        (|o| o.tensor.ndim = i32::MAX, TooLarge),
        (|o| o.tensor.shape = ptr::null(), InvalidArgument),
        (|o| o.tensor.data = ptr::null_mut(), InvalidArgument),
        (|o| o.shape(&[-2, -2]), InvalidArgument),
        (|o| o.shape(&[0, -1]), InvalidArgument),
        (|o| o.shape(&[1 << 32, 1 << 32]), TooLarge),
        (|o| o.shape(&[1 << 61]), TooLarge),
        (|o| o.shape(&[0, i64::MAX, i64::MAX]), TooLarge),
        (|o| o.strides(&[2]), NotContiguous),
        (|o| o.strides(&[0]), NotContiguous),
        (|o| o.strides(&[-1]), NotContiguous),
        (|o| o.tensor.byte_offset = 2, Misaligned),
        (|o| o.tensor.byte_offset = u64::MAX - 3, TooLarge),
        (
            |o| o.tensor.data = ptr::without_provenance_mut(usize::MAX - 7),
            TooLarge,
        ),
    ];
    for &(spoil, kind) in spoilers {
        // A legacy tensor has no version.
        for abi in ABIS
            .into_iter()
            .filter(|&abi| kind != Unsupported || abi != Abi::Legacy)
        {
            let mut offer = Offer::of(values());
            spoil(&mut offer);
            let (tensor, deleted) = offer.make(abi);
            let failed = import_mut(rig, refused(import(rig, tensor), kind)).unwrap_err();
            assert_eq!(deleted.times(), 0);
            assert_eq!(cuda_pinned::Error::from(failed).kind(), kind);
            assert_eq!(deleted.times(), 1);
        }
    }
    Ok(())
}

fn offsets_scalars_empty_tensors_and_idle_strides_are_accepted(rig: &Rig) -> Outcome {
    let accepted: [(&[i64], &[i64], usize, usize); 3] = [
        (&[], &[], 7, 1),
        (&[1, 5, 1, 2], &[-9, 2, 0, 1], 3, 10),
        (&[4, 0], &[7, 7], 0, 0),
    ];
    for (shape, strides, first, len) in accepted {
        let mut offer = Offer::of(values());
        offer.shape(shape);
        offer.strides(strides);
        offer.tensor.byte_offset = 4 * first as u64;
        if shape.is_empty() {
            offer.tensor.shape = ptr::null();
        } else if len == 0 {
            (offer.tensor.data, offer.tensor.device_type) = (ptr::null_mut(), CUDA_HOST);
        }
        let imported = import(rig, offer.make(Abi::Versioned).0)?;
        assert!(
            imported
                .shape()
                .iter()
                .map(|&n| n as i64)
                .eq(shape.iter().copied())
        );
        assert_eq!(imported[..], values()[first..first + len]);
    }
    Ok(())
}

fn read_only_tensors_are_only_read(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    let mut flagged = Offer::of(values());
    flagged.flags = 1;
    let flags = RegisterFlags::PORTABLE | RegisterFlags::READ_ONLY;
    for offer in [flagged, Offer::of(register_with(gpu, values(), flags)?)] {
        let tensor = refused(
            import_mut(rig, offer.make(Abi::Versioned).0),
            ErrorKind::ReadOnly,
        );
        let dev = DeviceBuf::zeroed(gpu, LEN)?;
        stream.upload(import(rig, tensor)?, &dev)?.wait()?;
        assert_eq!(read(&stream, &dev)?, values());
    }
    Ok(())
}

fn a_second_import_does_not_lean_on_the_first(rig: &Rig) -> Outcome {
    let (first, mut second) = (Offer::of(values()), Offer::of(values()));
    second.tensor.data = first.tensor.data;
    let _first = import(rig, first.make(Abi::Versioned).0)?;
    let failed = import(rig, second.make(Abi::Versioned).0).unwrap_err();
    assert_eq!(
        failed.error().cuda(),
        Some(CudaError::HostMemoryAlreadyRegistered)
    );
    Ok(())
}

fn imports_work_in_scopes_the_stager_and_loans(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let source = import(rig, Offer::of(host).make(Abi::Legacy).0)?;
    let mut target = import_mut(rig, Offer::of(vec![0; LEN]).make(Abi::Legacy).0)?;
    stream.scope(|s| {
        s.upload(&source, &dev)?;
        s.download(&dev, &mut target)
    })?;
    assert_eq!(target[..], values());

    target.fill(0);
    let stager = Stager::new(rig.device())?;
    stager.upload(&stream, &source, &dev)?;
    stager.download(&stream, &dev, &mut target)?;
    assert_eq!(target[..], values());

    let (lent, loans) = stream.lend((source, target), |loans| loans)?;
    assert_eq!(
        (loans.0.writable, loans.1.writable, loans.1.bytes),
        (false, true, BYTES)
    );
    let shared = Arc::new(lent.wait()?.1);
    let (lent, loan) = stream.lend(shared.clone(), |loan| loan)?;
    assert!(!loan.writable);
    stream.upload(shared, &dev)?.wait()?;
    lent.wait()?;
    Ok(())
}

fn a_dropped_transfer_deletes_once_the_stream_has_passed(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let (tensor, deleted) = Offer::of(values()).make(Abi::Versioned);
    let imported = import(rig, tensor)?;
    rig.device().reclaim();
    let hold = rig.hold(&stream)?;
    drop(stream.upload(imported, &dev)?);
    assert_eq!(deleted.times(), 0);
    hold.release();
    eventually(|| deleted.times() == 1);
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn a_failed_call_leaves_the_tensor_undeleted(rig: &Rig) -> Outcome {
    let (mut tensor, deleted) = Offer::of(values()).make(Abi::Versioned);
    for call in ["cudaPointerGetAttributes", "cudaHostRegister"] {
        sim(rig).inject(Failure::of(call).error(CudaError::InvalidValue));
        tensor = refused(import_mut(rig, tensor), ErrorKind::Cuda);
    }
    let imported = import_mut(rig, tensor)?;
    sim(rig).inject(Failure::of("cudaHostUnregister").error(CudaError::InvalidValue));
    let imported = refused(imported.into_tensor(), ErrorKind::Cuda);
    assert_eq!((deleted.times(), imported.shape()), (0, &[LEN][..]));
    drop(imported);
    assert_eq!(deleted.times(), 1);
    Ok(())
}

fn a_deleter_runs_in_the_devices_context(rig: &Rig) -> Outcome {
    struct Watched<W>(HostAlloc, W);

    impl<W> AsMut<[u32]> for Watched<W> {
        fn as_mut(&mut self) -> &mut [u32] {
            self.0.as_mut()
        }
    }

    // Pinned already, so that the import has no registration of its own.
    let (owner, check) = witness(rig);
    let (tensor, _) = Offer::of(Watched(HostAlloc::new(rig.device())?, owner)).make(Abi::Versioned);
    drop(import(rig, tensor)?);
    check()
}
