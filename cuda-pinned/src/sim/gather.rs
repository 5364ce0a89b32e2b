//! The gather kernel and the batch copy.

use std::sync::Arc;

use super::address::on_host;
use super::calls::{Simulator, copy, move_bytes};
use super::machine::Class::{Enqueues, SpoilsCapture};
use super::queue::Work;
use crate::error::CudaError;
use crate::runtime::gather::{
    GatherCalls, LANES, LARGE_TABLE, LINE, Launch, MAX_THREADS, RawKernel, TILE,
};
use crate::runtime::{Direction, RawStream, Status};

/// The source, destination and size of what the kernel would copy: of each piece, no more than
/// its tiles cover.
fn copies(launch: Launch<'_>) -> Vec<(usize, usize, usize)> {
    let mut first_tile = 0;
    Vec::from_iter(launch.entries.iter().map(|entry| {
        let (host, device) = (entry.host as usize, entry.device as usize);
        let covered = (entry.tiles_end - first_tile) as usize * TILE - host % LINE;
        first_tile = entry.tiles_end;
        let bytes = covered.min(entry.bytes as usize);
        match launch.direction {
            Direction::Up => (host, device, bytes),
            Direction::Down => (device, host, bytes),
        }
    }))
}

impl GatherCalls for Simulator {
    fn load_gather_kernel(&self) -> Status<RawKernel> {
        self.0
            .call("cuModuleLoadData", SpoilsCapture, |_, context| {
                // A function belongs to the context that loaded it.
                let [tiny, small, large] = [context.0; 3];
                Ok(RawKernel { tiny, small, large })
            })
    }

    unsafe fn launch_gather(
        &self,
        kernel: RawKernel,
        launch: Launch<'_>,
        stream: RawStream,
    ) -> Status {
        self.0.call("cuLaunchKernel", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            if kernel.small != context.0 {
                return Err(CudaError::InvalidResourceHandle);
            }
            let fits = (1..=LARGE_TABLE).contains(&launch.entries.len())
                && (1..=MAX_THREADS).contains(&launch.threads)
                && launch.threads.is_multiple_of(LANES)
                && launch.blocks > 0;
            if !fits {
                return Err(CudaError::InvalidValue);
            }
            let copies = Arc::<[_]>::from(copies(launch));
            let sides = |&(from, to, bytes)| [from..from + bytes, to..to + bytes];
            let ranges = Vec::from_iter(copies.iter().flat_map(sides));
            let body = move || {
                // Backwards, since the kernel promises no order.
                for &(from, to, bytes) in copies.iter().rev() {
                    // SAFETY: the closure runs only while its claims on these ranges hold.
                    unsafe { move_bytes(on_host(from), on_host(to), bytes) };
                }
            };
            let mut work = state.kernel(stream, &ranges, Box::new(body.clone()));
            if let Work::Touch(claims, _) = &mut work {
                // Each claim costs a look at the process's mappings.
                claims.sort_unstable();
                claims.dedup();
            }
            state.enqueue_or_record(stream, work, body).map(drop)
        })
    }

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
        self.0
            .call("cuMemcpyBatchAsync", Enqueues, |state, context| {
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
