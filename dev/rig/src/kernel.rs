//! Loading PTX and launching its kernels.

use std::ffi::{CString, c_void};
use std::ptr;

use cuda_pinned::Stream;

use crate::driver::{self, Handle, output};
use crate::{Backend, Error, Result, Rig};

/// A value that a kernel takes. Pointers are passed as `u64`.
pub trait Argument {}

impl<T: Copy> Argument for T {}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    /// Blocks along x, y and z.
    pub blocks: [u32; 3],
    /// Threads of a block along x, y and z.
    pub threads: [u32; 3],
}

impl Grid {
    /// A single thread.
    pub const ONE: Self = Self::linear(1, 1);

    /// A grid along x alone.
    pub const fn linear(blocks: u32, threads: u32) -> Self {
        Self {
            blocks: [blocks, 1, 1],
            threads: [threads, 1, 1],
        }
    }
}

/// A kernel on the GPU. It stays loaded until the process ends.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    context: Handle,
    function: Handle,
}

impl Rig {
    /// Loads kernels from PTX by their `extern "C"` names. Loading waits for running kernels, so
    /// do it before holding a stream.
    ///
    /// # Errors
    ///
    /// The rig is a simulator, the driver refuses the PTX, or a name is not in it.
    pub fn kernels<const N: usize>(&self, ptx: &str, names: [&str; N]) -> Result<[Kernel; N]> {
        match &self.backend {
            Backend::Gpu(gpu) => Kernel::load(gpu.context, ptx, names),
            Backend::Sim(_) => Err(Error::Refused("the simulator cannot run PTX")),
        }
    }

    /// Loads one kernel.
    ///
    /// # Errors
    ///
    /// As for [`kernels`](Self::kernels).
    pub fn kernel(&self, ptx: &str, name: &str) -> Result<Kernel> {
        self.kernels(ptx, [name]).map(|[kernel]| kernel)
    }
}

impl Kernel {
    pub(crate) fn load<const N: usize>(
        context: Handle,
        ptx: &str,
        names: [&str; N],
    ) -> Result<[Self; N]> {
        let terminated =
            |text| CString::new(text).map_err(|_| Error::Refused("a NUL in PTX or a name"));
        let ptx = terminated(ptx)?;
        driver::within(context, || {
            // SAFETY: the image is terminated text.
            let module = output(|out| unsafe { driver::module_load(out, ptx.as_ptr()) })?;
            let mut kernels = [Self {
                context,
                function: 0,
            }; N];
            for (kernel, name) in kernels.iter_mut().zip(names) {
                let name = terminated(name)?;
                // Under lazy loading this is the call that loads the code, so no launch has to.
                // SAFETY: the module is loaded and the name is terminated.
                unsafe {
                    driver::module_function(&raw mut kernel.function, module, name.as_ptr())?
                };
            }
            Ok(kernels)
        })
    }

    /// Queues the kernel on a stream of the rig's device.
    ///
    /// # Errors
    ///
    /// The driver refuses the launch.
    ///
    /// # Safety
    ///
    /// The stream must be a real one. The arguments must match the kernel's parameters in number
    /// and layout, and the memory that it touches must be its own until the stream has passed.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: Grid,
        arguments: &[&dyn Argument],
    ) -> Result {
        let mut pointers: Vec<*mut c_void> = arguments
            .iter()
            .map(|&argument| ptr::from_ref(argument).cast::<c_void>().cast_mut())
            .collect();
        let ([gx, gy, gz], [bx, by, bz]) = (grid.blocks, grid.threads);
        let (stream, pointers) = (stream.as_raw().expose_provenance(), pointers.as_mut_ptr());
        // SAFETY: the driver copies the arguments before it returns; the rest is the caller's promise.
        driver::within(self.context, || unsafe {
            driver::launch(
                self.function,
                gx,
                gy,
                gz,
                bx,
                by,
                bz,
                0,
                stream,
                pointers,
                ptr::null_mut(),
            )
        })
    }
}
