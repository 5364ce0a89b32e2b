//! The packing kernels, through the driver.

use std::ffi::c_void;
use std::ptr::{self, with_exposed_provenance_mut as pointer};

use super::{Cudart, check};
use crate::runtime::packed::{Job, PackedCalls, RawKernels, THREADS};
use crate::runtime::{Direction, RawStream, Status};

const PTX: &str = concat!(include_str!("../../../kernels/packed.ptx"), "\0");

impl PackedCalls for Cudart {
    fn load_packing_kernels(&self) -> Status<RawKernels> {
        let [pack, unpack] = self.load_pair(PTX, [c"cuda_pinned_pack", c"cuda_pinned_unpack"])?;
        Ok(RawKernels { pack, unpack })
    }

    unsafe fn launch_packing(
        &self,
        kernels: RawKernels,
        direction: Direction,
        job: &Job,
        blocks: u32,
        stream: RawStream,
    ) -> Status {
        let mut parameters: [*mut c_void; 1] = [ptr::from_ref(job).cast_mut().cast()];
        // SAFETY: this is the kernel's parameter, which the driver copies before it returns. The
        // caller keeps the job's memory alive until its live stream has passed this.
        check(unsafe {
            (self.driver()?.cuLaunchKernel)(
                pointer(kernels.going(direction)),
                blocks,
                1,
                1,
                THREADS as u32,
                1,
                1,
                0,
                pointer(stream.0),
                parameters.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}
