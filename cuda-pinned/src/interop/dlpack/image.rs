//! Images as tensors.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use super::{DataType, Element, Export, Tensor};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::image::{Half, Image, Layout, StorageMut};

mod sealed {
    pub trait Channels {
        type Element: super::Element;
        /// The length of the third axis, if there is one.
        const CHANNELS: Option<usize>;
    }
}

/// What [`Export::image`] takes as a pixel: an [`Element`], or an array of them. Sealed.
pub trait Pixel: sealed::Channels + Pod {}

impl<T: Element> sealed::Channels for T {
    type Element = T;
    const CHANNELS: Option<usize> = None;
}

impl<T: Element, const N: usize> sealed::Channels for [T; N] {
    type Element = T;
    const CHANNELS: Option<usize> = Some(N);
}

impl<P: sealed::Channels + Pod> Pixel for P {}

impl Element for Half {
    const DATA_TYPE: DataType = DataType::new(f32::DATA_TYPE.code(), 16, 1);
}

impl Export {
    /// Exports an image as `[height, width]`, or as `[height, width, channels]` if its pixels are
    /// arrays. The strides step over the padding. For several planes, describe the image's bytes to
    /// [`buffer_as`](Self::buffer_as).
    ///
    /// # Errors
    /// [`ErrorKind::Misaligned`] if the pitch is no whole number of elements, and
    /// [`ErrorKind::InvalidArgument`] if a shape, strides or an offset were set. The image comes
    /// back.
    pub fn image<P: Pixel, B: StorageMut>(
        &self,
        device: &Device,
        image: Image<Layout<P>, B>,
    ) -> Result<Tensor, Failed<Image<Layout<P>, B>>> {
        match self.over(image.layout()) {
            Ok(export) => export.buffer_as(device, image, P::Element::DATA_TYPE),
            Err(error) => Err(Failed::returning(error, image)),
        }
    }

    fn over<P: Pixel>(&self, layout: Layout<P>) -> Result<Self> {
        if self.is_placed() {
            let message = "an image's layout gives its shape, strides and offset; leave them unset";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let (data_type, pitch) = (P::Element::DATA_TYPE, layout.pitch());
        let size = data_type.size_as::<P::Element>()?;
        if !pitch.is_multiple_of(size) {
            let message = format!("a pitch of {pitch} is no whole number of {data_type} elements");
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        let (axes, channels) = P::CHANNELS.map_or((2, 1), |channels| (3, channels));
        Ok(self
            .clone()
            .shape(&[layout.height(), layout.width(), channels][..axes])
            .strides(&[pitch / size, channels, 1][..axes])
            .byte_offset(layout.offset()))
    }
}
