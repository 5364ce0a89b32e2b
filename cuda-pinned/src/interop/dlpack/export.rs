//! Giving pinned memory away as a tensor.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use bytemuck::Pod;

use super::abi::{Deleter, Header, Legacy, VERSION, Versioned};
use super::{Abi, DataType, DeviceType, Element, Tensor, geometry};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{Owner, Token};
use crate::sync::contain;
use crate::transfer::HostDestination;
use crate::transfer::Kept;

/// How to present pinned memory as a [`Tensor`]. By default: versioned, `kDLCPU`, and all of the
/// memory in one dimension.
///
/// The tensor owns the memory. Its deleter may run on any thread and makes no CUDA call: a
/// background thread releases the memory, and a pool can reuse its block at once. In a forked child
/// and at exit the memory is leaked.
///
/// ```
/// use cuda_pinned::dlpack::{Abi, DeviceType, Element, Export};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let host = cuda_pinned::alloc::<f32>(&gpu, 12)?;
/// let columns = Export::new().shape(&[3, 4]).strides(&[1, 3]);
/// let tensor = columns.device_type(DeviceType::CudaHost).abi(Abi::Legacy).buffer(&gpu, host)?;
/// assert_eq!(tensor.data_type()?, f32::DATA_TYPE);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// A consumer may ignore DLPack's read-only flag, so shared memory cannot be exported:
///
/// ```compile_fail,E0277
/// # let gpu = cuda_pinned::sim::Sim::new().device(0).unwrap();
/// let shared = cuda_pinned::register(&gpu, std::sync::Arc::<[u8]>::from([1, 2])).unwrap();
/// cuda_pinned::dlpack::Export::new().buffer::<u8, _>(&gpu, shared);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Export {
    abi: Abi,
    device_type: DeviceType,
    shape: Option<Vec<usize>>,
    strides: Option<Vec<usize>>,
    byte_offset: usize,
}

/// A tensor's place in its buffer, known to lie within it.
struct Placement {
    shape: Vec<i64>,
    strides: Vec<i64>,
    is_empty: bool,
}

impl Export {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which struct to make.
    pub fn abi(self, abi: Abi) -> Self {
        Self { abi, ..self }
    }

    /// What to call the memory.
    pub fn device_type(self, device_type: DeviceType) -> Self {
        Self {
            device_type,
            ..self
        }
    }

    /// The length of each axis, of at most 64. It need not cover the whole buffer.
    pub fn shape(self, shape: &[usize]) -> Self {
        let shape = Some(shape.to_vec());
        Self { shape, ..self }
    }

    /// The step along each axis, in elements. Row-major with no gaps by default.
    pub fn strides(self, strides: &[usize]) -> Self {
        let strides = Some(strides.to_vec());
        Self { strides, ..self }
    }

    /// Where in the buffer the first element lies.
    pub fn byte_offset(self, byte_offset: usize) -> Self {
        Self {
            byte_offset,
            ..self
        }
    }

    /// Exports a [`PinnedBuf`](crate::PinnedBuf) or an exclusive
    /// [`Registered`](crate::Registered) as a tensor of its own elements.
    ///
    /// # Errors
    /// As [`buffer_as`](Self::buffer_as).
    pub fn buffer<T: Element, B: HostDestination<T>>(
        &self,
        device: &Device,
        buffer: B,
    ) -> Result<Tensor, Failed<B>> {
        match T::DATA_TYPE.size_as::<T>() {
            Ok(_) => self.buffer_as(device, buffer, T::DATA_TYPE),
            Err(error) => Err(Failed::returning(error, buffer)),
        }
    }

