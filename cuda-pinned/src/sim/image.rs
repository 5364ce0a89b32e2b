//! Pitched copies and texture objects.

use std::ops::Range;

use super::Sim;
use super::address::on_host;
use super::calls::move_bytes;
use super::machine::{Locked, State, new_handle};
use super::queue::Work;
use super::report::ViolationKind;
use crate::error::CudaError;
use crate::runtime::image::{Copy2d, Limits, RawTexture, Rows, TextureRequest};
use crate::runtime::{Direction, RawContext, RawStream, Status};

/// The alignments are those of an H200, and the sizes those of compute capability 9.0.
pub(super) const LIMITS: Limits = Limits {
    base_alignment: 512,
    pitch_alignment: 32,
    max_width: 131_072,
    max_height: 65_000,
    max_pitch: 2_097_120,
    max_linear_len: 1 << 28,
    max_copy_pitch: i32::MAX as usize,
};

pub(super) struct Texture {
    pub context: RawContext,
    memory: Range<usize>,
}

/// # Safety
///
/// The host rows must be valid until the copy has run or their registration is released.
pub(super) unsafe fn copy_2d(
    state: &mut Locked<'_>,
    stream: RawStream,
    direction: Direction,
    copy: Copy2d,
) -> Status {
    let Copy2d {
        host,
        device,
        row_bytes,
        height,
    } = copy;
    if row_bytes == 0 || height == 0 {
        return Ok(());
    }
    let span = |rows: Rows| match rows.pitch {
        pitch if pitch < row_bytes || pitch > LIMITS.max_copy_pitch => {
            Err(CudaError::InvalidPitchValue)
        }
        pitch => Ok((height - 1).saturating_mul(pitch).saturating_add(row_bytes)),
    };
    let host_span = (host.address, span(host)?);
    let device_span = (device.address, span(device)?);
    let (claims, waits) = state.claim_copy(stream, direction, host_span, device_span)?;
    let (from, to) = match direction {
        Direction::Up => (host, device),
        Direction::Down => (device, host),
    };
    let body = move || {
        for y in 0..height {
            let at = |rows: Rows| rows.address + y * rows.pitch;
            // SAFETY: this runs only while its claims hold, and the caller vouches for the host.
            unsafe { move_bytes(at(from), at(to), row_bytes) };
        }
    };
    if state.enqueue(stream, Work::Touch(claims, Box::new(body)))? && waits {
        state.synchronize(stream)?;
    }
    Ok(())
}

impl State {
    /// Like CUDA, it accepts pageable memory.
    pub(super) fn create_texture(
        &mut self,
        context: RawContext,
        request: &TextureRequest,
    ) -> Status<RawTexture> {
        let fits = request.pitched.is_none_or(|[width, height, pitch]| {
            pitch.is_multiple_of(LIMITS.pitch_alignment)
                && pitch <= LIMITS.max_pitch
                && width <= LIMITS.max_width
                && height <= LIMITS.max_height
        });
        if !fits || !request.address.is_multiple_of(LIMITS.base_alignment) {
            return Err(CudaError::InvalidValue);
        }
        let handle = RawTexture(new_handle() as u64);
        let memory = request.address..request.address + request.bytes;
        self.textures.insert(handle, Texture { context, memory });
        Ok(handle)
    }

    pub(super) fn destroy_texture(&mut self, handle: RawTexture) -> Status {
        let Some(Texture { context, memory }) = self.textures.remove(&handle) else {
            self.violate(ViolationKind::UnknownHandle, handle.0 as usize);
            return Err(CudaError::InvalidValue);
        };
        if self.memory.find(context, on_host(memory.start)).is_none() {
            self.violate(ViolationKind::ReleasedUnderTexture, memory.start);
        }
        Ok(())
    }
}

impl Sim {
    /// The addresses that a texture object reads, for [`launch_over`](Self::launch_over). `None`
    /// if the handle is not live.
    pub fn texture_memory(&self, handle: u64) -> Option<Range<usize>> {
        let state = self.machine.lock();
        Some(state.textures.get(&RawTexture(handle))?.memory.clone())
    }
}
