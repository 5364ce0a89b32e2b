//! The batch copy.

use super::address::on_host;
use super::calls::{Simulator, copy};
use super::machine::Class::Enqueues;
use super::queue::Work;
use crate::error::CudaError;
use crate::runtime::gather::BatchCalls;
use crate::runtime::{Direction, RawStream, Status};

impl BatchCalls for Simulator {
    fn has_batch_copy(&self) -> bool {
        !self.0.is_forked() && self.0.lock().options.batch_copy
    }

    unsafe fn copy_batch(
        &self,
        to: &mut [u64],
        from: &mut [u64],
        bytes: &mut [usize],
        stream: RawStream,
    ) -> Status {
        self.call("cuMemcpyBatchAsync", Enqueues, |state, context| {
            if !state.options.batch_copy {
                return Err(CudaError::NotSupported);
            }
            if stream.0 <= RawStream::LEGACY.0 || bytes.is_empty() || bytes.contains(&0) {
                return Err(CudaError::InvalidValue);
            }
            let stream = state.resolve(context, stream)?;
            if state.capture_origin(stream)?.is_some() {
                return Err(CudaError::StreamCaptureUnsupported);
            }
            let mut addresses = to.iter().chain(&*from);
            if addresses.any(|&address| state.is_misaddressed(context, address as usize)) {
                return state
                    .enqueue(stream, Work::Stray(Box::new(|| {})))
                    .map(drop);
            }
            // Backwards, since a batch promises no order.
            (0..bytes.len()).rev().try_for_each(|i| {
                let (from, to) = (on_host(from[i] as usize), on_host(to[i] as usize));
                let (direction, host, device) = match state.memory.find(context, to) {
                    Some(region) if region.is_device() => (Direction::Up, from, to),
                    _ => (Direction::Down, to, from),
                };
                // SAFETY: the batch call asks the same of its caller.
                unsafe { copy(state, stream, direction, host, device, bytes[i]) }
            })
        })
    }
}
