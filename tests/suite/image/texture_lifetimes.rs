//! What a texture refuses, and how long it and its memory live.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use cuda_pinned::image::{Image, Layout, Limits, ReadMode, Sampling, Texture};
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{AllocFlags, AllocOptions, Device, ErrorKind, Stream, register, with_registered};
use cuda_pinned_rig::Rig;
use cuda_pinned_rig::textures::{Source, Warp};

use crate::fixture::{kind, refused};
use crate::harness::Outcome;

cases![
    both(an_image_that_breaks_a_limit_is_refused_and_comes_back),
    sim(a_linear_texture_that_is_too_long_is_refused),
    sim(another_device_needs_portable_memory_and_its_own_texture)
        .machine(|| Sim::builder().devices(2)),
    both(a_texture_rests_on_its_own_pin_alone),
    both(a_dropped_loan_keeps_the_texture_for_its_kernel),
    sim(a_panicking_borrower_parks_the_texture),
    sim(a_forgotten_loan_leaks_the_texture_whole).leaks(),
    sim(a_failure_of_any_call_loses_neither_image_nor_object),
    sim(a_half_destroyed_texture_is_not_lent),
    sim(memory_under_an_object_that_cannot_be_destroyed_is_leaked).leaks(),
];

type Rgba = Layout<[u8; 4]>;

fn sampling() -> Sampling {
    Sampling::new().read(ReadMode::NormalizedFloat)
}

fn texture(gpu: &Device) -> cuda_pinned::Result<Texture<Rgba>> {
    let mut image = Image::alloc(gpu, Layout::aligned(gpu, 8, 8)?)?;
    image.row_mut(0)[0] = [1, 2, 3, 4];
    Ok(Texture::new(gpu, image, sampling())?)
}

fn two_planes(gpu: &Device) -> cuda_pinned::Result<Image<(Rgba, Rgba)>> {
    let first = Layout::aligned(gpu, 8, 8)?;
    Image::alloc(gpu, (first, first.after(gpu, first)?))
}

fn an_image_that_breaks_a_limit_is_refused_and_comes_back(rig: &Rig) -> Outcome {
    let (gpu, limits) = (rig.device(), Limits::of(rig.device()));
    let (pitch, good) = (limits.pitch_alignment, Layout::<u8>::aligned(gpu, 5, 4)?);
    for (layout, kind) in [
        (Layout::new(5, 4, pitch + 1)?, ErrorKind::Misaligned),
        (good.at(limits.base_alignment / 2)?, ErrorKind::Misaligned),
        (
            Layout::aligned(gpu, limits.max_width + 1, 1)?,
            ErrorKind::TooLarge,
        ),
        (
            Layout::aligned(gpu, 1, limits.max_height + 1)?,
            ErrorKind::TooLarge,
        ),
        (
            Layout::new(1, 1, limits.max_pitch + pitch)?,
            ErrorKind::TooLarge,
        ),
        (good.crop(..0, ..)?, ErrorKind::InvalidArgument),
    ] {
        let failed = Texture::new(gpu, Image::alloc(gpu, layout)?, Sampling::new()).unwrap_err();
        assert_eq!(failed.error().kind(), kind, "{failed}");
        assert_eq!(failed.into_inner().ok_or("lost")?.layout(), layout);
    }
    let padded = Texture::linear(gpu, Image::alloc(gpu, good)?, ReadMode::Element).unwrap_err();
    assert_eq!(padded.error().kind(), ErrorKind::InvalidArgument);
    Ok(())
}

fn a_linear_texture_that_is_too_long_is_refused(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let untouched = cuda_pinned::register(gpu, vec![0u8; Limits::of(gpu).max_linear_len + 1])?;
    let failed = Texture::linear(gpu, Image::from_row(untouched)?, ReadMode::Element).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::TooLarge);
    Ok(())
}

fn another_device_needs_portable_memory_and_its_own_texture(rig: &Rig) -> Outcome {
    let (gpu, other) = (
        rig.device(),
        rig.as_sim().ok_or("not a simulator")?.device(1)?,
    );
    let options = AllocOptions::new().flags(AllocFlags::empty());
    let image = Image::alloc_with(gpu, Rgba::aligned(gpu, 8, 8)?, options)?;
    let failed = Texture::new(&other, image, sampling()).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::NotPinned);

    let stream = Stream::new(&other)?;
    let failed = stream.lend(texture(gpu)?, |_| ()).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::WrongDevice);
    let image = failed.into_inner().ok_or("lost")?.into_image()?;
    stream
        .lend(Texture::new(&other, image, sampling())?, |_| ())?
        .0
        .wait()?;
    Ok(())
}

