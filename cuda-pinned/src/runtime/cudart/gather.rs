//! The gather kernel and the batch copy, through the driver.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, with_exposed_provenance_mut as pointer};

use cuda_pinned_sys::v13::{cudaMemcpyAttributes, cudaMemcpySrcAccessOrder as Order};

use super::{Cudart, check, output_address};
use crate::error::CudaError;
use crate::runtime::gather::{Entry, GatherCalls, LARGE_TABLE, Launch, RawKernel, SMALL_TABLE};
use crate::runtime::{Direction, RawStream, Status};

const PTX: &str = concat!(include_str!("../../../kernels/gather.ptx"), "\0");

impl Cudart {
    /// Loads a module for good, and gives two of its functions.
    pub(super) fn load_pair(&self, ptx: &str, [first, second]: [&CStr; 2]) -> Status<[usize; 2]> {
        assert!(ptx.ends_with('\0'));
        let driver = self.driver()?;
        // SAFETY: `module` is a place for the result, and the text ends in a NUL.
        let module = output_address(|module| unsafe {
            (driver.cuModuleLoadData)(module, ptx.as_ptr().cast())
        })?;
        // Under lazy loading this is the call that loads the code, so no launch has to.
        let function = |name: &CStr| {
            // SAFETY: `function` is a place for the result, and the module is loaded.
            output_address(|function| unsafe {
                (driver.cuModuleGetFunction)(function, pointer(module), name.as_ptr())
            })
        };
        let pair = function(first).and_then(|first| Ok([first, function(second)?]));
        // SAFETY: the module is loaded, and none of its functions was handed out.
        pair.inspect_err(|_| _ = unsafe { (driver.cuModuleUnload)(pointer(module)) })
    }
}

impl GatherCalls for Cudart {
    fn load_gather_kernel(&self) -> Status<RawKernel> {
        let names = [c"cuda_pinned_gather_small", c"cuda_pinned_gather_large"];
        let [small, large] = self.load_pair(PTX, names)?;
        Ok(RawKernel { small, large })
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
            ..=SMALL_TABLE => (kernel.small, SMALL_TABLE),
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
        // SAFETY: these are the kernel's parameters, which the driver copies before it returns.
        // The caller keeps every piece alive until its live stream has passed this.
        check(unsafe {
            (self.driver()?.cuLaunchKernel)(
                pointer(function),
                launch.blocks,
                1,
                1,
                launch.threads,
                1,
                1,
                0,
                pointer(stream.0),
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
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
