//! Buffers that leave as tensors.

use std::sync::{Mutex, mpsc};
use std::thread;

use cuda_pinned::dlpack::{self, DataType, DeviceType, Element, Export};
use cuda_pinned::image::{Half, Image, Layout};
use cuda_pinned::sim::Failure;
use cuda_pinned::{ErrorKind, PinnedBuf, Pool, alloc, register};
use cuda_pinned_rig::Rig;

use super::producer::{ABIS, CPU, CUDA_HOST, Consumed};
use crate::fixture::{
    BYTES, Flag, LEN, OnDrop, Owner, eventually, is_pinned, refused, sim, values,
};
use crate::harness::Outcome;

cases![
    both(an_export_describes_the_same_memory),
    both(strides_offset_and_type_are_as_asked),
    both(scalars_and_empty_tensors_are_exported),
    both(an_image_keeps_its_pitch_and_offset),
    both(a_refused_image_comes_back),
    both(a_refused_export_hands_the_buffer_back),
    both(an_element_whose_name_has_another_size_is_refused),
    both(a_tensor_that_nobody_takes_is_released),
    both(an_export_comes_back_through_an_import),
    both(deleters_return_while_releasing_is_stuck),
    sim(without_a_thread_the_memory_waits_for_reclaim),
];

/// `N` unaligned bytes that call themselves a `u32`.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Word<const N: usize>([u8; N]);

// SAFETY: it is an array of bytes.
unsafe impl<const N: usize> bytemuck::Zeroable for Word<N> {}
// SAFETY: as above.
unsafe impl<const N: usize> bytemuck::Pod for Word<N> {}

impl<const N: usize> Element for Word<N> {
    const DATA_TYPE: DataType = u32::DATA_TYPE;
}

fn an_export_describes_the_same_memory(rig: &Rig) -> Outcome {
    for abi in ABIS {
        for (device_type, number) in [(DeviceType::Cpu, CPU), (DeviceType::CudaHost, CUDA_HOST)] {
            let host = alloc::<f64>(rig.device(), 24)?;
            let address = host.as_ptr().addr();
            let export = Export::new()
                .abi(abi)
                .device_type(device_type)
                .shape(&[2, 3, 4]);
            let taken = Consumed::new(export.buffer(rig.device(), host)?);
            let tensor = taken.tensor;
            assert_eq!((tensor.data.addr(), tensor.byte_offset), (address, 0));
            assert_eq!((tensor.device_type, tensor.device_id), (number, 0));
            assert_eq!((tensor.code, tensor.bits, tensor.lanes), (2, 64, 1));
            assert_eq!(taken.shape_and_strides(), [[2, 3, 4], [12, 4, 1]]);
            assert!(is_pinned(rig, tensor.data)?);
        }
    }
    Ok(())
}

fn strides_offset_and_type_are_as_asked(rig: &Rig) -> Outcome {
    let host = alloc::<[u8; 3]>(rig.device(), 10)?;
    let address = host.as_ptr().addr();
    // It ends on the buffer's last byte.
    let export = Export::new()
        .shape(&[2, 3, 1000])
        .strides(&[1, 5, 0])
        .byte_offset(6);
    let taken = Consumed::new(export.buffer_as(rig.device(), host, DataType::new(4, 16, 1))?);
    assert_eq!(taken.tensor.data.addr(), address + 6);
    assert_eq!((taken.tensor.code, taken.tensor.bits), (4, 16));
    assert_eq!(taken.shape_and_strides(), [[2, 3, 1000], [1, 5, 0]]);
    Ok(())
}

fn scalars_and_empty_tensors_are_exported(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let scalar = Consumed::new(Export::new().shape(&[]).buffer(gpu, alloc::<i8>(gpu, 1)?)?);
    assert_eq!(
        (scalar.tensor.ndim, scalar.tensor.data.is_null()),
        (0, false)
    );
    let nothing = PinnedBuf::<i8>::default();
    let nothing = refused(
        Export::new().shape(&[]).buffer(gpu, nothing),
        ErrorKind::OutOfBounds,
    );
    let empty = Consumed::new(Export::new().shape(&[5, 0]).buffer(gpu, nothing)?);
    assert_eq!(empty.shape_and_strides(), [[5, 0], [1, 1]]);
    assert!(empty.tensor.data.is_null());
    Ok(())
}

fn an_image_keeps_its_pitch_and_offset(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let colour = Image::alloc(gpu, Layout::<[f32; 3]>::new(5, 4, 64)?.at(128)?)?;
    let address = colour.row(0).as_ptr().addr();
    let taken = Consumed::new(Export::new().image(gpu, colour)?);
    assert_eq!((taken.tensor.data.addr(), taken.tensor.bits), (address, 32));
    assert_eq!(taken.shape_and_strides(), [[4, 5, 3], [16, 3, 1]]);

    // The last row has no padding.
    let grey = Image::new(
        register(gpu, vec![0u16; 13])?,
        Layout::<Half>::new(5, 2, 16)?,
    )?;
    let taken = Consumed::new(Export::new().image(gpu, grey)?);
    assert_eq!((taken.tensor.code, taken.tensor.bits), (2, 16));
    assert_eq!(taken.shape_and_strides(), [[2, 5], [8, 1]]);
    Ok(())
}

fn a_refused_image_comes_back(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let image = Image::alloc(gpu, Layout::<Word<4>>::new(2, 2, 9)?)?;
    let image = refused(Export::new().image(gpu, image), ErrorKind::Misaligned);
    refused(
        Export::new().shape(&[4]).image(gpu, image),
        ErrorKind::InvalidArgument,
    );
    Ok(())
}

