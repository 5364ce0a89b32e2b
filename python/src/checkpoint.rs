//! The library's checkpoints and headers, as Python sees them.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::io::Read;
use std::path::PathBuf;

use cuda_pinned::safetensors::{self, Checkpoint, Dtype, Tensor};
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::job::HOST_STEP;

/// A tensor in a file, or a slice of one.
#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct Stored(pub Tensor);

#[pymethods]
impl Stored {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// Its dtype as the format spells it, its shape and its size.
    fn describe(&self) -> (String, &[usize], usize) {
        let Self(tensor) = self;
        (tensor.dtype().to_string(), tensor.shape(), tensor.bytes())
    }

    /// Whether `other` has the same dtype, shape and bytes.
    fn equals(&self, py: Python<'_>, other: &Self) -> Result<bool> {
        let (one, other) = (&self.0, &other.0);
        if (one.dtype(), one.shape()) != (other.dtype(), other.shape()) {
            return Ok(false);
        }
        let (mut readers, mut parts) = ([one.reader(), other.reader()], [Vec::new(), Vec::new()]);
        for _ in 0..one.bytes().div_ceil(HOST_STEP) {
            for (reader, part) in readers.iter_mut().zip(&mut parts) {
                part.clear();
                py.detach(|| reader.take(HOST_STEP as u64).read_to_end(part))?;
            }
            if parts[0] != parts[1] {
                return Ok(false);
            }
            py.check_signals()?;
        }
        Ok(true)
    }

    fn slice(&self, dim: usize, start: usize, stop: usize) -> Result<Self> {
        Ok(Self(self.0.slice(dim, start..stop)?))
    }
}

#[pyfunction]
pub fn open_checkpoint(py: Python<'_>, path: PathBuf) -> Result<Vec<Stored>> {
    py.detach(|| {
        Ok(Checkpoint::open(path)?
            .tensors()
            .iter()
            .cloned()
            .map(Stored)
            .collect())
    })
}

/// Each of `tensors` is a name, a dtype as the format spells it, and a shape.
#[pyfunction]
pub fn encode_header(
    tensors: Vec<(String, String, Vec<usize>)>,
    metadata: HashMap<String, String>,
) -> Result<Vec<u8>> {
    let typed = tensors.into_iter().map(|(name, dtype, shape)| {
        let dtype = serde_json::from_value::<Dtype>(dtype.into());
        Ok((
            name,
            dtype.map_err(|why| Failure::Named("ArgumentError", why.to_string()))?,
            shape,
        ))
    });
    Ok(safetensors::encode_header(
        typed.collect::<Result<Vec<_>>>()?,
        metadata,
    )?)
}
