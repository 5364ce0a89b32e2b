//! Lending memory to the user's own kernels and library calls.
#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::thread;

use bytemuck::Pod;

use super::sealed::{Host, Token};
use super::{Scope, Stream, Submission, Transfer};
use crate::device::Seams;
use crate::error::{Failed, Result};
use crate::memory::{DeviceBuf, DeviceView, HostView, Owner, PinnedBuf, Registered, StableMemory};

/// Lent memory, as a kernel sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loan {
    /// The address at which the GPU reaches the memory. Zero if there is none.
    pub device_address: u64,
    /// The number of elements.
    pub len: usize,
    /// The size in bytes.
    pub bytes: usize,
    /// Whether the work may write the memory. It must leave valid elements.
    pub writable: bool,
    pub(crate) seams: Seams,
}

impl Loan {
    /// As [`HostView::seams`]. A kernel can run across them, and a copy call cannot.
    pub fn seams(&self) -> impl ExactSizeIterator<Item = usize> + use<> {
        self.seams.offsets()
    }
}

/// What [`Stream::lend`] and [`Scope::lend`] take: pinned buffers, slices and views, device
/// memory, cudarc's `CudaSlice` and references to it, and tuples and vectors of those. Sealed.
pub trait Lend: Owner {
    /// What the borrower gets: a [`Loan`], or a tuple or vector of them.
    type Loan;

    #[doc(hidden)]
    fn loan(&mut self, submission: &mut Submission<'_>) -> Result<Self::Loan>;
}

fn host_loan<T>(
    submission: &mut Submission<'_>,
    slice: *const [T],
    writable: bool,
) -> Result<Loan> {
    let (address, bytes) = (slice.expose_provenance(), slice.len() * size_of::<T>());
    let mut loan = Loan {
        device_address: 0,
        len: slice.len(),
        bytes,
        writable,
        seams: Seams::default(),
    };
    if bytes > 0 {
        let pin;
        (pin, loan.seams) = submission.require_reachable(address, bytes)?;
        loan.device_address = pin.device_address(address) as u64;
        loan.writable &= !pin.read_only;
    }
    Ok(loan)
}

fn device_loan<T>(submission: &mut Submission<'_>, view: &DeviceView<T>) -> Result<Loan> {
    let (address, bytes) = (submission.view(view)?, view.len() * size_of::<T>());
    let device_address = if bytes > 0 { address as u64 } else { 0 };
    Ok(Loan {
        device_address,
        len: view.len(),
        bytes,
        writable: true,
        seams: Seams::default(),
    })
}

macro_rules! impl_lend {
    ($([$($generics:tt)*] $type:ty: |$this:ident, $submission:ident| $loan:expr;)*) => {$(
        impl<$($generics)*> Lend for $type {
            type Loan = Loan;

            fn loan(&mut self, $submission: &mut Submission<'_>) -> Result<Loan> {
                let $this = self;
                $loan
            }
        }
    )*};
}

pub(crate) use impl_lend;

impl<T> Owner for &[T] {}
impl<T> Owner for &mut [T] {}
impl<T> Owner for &DeviceView<T> {}
impl<T> Owner for &DeviceBuf<T> {}

impl_lend! {
    [T: Copy] PinnedBuf<T>: |buffer, s| host_loan(s, &raw mut buffer[..], true);
    [T: Copy] &mut [T]: |slice, s| host_loan(s, &raw mut **slice, true);
    [T: Copy] &[T]: |slice, s| host_loan(s, *slice, false);
    [T: Copy] Arc<PinnedBuf<T>>: |buffer, s| host_loan(s, buffer.host_ptr(Token(())), false);
    // A registration of shared memory is read-only, which the loan then says.
    [O: StableMemory] Registered<O>: |buffer, s| host_loan(s, buffer.as_raw_slice(), true);
    [O: StableMemory] Arc<Registered<O>>: |buffer, s| host_loan(s, buffer.as_raw_slice(), false);
    [T: Pod] HostView<T>: |view, s| host_loan(s, view.as_raw_slice(), true);
    [T] DeviceView<T>: |view, s| device_loan(s, view);
    [T] DeviceBuf<T>: |buffer, s| device_loan(s, buffer);
    [T] &DeviceView<T>: |view, s| device_loan(s, view);
    [T] &DeviceBuf<T>: |buffer, s| device_loan(s, buffer);
}

impl<L: Lend> Lend for Vec<L> {
    type Loan = Vec<L::Loan>;

