//! The packing kernels, through the driver.

use std::ptr;

use super::Cudart;
use crate::runtime::packed::{Job, PackedCalls, RawKernels, THREADS};
use crate::runtime::{Direction, RawStream, Status};

const PTX: &str = concat!(include_str!("../../../kernels/packed.ptx"), "\0");

impl PackedCalls for Cudart {
    fn load_packing_kernels(&self) -> Status<RawKernels> {
        let [pack, unpack] =
            self.load_kernels(PTX, [c"cuda_pinned_pack", c"cuda_pinned_unpack"])?;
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
        let (function, grid) = (kernels.going(direction), (blocks, THREADS as u32));
        let mut parameters = [ptr::from_ref(job).cast_mut().cast()];
        // SAFETY: this is the kernel's parameter, and the caller keeps the job's memory alive.
        unsafe { self.launch(function, grid, &mut parameters, stream) }
    }
}
