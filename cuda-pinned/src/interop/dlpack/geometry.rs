//! The arithmetic of shapes and strides, which never overflows.
#![forbid(unsafe_code)]

use crate::error::{Error, ErrorKind, Result};

/// NumPy's limit. It also bounds how much of a producer's shape is read.
const MAX_DIMENSIONS: usize = 64;

pub(super) fn require_few_dimensions(ndim: usize) -> Result<()> {
    if ndim > MAX_DIMENSIONS {
        let message = format!("a tensor has at most {MAX_DIMENSIONS} dimensions, not {ndim}");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(())
}

/// `count * size`, if a pointer can be moved that far.
fn bytes(count: usize, size: usize) -> Option<usize> {
    count
        .checked_mul(size)
        .filter(|&bytes| isize::try_from(bytes).is_ok())
}

/// The number of elements, of `size` bytes each.
pub(super) fn count(shape: &[usize], size: usize) -> Result<usize> {
    // An empty tensor's other dimensions must fit too, or its strides would not.
    let all = shape.iter().try_fold(size, |all, &n| bytes(n.max(1), all));
    if all.is_none() {
        let message = format!("the shape {shape:?} of {size}-byte elements overflows a size");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok(shape.iter().product())
}

/// The strides, in elements, of a shape that [`count`] has accepted.
pub(super) fn row_major(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    strides
}

/// The bytes from the start of the first element to the end of the last.
pub(super) fn span(shape: &[usize], strides: &[usize], size: usize) -> Result<usize> {
    if strides.len() != shape.len() {
        let message = format!("the shape {shape:?} needs a stride for each axis, not {strides:?}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    let mut axes = shape.iter().zip(strides);
    let span = axes.try_fold(size, |span, (&n, &stride)| {
        span.checked_add(bytes(n.saturating_sub(1), bytes(stride, size)?)?)
    });
    match span {
        Some(_) if shape.contains(&0) => Ok(0),
        Some(span) => Ok(span),
        None => {
            let message = format!("the strides {strides:?} of the shape {shape:?} overflow a size");
            Err(Error::new(ErrorKind::TooLarge, message))
        }
    }
}

/// A slice over any other layout would cover bytes that are not the tensor's.
pub(super) fn require_row_major(shape: &[usize], strides: &[i64]) -> Result<()> {
    let expected = row_major(shape);
    // Producers give any stride to an axis that is never stepped along.
    let fits = |axis: usize| shape[axis] == 1 || strides[axis] == expected[axis] as i64;
    if shape.contains(&0) || (0..shape.len()).all(fits) {
        return Ok(());
    }
    let message = format!(
        "the shape {shape:?} has the strides {strides:?}, not {expected:?}; make the tensor \
         contiguous first"
    );
    Err(Error::new(ErrorKind::NotContiguous, message))
}
