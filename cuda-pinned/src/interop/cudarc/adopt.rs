//! Taking over the free of a cudarc slice.
//!
//! A slice frees itself on the stream that allocated it, which the background threads must leave
//! alone. So before they get one, its memory goes to an owner that frees elsewhere.

use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cudarc::driver::{CudaSlice, DevicePtr};

use super::handles::raw;
use super::wait::twin;
use crate::device::{Cuda, Device};
use crate::error::{Failed, Result, with_retries};
use crate::memory::{DeviceBuf, require_aligned};
use crate::os::background;
use crate::runtime::{RawStream, Runtime};
use crate::sync::unpoisoned;
use crate::transfer::{Lend, Stream, Submission};

impl<T: Copy> DeviceBuf<T> {
    /// Takes over the memory of a cudarc slice, as if [`zeroed_on`](Self::zeroed_on) had allocated
    /// it on `stream`. Later work on `stream` follows the slice's earlier uses. Unlike a borrowed
    /// slice, the result can be used in a graph capture.
    ///
    /// ```no_run
    /// use cuda_pinned::{DeviceBuf, Error, Stream};
    ///
    /// let theirs = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// let stream = Stream::from_cudarc(&theirs)?;
    /// let dev = DeviceBuf::from_cudarc(&stream, theirs.alloc_zeros::<u32>(64)?).map_err(Error::from)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice), [`Misaligned`](crate::ErrorKind::Misaligned)
    /// and [`Capturing`](crate::ErrorKind::Capturing). The slice comes back.
    pub fn from_cudarc(
        stream: &Stream,
        mut slice: CudaSlice<T>,
    ) -> Result<Self, Failed<CudaSlice<T>>> {
        let mut submission = Submission::new(stream);
        let followed = slice.loan(&mut submission).and_then(|loan| {
            require_aligned::<T>(loan.device_address as usize)?;
            Ok((loan, submission.record()?, stream.device().enter()?))
        });
        drop(submission);
        let (loan, ready, _entered) = match followed {
            Ok(followed) => followed,
            Err(error) => return Err(Failed::returning(error, slice)),
        };
        if loan.bytes == 0 {
            stream.device().drop_owner(slice);
            return Ok(Self::from_backing(stream.device(), (1, 0), loan.len, None));
        }
        let memory = (slice.leak() as usize, loan.bytes);
        // SAFETY: the allocation is ours alone now, and `ready` comes after all of its uses.
        Ok(unsafe { Self::in_order_of(stream, memory, loan.len, ready) })
    }
}

/// The stream on which a device's moved slices are freed. Like their twin, it stays for good.
#[derive(Default)]
struct FreeingStream(Mutex<Option<RawStream>>);

fn freeing_stream(cuda: &Cuda<'_>) -> Result<RawStream> {
    let known = cuda.device().extension::<FreeingStream>();
    let mut known = unpoisoned(known.0.lock());
    let create = || cuda.call("cudaStreamCreateWithFlags", |rt| rt.stream_create());
    let stream = known.map_or_else(create, Ok)?;
    Ok(*known.insert(stream))
}

/// Makes `slice` free itself on a stream of ours, at once when it is dropped. So it must be kept
/// until all of its uses have ended. It stays as it is if CUDA no longer works.
pub(super) fn move_to_our_stream<T>(slice: &mut CudaSlice<T>) -> Option<Device> {
    let device = Device::from_cudarc(slice.context()).ok()?;
    let cuda = with_retries(|| device.enter()).ok()?;
    let home = Arc::clone(slice.stream());
    let handle = ptr::with_exposed_provenance_mut(freeing_stream(&cuda).ok()?.0);
    // SAFETY: the stream is in the slice's context, and is never destroyed.
    let ours = twin(&*unsafe { home.context().wrap_borrowed_stream(handle) }).ok()?;
    let (address, guard) = slice.device_ptr(ours);
    mem::forget(guard);
    // SAFETY: it is the same allocation, which the old slice does not get to free.
    let old = mem::replace(slice, unsafe {
        ours.upgrade_device_ptr(address, slice.len())
    });
    // `leak` has the home stream wait for the slice's events. Where that is ruled out, the price
    // is those two events and a hold on the stream.
    // SAFETY: `home` keeps its handle live.
    let is_capturing = |rt: &dyn Runtime| unsafe { rt.stream_is_capturing(raw(&home)) };
    let may_touch_home = || {
        !background::is_on()
            && matches!(cuda.call("cudaStreamIsCapturing", is_capturing), Ok(false))
    };
    if !home.context().is_managing_stream_synchronization() || may_touch_home() {
        old.leak();
    } else {
        mem::forget(old);
    }
    Some(device.clone())
}
