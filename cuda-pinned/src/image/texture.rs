//! Texture objects over pinned images.

use std::mem;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bytemuck::Pod;

use super::layout::Shape;
use super::storage::bytes_of;
use super::{
    Image, Layout, Limits, Planes, ReadMode, Sampling, Storage, StorageMut, Texel, TexturePlanes,
};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::PinnedBuf;
use crate::runtime::image::{RawTexture, TextureRequest};
use crate::trace::impl_debug;

use crate::memory::{Owner, forward_owner};
use crate::transfer::sealed::{Host, HostMut, Token};
use crate::transfer::{HostDestination, HostSource, Lend, Submission, impl_host};

/// One plane of a lent [`Texture`], as a kernel sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TextureLoan {
    /// The `cudaTextureObject_t`, for work that is enqueued during the loan.
    pub handle: u64,
    /// The pixels in a row. A linear texture is one row.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Pitched,
    Linear,
}

/// An [`Image`] with a texture object for each plane, which kernels sample straight from host
/// memory. It derefs to the image.
///
/// The handles come from [`Stream::lend`](crate::Stream::lend) or
/// [`Scope::lend`](crate::Scope::lend), which take a texture, a reference or an [`Arc`], and keep
/// it alive and unwritten until the stream has passed. Between loans the CPU can rewrite it.
///
/// ```
/// use cuda_pinned::image::{Filter, Image, Layout, Sampling, Texture};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let stream = cuda_pinned::Stream::new(&gpu)?;
/// # fn launch(_: *mut std::ffi::c_void, _: u64) {}
/// let image = Image::alloc(&gpu, Layout::<f32>::aligned(&gpu, 640, 480)?)?;
/// let mut texture = Texture::new(&gpu, image, Sampling::new().filter(Filter::Linear))?;
/// for frame in 0..3 {
///     texture.row_mut(0).fill(frame as f32);
///     stream.scope(|s| s.lend(&texture, |loan| launch(stream.as_raw(), loan.handle)))?;
/// }
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct Texture<L: Planes, B: Storage = PinnedBuf<u8>> {
    device: Device,
    /// The live objects: one for each plane, unless destroying them failed half way.
    objects: Vec<TextureLoan>,
    /// `None` once it has been given back. It is never handed out as `&mut`, since a swap would
    /// take the memory from under the objects:
    ///
    /// ```compile_fail,E0596
    /// use cuda_pinned::image::{Image, Layout, Texture};
    /// fn steal(mut texture: Texture<Layout<u8>>, other: Image<Layout<u8>>) {
    ///     drop(std::mem::replace(&mut *texture, other));
    /// }
    /// ```
    image: Option<Image<L, B>>,
}

fn check_size(limits: &Limits, shape: Shape, kind: Kind) -> Result<()> {
    let Limits {
        max_width,
        max_height,
        max_pitch,
        max_linear_len,
        pitch_alignment,
        ..
    } = *limits;
    let (error, why) = match kind {
        _ if shape.is_empty() => (ErrorKind::InvalidArgument, "it has no pixels".to_owned()),
        Kind::Linear if !shape.is_packed() => (
            ErrorKind::InvalidArgument,
            "a linear one has no padding between rows".to_owned(),
        ),
        Kind::Linear if shape.width * shape.height > max_linear_len => (
            ErrorKind::TooLarge,
            format!("a linear one has at most {max_linear_len} pixels"),
        ),
        Kind::Pitched if shape.width > max_width || shape.height > max_height => (
            ErrorKind::TooLarge,
            format!("the largest is {max_width} x {max_height}"),
        ),
        Kind::Pitched if shape.pitch > max_pitch => (
            ErrorKind::TooLarge,
            format!("the largest pitch is {max_pitch}"),
        ),
        Kind::Pitched if !shape.pitch.is_multiple_of(pitch_alignment) => (
            ErrorKind::Misaligned,
            format!("the pitch must be a multiple of {pitch_alignment}; use `Layout::aligned`"),
        ),
        _ => return Ok(()),
    };
    let message = format!("{shape} cannot be a texture: {why}");
    Err(Error::new(error, message))
}

