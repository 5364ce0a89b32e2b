//! Reading tensors out of checkpoint files.

use std::io::{Read, Seek, SeekFrom};

use cuda_pinned::image::Layout;
use pyo3::prelude::*;

use crate::copy::host_mut;
use crate::error::Result;
use crate::header::Shard;
use crate::job::{HOST_STEP, Job, Reporter};

/// Rows of a file, to be packed at an address: the file, the first row's offset, the bytes in a
/// row, the number of rows, the step between them, and the address. It is not empty.
#[derive(Debug, FromPyObject)]
pub struct Piece(Py<Shard>, u64, usize, usize, usize, u64);

impl Piece {
    fn end(&self) -> u64 {
        self.5 + (self.2 * self.3) as u64
    }
}

/// PyTorch pads each tensor on a GPU to a multiple of this.
const ALIGNMENT: u64 = 512;

#[pyfunction]
pub fn load_to_device(py: Python<'_>, job: Job, pieces: Vec<Piece>, direct_io: bool) -> Result {
    job.run(py, |job| {
        let mut uploads = job.stager.uploads(&job.stream);
        // A view takes two CUDA calls to check, so tensors that lie side by side share one.
        for run in pieces.chunk_by(|one, next| next.5.wrapping_sub(one.end()) < ALIGNMENT) {
            let (start, end) = (run[0].5, run[run.len() - 1].end());
            // SAFETY: the range is tensors among the job's owners, and padding in their pages.
            let all = unsafe { job.view(start, (end - start) as usize) }?;
            for &Piece(ref shard, offset, width, height, pitch, address) in run {
                let (file, at) = (&shard.get().file, (address - start) as usize);
                let to = all.slice(at..at + width * height)?;
                match height {
                    1 => uploads.file(file, offset, to),
                    _ => uploads.file_2d(file, offset, Layout::new(width, height, pitch)?, to),
                };
            }
        }
        uploads.direct_io(direct_io);
        uploads.on_progress(job.reporter.watcher()).run()?;
        job.finish()
    })
}

/// It needs no GPU.
#[pyfunction]
pub fn load_to_host(py: Python<'_>, pieces: Vec<Piece>, callback: Option<Py<PyAny>>) -> Result {
    py.detach(|| {
        let reporter = Reporter::new(callback.as_ref());
        for &Piece(ref shard, offset, width, height, pitch, address) in &pieces {
            let mut file = &shard.get().file;
            // SAFETY: the range is a tensor that the caller holds, and leaves alone meanwhile.
            let tensor = unsafe { host_mut::<u8>(address as usize, width * height) };
            for (index, row) in tensor.chunks_mut(width).enumerate() {
                file.seek(SeekFrom::Start(offset + (index * pitch) as u64))?;
                for step in row.chunks_mut(HOST_STEP) {
                    file.read_exact(step)?;
                    reporter.advance(step.len() as u64)?;
                }
            }
        }
        Ok(())
    })
}
