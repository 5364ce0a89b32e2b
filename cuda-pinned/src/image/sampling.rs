//! How a texture is sampled, and which modes go together.
#![forbid(unsafe_code)]

use super::format::{Class, Format};
use crate::error::{Error, ErrorKind, Result};

/// What a sample between the centres of pixels gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Filter {
    /// The pixel that it falls in.
    #[default]
    Point = 0,
    /// A blend of the four nearest pixels, with weights in steps of 1/256. It needs float reads.
    Linear = 1,
}

/// What a sample outside the image gives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AddressMode {
    /// The image repeats. It needs normalised coordinates.
    Wrap = 0,
    /// The nearest pixel of the edge.
    #[default]
    Clamp = 1,
    /// The image repeats, flipped every other time. It needs normalised coordinates.
    Mirror = 2,
    /// Zero.
    Border = 3,
}

/// The type that a kernel gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReadMode {
    /// Integers as they are, and halves and floats as `float`.
    #[default]
    Element,
    /// 8 and 16-bit integers as a `float` from 0 to 1, or from -1 to 1 if they are signed.
    NormalizedFloat,
}

/// The modes of a 2D [`Texture`](super::Texture).
///
/// ```
/// use cuda_pinned::image::{AddressMode, Filter, ReadMode, Sampling};
/// let tiled = Sampling::new()
///     .filter(Filter::Linear)
///     .read(ReadMode::NormalizedFloat)
///     .normalized_coordinates(true)
///     .address(AddressMode::Wrap, AddressMode::Wrap);
/// assert_eq!(tiled.filter, Filter::Linear);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[must_use]
pub struct Sampling {
    /// How to sample between pixels.
    pub filter: Filter,
    /// What to sample outside the image, along x and along y.
    pub address: [AddressMode; 2],
    /// Whether coordinates run from 0 to 1 across the image instead of counting pixels.
    pub normalized_coordinates: bool,
    /// The type that a kernel gets.
    pub read: ReadMode,
}

impl Sampling {
    /// Point filtering, clamping, coordinates in pixels and element reads: what every format takes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the filter.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// Sets the address modes.
    pub fn address(self, x: AddressMode, y: AddressMode) -> Self {
        Self {
            address: [x, y],
            ..self
        }
    }

    /// Sets whether coordinates are normalised.
    pub fn normalized_coordinates(self, normalized_coordinates: bool) -> Self {
        Self {
            normalized_coordinates,
            ..self
        }
    }

    /// Sets the read mode.
    pub fn read(self, read: ReadMode) -> Self {
        Self { read, ..self }
    }

    pub(super) fn reads_integers(&self, format: Format) -> bool {
        format.class != Class::Float && self.read == ReadMode::Element
    }

    /// Refuses what the driver would refuse without a reason, or silently replace.
    pub(super) fn check(&self, format: Format) -> Result<()> {
        let name = format.name;
        let mut modes = self.address.into_iter();
        let repeats = modes.find(|mode| matches!(mode, AddressMode::Wrap | AddressMode::Mirror));
        let message = if self.read == ReadMode::NormalizedFloat && format.class != Class::Narrow {
            format!("normalised reads are for 8 and 16-bit integers, not {name}; read elements")
        } else if self.filter == Filter::Linear && self.reads_integers(format) {
            let advice = match format.class {
                Class::Narrow => "use `ReadMode::NormalizedFloat`",
                _ => "use `Filter::Point` or another format",
            };
            format!(
                "linear filtering needs float reads, and {name} is read as an integer; {advice}"
            )
        } else if let Some(mode) = repeats.filter(|_| !self.normalized_coordinates) {
            format!("`AddressMode::{mode:?}` needs normalised coordinates")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }
}
