//! One allocation of device memory, and who keeps it alive.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::{Owner, Token};
use crate::device::{Cuda, Device};
use crate::error::Result;
use crate::runtime::RawStream;

/// Where device memory came from, and so how it goes back.
pub(crate) trait Backing: Send + Sync {
    /// Makes `stream` wait until the memory exists.
    fn order_before(&self, _cuda: &Cuda<'_>, _stream: RawStream) -> Result<()> {
        Ok(())
    }

    /// Readies the memory for a graph, which may run on any stream, at any time.
    fn prepare_for_graph(&self) -> Result<()> {
        Ok(())
    }

    /// Whether it has to hear of [`last_view_gone`](Self::last_view_gone).
    fn counts_views(&self) -> bool {
        false
    }

    /// Hears that the user has let go of `memory`, which is this. If that is its last hold, this
    /// thread goes on to release it.
    fn last_view_gone(&self, _memory: &Arc<DeviceMemory>) {}

    /// Called once nothing uses the memory, and not again after a success.
    fn release(&mut self, device: &Device) -> Result<()>;
}

/// One allocation, kept alive by its views and by the work in flight on them.
pub(crate) struct DeviceMemory {
    pub device: Device,
    pub bytes: usize,
    /// `None` if there is nothing to release.
    pub backing: Option<Box<dyn Backing>>,
}

impl DeviceMemory {
    pub(super) fn release(&mut self) -> Result<()> {
        if let Some(backing) = &mut self.backing {
            self.device.refuse_if_forked()?;
            backing.release(&self.device)?;
            self.backing = None;
        }
        Ok(())
    }
}

impl Owner for DeviceMemory {
    fn leak(&self, _: Token) -> usize {
        self.bytes
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if let Err(error) = self.release() {
            self.backing = self.device.leak_if_forked(self.backing.take(), 0).flatten();
            self.device
                .report(self.bytes, &error.with_bytes(self.bytes));
        }
    }
}

/// A view's hold on its memory. Work in flight holds the memory alone.
#[derive(Clone)]
pub(crate) struct ViewHold {
    pub memory: Arc<DeviceMemory>,
    /// Shared by the views, if the backing counts them.
    views: Option<Arc<()>>,
}

impl ViewHold {
    pub(super) fn new(memory: DeviceMemory) -> Self {
        let counts = memory.backing.as_ref().is_some_and(|b| b.counts_views());
        Self {
            memory: Arc::new(memory),
            views: counts.then(Arc::default),
        }
    }

    /// One that does not count among the views.
    pub(super) fn for_work(&self) -> Self {
        let (memory, views) = (Arc::clone(&self.memory), None);
        Self { memory, views }
    }
}

impl Drop for ViewHold {
    fn drop(&mut self) {
        let (memory, last) = (&self.memory, self.views.take().and_then(Arc::into_inner));
        if let (Some(()), Some(backing)) = (last, &memory.backing) {
            (memory.device).unless_forked(|| backing.last_view_gone(memory));
        }
    }
}