    fn loan(&mut self, submission: &mut Submission<'_>) -> Result<Self::Loan> {
        self.iter_mut().map(|item| item.loan(submission)).collect()
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Lend),*> Lend for ($($name,)*) {
            type Loan = ($($name::Loan,)*);

            fn loan(&mut self, submission: &mut Submission<'_>) -> Result<Self::Loan> {
                Ok(($(self.$index.loan(submission)?,)*))
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

/// Runs the borrower. Its panic is held back until an event stands behind what it enqueued.
fn hand_over<L: Lend, R>(
    submission: &mut Submission<'_>,
    memory: &mut L,
    borrower: impl FnOnce(L::Loan) -> R,
    result: &mut Option<thread::Result<R>>,
) -> Result<()> {
    let loan = memory.loan(submission)?;
    submission.hand_over()?;
    *result = Some(catch_unwind(AssertUnwindSafe(|| borrower(loan))));
    Ok(())
}

fn resume<R>(result: Option<thread::Result<R>>) -> Option<R> {
    result.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)))
}

impl Stream {
    /// Lends `memory` to the work that `borrower` enqueues on this stream, such as a kernel. The
    /// transfer gives it back once the stream has passed that work, and comes with the borrower's
    /// own result. If the borrower panics, the memory is released once that work has ended.
    /// On the [per-thread stream](Self::per_thread), the borrower must enqueue from the calling thread.
    ///
    /// ```
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let stream = cuda_pinned::Stream::new(&gpu)?;
    /// # fn launch(_: *mut std::ffi::c_void, _: u64, _: u64, _: usize) -> std::io::Result<()> { Ok(()) }
    /// let host = cuda_pinned::alloc::<f32>(&gpu, 256)?;
    /// let dev = cuda_pinned::DeviceBuf::<f32>::zeroed(&gpu, 256)?;
    /// let (kernel, launched) = stream.lend((host, dev.view()), |(from, to)| {
    ///     launch(stream.as_raw(), from.device_address, to.device_address, from.len)
    /// })?;
    /// launched?;
    /// let (host, _) = kernel.wait()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`NotPinned`](crate::ErrorKind::NotPinned) for host memory that this device cannot reach,
    /// and otherwise as [`upload`](Self::upload).
    pub fn lend<L: Lend + Send + 'static, R>(
        &self,
        memory: L,
        borrower: impl FnOnce(L::Loan) -> R,
    ) -> Result<(Transfer<L>, R), Failed<L>> {
        let mut result = None;
        let started = Transfer::start(self, memory, |submission, memory| {
            hand_over(submission, memory, borrower, &mut result)
        });
        let result = resume(result);
        Ok((
            started?,
            result.expect("the borrower ran before the transfer began"),
        ))
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Lends pinned slices and device memory to the work that `borrower` enqueues on the scope's
    /// stream, until the scope ends.
    ///
    /// # Errors
    /// As [`Stream::lend`].
    pub fn lend<L: Lend + Send + 'scope, R>(
        &'scope self,
        mut memory: L,
        borrower: impl FnOnce(L::Loan) -> R,
    ) -> Result<R> {
        let mut result = None;
        let submitted =
            self.submit(|submission| hand_over(submission, &mut memory, borrower, &mut result));
        self.hold(memory);
        let result = resume(result);
        submitted.map(|()| result.expect("the borrower ran before the submission ended"))
    }
}
