//! What the calls for pitched copies and texture objects take.
#![forbid(unsafe_code)]

/// What a device asks of images. Sizes are in bytes, and widths and heights in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// A texture's first pixel lies at a multiple of this.
    pub base_alignment: usize,
    /// A 2D texture's pitch is a multiple of this.
    pub pitch_alignment: usize,
    /// The widest 2D texture.
    pub max_width: usize,
    /// The highest 2D texture.
    pub max_height: usize,
    /// The largest pitch of a 2D texture.
    pub max_pitch: usize,
    /// The most pixels in a linear texture.
    pub max_linear_len: usize,
    /// The largest pitch in a copy.
    pub max_copy_pitch: usize,
}

/// One side of a 2D copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub address: usize,
    pub pitch: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Copy2d {
    pub host: Rows,
    pub device: Rows,
    pub row_bytes: usize,
    pub height: usize,
}

/// A `CUtexObject`, which is also a `cudaTextureObject_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawTexture(pub u64);

/// A `CUDA_RESOURCE_DESC` and a `CUDA_TEXTURE_DESC`, with the numbers of `cuda.h`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TextureRequest {
    /// Where the device sees the first pixel.
    pub address: usize,
    /// From the first pixel to the end of the last.
    pub bytes: usize,
    /// Width, height and pitch. `None` for a linear texture.
    pub pitched: Option<[usize; 3]>,
    /// A `CUarray_format`.
    pub format: u32,
    pub channels: u32,
    /// A `CUaddress_mode` for x and one for y.
    pub address_modes: [u32; 2],
    /// A `CUfilter_mode`.
    pub filter: u32,
    pub reads_integers: bool,
    pub normalized_coordinates: bool,
}
