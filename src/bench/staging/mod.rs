//! The stager's benchmarks, and the checked data that they share.

pub mod busy;
pub mod checkpoint;
pub mod files;
pub mod futures;
pub mod loaders;
pub mod memory;
pub mod per_thread;
pub mod tuning;

use std::cell::{Cell, RefCell};
use std::thread;

use anyhow::Result;
use cuda_pinned::{DeviceBuf, DeviceView, HostInfo, PinnedBuf, Stager, Stream};
use cuda_pinned_rig::data;

use super::frame::{Bare, Context, Watch};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Successive turns start this far apart, so that no turn finds its result there already.
const SHIFT: usize = 4096;
const SHIFTS: usize = 61;

/// Random bytes in ordinary memory, the same on the device, and room for copies of both.
struct Ground {
    stream: Stream,
    source: Vec<u8>,
    mirror: DeviceBuf<u8>,
    target: DeviceBuf<u8>,
    back: RefCell<Vec<u8>>,
    scratch: RefCell<PinnedBuf<u8>>,
    turns: Cell<usize>,
}

/// The bytes for each thread, so that small checks stay on one.
fn share(bytes: usize) -> usize {
    bytes.div_ceil(HostInfo::read().threads).max(4 * MIB)
}

fn random(bytes: usize, seed: u64) -> Vec<u8> {
    let mut values = vec![0; bytes];
    thread::scope(|threads| {
        for (part, index) in values.chunks_mut(share(bytes)).zip(0..) {
            threads.spawn(move || data::fill(part, seed << 16 | index));
        }
    });
    values
}

fn compare(got: &[u8], expected: &[u8]) -> Result<()> {
    if got.len() <= 32 * MIB || got.len() != expected.len() {
        return Ok(data::compare(got, expected)?);
    }
    let step = share(got.len());
    thread::scope(|threads| {
        let parts = got.chunks(step).zip(expected.chunks(step));
        let checks = Vec::from_iter(
            parts.map(|(got, expected)| threads.spawn(|| data::compare(got, expected))),
        );
        checks
            .into_iter()
            .try_for_each(|check| Ok(check.join().expect("comparing does not panic")?))
    })
}

impl Ground {
    /// For copies of up to `largest` bytes.
    fn new(cx: &Context, largest: usize) -> Result<Self> {
        // Larger than the cache, so that small copies also come from memory.
        let bytes = if cx.simulated() {
            largest
        } else {
            largest.max(GIB)
        };
        let (stream, source) = (Stream::new(cx.device())?, random(bytes + SHIFT * SHIFTS, 1));
        let mirror = DeviceBuf::zeroed(cx.device(), source.len())?;
        Stager::new(cx.device())?.upload(&stream, &source, &mirror)?;
        let ground = Self {
            target: DeviceBuf::zeroed(cx.device(), bytes)?,
            back: random(bytes, 2).into(),
            scratch: cuda_pinned::alloc(cx.device(), bytes.min(GIB))?.into(),
            turns: Cell::new(0),
            stream,
            source,
            mirror,
        };
        ground.check_device(&ground.mirror, &ground.source)?;
        Ok(ground)
    }

    /// Reads device memory back without the stager, and compares it.
    fn check_device(&self, dev: &DeviceView<u8>, expected: &[u8]) -> Result<()> {
        let mut scratch = self.scratch.borrow_mut();
        let step = scratch.len();
        for (index, part) in expected.chunks(step).enumerate() {
            let (from, to) = (
                dev.slice(index * step..index * step + part.len())?,
                &mut scratch[..part.len()],
            );
            self.stream.scope(|s| s.download(from, to))?;
            compare(&scratch[..part.len()], part)?;
        }
        Ok(())
    }

    /// How many copies of `bytes` make a turn that is long enough to time.
    fn repeats(&self, bytes: usize) -> usize {
        (self.target.len().min(256 * MIB) / bytes.max(1)).clamp(1, 500)
    }

    /// Where the next turn's `span` bytes come from, and where they go.
    fn next_places(&self, span: usize) -> (usize, usize) {
        let turn = self.turns.replace(self.turns.get() + 1);
        let to =
            turn * span.next_multiple_of(SHIFT) % (self.target.len() - span + 1) / SHIFT * SHIFT;
        (to + turn % SHIFTS * SHIFT, to)
    }

