//! Pieces that are one run on the host, which the copy engines can carry whole.

use super::options::Options;
use super::table::{LONG_PIECE, Located, for_each_launch};
use crate::error::Result;
use crate::runtime::Direction;
use crate::runtime::kernels::Functions;
use crate::transfer::Submission;

/// Longer pieces are cut, so that one table's worth is under 64 MiB.
const LONGEST: usize = 48 << 10;

fn cut(piece: Located) -> impl Iterator<Item = Located> {
    (0..piece.bytes).step_by(LONGEST).map(move |done| Located {
        host: piece.host + done,
        device: piece.device + done,
        bytes: LONGEST.min(piece.bytes - done),
    })
}

/// The pieces in the order of the host, if they are all of one range there, each byte once.
fn as_one_run(pieces: impl Iterator<Item = Located> + Clone, total: usize) -> Option<Vec<Located>> {
    let (start, end) = (pieces.clone()).fold((usize::MAX, 0), |(start, end), piece| {
        (start.min(piece.host), end.max(piece.host + piece.bytes))
    });
    if end - start != total {
        return None;
    }
    let mut run = Vec::from_iter(pieces.flat_map(cut));
    run.sort_unstable_by_key(|piece| piece.host);
    let has_no_gap = run.is_sorted_by(|one, next| one.host + one.bytes == next.host);
    has_no_gap.then_some(run)
}

/// Moves the pieces through scratch. Returns `false`, with nothing enqueued, unless they are one
/// long run on the host and there is scratch.
///
/// # Safety
/// Each piece lies in bound device memory, and in pinned host memory that stays as the direction
/// needs until the work ends. They have the host's addresses, and no byte is written twice. There
/// are `count` of them, with `total` bytes.
pub(super) unsafe fn relay(
    submission: &mut Submission<'_>,
    (kernel, direction): (Functions, Direction),
    options: &Options,
    pieces: impl Iterator<Item = Located> + Clone,
    (count, total): (usize, usize),
) -> Result<bool> {
    let settings = submission.device().scratch_settings();
    // 4096 pieces of 4 KiB moved at 28 GB/s this way, and at 44 directly.
    let is_long =
        total >= settings.least_bytes && total / count >= LONG_PIECE.min(settings.least_bytes);
    if !is_long || options.max_blocks.is_some() || submission.is_recording() {
        return Ok(false);
    }
    let Some(run) = as_one_run(pieces, total) else {
        return Ok(false);
    };
    let (start, pin) = (run[0].host, submission.pin_at(run[0].host, direction)?);
    if !pin.is_some_and(|pin| pin.holds_across_seams(start, total)) {
        return Ok(false);
    }
    // Each launch may wait for one of the user's kernels. A short table hides behind a copy if it
    // is the first going up, or the last coming down.
    let tables = match direction {
        Direction::Up => Vec::from_iter(run.rchunks(options.per_launch).rev()),
        Direction::Down => Vec::from_iter(run.chunks(options.per_launch)),
    };
    let chunk = |table: &&[Located]| (table[0].host, table.iter().map(|one| one.bytes).sum());
    let chunks = Vec::from_iter(tables.iter().map(chunk));
    let options = Options {
        max_blocks: Some(settings.blocks(submission.device(), 2)),
        ..*options
    };
    let launch = |kernels: &mut Submission<'_>, number: usize, scratch: usize| {
        let pieces = tables[number].iter().map(|&piece| Located {
            host: piece.host - chunks[number].0 + scratch,
            ..piece
        });
        for_each_launch(pieces, direction, &options, |launch, bytes| {
            // SAFETY: the pieces lie in bound device memory, and in their chunk's scratch.
            unsafe { kernels.launch(kernel, launch, bytes) }
        })
    };
    // SAFETY: the chunks are the pieces' own host bytes, for which the caller vouches.
    unsafe { submission.relay(direction, &chunks, launch) }
}
