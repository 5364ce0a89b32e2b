//! The batch copy, through the driver.

use std::ptr::with_exposed_provenance_mut as pointer;

use cuda_pinned_sys::v13::{cudaMemcpyAttributes, cudaMemcpySrcAccessOrder as Order};

use super::{Cudart, check};
use crate::error::CudaError;
use crate::runtime::gather::BatchCalls;
use crate::runtime::{RawStream, Status};

impl BatchCalls for Cudart {
    fn has_batch_copy(&self) -> bool {
        self.driver()
            .is_ok_and(|driver| driver.cuMemcpyBatchAsync.is_some())
    }

    unsafe fn copy_batch(
        &self,
        to: &mut [u64],
        from: &mut [u64],
        bytes: &mut [usize],
        stream: RawStream,
    ) -> Status {
        let call = self.driver()?.cuMemcpyBatchAsync;
        let mut attributes = cudaMemcpyAttributes {
            srcAccessOrder: Order::cudaMemcpySrcAccessOrderStream,
            ..Default::default()
        };
        let (mut applies_from, mut failed_at) = (0, 0);
        // SAFETY: the lists are of one length, and one set of attributes covers them from the
        // start. The caller keeps every range alive until its live stream has passed this.
        check(unsafe {
            call.ok_or(CudaError::NotSupported)?(
                to.as_mut_ptr(),
                from.as_mut_ptr(),
                bytes.as_mut_ptr(),
                bytes.len(),
                &raw mut attributes,
                &raw mut applies_from,
                1,
                &raw mut failed_at,
                pointer(stream.0),
            )
        })
    }
}
