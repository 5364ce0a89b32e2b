//! cudarc's slices as memory to lend.
//!
//! A loan owns or borrows its slice until the work has ended. So that work must follow the slice's
//! earlier uses, but no later use has to be told of it.

use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut};

use super::adopt::move_to_our_stream;
use super::handles::home_beside;
use super::ordering;
use super::slices::{Pointer, Slice};
use crate::error::Result;
use crate::memory::{Foreign, GivenUp, Owner, Token};
use crate::transfer::{Lend, Loan, Submission};

fn loan<M>(
    submission: &mut Submission<'_>,
    (memory, pointer): (M, Pointer<M>),
    (home, mut loan): (Arc<CudaStream>, Loan),
) -> Result<Loan> {
    let ours = home_beside(submission.stream(), &home)?;
    if loan.bytes > 0 {
        let mut slice = Slice::new(memory, home, pointer);
        loan.device_address = ordering::follow(&mut slice, &ours, submission)? as u64;
    }
    Ok(loan)
}

/// The slice's stream, and its loan without the address.
fn describe<T>(slice: &CudaSlice<T>, writable: bool) -> (Arc<CudaStream>, Loan) {
    let loan = Loan {
        device_address: 0,
        len: slice.len(),
        bytes: slice.num_bytes(),
        writable,
        seams: Default::default(),
    };
    (Arc::clone(slice.stream()), loan)
}

impl<T> Owner for CudaSlice<T> {
    fn leak(&self, _: Token) -> usize {
        self.num_bytes()
    }

    fn give_up(mut self, holds: &mut GivenUp<'_>)
    where
        Self: 'static,
    {
        match move_to_our_stream(&mut self) {
            Some(device) => holds.add(Foreign {
                device,
                bytes: self.num_bytes(),
                value: Some(self),
            }),
            None => holds.add(self),
        }
    }
}

impl<T> Lend for CudaSlice<T> {
    type Loan = Loan;

    fn loan(&mut self, submission: &mut Submission<'_>) -> Result<Loan> {
        let what = describe(self, true);
        loan(
            submission,
            (self, |slice, on| slice.device_ptr_mut(on)),
            what,
        )
    }
}

impl<T> Owner for &mut CudaSlice<T> {}
impl<T> Owner for &CudaSlice<T> {}

impl<T> Lend for &mut CudaSlice<T> {
    type Loan = Loan;

    fn loan(&mut self, submission: &mut Submission<'_>) -> Result<Loan> {
        CudaSlice::loan(self, submission)
    }
}

/// The loan is not writable.
impl<T> Lend for &CudaSlice<T> {
    type Loan = Loan;

    fn loan(&mut self, submission: &mut Submission<'_>) -> Result<Loan> {
        let what = describe(self, false);
        loan(submission, (*self, |slice, on| slice.device_ptr(on)), what)
    }
}
