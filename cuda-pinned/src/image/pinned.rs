//! An image in pinned memory.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use super::planes::Rest;
use super::storage::{bytes_of, bytes_of_mut};
use super::{Layout, Limits, Planes, Storage, StorageMut};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{AllocOptions, PinnedBuf, forward_owner};
use crate::trace::impl_debug;

use crate::transfer::sealed::{Host, HostMut, Token};
use crate::transfer::{HostDestination, HostSource, Lend, Loan, Submission, impl_host, impl_lend};

/// Pinned memory `B` that holds pixels where `L` says: a [`Layout`], or a tuple with one for each
/// plane.
///
/// Transfers and [`Stream::lend`](crate::Stream::lend) take it as they take its storage.
///
/// ```
/// use cuda_pinned::image::{Image, Layout};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let luma = Layout::<u8>::aligned(&gpu, 64, 48)?;
/// let chroma = Layout::<[u8; 2]>::aligned(&gpu, 32, 24)?.after(&gpu, luma)?;
/// let mut nv12 = Image::alloc(&gpu, (luma, chroma))?;
/// let (mut y, mut uv) = nv12.planes_mut();
/// y.row_mut(0).fill(235);
/// uv.row_mut(0).fill([128, 128]);
/// assert_eq!(nv12.planes().1.row(0)[31], [128, 128]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct Image<L, B = PinnedBuf<u8>> {
    storage: B,
    /// In order, apart, within the storage and aligned for their pixels.
    layout: L,
}

fn base_alignment(device: &Device, layout: &impl Planes) -> usize {
    let aligns = layout.shapes(Token(())).map(|shape| shape.pixel_align);
    aligns.fold(Limits::of(device).base_alignment, usize::max)
}

fn check(bytes: &[u8], layout: &impl Planes) -> Result<()> {
    let mut taken = 0;
    for shape in layout.shapes(Token(())) {
        shape.require_within("storage", bytes.len())?;
        if shape.offset < taken {
            let message = format!(
                "{shape} starts before byte {taken}, where the one before it ends; \
                 use `Layout::after`"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        taken = shape.span().end;
        let (address, align) = (bytes.as_ptr().addr() + shape.offset, shape.pixel_align);
        if !shape.is_empty() && !address.is_multiple_of(align) {
            let message =
                format!("{shape} starts at {address:#x}, which is not aligned to {align}");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
    }
    Ok(())
}

impl<L: Planes> Image<L> {
    /// Allocates a zeroed image, whose storage has the base alignment of `device`.
    ///
    /// # Errors
    /// As [`alloc`](crate::alloc) and [`new`](Self::new).
    pub fn alloc(device: &Device, layout: L) -> Result<Self> {
        Self::alloc_with(device, layout, AllocOptions::new())
    }

    /// As [`alloc`](Self::alloc), with options such as write-combined memory.
    ///
    /// # Errors
    /// As [`AllocOptions::alloc`] and [`new`](Self::new).
    pub fn alloc_with(device: &Device, layout: L, mut options: AllocOptions) -> Result<Self> {
        if options.align.is_power_of_two() {
            options.align = options.align.max(base_alignment(device, &layout));
        }
        // With the last row's padding, for code that copies `pitch * height` bytes.
        let ends = layout
            .shapes(Token(()))
            .map(|shape| shape.offset + shape.pitch * shape.height);
        Ok(Self::new(
            options.alloc(device, ends.max().unwrap_or(0))?,
            layout,
        )?)
    }
}

impl<L: Planes, B: Storage> Image<L, B> {
    /// Lays `layout` over `storage`, with offsets from its first byte.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`] if a plane does not fit, [`ErrorKind::InvalidArgument`] if planes
    /// overlap or are out of order, and [`ErrorKind::Misaligned`] if one is not aligned for its
    /// pixels. The storage comes back.
    pub fn new(storage: B, layout: L) -> Result<Self, Failed<B>> {
        match check(bytes_of(&storage), &layout) {
            Ok(()) => Ok(Self { storage, layout }),
            Err(error) => Err(Failed::returning(error, storage)),
        }
    }

    /// As [`new`](Self::new), but moves the planes up to the first address in `storage` that has
    /// the base alignment of `device`. [`layout`](Self::layout) says where they went.
    ///
    /// ```
    /// use cuda_pinned::image::{Image, Layout, Limits};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let layout = Layout::<f32>::aligned(&gpu, 100, 100)?;
    /// let room = layout.end() + Limits::of(&gpu).base_alignment;
    /// let image = Image::new_aligned(&gpu, cuda_pinned::register(&gpu, vec![0u8; room])?, layout)?;
    /// assert_eq!(image.row(0).as_ptr().addr() % Limits::of(&gpu).base_alignment, 0);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`new`](Self::new). Storage that is [`Limits::base_alignment`] longer than the layout
    /// always has room.
    pub fn new_aligned(device: &Device, storage: B, layout: L) -> Result<Self, Failed<B>> {
        let address = bytes_of(&storage).as_ptr().addr();
        match layout.shifted(
            address.next_multiple_of(base_alignment(device, &layout)) - address,
            Token(()),
        ) {
            Ok(layout) => Self::new(storage, layout),
            Err(error) => Err(Failed::returning(error, storage)),
        }
    }

    /// Where the planes lie in the storage.
    pub fn layout(&self) -> L {
        self.layout
    }

    /// The rows of each plane.
    pub fn planes(&self) -> L::Ref<'_> {
        self.layout.view(self.as_bytes(), Token(()))
    }

    /// The whole storage, padding included.
    pub fn as_bytes(&self) -> &[u8] {
        bytes_of(&self.storage)
    }

    pub(super) fn storage(&self) -> &B {
        &self.storage
    }

    /// The storage and the layout.
    pub fn into_parts(self) -> (B, L) {
        (self.storage, self.layout)
    }
}

impl<L: Planes, B: StorageMut> Image<L, B> {
    /// The rows of each plane, to be written.
    pub fn planes_mut(&mut self) -> L::Mut<'_> {
        self.layout.view_mut(&mut Rest {
            bytes: bytes_of_mut(&mut self.storage),
            offset: 0,
        })
    }

    /// The whole storage, padding included, to be written.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        bytes_of_mut(&mut self.storage)
    }
}

