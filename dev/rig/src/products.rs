//! bf16 matrix products by cuBLAS, which stand for a user's model that is computing.

use std::ffi::{c_int, c_void};

use cuda_pinned::{DeviceBuf, Stream};
use libloading::Library;

use crate::driver::{self, Handle};
use crate::{Backend, Error, Result, Rig};

/// `CUDA_R_16BF`, `CUBLAS_COMPUTE_32F` and `CUBLAS_GEMM_DEFAULT`.
const BF16: c_int = 14;
const IN_F32: c_int = 68;
const ANY_ALGORITHM: c_int = -1;

#[rustfmt::skip]
type Gemm = unsafe extern "system" fn(
    Handle, c_int, c_int, c_int, c_int, c_int, *const f32,
    u64, c_int, c_int, u64, c_int, c_int, *const f32, u64, c_int, c_int, c_int, c_int,
) -> c_int;

/// Two matrices of bell-shaped values, and a stream on which to multiply them.
#[derive(Debug)]
pub struct Products {
    context: Handle,
    cublas: Handle,
    stream: Stream,
    shape: [c_int; 3],
    matrices: [DeviceBuf<u16>; 3],
    library: Library,
}

fn check(status: c_int) -> Result {
    (status == 0)
        .then_some(())
        .ok_or(Error::Refused("a call of cuBLAS failed"))
}

impl Rig {
    /// For products of `rows` by `inner` with `inner` by `columns`.
    ///
    /// # Errors
    ///
    /// The rig is a simulator, or cuBLAS cannot be loaded or fails.
    pub fn products(&self, shape @ [rows, inner, columns]: [u16; 3]) -> Result<Products> {
        let Backend::Gpu(gpu) = &self.backend else {
            return Err(Error::Refused("the simulator cannot run cuBLAS"));
        };
        // SAFETY: cuBLAS is fit to load at any time.
        let open = |major| unsafe { Library::new(format!("libcublas.so.{major}")) };
        let (library, stream) = (open(13).or_else(|_| open(12))?, Stream::new(self.device())?);
        // Zeros would draw less power, and so run at a higher clock.
        let mut rng = fastrand::Rng::with_seed(1);
        let mut value = || ((rng.f32() + rng.f32() + rng.f32() - 1.5).to_bits() >> 16) as u16;
        let mut matrix = |height: u16, width: u16| -> Result<_> {
            let values = Vec::from_iter((0..u32::from(height) * u32::from(width)).map(|_| value()));
            let matrix = DeviceBuf::zeroed(self.device(), values.len())?;
            stream.scope(|s| s.upload(&values, &matrix))?;
            Ok(matrix)
        };
        let matrices = [
            matrix(rows, inner)?,
            matrix(inner, columns)?,
            matrix(rows, columns)?,
        ];
        let mut cublas = 0;
        // SAFETY: the signatures are those of cublas_api.h, and the stream is live.
        driver::within(gpu.context, || unsafe {
            type Create = unsafe extern "system" fn(*mut Handle) -> c_int;
            type SetStream = unsafe extern "system" fn(Handle, *mut c_void) -> c_int;
            check(library.get::<Create>("cublasCreate_v2")?(&mut cublas))?;
            check(library.get::<SetStream>("cublasSetStream_v2")?(
                cublas,
                stream.as_raw(),
            ))
        })?;
        Ok(Products {
            context: gpu.context,
            cublas,
            stream,
            shape: shape.map(c_int::from),
            matrices,
            library,
        })
    }
}

impl Products {
    /// The operations in one of them.
    pub fn flop(&self) -> usize {
        2 * self
            .shape
            .iter()
            .map(|&len| len as usize)
            .product::<usize>()
    }

    /// Runs `count` of them, and waits.
    ///
    /// # Errors
    ///
    /// cuBLAS or the stream fails.
    pub fn run(&mut self, count: usize) -> Result {
        let [rows, inner, columns] = self.shape;
        let [left, right, result] = self.matrices.each_ref().map(|one| one.device_address());
        // SAFETY: the signature is that of cublas_api.h, whose matrices lie by columns. They have
        // these sizes, and are borrowed until the wait below.
        let enqueued = driver::within(self.context, || unsafe {
            let gemm = self.library.get::<Gemm>("cublasGemmEx")?;
            #[rustfmt::skip]
            let multiply = |_| check(gemm(
                self.cublas, 0, 0, columns, rows, inner, &1.0, right, BF16, columns,
                left, BF16, inner, &0.0, result, BF16, columns, IN_F32, ANY_ALGORITHM,
            ));
            (0..count).try_for_each(multiply)
        });
        self.stream.synchronize()?;
        enqueued
    }
}

impl Drop for Products {
    fn drop(&mut self) {
        // SAFETY: the signature is that of cublas_api.h, and the handle is not used again.
        _ = driver::within(self.context, || unsafe {
            type Destroy = unsafe extern "system" fn(Handle) -> c_int;
            check(self.library.get::<Destroy>("cublasDestroy_v2")?(
                self.cublas,
            ))
        });
    }
}