fn a_refused_export_hands_the_buffer_back(rig: &Rig) -> Outcome {
    use ErrorKind::{InvalidArgument, Misaligned, OutOfBounds, TooLarge};
    let (gpu, shape) = (rig.device(), |shape: &[usize]| Export::new().shape(shape));
    let mut host = PinnedBuf::from_slice(gpu, &values())?;
    for (export, kind) in [
        (shape(&[LEN + 1]), OutOfBounds),
        (shape(&[LEN]).byte_offset(4), OutOfBounds),
        (shape(&[0]).byte_offset(usize::MAX), OutOfBounds),
        (shape(&[2]).strides(&[LEN]), OutOfBounds),
        (shape(&[2, 2]).strides(&[1]), InvalidArgument),
        (shape(&[1; 65]), TooLarge),
        (shape(&[usize::MAX / 2, 2]).strides(&[0, 0]), TooLarge),
        (shape(&[0, usize::MAX]), TooLarge),
        (shape(&[1]).strides(&[usize::MAX]), TooLarge),
        (shape(&[9]).strides(&[usize::MAX / 8]), TooLarge),
        (shape(&[1]).byte_offset(2), Misaligned),
        (Export::new().byte_offset(1), Misaligned),
    ] {
        host = refused(export.buffer(gpu, host), kind);
    }
    for (bits, lanes) in [(0, 1), (8, 0), (4, 1)] {
        let data_type = DataType::new(0, bits, lanes);
        host = refused(
            Export::new().buffer_as(gpu, host, data_type),
            InvalidArgument,
        );
    }
    assert_eq!(host[..], values());
    Ok(())
}

fn an_element_whose_name_has_another_size_is_refused(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let host = refused(
        Export::new().buffer(gpu, alloc::<Word<8>>(gpu, 4)?),
        ErrorKind::TypeMismatch,
    );
    let tensor = Export::new().buffer_as(gpu, host, u32::DATA_TYPE)?;
    // SAFETY: the tensor owns its memory.
    let imported = unsafe { dlpack::import::<Word<8>>(gpu, tensor) };
    drop(refused(imported, ErrorKind::TypeMismatch));
    Ok(())
}

fn a_tensor_that_nobody_takes_is_released(rig: &Rig) -> Outcome {
    for abi in ABIS {
        let gone = Flag::default();
        let host = register(rig.device(), Owner::new(gone.on_drop()))?;
        let tensor = Export::new().abi(abi).buffer(rig.device(), host)?;
        rig.device().reclaim();
        assert!(!gone.is_raised());
        drop(tensor);
        eventually(|| gone.is_raised());
    }
    Ok(())
}

fn an_export_comes_back_through_an_import(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let host = PinnedBuf::from_slice(gpu, &values())?;
    let address = host.as_ptr();
    let tensor = Export::new().shape(&[10, LEN / 10]).buffer(gpu, host)?;
    // SAFETY: the tensor owns its memory.
    let imported = unsafe { dlpack::import_mut::<u32>(gpu, tensor) }?;
    assert_eq!(
        (imported.as_ptr(), imported.shape()),
        (address, &[10, LEN / 10][..])
    );
    assert_eq!(imported[..], values());
    let again = Consumed::new(Export::new().buffer(gpu, imported)?);
    assert_eq!(again.tensor.data.addr(), address.addr());
    Ok(())
}

fn deleters_return_while_releasing_is_stuck(rig: &Rig) -> Outcome {
    let (gpu, stuck) = (rig.device(), Flag::default());
    let (open, closed) = (
        Pool::builder(gpu).limit(1 << 21).build()?,
        Pool::builder(gpu).limit(1 << 21).build()?,
    );
    let ((go_on, gate), entered) = (mpsc::channel::<()>(), stuck.clone());
    let gate = Mutex::new(gate);
    let blocker = Owner::new(OnDrop::new(move || {
        entered.raise();
        _ = gate.lock().unwrap().recv();
    }));
    let blocker = Export::new().buffer(gpu, register(gpu, blocker)?)?;
    let buffers = [
        alloc::<u8>(gpu, BYTES)?,
        closed.alloc(BYTES)?,
        open.alloc(1 << 21)?,
    ];
    let addresses = buffers.each_ref().map(|buffer| buffer.as_ptr());
    let taken = buffers.map(|buffer| Consumed::new(Export::new().buffer(gpu, buffer).unwrap()));
    drop((closed, blocker));
    eventually(|| stuck.is_raised());

    thread::spawn(move || drop(taken)).join().unwrap();
    assert!(is_pinned(rig, addresses[0])? && is_pinned(rig, addresses[1])?);
    assert_eq!(open.alloc::<u8>(1 << 21)?.as_ptr(), addresses[2]);
    drop(go_on);
    eventually(|| {
        addresses[..2]
            .iter()
            .all(|&address| !is_pinned(rig, address).unwrap())
    });
    Ok(())
}

fn without_a_thread_the_memory_waits_for_reclaim(rig: &Rig) -> Outcome {
    let gone = Flag::default();
    let host = register(rig.device(), Owner::new(gone.on_drop()))?;
    let tensor = Export::new().buffer(rig.device(), host)?;
    let (injected, calls) = (
        sim(rig).inject(Failure::of("pthread_create")),
        "cudaHostUnregister",
    );
    drop(tensor);
    assert!(injected.fired() && !gone.is_raised() && sim(rig).calls(calls) == 0);
    rig.device().reclaim();
    assert!(gone.is_raised());
    Ok(())
}
