//! The driver's texture descriptors. The runtime's differ between CUDA 12 and 13; these do not.
#![forbid(unsafe_code)]

use std::ffi::c_uint;
use std::mem::offset_of;

use crate::runtime::image::TextureRequest;

const RESOURCE_TYPE_LINEAR: c_uint = 2;
const RESOURCE_TYPE_PITCH2D: c_uint = 3;
const READ_AS_INTEGER: c_uint = 1;
const NORMALIZED_COORDINATES: c_uint = 2;

/// A `CUDA_RESOURCE_DESC`. The two members of its union that are used here begin alike.
#[repr(C)]
pub(super) struct Resource {
    kind: c_uint,
    address: u64,
    format: c_uint,
    channels: c_uint,
    /// Width, height and pitch; or the size in bytes and two zeroes.
    extent: [usize; 3],
    rest_of_union: [u8; 112 - size_of::<[usize; 3]>()],
    flags: c_uint,
}

/// A `CUDA_TEXTURE_DESC`.
#[repr(C)]
pub(super) struct Sampler {
    address_modes: [c_uint; 3],
    filter: c_uint,
    flags: c_uint,
    /// Anisotropy, mipmaps, the border colour and reserved words.
    zeroed: [c_uint; 21],
}

const _: () = {
    assert!(size_of::<Resource>() == 144 && offset_of!(Resource, flags) == 136);
    assert!(offset_of!(Resource, address) == 8 && offset_of!(Resource, extent) == 24);
    assert!(size_of::<Sampler>() == 104);
};

pub(super) fn describe(request: &TextureRequest) -> (Resource, Sampler) {
    let (kind, extent) = match request.pitched {
        Some(extent) => (RESOURCE_TYPE_PITCH2D, extent),
        None => (RESOURCE_TYPE_LINEAR, [request.bytes, 0, 0]),
    };
    let resource = Resource {
        kind,
        address: request.address as u64,
        format: request.format,
        channels: request.channels,
        extent,
        rest_of_union: [0; 112 - size_of::<[usize; 3]>()],
        flags: 0,
    };
    let [x, y] = request.address_modes;
    let sampler = Sampler {
        address_modes: [x, y, y],
        filter: request.filter,
        flags: (c_uint::from(request.reads_integers) * READ_AS_INTEGER)
            | (c_uint::from(request.normalized_coordinates) * NORMALIZED_COORDINATES),
        zeroed: [0; 21],
    };
    (resource, sampler)
}