/// Where `device` sees the plane's first pixel.
fn base(device: &Device, storage: &impl Storage, shape: Shape) -> Result<usize> {
    let (address, bytes) = (
        bytes_of(storage).as_ptr().expose_provenance() + shape.offset,
        shape.span().len(),
    );
    let cuda = device.enter()?;
    let region = device.backend().registry.find(address);
    let pin = cuda.pin_at(address, region.as_deref())?;
    // Storage of another machine, as of a simulator, may lie in a pin that can go at any time.
    let is_own =
        region.is_some_and(|region| !region.shared) || storage.is_registered_for(device, Token(()));
    let Some(pin) = pin.filter(|pin| is_own && pin.holds(address, bytes)) else {
        let message = format!("the image is not pinned for {device:?}; make its memory portable");
        return Err(Error::new(ErrorKind::NotPinned, message).with_bytes(bytes));
    };
    let (base, align) = (
        pin.device_address(address),
        Limits::of(device).base_alignment,
    );
    if !base.is_multiple_of(align) {
        let message = format!(
            "{shape} cannot be a texture: it starts at {base:#x}, which is not aligned to {align}; \
             use `Image::new_aligned` and `Layout::after`"
        );
        return Err(Error::new(ErrorKind::Misaligned, message));
    }
    Ok(base)
}

impl<L: TexturePlanes, B: Storage> Texture<L, B> {
    /// Makes a pitched 2D texture of each plane, for `tex2D`.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for an empty plane or a mode that its format cannot take,
    /// [`ErrorKind::TooLarge`] and [`ErrorKind::Misaligned`] for one that does not meet the
    /// device's [`Limits`], and [`ErrorKind::NotPinned`] for memory that the device cannot reach.
    /// The image comes back.
    pub fn new(
        device: &Device,
        image: Image<L, B>,
        sampling: Sampling,
    ) -> Result<Self, Failed<Image<L, B>>> {
        Self::create(device, image, sampling, Kind::Pitched)
    }

    fn create(
        device: &Device,
        image: Image<L, B>,
        sampling: Sampling,
        kind: Kind,
    ) -> Result<Self, Failed<Image<L, B>>> {
        let mut texture = Self {
            device: device.clone(),
            objects: Vec::new(),
            image: Some(image),
        };
        let Err(error) = texture.create_objects(sampling, kind) else {
            return Ok(texture);
        };
        if error.ends_all_work() {
            // CUDA would refuse to destroy them, and they went with the context.
            texture.objects.clear();
        }
        Err(match texture.into_image() {
            Ok(image) => Failed::returning(error, image),
            // Dropped here, it is destroyed after all, or leaked and counted.
            Err(_) => Failed::leaked(error),
        })
    }

    fn create_objects(&mut self, sampling: Sampling, kind: Kind) -> Result<()> {
        let layout = self.layout();
        let mut requests = Vec::new();
        for (shape, format) in layout.shapes(Token(())).zip(L::formats(Token(()))) {
            sampling.check(format)?;
            check_size(&Limits::of(&self.device), shape, kind)?;
            let request = TextureRequest {
                address: base(&self.device, self.storage(), shape)?,
                bytes: shape.span().len(),
                pitched: (kind == Kind::Pitched).then_some([
                    shape.width,
                    shape.height,
                    shape.pitch,
                ]),
                format: format.code,
                channels: format.channels,
                address_modes: sampling.address.map(|mode| mode as u32),
                filter: sampling.filter as u32,
                reads_integers: sampling.reads_integers(format),
                normalized_coordinates: sampling.normalized_coordinates,
            };
            requests.push((request, shape));
        }
        let cuda = self.device.enter()?;
        for (request, shape) in requests {
            // SAFETY: the memory is pinned, and `self` keeps it until the object is destroyed.
            let RawTexture(handle) =
                cuda.call_for("cuTexObjectCreate", request.bytes, |rt| unsafe {
                    rt.texture_create(&request)
                })?;
            let (width, height) = match kind {
                Kind::Pitched => (shape.width, shape.height),
                Kind::Linear => (shape.width * shape.height, 1),
            };
            self.objects.push(TextureLoan {
                handle,
                width,
                height,
            });
        }
        Ok(())
    }

