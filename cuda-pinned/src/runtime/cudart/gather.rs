//! The gather kernel and the batch copy, through the driver.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::with_exposed_provenance_mut as pointer;

use cuda_pinned_sys::v13::{cudaMemcpyAttributes, cudaMemcpySrcAccessOrder as Order};

use super::{Cudart, check};
use crate::error::CudaError;
use crate::runtime::gather::{
    Entry, GatherCalls, LARGE_TABLE, Launch, RawKernel, SMALL_TABLE, TINY_TABLE,
};
use crate::runtime::{Direction, RawStream, Status};

const PTX: &str = concat!(include_str!("../../../kernels/gather.ptx"), "\0");

impl GatherCalls for Cudart {
    fn load_gather_kernel(&self) -> Status<RawKernel> {
        let names = [
            c"cuda_pinned_gather_tiny",
            c"cuda_pinned_gather_small",
            c"cuda_pinned_gather_large",
        ];
        let [tiny, small, large] = self.load_kernels(PTX, names)?;
        Ok(RawKernel { tiny, small, large })
    }

    unsafe fn launch_gather(
        &self,
        kernel: RawKernel,
        launch: Launch<'_>,
        stream: RawStream,
    ) -> Status {
        // The driver reads a whole table, however little of it is in use.
        let mut table = [MaybeUninit::<Entry>::uninit(); LARGE_TABLE];
        let used = launch.entries.len();
        let (function, room) = match used {
            ..=TINY_TABLE => (kernel.tiny, TINY_TABLE),
            _ if used <= SMALL_TABLE => (kernel.small, SMALL_TABLE),
            _ => (kernel.large, LARGE_TABLE),
        };
        for (slot, &entry) in table.iter_mut().zip(launch.entries) {
            slot.write(entry);
        }
        table[used..room].fill(MaybeUninit::zeroed());
        let mut count = used as u32;
        let mut down = u32::from(launch.direction == Direction::Down);
        let mut parameters: [*mut c_void; 3] = [
            table.as_mut_ptr().cast(),
            (&raw mut count).cast(),
            (&raw mut down).cast(),
        ];
        let grid = (launch.blocks, launch.threads);
        // SAFETY: these are the kernel's parameters, and the caller keeps every piece alive.
        unsafe { self.launch(function, grid, &mut parameters, stream) }
    }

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
