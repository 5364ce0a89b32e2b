//! Pitched images in pinned memory, 2D copies, and textures that read host memory in place.
//!
//! A [`Layout`] says where pixels lie in a buffer, on the host or on the device. An [`Image`] is
//! pinned memory with one layout or a tuple of them, and a [`Texture`] is an image that kernels
//! can sample.
//!
//! ```
//! use cuda_pinned::image::{Image, Layout};
//! use cuda_pinned::{DeviceBuf, Stream};
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! let stream = Stream::new(&gpu)?;
//! let layout = Layout::<[u8; 4]>::aligned(&gpu, 640, 480)?;
//! let mut image = Image::alloc(&gpu, layout)?;
//! image.row_mut(20)[10] = [255, 0, 0, 255];
//!
//! // A tile goes to the device, and comes back into the top left corner.
//! let tile = Layout::aligned(&gpu, 16, 16)?;
//! let dev = DeviceBuf::<u8>::zeroed(&gpu, tile.end())?;
//! let image = stream.upload_2d(image, layout.crop(10..26, 20..36)?, &dev, tile)?.wait()?;
//! let image = stream.download_2d(&dev, tile, image, layout.crop(..16, ..16)?)?.wait()?;
//! assert_eq!(image.row(0)[0], [255, 0, 0, 255]);
//! # Ok::<(), cuda_pinned::Error>(())
//! ```

mod copy;
mod format;
mod layout;
mod pinned;
mod planes;
mod sampling;
mod storage;
mod texture;
mod view;

pub use format::{Channel, Half, Texel};
pub use layout::Layout;
pub use pinned::Image;
pub use planes::{Planes, TexturePlanes};
pub use sampling::{AddressMode, Filter, ReadMode, Sampling};
pub use storage::{Storage, StorageMut};
pub use texture::{Texture, TextureLoan};
pub use view::{Plane, PlaneMut};

pub use crate::runtime::image::Limits;

impl Limits {
    /// The limits of `device`. It makes no CUDA call.
    pub fn of(device: &crate::Device) -> Self {
        device.properties().image_limits
    }
}
