//! `cudaMemcpy` and its kin, between ordinary memory and a GPU.

use std::ptr::with_exposed_provenance_mut as pointer;
use std::slice;

use cuda_pinned::{DeviceView, MemoryKind, Stream, query};

use crate::gpu::{Gpu, contain};
use crate::real::Call;
use crate::report::{Fate, count};
use crate::settings;

/// Below this the stager gains too little to pay for finding out whether it may.
const LEAST: usize = 1 << 20;

/// Values of `cudaMemcpyKind`.
const UP: u32 = 1;
const DOWN: u32 = 2;
const EITHER: u32 = 4;

#[derive(Clone, Copy)]
pub struct Form {
    /// It has a stream, and an upload need not have arrived when it returns.
    pub is_async: bool,
    /// The null stream is the calling thread's own.
    pub is_per_thread: bool,
}

#[inline]
pub fn copy(mut call: Call, form: Form) -> i32 {
    let [to, from, bytes, kind, _] = call.arguments;
    let mut done = 0;
    let result = match kind as u32 {
        _ if settings::get().is_off => Err(Fate::Off),
        _ if bytes < LEAST => Err(Fate::Small),
        UP | DOWN | EITHER => contain(|| stage(call, form, &mut done)),
        _ => Err(Fate::OtherMemory),
    };
    count(result.unwrap_or_else(|fate| fate), bytes);
    if result.is_ok() {
        return 0;
    }
    // libcudart does the rest, or says why it cannot. A failed job has nothing left in flight.
    let done = done.min(bytes.saturating_sub(1));
    call.arguments[..3].copy_from_slice(&[to + done, from + done, bytes - done]);
    call.pass_on()
}

/// On a failure, `done` is the leading bytes that have arrived.
fn stage(call: Call, form: Form, done: &mut usize) -> Result<Fate, Fate> {
    let [to, from, bytes, kind, handle] = call.arguments;
    let (gpu, kind) = (Gpu::current()?, kind as u32);
    let kind_at = |address| query(&gpu.device, pointer::<u8>(address)).map(|info| info.kind);
    let is_up = kind == UP || (kind == EITHER && kind_at(to)? == MemoryKind::Device);
    let (host, address) = if is_up { (from, to) } else { (to, from) };
    let is_range = host != 0 && isize::try_from(host.saturating_add(bytes)).is_ok();
    match kind_at(host)? {
        MemoryKind::Pinned => return Err(Fate::Pinned),
        MemoryKind::Pageable
            if is_range
                && kind_at(address)? == MemoryKind::Device
                && gpu.is_one_allocation(address, bytes) => {}
        _ => return Err(Fate::OtherMemory),
    }
    // SAFETY: the program keeps its device memory until the copy has ended, as libcudart asks.
    let view = unsafe { DeviceView::<u8>::from_raw(&gpu.device, address as u64, bytes, ()) };
    let view = view.map_err(|_| Fate::OtherMemory)?;
    let stream = match if form.is_async { handle } else { 0 } {
        0 if form.is_per_thread => Stream::per_thread(&gpu.device),
        0 | 1 => Stream::legacy(&gpu.device),
        2 => Stream::per_thread(&gpu.device),
        // SAFETY: the stream is live during the call, and the library's work needs it no longer.
        _ => unsafe { Stream::from_raw(&gpu.device, pointer(handle), ()) }?,
    };
    // Earlier work, such as a host function, may still be writing the source or reading the
    // destination. libcudart waits for it too.
    stream.record()?.wait()?;

    let stager = gpu.stager()?;
    // SAFETY: the program leaves its range to the call, as libcudart asks.
    let moved = unsafe {
        if is_up {
            stager.upload(&stream, slice::from_raw_parts(pointer(host), bytes), view)
        } else if is_resident(host + bytes / 2) {
            stager.download(
                &stream,
                view,
                slice::from_raw_parts_mut(pointer(host), bytes),
            )
        } else {
            let fresh = slice::from_raw_parts_mut(pointer(host), bytes);
            stager.downloads(&stream).uninit(view, fresh).run()
        }
    };
    moved.inspect_err(|error| *done = error.transferred().unwrap_or(0) as usize)?;
    *done = bytes;
    if is_up && !form.is_async {
        stream.synchronize()?;
    }
    Ok(if is_up {
        Fate::Uploaded
    } else {
        Fate::Downloaded
    })
}

/// Memory that was just allocated has no pages yet, and gains most from huge ones.
fn is_resident(address: usize) -> bool {
    // A multiple of every page size.
    let (page, mut state) = (address & !0xffff, 0);
    // SAFETY: it writes one byte for the one page.
    unsafe { libc::mincore(pointer(page), 1, &mut state) != 0 || state & 1 == 1 }
}
