//! One tensor, or a part of it, and where its bytes lie.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use safetensors::tensor::{Dtype, TensorInfo};

use crate::error::{Error, ErrorKind, Result};
use crate::image::Layout;
use crate::memory::within;
use crate::staging::UploadJob;
use crate::trace::impl_debug;
use crate::transfer::DeviceDestination;

pub(super) struct Shard {
    pub path: PathBuf,
    pub file: File,
}

/// A tensor in a checkpoint's file, or a [slice](Self::slice) of one. It keeps that file open, and
/// holds none of its data.
#[derive(Clone)]
pub struct Tensor {
    shard: Arc<Shard>,
    pub(super) name: Arc<str>,
    dtype: Dtype,
    shape: Vec<usize>,
    /// The shape of the whole tensor, if this is a slice.
    stored_shape: Option<Vec<usize>>,
    /// Where its data starts in the file, in bits.
    start: u128,
    rows: Rows,
}

/// Runs of bytes in the file.
#[derive(Clone, Copy)]
struct Rows {
    bytes: usize,
    count: usize,
    pitch: usize,
}

impl Rows {
    fn one(bytes: usize) -> Self {
        Self {
            bytes,
            count: 1,
            pitch: bytes,
        }
    }
}

impl Tensor {
    /// `info` is from a header that has been checked.
    pub(super) fn new(
        shard: &Arc<Shard>,
        name: String,
        info: &TensorInfo,
        data_start: u64,
    ) -> Self {
        let (start, end) = info.data_offsets;
        Self {
            shard: Arc::clone(shard),
            name: name.into(),
            dtype: info.dtype,
            shape: info.shape.clone(),
            stored_shape: None,
            start: 8 * u128::from(data_start + start as u64),
            rows: Rows::one(end - start),
        }
    }

    /// Its name in the checkpoint.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its elements, which are little-endian.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Its length in each dimension. The data is in row-major order.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The size of its data.
    pub fn bytes(&self) -> usize {
        self.rows.bytes * self.rows.count
    }

    /// The file that it is in.
    pub fn path(&self) -> &Path {
        &self.shard.path
    }

    /// The part that lies in `range` along the dimension `dim`. Only that part is read, and it
    /// arrives with no gaps.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`], and [`ErrorKind::Misaligned`] if it would split a byte of elements
    /// that are smaller than that. A slice can be sliced again, unless its runs of bytes would no
    /// longer be evenly spaced in the file: that is [`ErrorKind::NotContiguous`].
    pub fn slice(&self, dim: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        self.narrow(dim, range).map_err(|error| {
            error.at(format!(
                "{:?}, of the shape {:?}, has no such slice",
                self.name, self.shape
            ))
        })
    }

    fn narrow(&self, dim: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let Some(&len) = self.shape.get(dim) else {
            let message = format!("there is no dimension {dim}");
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        };
        let (range, mut part) = (within(range, len)?, self.clone());
        let stored = part.stored_shape.get_or_insert_with(|| self.shape.clone());
        part.shape[dim] = range.len();
        if part.shape.contains(&0) {
            part.rows = Rows::one(0);
            return Ok(part);
        }
        // From the innermost dimension out, in bits. None overflows, as the whole tensor does not.
        let mut stride = self.dtype.bitsize();
        let (mut run, mut count, mut pitch) = (stride, 1, 0);
        for (axis, (&len, &stored)) in part.shape.iter().zip(&*stored).enumerate().rev() {
            if axis == dim {
                part.start += (range.start * stride) as u128;
            }
            if count == 1 && run == stride {
                run *= len;
            } else if count == 1 {
                (count, pitch) = (len, stride);
            } else if len == 1 || count * pitch == stride {
                count *= len;
            } else {
                let message = "its runs of bytes would not be evenly spaced";
                return Err(Error::new(ErrorKind::NotContiguous, message));
            }
            stride *= stored;
        }
        let pitch = if count == 1 { run } else { pitch };
        if part.start % 8 != 0 || run % 8 != 0 || pitch % 8 != 0 {
            let message = format!("it would split a byte of {} values", self.dtype);
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        part.rows = Rows {
            bytes: run / 8,
            count,
            pitch: pitch / 8,
        };
        Ok(part)
    }

    /// Reads its data on the calling thread, for use on the host. Any number of readers can run at
    /// once. A file that has shrunk since it was opened gives an error, and never an early end.
    pub fn reader(&self) -> impl Read + '_ {
        Reader {
            tensor: self,
            done: 0,
        }
    }

    fn offset(&self) -> u64 {
        (self.start / 8) as u64
    }
}

impl_debug!([] Tensor, |this| "Tensor({:?}, {} {:?})", this.name, this.dtype, this.shape);

struct Reader<'a> {
    tensor: &'a Tensor,
    done: usize,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let read = <File as std::os::unix::fs::FileExt>::read_at;
        #[cfg(windows)]
        let read = <File as std::os::windows::fs::FileExt>::seek_read;
        let Tensor {
            shard, rows, name, ..
        } = self.tensor;
        if buffer.is_empty() || self.done == self.tensor.bytes() {
            return Ok(0);
        }
        let (row, column) = (self.done / rows.bytes, self.done % rows.bytes);
        let room = buffer.len().min(rows.bytes - column);
        let offset = self.tensor.offset() + (row * rows.pitch + column) as u64;
        let got = read(&shard.file, &mut buffer[..room], offset)?;
        if got == 0 {
            let message = format!("{} was cut short within {name:?}", shard.path.display());
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        self.done += got;
        Ok(got)
    }
}

impl<'a> UploadJob<'a> {
    /// Adds a tensor of a checkpoint, as [`file`](Self::file) would its bytes. `destination` has
    /// just as many bytes, in elements of any type. An error of this piece names the tensor.
    pub fn tensor<T: Pod>(
        &mut self,
        tensor: &'a Tensor,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let Rows {
            bytes,
            count,
            pitch,
        } = tensor.rows;
        let layout = Layout::new(bytes, count, pitch).expect("the rows lie in a checked file");
        self.tensor_rows(
            tensor.name(),
            (&tensor.shard.file, tensor.offset(), layout),
            destination,
        )
    }
}
