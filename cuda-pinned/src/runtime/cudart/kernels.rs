//! Loading and launching the library's own kernels.

use std::ffi::{CStr, c_void};
use std::ptr::{self, with_exposed_provenance_mut as pointer};

use super::{Cudart, check, output_address};
use crate::runtime::{RawStream, Status};

impl Cudart {
    /// Loads a module for good, and gives the functions with these names.
    pub(super) fn load_kernels<const N: usize>(
        &self,
        ptx: &str,
        names: [&CStr; N],
    ) -> Status<[usize; N]> {
        assert!(ptx.ends_with('\0'));
        let driver = self.driver()?;
        // SAFETY: `module` is a place for the result, and the text ends in a NUL.
        let module = output_address(|module| unsafe {
            (driver.cuModuleLoadData)(module, ptx.as_ptr().cast())
        })?;
        let mut functions = [0; N];
        for (function, name) in functions.iter_mut().zip(names) {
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

    /// # Safety
    /// `parameters` point to the function's parameters, which the driver copies before it returns.
    /// The memory that they name stays alive until the live `stream` has passed this.
    pub(super) unsafe fn launch(
        &self,
        function: usize,
        (blocks, threads): (u32, u32),
        parameters: &mut [*mut c_void],
        stream: RawStream,
    ) -> Status {
        let (launch, function) = (self.driver()?.cuLaunchKernel, pointer(function));
        let (stream, list, extra) = (pointer(stream.0), parameters.as_mut_ptr(), ptr::null_mut());
        // SAFETY: the caller's promise.
        check(unsafe {
            launch(
                function, blocks, 1, 1, threads, 1, 1, 0, stream, list, extra,
            )
        })
    }
}
