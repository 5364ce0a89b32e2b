//! The CUDA runtime with nothing around it, for baselines.
//!
//! A call whose signature is the same in CUDA 12 and 13 takes one line in `calls!`. For any other,
//! use `cuda_pinned_sys::with_api!` on [`Bare::library`], outside the timing.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use anyhow::{Context, Result};
use cuda_pinned::{CudaError, Stream};
use cuda_pinned_sys::Library;

/// A `cudaError_t`.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
#[must_use]
pub struct Status(pub u32);

impl Status {
    #[inline]
    pub fn check(self, call: &'static str) -> Result<()> {
        match CudaError::from_code(self.0) {
            None => Ok(()),
            Some(code) => Err(code).with_context(|| format!("the baseline's {call} failed")),
        }
    }
}

/// A `cudaMemcpyKind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Direction {
    Up = 1,
    Down = 2,
}

type Pointer = *mut c_void;

macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        /// Functions of the libcudart that the library uses, looked up once.
        #[derive(Debug)]
        #[allow(non_snake_case)]
        pub struct Bare {
            pub library: Library,
            $($name: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        #[allow(non_snake_case)]
        impl Bare {
            fn look_up(library: Library) -> Result<Self> {
                // SAFETY: each signature is that of the header, in CUDA 12 and in 13.
                unsafe { Ok(Self { library, $($name: library.function(stringify!($name))?,)* }) }
            }

            $(
                /// # Safety
                /// As for the C function.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    // SAFETY: the caller's promise.
                    unsafe { (self.$name)($($argument),*) }.check(stringify!($name))
                }
            )*
        }
    };
}

calls! {
    cudaSetDevice(device: c_int);
    cudaHostAlloc(out: *mut Pointer, bytes: usize, flags: c_uint);
    cudaFreeHost(pointer: Pointer);
    cudaMemcpyAsync(to: Pointer, from: *const c_void, bytes: usize, kind: Direction, stream: Pointer);
    cudaStreamSynchronize(stream: Pointer);
    cudaEventCreateWithFlags(out: *mut Pointer, flags: c_uint);
    cudaEventRecord(event: Pointer, stream: Pointer);
    cudaEventSynchronize(event: Pointer);
    cudaEventDestroy(event: Pointer);
    cudaMemPoolCreate(out: *mut Pointer, properties: *const c_void);
    cudaMemPoolSetAttribute(pool: Pointer, attribute: c_int, value: Pointer);
    cudaMemPoolDestroy(pool: Pointer);
    cudaMallocFromPoolAsync(out: *mut Pointer, bytes: usize, pool: Pointer, stream: Pointer);
    cudaFreeAsync(pointer: Pointer, stream: Pointer);
}

impl Bare {
    pub(super) fn load() -> Result<Self> {
        let bare = Self::look_up(Library::load()?)?;
        // SAFETY: it takes no pointer. It binds the context now, and not in a timed call.
        unsafe { bare.cudaSetDevice(0) }?;
        Ok(bare)
    }

    /// `cudaHostAlloc` with no flags.
    pub fn host_alloc(&self, bytes: usize) -> Result<BareBuffer<'_>> {
        anyhow::ensure!(bytes > 0, "a baseline's buffer cannot be empty");
        let mut start = ptr::null_mut();
        // SAFETY: the call writes only its output.
        unsafe { self.cudaHostAlloc(&mut start, bytes, 0) }?;
        Ok(BareBuffer {
            bare: self,
            start,
            bytes,
        })
    }

    /// `cudaMemcpyAsync` to the device.
    ///
    /// # Safety
    /// `to` is device memory of `from`'s size. Both stay alive, and `from` unwritten, until the
    /// stream has passed.
    #[inline]
    pub unsafe fn upload(&self, stream: &Stream, from: &[u8], to: u64) -> Result<()> {
        let (bytes, from) = (from.len(), from.as_ptr().cast());
        // SAFETY: the caller's promise.
        unsafe { self.cudaMemcpyAsync(to as Pointer, from, bytes, Direction::Up, stream.as_raw()) }
    }

    /// `cudaMemcpyAsync` from the device.
    ///
    /// # Safety
    /// `from` is device memory of `to`'s size. Both stay alive, and `to` unused, until the stream
    /// has passed.
    #[inline]
    pub unsafe fn download(&self, stream: &Stream, from: u64, to: &mut [u8]) -> Result<()> {
        let (bytes, to, from) = (to.len(), to.as_mut_ptr().cast(), from as Pointer);
        // SAFETY: the caller's promise.
        unsafe { self.cudaMemcpyAsync(to, from, bytes, Direction::Down, stream.as_raw()) }
    }

    /// `cudaStreamSynchronize`.
    #[inline]
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the stream is live, and real since there is no `Bare` on the simulator.
        unsafe { self.cudaStreamSynchronize(stream.as_raw()) }
    }

    /// An event with no timing, which is the fastest kind.
    pub fn event(&self) -> Result<BareEvent<'_>> {
        let mut raw = ptr::null_mut();
        let flags = cuda_pinned_sys::cudaEventDisableTiming;
        // SAFETY: the call writes only its output.
        unsafe { self.cudaEventCreateWithFlags(&mut raw, flags) }?;
        Ok(BareEvent { bare: self, raw })
    }
}

/// Memory from `cudaHostAlloc`.
#[derive(Debug)]
pub struct BareBuffer<'a> {
    bare: &'a Bare,
    start: Pointer,
    bytes: usize,
}

impl Deref for BareBuffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block is ours, and the system has given its pages a value.
        unsafe { slice::from_raw_parts(self.start.cast(), self.bytes) }
    }
}

impl DerefMut for BareBuffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.cast(), self.bytes) }
    }
}

impl Drop for BareBuffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the block is from `cudaHostAlloc`, and is freed once.
        _ = unsafe { self.bare.cudaFreeHost(self.start) };
    }
}

#[derive(Debug)]
pub struct BareEvent<'a> {
    bare: &'a Bare,
    raw: Pointer,
}

impl BareEvent<'_> {
    #[inline]
    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both handles are live.
        unsafe { self.bare.cudaEventRecord(self.raw, stream.as_raw()) }
    }

    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        unsafe { self.bare.cudaEventSynchronize(self.raw) }
    }
}

impl Drop for BareEvent<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is live, and is destroyed once.
        _ = unsafe { self.bare.cudaEventDestroy(self.raw) };
    }
}