    /// One checked turn of uploads. `copy` returns once its bytes are on the device.
    fn uploads(
        &self,
        job: (usize, usize),
        watch: &mut Watch,
        copy: impl Fn(&[u8], &DeviceView<u8>) -> Result<()>,
    ) -> Result<()> {
        self.uploads_from(&self.source, job, watch, copy)
    }

    /// The same, from a copy of the source.
    fn uploads_from(
        &self,
        source: &[u8],
        (bytes, repeats): (usize, usize),
        watch: &mut Watch,
        copy: impl Fn(&[u8], &DeviceView<u8>) -> Result<()>,
    ) -> Result<()> {
        let span = bytes * repeats;
        let (from, to) = self.next_places(span);
        let (source, target) = (
            &source[from..from + span],
            self.target.slice(to..to + span)?,
        );
        let parts = parts(&target, bytes)?;
        watch.time(|| {
            source
                .chunks(bytes)
                .zip(&parts)
                .try_for_each(|(part, dev)| copy(part, dev))
        })?;
        self.check_device(&target, &self.source[from..from + span])
    }

    /// One checked turn of the driver's own calls, on ordinary memory or on `pinned`, which is a
    /// copy of the source going up.
    fn bare_turn(
        &self,
        (bare, pinned): (&Bare, Option<&mut [u8]>),
        up: bool,
        job: (usize, usize),
        watch: &mut Watch,
    ) -> Result<()> {
        let stream = &self.stream;
        if up {
            let source = pinned.as_deref().unwrap_or(&self.source);
            return self.uploads_from(source, job, watch, |from, to| {
                // SAFETY: both are equally long, and borrowed until the stream has passed.
                unsafe { bare.upload(stream, from, to.device_address()) }?;
                bare.synchronize(stream)
            });
        }
        let mut ordinary = self.back.borrow_mut();
        self.downloads_into(pinned.unwrap_or(&mut ordinary), job, watch, |from, to| {
            // SAFETY: both are equally long, and borrowed until the stream has passed.
            unsafe { bare.download(stream, from.device_address(), to) }?;
            bare.synchronize(stream)
        })
    }

    /// One checked turn of the stager's. An upload is timed until its bytes are on the device.
    fn turn(
        &self,
        stager: &Stager,
        up: bool,
        job: (usize, usize),
        watch: &mut Watch,
    ) -> Result<()> {
        let stream = &self.stream;
        if up {
            self.uploads(job, watch, |from, to| {
                stager.upload(stream, from, to)?;
                Ok(stream.synchronize()?)
            })
        } else {
            self.downloads(
                job,
                watch,
                |from, to| Ok(stager.download(stream, from, to)?),
            )
        }
    }

    /// One checked turn of downloads.
    fn downloads(
        &self,
        job: (usize, usize),
        watch: &mut Watch,
        copy: impl Fn(&DeviceView<u8>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.downloads_into(&mut self.back.borrow_mut(), job, watch, copy)
    }

    /// The same, into other memory that is as long as the target.
    fn downloads_into(
        &self,
        back: &mut [u8],
        (bytes, repeats): (usize, usize),
        watch: &mut Watch,
        copy: impl Fn(&DeviceView<u8>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let span = bytes * repeats;
        let (from, to) = self.next_places(span);
        let parts = parts(&self.mirror.slice(from..from + span)?, bytes)?;
        let back = &mut back[to..to + span];
        watch.time(|| {
            back.chunks_mut(bytes)
                .zip(&parts)
                .try_for_each(|(part, dev)| copy(dev, part))
        })?;
        compare(back, &self.source[from..from + span])
    }
}

fn parts(dev: &DeviceView<u8>, bytes: usize) -> Result<Vec<DeviceView<u8>>> {
    let starts = (0..dev.len()).step_by(bytes);
    Ok(starts
        .map(|start| dev.slice(start..start + bytes))
        .collect::<Result<_, _>>()?)
}

fn sizes(cx: &Context) -> Result<(Vec<usize>, usize)> {
    let sizes = cx.numbers("sizes")?;
    anyhow::ensure!(!sizes.contains(&0), "a size of 0 has no speed");
    let largest = sizes.iter().copied().max().unwrap_or(1);
    Ok((sizes, largest))
}

fn rounds(cx: &Context, bytes: usize) -> Result<usize> {
    // Small copies differ from the driver's by a few percent, which takes many turns to see.
    let most = if bytes <= 256 << 10 { 61 } else { 11 };
    Ok(cx
        .choice("rounds")?
        .unwrap_or((4 * GIB / bytes).clamp(3, most)))
}