impl<B: Storage> Image<Layout<B::Item>, B> {
    /// The elements of `storage` as one row, as for [`Texture::linear`](super::Texture::linear).
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if they have no size. The storage comes back.
    pub fn from_row(storage: B) -> Result<Self, Failed<B>> {
        match Layout::packed(storage.host_ptr(Token(())).len(), 1) {
            Ok(layout) => Self::new(storage, layout),
            Err(error) => Err(Failed::returning(error, storage)),
        }
    }
}

impl<P: Pod, B: Storage> Image<Layout<P>, B> {
    /// Row `y`, without its padding.
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn row(&self, y: usize) -> &[P] {
        self.planes().row(y)
    }

    /// The rows, from the top.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[P]> {
        self.planes().rows()
    }
}

impl<P: Pod, B: StorageMut> Image<Layout<P>, B> {
    /// Row `y`, to be written.
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn row_mut(&mut self, y: usize) -> &mut [P] {
        self.planes_mut().into_row(y)
    }

    /// The rows, from the top, to be written.
    pub fn rows_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [P]> {
        self.planes_mut().rows_mut()
    }
}

impl_debug!([L: std::fmt::Debug, B: std::fmt::Debug] Image<L, B>, |this|
    Image { layout: this.layout, storage: this.storage });

forward_owner!([L, B: Storage] Image<L, B> => storage;);

impl_host!([L: Planes, B: Storage] Host<u8> for Image<L, B>: Self::as_bytes);
impl_host!([L: Planes, B: StorageMut] HostMut<u8> for Image<L, B>: Self::as_bytes_mut);

impl<L: Planes, B: Storage> HostSource<u8> for Image<L, B> {}
impl<L: Planes, B: StorageMut> HostDestination<u8> for Image<L, B> {}

impl_lend! { [L, B: Storage + Lend<Loan = Loan>] Image<L, B>: |this, s| this.storage.loan(s); }
