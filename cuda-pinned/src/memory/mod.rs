//! Pinned host memory and device memory, and their owners.

mod allocation;
mod borrowed;
mod chunks;
mod device_buf;
mod device_memory;
mod device_view;
mod flags;
mod host_view;
mod options;
pub(crate) mod owner;
mod pin;
mod pinned_buf;
mod query;
mod registered;
mod shared_memory;
mod shared_pin;
mod shared_view;
mod stable;

use std::alloc::Layout;
use std::ops::{Bound, Range, RangeBounds};

pub(crate) use allocation::Allocation;
pub use borrowed::{with_registered, with_registered_mut};
pub use device_buf::DeviceBuf;
pub(crate) use device_buf::padded_for_device;
pub(crate) use device_memory::{Backing, DeviceMemory};
#[cfg(feature = "cudarc")]
pub(crate) use device_view::require_aligned;
pub use device_view::{AssumeValid, DeviceView};
pub use flags::{AllocFlags, RegisterFlags};
pub use host_view::HostView;
pub use options::{AllocOptions, alloc};
pub(crate) use owner::{Foreign, GivenUp, Hold, Owner, PoolId, Release, Token, forward_owner};
pub use pinned_buf::PinnedBuf;
pub(crate) use query::Pinned;
pub use query::{MemoryKind, PointerInfo, query};
pub use registered::{Registered, register, register_with};
pub use shared_memory::SharedMemory;
pub use shared_pin::PinJob;
pub use stable::{Access, Exclusive, Shared, StableMemory};

use crate::error::{Error, ErrorKind, Result};

/// The layout of `len` elements, or a refusal if that overflows.
pub(crate) fn layout_of<T>(len: usize) -> Result<Layout> {
    Layout::array::<T>(len).map_err(|_| {
        let message = format!("{len} elements of {} bytes overflow a size", size_of::<T>());
        Error::new(ErrorKind::TooLarge, message)
    })
}

/// `range` as indices into `len` elements.
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        let message = format!("the range {start}..{end} does not lie within {len} elements");
        return Err(Error::new(ErrorKind::OutOfBounds, message));
    }
    Ok(start as usize..end as usize)
}
