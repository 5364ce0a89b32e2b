//! Loading and launching the library's own kernels.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, with_exposed_provenance_mut as pointer};

use super::{Cudart, check, output_address};
use crate::runtime::gather::{Entry, LARGE_TABLE, SMALL_TABLE, TINY_TABLE};
use crate::runtime::kernels::{Arguments, Functions, KernelCalls, Launch, Module};
use crate::runtime::{Direction, RawStream, Status};

impl KernelCalls for Cudart {
    fn load_module(&self, module: Module) -> Status<Functions> {
        let (ptx, names): (_, &[&CStr]) = match module {
            Module::Gather => (
                concat!(include_str!("../../../kernels/gather.ptx"), "\0"),
                &[
                    c"cuda_pinned_gather_tiny",
                    c"cuda_pinned_gather_small",
                    c"cuda_pinned_gather_large",
                ],
            ),
            #[cfg(feature = "packed")]
            Module::Packed => (
                concat!(include_str!("../../../kernels/packed.ptx"), "\0"),
                &[c"cuda_pinned_unpack", c"cuda_pinned_pack"],
            ),
        };
        let driver = self.driver()?;
        // SAFETY: `module` is a place for the result, and the text ends in a NUL.
        let module = output_address(|module| unsafe {
            (driver.cuModuleLoadData)(module, ptx.as_ptr().cast())
        })?;
        let mut functions = Functions::default();
        for (function, name) in functions.0.iter_mut().zip(names) {
            // Under lazy loading this is the call that loads the code, so no launch has to.
            // SAFETY: `function` is a place for the result, and the module is loaded.
            let found = output_address(|function| unsafe {
                (driver.cuModuleGetFunction)(function, pointer(module), name.as_ptr())
            });
            // SAFETY: the module is loaded, and none of its functions was handed out.
            let unload = |_: &_| _ = unsafe { (driver.cuModuleUnload)(pointer(module)) };
            *function = found.inspect_err(unload)?;
        }
        Ok(functions)
    }

    unsafe fn launch(&self, module: Functions, launch: Launch<'_>, stream: RawStream) -> Status {
        let Launch {
            blocks, threads, ..
        } = launch;
        let (call, stream) = (self.driver()?.cuLaunchKernel, pointer(stream.0));
        let start = |function: usize, parameters: &mut [*mut c_void]| {
            let (kernel, list) = (pointer(module.0[function]), parameters.as_mut_ptr());
            let extra = ptr::null_mut();
            // SAFETY: each arm below gives a function its own parameters. The caller keeps the
            // memory that they name alive until its live stream has passed this.
            check(unsafe { call(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, list, extra) })
        };
        let down = u32::from(launch.direction == Direction::Down);
        match launch.arguments {
            Arguments::Gather(entries) => {
                const ROOMS: [usize; 3] = [TINY_TABLE, SMALL_TABLE, LARGE_TABLE];
                let function = ROOMS.partition_point(|&room| room < entries.len());
                // The driver reads a whole table, however little of it is in use.
                let mut table = [MaybeUninit::<Entry>::uninit(); LARGE_TABLE];
                for (slot, &entry) in table.iter_mut().zip(entries) {
                    slot.write(entry);
                }
                table[entries.len()..ROOMS[function]].fill(MaybeUninit::zeroed());
                let count = entries.len() as u32;
                start(
                    function,
                    &mut [parameter(&table), parameter(&count), parameter(&down)],
                )
            }
            #[cfg(feature = "packed")]
            Arguments::Packed(tiles) => start(down as usize, &mut [parameter(tiles)]),
        }
    }
}

/// The driver only reads through it.
fn parameter<T>(value: &T) -> *mut c_void {
    ptr::from_ref(value).cast_mut().cast()
}