fn a_dropped_loan_keeps_the_texture_for_its_kernel(rig: &Rig) -> Outcome {
    let (gpu, samplers) = (rig.device(), rig.samplers()?);
    let (stream, texture) = (Stream::new(gpu)?, Arc::new(texture(gpu)?));
    let (layout, alive) = (texture.layout(), Arc::downgrade(&texture));
    let out = cuda_pinned::DeviceBuf::<[u8; 4]>::zeroed(gpu, 1)?;
    let warp = Warp {
        origin: [0.5; 2],
        right: [1.0, 0.0],
        down: [0.0, 1.0],
    };
    let hold = rig.hold(&stream)?;
    let (kernel, launched) = stream.lend((texture, out.view()), |(texture, out)| {
        let source = Source {
            handle: texture.handle,
            layout,
            sampling: sampling(),
            linear: false,
        };
        // SAFETY: the texture was made so, and both are lent to this stream.
        unsafe { samplers.resample(&stream, source, warp, out, 1) }
    })?;
    launched?;
    drop(kernel);
    assert_eq!(alive.strong_count(), 1);
    hold.release();
    let mut got = [[0; 4]];
    stream.scope(|s| s.download(&out, &mut got))?;
    assert_eq!(got, [[1, 2, 3, 4]]);
    gpu.reclaim();
    assert_eq!(alive.strong_count(), 0);
    Ok(())
}

fn a_panicking_borrower_parks_the_texture(rig: &Rig) -> Outcome {
    let sim = rig.as_sim().ok_or("not a simulator")?;
    let (stream, texture) = (Stream::new(rig.device())?, texture(rig.device())?);
    let _hold = sim.hold(&stream)?;
    let lend = || drop(stream.lend::<_, ()>(texture, |_| resume_unwind(Box::new(()))));
    assert!(catch_unwind(AssertUnwindSafe(lend)).is_err());
    let report = sim.report();
    assert_eq!((report.textures, report.registrations), (1, 1));
    Ok(())
}

fn a_forgotten_loan_leaks_the_texture_whole(rig: &Rig) -> Outcome {
    let sim = rig.as_sim().ok_or("not a simulator")?;
    mem::forget(Stream::new(rig.device())?.lend(texture(rig.device())?, |_| ())?);
    sim.settle();
    let report = sim.report();
    assert_eq!((report.textures, report.registrations), (1, 1));
    assert_eq!(report.violations, []);
    Ok(())
}

fn a_failure_of_any_call_loses_neither_image_nor_object(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let mut image = two_planes(gpu)?;
    for n in 1.. {
        let injected = sim.inject(Failure::any().nth(n));
        let made = Texture::new(gpu, image, sampling());
        sim.clear_failures();
        assert_eq!(made.is_err(), injected.fired());
        let Err(failed) = made else { break };
        image = failed.into_inner().ok_or("lost")?;
        assert_eq!(sim.report().textures, 0);
    }
    assert!(
        sim.calls("cuTexObjectDestroy") > 2,
        "the second plane never failed"
    );
    Ok(())
}

fn a_half_destroyed_texture_is_not_lent(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let texture = Texture::new(gpu, two_planes(gpu)?, sampling())?;
    sim.inject(Failure::of("cuTexObjectDestroy").nth(2));
    let texture = texture
        .into_image()
        .unwrap_err()
        .into_inner()
        .ok_or("lost")?;
    let failed = Stream::new(gpu)?.lend(texture, |_| ()).unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::InvalidArgument);
    failed.into_inner().ok_or("lost")?.into_image()?;
    Ok(())
}

fn memory_under_an_object_that_cannot_be_destroyed_is_leaked(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let texture = texture(gpu)?;
    let bytes = texture.as_bytes().len();
    sim.inject(Failure::of("cuTexObjectDestroy"));
    drop(texture);
    assert_eq!(
        (gpu.leaked_bytes(), sim.report().pinned_bytes),
        (bytes, bytes)
    );
    Ok(())
}

fn a_texture_rests_on_its_own_pin_alone(rig: &Rig) -> Outcome {
    let (gpu, elsewhere) = (rig.device(), Sim::new().device(0)?);
    let (layout, pixels) = (Rgba::aligned(gpu, 8, 8)?, Arc::<[u8]>::from([3; 8192]));
    let image = Image::new_aligned(gpu, register(&elsewhere, pixels.clone())?, layout)?;
    let own = Arc::new(register(gpu, pixels)?);
    refused(Texture::new(gpu, image, sampling()), ErrorKind::NotPinned);
    Texture::new(gpu, Image::new_aligned(gpu, own, layout)?, sampling())?;

    let buffer = Arc::new(cuda_pinned::alloc::<u8>(&elsewhere, 8192)?);
    let image = Image::new_aligned(gpu, buffer.clone(), layout)?;
    let make = |_: &[u8]| kind(Texture::new(gpu, image, sampling()));
    let made = with_registered(gpu, &buffer, Default::default(), make)?;
    assert_eq!(made, ErrorKind::NotPinned);
    Ok(())
}
