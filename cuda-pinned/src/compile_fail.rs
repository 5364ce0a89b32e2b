//! What must not compile, each beside a twin that does.

/// Each text is the body of a function that has a device, a stream and two buffers.
macro_rules! twins {
    ($($name:ident: $error:literal, $wrong:literal, $right:literal;)*) => {$(
        #[doc = concat!("```compile_fail,", $error, "\n", program!($wrong), "```")]
        #[doc = concat!("```no_run\n", program!($right), "```")]
        mod $name {}
    )*};
}

macro_rules! program {
    ($code:literal) => {
        concat!(
            "use cuda_pinned::*;\nuse std::sync::Arc;\n",
            "fn case(gpu: &Device, stream: &Stream, dev: &DeviceBuf<u8>, mut host: PinnedBuf<u8>)",
            " -> Result<()> {\n",
            $code,
            "\nOk(())\n}\n",
        )
    };
}

twins! {
    writing_a_buffer_in_flight: "E0382",
        "let upload = stream.upload(host, dev)?; host[0] = 1;",
        "host = stream.upload(host, dev)?.wait()?; host[0] = 1;";
    writing_the_source_of_an_upload: "E0596",
        "stream.upload(host, dev)?.source().fill(1);",
        "stream.upload(host, dev)?.source().first();";
    reading_the_destination_of_a_download: "E0599",
        "stream.download(dev, host)?.source();",
        "stream.upload(host, dev)?.source();";
    reading_lent_memory: "E0599",
        "stream.lend(host, drop)?.0.source();",
        "stream.lend(host, drop)?.0.wait()?;";
    an_owned_transfer_of_a_borrow: "E0277",
        "stream.upload(&host, dev)?;",
        "stream.upload(host, dev)?;";
    an_owned_loan_of_a_borrow: "E0597",
        "stream.lend(&mut host[..], drop)?;",
        "stream.scope(|s| s.lend(&mut host[..], drop))?;";
    a_download_into_a_shared_buffer: "E0277",
        "stream.download(dev, Arc::new(host))?;",
        "stream.upload(Arc::new(host), dev)?;";
    a_download_into_a_shared_owner: "E0271",
        "stream.download(dev, register(gpu, Arc::<[u8]>::from([1]))?)?;",
        "stream.download(dev, register(gpu, Box::<[u8]>::from([1]))?)?;";
    writing_a_shared_owner: "E0594",
        "let mut pinned = register(gpu, Arc::<[u8]>::from([1]))?; pinned[0] = 2;",
        "let mut pinned = register(gpu, Box::<[u8]>::from([1]))?; pinned[0] = 2;";
    parking_a_buffer_that_is_in_use: "E0277",
        "fn f(b: &mut impl HostSource<u8>) { b.park(Default::default()) }",
        "fn f(b: &mut impl HostSource<u8>) {}";
    growing_a_registered_vector: "E0599",
        "register(gpu, vec![1])?.push(2);",
        "register(gpu, vec![1])?.unregister()?.push(2);";
    registering_a_borrow_for_good: "E0277",
        "register(gpu, &mut [1][..])?;",
        "with_registered_mut(gpu, &mut [1][..], RegisterFlags::default(), |_| ())?;";
    elements_with_a_destructor: "E0277",
        "PinnedBuf::from_fn(gpu, 1, |_| String::new())?;",
        "PinnedBuf::from_fn(gpu, 1, |_| char::MAX)?;";
    zeroes_that_are_no_value: "E0277",
        "alloc::<std::num::NonZeroU8>(gpu, 1)?;",
        "alloc::<Option<std::num::NonZeroU8>>(gpu, 1)?;";
    device_bytes_that_may_be_no_value: "E0277",
        "stream.download(&DeviceBuf::zeroed(gpu, 1)?, alloc::<bool>(gpu, 1)?)?;",
        "stream.upload(alloc::<bool>(gpu, 1)?, &DeviceBuf::zeroed(gpu, 1)?)?;";
    padding_as_bytes: "E0599",
        "DeviceBuf::<(u8, u32)>::zeroed(gpu, 1)?.as_bytes();",
        "DeviceBuf::<[u32; 2]>::zeroed(gpu, 1)?.as_bytes();";
    elements_of_two_types: "E0277",
        "stream.upload(host, dev.cast::<i8>()?)?;",
        "stream.upload(host, dev.cast::<u8>()?)?;";
    reading_a_destination_in_its_scope: "E0502",
        "stream.scope(|s| { s.download(dev, &mut host)?; Ok(host[0]) })?;",
        "stream.scope(|s| { s.upload(&host, dev)?; Ok(host[0]) })?;";
    freeing_a_source_in_its_scope: "E0597",
        "stream.scope(|s| { s.upload(&host, dev)?; Ok(host.free()?) })?;",
        "stream.scope(|s| s.upload(&host, dev))?; host.free()?;";
    a_local_that_ends_before_its_scope: "E0597",
        "stream.scope(|s| { let local = [host[0]]; s.upload(&local, dev) })?;",
        "let local = [host[0]]; stream.scope(|s| s.upload(&local, dev))?;";
    a_scope_that_escapes: "E0521",
        "let mut kept = None; stream.scope(|s| Ok(kept = Some(s)))?;",
        "let mut kept = None; stream.scope(|s| Ok(kept = Some(())))?;";
    a_scope_that_outlasts_a_borrowed_pin: "E0521",
        "let flags = RegisterFlags::default();
        stream.scope(|s| with_registered_mut(gpu, &mut host, flags, |pin| s.download(dev, pin))?)?;",
        "let flags = RegisterFlags::default();
        with_registered_mut(gpu, &mut host, flags, |pin| stream.scope(|s| s.download(dev, pin)))??;";
    sending_elements_that_must_stay: "E0277",
        "let pinned = PinnedBuf::from_fn(gpu, 1, |_| host.as_ptr())?;
        std::thread::spawn(move || drop(pinned));",
        "let pinned = PinnedBuf::from_fn(gpu, 1, |_| host.len())?;
        let upload = stream.upload(pinned, &DeviceBuf::zeroed(gpu, 1)?)?;
        std::thread::spawn(move || drop(upload));";
    declaring_ones_own_type_downloadable: "E0277",
        "#[derive(Clone, Copy)] struct Own(bool); impl DeviceSource<Own> for DeviceView<Own> {}",
        "#[derive(Clone, Copy)] struct Own(bool);
        fn take(_: impl DeviceSource<Own>) {}
        take(unsafe { DeviceBuf::zeroed(gpu, 1)?.assume_valid() });";
    declaring_a_source_writable: "E0277",
        "struct Own; impl DeviceDestination<Own> for AssumeValid<Own> {}",
        "struct Own; fn take(view: DeviceView<Own>) -> impl DeviceDestination<Own> { view }";
    a_reference_into_a_view: "E0608",
        "let view = HostView::from(host); let _ = &view[..];",
        "let view = HostView::from(host); let _ = &view.to_vec()[..];";
    a_view_of_elements_that_a_race_could_spoil: "E0277",
        "let _: HostView<bool> = alloc::<bool>(gpu, 1)?.into();",
        "let _: HostView<u8> = alloc::<u8>(gpu, 1)?.into();";
    a_view_of_a_shared_owner: "E0271",
        "HostView::from(register(gpu, Arc::<[u8]>::from([1]))?);",
        "HostView::from(register(gpu, Box::<[u8]>::from([1]))?);";
    an_image_in_a_view: "E0277",
        "image::Image::new(HostView::from(host), image::Layout::<u8>::packed(1, 1)?);",
        "image::Image::new(host, image::Layout::<u8>::packed(1, 1)?);";
    declaring_a_shared_buffer_a_destination: "E0277",
        "#[derive(Clone, Copy)] struct Own; impl HostDestination<Own> for Arc<PinnedBuf<Own>> {}",
        "#[derive(Clone, Copy)] struct Own;
        fn take(buffer: Arc<PinnedBuf<Own>>) -> impl HostSource<Own> { buffer }";
}

/// The README's example must compile.
#[doc = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", env!("CARGO_PKG_README")))]
struct Readme;