    /// Exports the bytes of `buffer` as elements of `data_type`, which the shape and strides count.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`] if the tensor does not lie within the buffer,
    /// [`ErrorKind::TooLarge`] if it overflows a size, [`ErrorKind::Misaligned`] if its elements
    /// are not aligned or, with no shape, do not fill the buffer, and
    /// [`ErrorKind::InvalidArgument`] if strides and shape differ in length, an element is not
    /// whole bytes, or `buffer` is a [`HostView`](crate::HostView). The buffer comes back.
    pub fn buffer_as<T: Pod, B: HostDestination<T>>(
        &self,
        device: &Device,
        mut buffer: B,
        data_type: DataType,
    ) -> Result<Tensor, Failed<B>> {
        if buffer.is_view(Token(())) {
            let message = "a `HostView` cannot be exported, since a tensor's consumer takes its \
                           memory for its own; export the buffer from `HostView::into_owner`";
            let error = Error::new(ErrorKind::InvalidArgument, message);
            return Err(Failed::returning(error, buffer));
        }
        let memory = buffer.host_ptr_mut(Token(()));
        let (bytes, start) = (memory.len() * size_of::<T>(), memory.cast::<c_void>());
        let placed = device
            .refuse_if_forked()
            .and_then(|()| self.place(start.addr(), bytes, data_type));
        let placement = match placed {
            Ok(placement) => placement,
            Err(error) => return Err(Failed::returning(error, buffer)),
        };
        let header = Header {
            // The offset goes into the pointer, since some consumers refuse a `byte_offset`.
            data: match placement.is_empty {
                true => ptr::null_mut(),
                false => start.wrapping_byte_add(self.byte_offset),
            },
            device_type: self.device_type as i32,
            device_id: 0,
            ndim: placement.shape.len() as i32,
            data_type,
            shape: placement.shape.as_ptr(),
            strides: placement.strides.as_ptr(),
            byte_offset: 0,
        };
        let exported = Box::new(Exported {
            managed: Managed::new(self.abi, header, Some(delete::<B>)),
            _placement: placement,
            device: device.clone(),
            buffer,
        });
        // SAFETY: the box starts with the struct that `abi` names. It owns the arrays and the
        // memory, which moving did not move, until `delete` is called on any thread.
        Ok(unsafe { Tensor::from_raw(NonNull::from(Box::leak(exported)).cast(), self.abi) })
    }

    pub(super) fn is_placed(&self) -> bool {
        self.shape.is_some() || self.strides.is_some() || self.byte_offset != 0
    }

    fn place(&self, start: usize, bytes: usize, data_type: DataType) -> Result<Placement> {
        let (size, offset) = (data_type.size()?, self.byte_offset);
        let Some(room) = bytes.checked_sub(offset) else {
            let message = format!("the offset {offset} lies past a buffer of {bytes} bytes");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        };
        let whole = [room / size];
        let shape = match &self.shape {
            Some(shape) => &shape[..],
            None if room.is_multiple_of(size) => &whole,
            None => {
                let message = format!("{room} bytes are no whole number of {data_type} elements");
                return Err(Error::new(ErrorKind::Misaligned, message));
            }
        };
        geometry::require_few_dimensions(shape.len())?;
        geometry::count(shape, size)?;
        let row_major = geometry::row_major(shape);
        let strides = self.strides.as_ref().unwrap_or(&row_major);
        let span = geometry::span(shape, strides, size)?;
        if span > room {
            let message = format!(
                "a {data_type} tensor of shape {shape:?} and strides {strides:?} spans {span} \
                 bytes, but the buffer has {room} from byte {offset}"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        let (first, align) = (start + offset, data_type.align());
        if span > 0 && !first.is_multiple_of(align) {
            let message = format!("{data_type} elements at {first:#x} are not aligned to {align}");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        // `count` and `span` have shown that each of these fits an `isize`.
        let signed = |values: &[usize]| values.iter().map(|&value| value as i64).collect();
        Ok(Placement {
            shape: signed(shape),
            strides: signed(strides),
            is_empty: span == 0,
        })
    }
}

#[repr(C)]
union Managed {
    versioned: Versioned,
    legacy: Legacy,
}

impl Managed {
    fn new(abi: Abi, header: Header, deleter: Deleter) -> Self {
        let context = ptr::null_mut();
        match abi {
            Abi::Versioned => Self {
                versioned: Versioned {
                    version: VERSION,
                    context,
                    deleter,
                    flags: 0,
                    header,
                },
            },
            Abi::Legacy => Self {
                legacy: Legacy {
                    header,
                    context,
                    deleter,
                },
            },
        }
    }
}

/// What the consumer's pointer really points to.
#[repr(C)]
struct Exported<B> {
    managed: Managed,
    _placement: Placement,
    device: Device,
    buffer: B,
}

/// # Safety
/// `managed` is null, or a leaked `Box<Exported<B>>` that is not used again.
unsafe extern "C" fn delete<B: Owner + Send + 'static>(managed: *mut c_void) {
    if managed.is_null() {
        return;
    }
    // SAFETY: the caller gives the box back.
    let exported = unsafe { Box::from_raw(managed.cast::<Exported<B>>()) };
    let Exported { device, buffer, .. } = *exported;
    contain(move || device.release_elsewhere(Kept::of(buffer)));
}
