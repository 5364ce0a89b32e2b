//! Loading and launching the library's own kernels, and what the gather kernel does.

use std::ops::Range;
use std::sync::Arc;

use super::address::on_host;
use super::calls::{Simulator, move_bytes};
use super::machine::Class::{Enqueues, SpoilsCapture};
use super::queue::Work;
use crate::error::CudaError;
use crate::runtime::gather::{Entry, LANES, LARGE_TABLE, LINE, MAX_THREADS, TILE};
use crate::runtime::kernels::{Arguments, Functions, KernelCalls, Launch, Module};
use crate::runtime::{Direction, RawStream, Status};

/// What a launch will do. `body` runs only while claims on `ranges` hold.
pub(super) struct Effect {
    pub ranges: Vec<Range<usize>>,
    pub body: Arc<dyn Fn() + Send + Sync>,
}

/// Copies, of each piece, no more than its tiles cover. `None` if the table does not fit.
fn gather(entries: &[Entry], direction: Direction) -> Option<Effect> {
    let mut first_tile = 0;
    let copies = Vec::from_iter(entries.iter().map(|entry| {
        let (host, device) = (entry.host as usize, entry.device as usize);
        let covered = (entry.tiles_end - first_tile) as usize * TILE - host % LINE;
        first_tile = entry.tiles_end;
        let bytes = covered.min(entry.bytes as usize);
        match direction {
            Direction::Up => (host, device, bytes),
            Direction::Down => (device, host, bytes),
        }
    }));
    let sides = |&(from, to, bytes)| [from..from + bytes, to..to + bytes];
    let ranges = copies.iter().flat_map(sides).collect();
    let body = Arc::new(move || {
        // Backwards, since the kernel promises no order.
        for &(from, to, bytes) in copies.iter().rev() {
            // SAFETY: the closure runs only while its claims on these ranges hold.
            unsafe { move_bytes(on_host(from), on_host(to), bytes) };
        }
    });
    (1..=LARGE_TABLE)
        .contains(&entries.len())
        .then_some(Effect { ranges, body })
}

impl KernelCalls for Simulator {
    fn load_module(&self, module: Module) -> Status<Functions> {
        // A function belongs to its module, and to the context that loaded it.
        self.call("cuModuleLoadData", SpoilsCapture, |_, context| {
            Ok(Functions([context.0, module as usize, 0]))
        })
    }

    unsafe fn launch(&self, module: Functions, launch: Launch<'_>, stream: RawStream) -> Status {
        self.call("cuLaunchKernel", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            let (needed, effect) = match launch.arguments {
                Arguments::Gather(entries) => (Module::Gather, gather(entries, launch.direction)),
                #[cfg(feature = "packed")]
                Arguments::Packed(tiles) => (Module::Packed, super::packed::effect(tiles, launch)),
            };
            if module.0 != [context.0, needed as usize, 0] {
                return Err(CudaError::InvalidResourceHandle);
            }
            let fits = (1..=MAX_THREADS).contains(&launch.threads)
                && launch.threads.is_multiple_of(LANES)
                && launch.blocks > 0;
            let Effect { ranges, body } = effect.filter(|_| fits).ok_or(CudaError::InvalidValue)?;
            let body = move || body();
            let mut work = state.kernel(stream, &ranges, Box::new(body.clone()));
            if let Work::Touch(claims, _) = &mut work {
                // Each claim costs a look at the process's mappings.
                claims.sort_unstable();
                claims.dedup();
            }
            state.enqueue_or_record(stream, work, body).map(drop)
        })
    }
}