    fn lend_to(&self, submission: &Submission<'_>) -> Result<L::Loan> {
        submission
            .device()
            .require_own("the texture", &self.device)?;
        if self.objects.len() != L::formats(Token(())).count() {
            let message = "`into_image` has destroyed part of this texture; call it again";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        // Stores to write-combined memory can linger in the CPU until a fence.
        fence(Ordering::SeqCst);
        Ok(L::loan(&self.objects, Token(())))
    }
}

impl<P: Texel, B: Storage> Texture<Layout<P>, B> {
    /// Makes a linear texture, for `tex1Dfetch`, of a buffer ([`Image::from_row`]) or of packed
    /// rows. It is indexed by pixel: CUDA ignores every mode but `read`, so it takes no other.
    ///
    /// # Errors
    /// As [`new`](Self::new), and [`ErrorKind::InvalidArgument`] if the rows are padded.
    pub fn linear(
        device: &Device,
        image: Image<Layout<P>, B>,
        read: ReadMode,
    ) -> Result<Self, Failed<Image<Layout<P>, B>>> {
        Self::create(device, image, Sampling::new().read(read), Kind::Linear)
    }
}

impl<L: Planes, B: Storage> Texture<L, B> {
    /// Destroys the texture objects and gives the image back. Dropping destroys them too, and if
    /// that fails leaks the image and tells [`Device::on_drop_error`].
    ///
    /// # Errors
    /// If CUDA refuses, the texture comes back.
    pub fn into_image(mut self) -> Result<Image<L, B>, Failed<Self>> {
        match self.destroy_objects() {
            Ok(()) => Ok(self.image.take().expect("a texture has its image")),
            Err(error) => Err(Failed::returning(error, self)),
        }
    }

    fn destroy_objects(&mut self) -> Result<()> {
        while let Some(&TextureLoan { handle, .. }) = self.objects.last() {
            let cuda = self.device.enter()?;
            // SAFETY: the object is live. Work that uses it owns or borrows `self`, which we have
            // exclusively.
            cuda.call("cuTexObjectDestroy", |rt| unsafe {
                rt.texture_destroy(RawTexture(handle))
            })?;
            self.objects.pop();
        }
        Ok(())
    }

    fn image_mut(&mut self) -> &mut Image<L, B> {
        self.image.as_mut().expect("a texture has its image")
    }
}

impl<L: Planes, B: StorageMut> Texture<L, B> {
    /// As [`Image::planes_mut`].
    pub fn planes_mut(&mut self) -> L::Mut<'_> {
        self.image_mut().planes_mut()
    }

    /// As [`Image::as_bytes_mut`].
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        self.image_mut().as_bytes_mut()
    }
}

impl<P: Pod, B: StorageMut> Texture<Layout<P>, B> {
    /// As [`Image::row_mut`].
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn row_mut(&mut self, y: usize) -> &mut [P] {
        self.image_mut().row_mut(y)
    }

    /// As [`Image::rows_mut`].
    pub fn rows_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [P]> {
        self.image_mut().rows_mut()
    }
}

impl<L: Planes, B: Storage> Deref for Texture<L, B> {
    type Target = Image<L, B>;

    fn deref(&self) -> &Image<L, B> {
        self.image.as_ref().expect("a texture has its image")
    }
}

impl<L: Planes, B: Storage> Drop for Texture<L, B> {
    fn drop(&mut self) {
        if let Err(error) = self.destroy_objects() {
            let bytes = self.leak(Token(()));
            mem::forget(self.image.take());
            self.device.report(bytes, &error.with_bytes(bytes));
        }
    }
}

impl_debug!([L: Planes, B: Storage] Texture<L, B>, |this|
    Texture { device: this.device, layout: this.layout(), .. });

forward_owner!([L: Planes, B: Storage] Texture<L, B> => image;);
impl<L: Planes, B: Storage> Owner for &Texture<L, B> {}

impl_host!([L: Planes, B: Storage] Host<u8> for Texture<L, B>: Image::as_bytes);
impl_host!([L: Planes, B: StorageMut] HostMut<u8> for Texture<L, B>: Self::as_bytes_mut);

impl<L: Planes, B: Storage> HostSource<u8> for Texture<L, B> {}
impl<L: Planes, B: StorageMut> HostDestination<u8> for Texture<L, B> {}

macro_rules! lend {
    ($($type:ty),*) => {$(
        impl<L: TexturePlanes, B: Storage> Lend for $type {
            type Loan = L::Loan;

            fn loan(&mut self, submission: &mut Submission<'_>) -> Result<L::Loan> {
                self.lend_to(submission)
            }
        }
    )*};
}

lend!(Texture<L, B>, &Texture<L, B>, Arc<Texture<L, B>>);
