//! Batches through upload, kernel and download, against the slowest stage run alone.
//!
//! A link carries less in each direction when both are busy, so there are two fair ways to say how
//! long the copying takes. Each gets a row, with the kernel made to take just as long.

use std::mem;
use std::time::Duration;

use anyhow::{Result, ensure};
use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
use cuda_pinned_rig::Rig;

use super::frame::{Benchmark, Context, Row, Samples, Setting, Watch, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "pipeline",
    about: "upload, kernel and download overlapped, against the slowest stage alone",
    settings: &[
        Setting::new("batch", "8M", "16K"),
        Setting::new("batches", "64", "6"),
        Setting::new("slots", "4", "2"),
        Setting::new("rounds", "5", "1"),
    ],
    run,
};

const SCALE: f64 = 1.5;
const OFFSET: f64 = 0.25;

/// The part of the work that a pass does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    All,
    Kernel,
    Upload,
    Download,
    BothCopies,
}

fn run(cx: &Context) -> Result<()> {
    let (rounds, batches) = (cx.number("rounds")?, cx.number("batches")?);
    let len = cx.number("batch")?.div_ceil(size_of::<f64>());
    let slots = cx.number("slots")?;
    // The simulator's device memory is the host's.
    let buffers = 2 * batches + if cx.simulated() { slots } else { 0 };
    cx.require_memory(buffers.saturating_mul((len * size_of::<f64>()).max(4096)))?;
    let mut line = Line::new(cx, len, batches, slots)?;
    let bytes = len * batches * size_of::<f64>();

    let stages = [Stage::BothCopies];
    let (whole, slowest) = line.measure(rounds, &stages)?;
    let row = Row::time("vs both copies at once", &whole, &slowest).at_most(1.15);
    cx.report(row.bytes(bytes).against("the slowest stage"))?;

    let stages = [Stage::Upload, Stage::Download];
    let (whole, slowest) = line.measure(rounds, &stages)?;
    let row = Row::time("vs one copy alone", &whole, &slowest);
    cx.report(row.bytes(bytes).against("the slowest stage"))
}

struct Line<'a> {
    rig: &'a Rig,
    /// For uploads, kernels and downloads.
    streams: [Stream; 3],
    inputs: Vec<PinnedBuf<f64>>,
    outputs: Vec<PinnedBuf<f64>>,
    /// Batches take turns in these.
    slots: Vec<DeviceBuf<f64>>,
    /// What downloads read when nothing orders them after the uploads.
    spare: DeviceBuf<f64>,
    /// How long the GPU is kept busy after each batch's arithmetic.
    padding: Duration,
}

impl<'a> Line<'a> {
    fn new(cx: &Context<'a>, len: usize, batches: usize, slots: usize) -> Result<Self> {
        let device = cx.device();
        let input = |batch| PinnedBuf::from_fn(device, len, |i| (batch * len + i) as f64);
        let output = |_| cuda_pinned::alloc(device, len);
        let slot = |_| DeviceBuf::zeroed(device, len);
        let stream = || Stream::new(device);
        Ok(Self {
            rig: cx.rig(),
            streams: [stream()?, stream()?, stream()?],
            inputs: (0..batches).map(input).collect::<Result<_, _>>()?,
            outputs: (0..batches).map(output).collect::<Result<_, _>>()?,
            slots: (0..slots).map(slot).collect::<Result<_, _>>()?,
            spare: slot(0)?,
            padding: Duration::ZERO,
        })
    }

    /// The whole pipeline and its slowest stage, with the kernel as slow as the slowest of `copies`.
    fn measure(&mut self, rounds: usize, copies: &[Stage]) -> Result<(Samples, Samples)> {
        let mut goal = 0f64;
        for &stage in copies {
            goal = goal.max(self.seconds_a_batch(stage)?);
        }
        // The first step learns what a kernel costs beyond its padding, and the second refines it.
        self.padding = Duration::from_secs_f64(goal);
        for _ in 0..2 {
            let excess = self.seconds_a_batch(Stage::Kernel)? - goal;
            self.padding = Duration::from_secs_f64((self.padding.as_secs_f64() - excess).max(0.0));
        }

        let stages = [&[Stage::All, Stage::Kernel], copies].concat();
        let [whole, alone @ ..] = interleave::<4>(rounds, |way, watch| match stages.get(way) {
            Some(Stage::All) => self.checked_pass(watch),
            Some(&stage) => watch.time(|| self.pass(stage)),
            None => Ok(()),
        })?;
        let seconds = |samples: &Samples| samples.median().unwrap_or(0.0);
        let alone = alone.into_iter();
        let slowest = alone.max_by(|one, other| seconds(one).total_cmp(&seconds(other)));
        Ok((whole, slowest.unwrap_or_default()))
    }

    fn seconds_a_batch(&mut self, stage: Stage) -> Result<f64> {
        let [samples] = interleave(3, |_, watch| watch.time(|| self.pass(stage)))?;
        Ok(samples.per(self.inputs.len()).median().unwrap_or(0.0))
    }

    /// It leaves zeros in the outputs, as the other passes do, so no old result can pass for new.
    fn checked_pass(&mut self, watch: &mut Watch) -> Result<()> {
        watch.time(|| self.pass(Stage::All))?;
        for (batch, (input, output)) in self.inputs.iter().zip(&mut self.outputs).enumerate() {
            let mut pairs = input.iter().zip(output.iter());
            ensure!(
                pairs.all(|(x, y)| *y == SCALE * x + OFFSET),
                "batch {batch} has a wrong result"
            );
            output.fill(0.0);
        }
        // Without this, the next pass would meet the CPU's cache full of its memory.
        self.pass(Stage::BothCopies)
    }

    fn pass(&mut self, stage: Stage) -> Result<()> {
        let [up, compute, down] = &self.streams;
        let all = stage == Stage::All;
        let (mut uploads, mut kernels, mut downloads) = (Vec::new(), Vec::new(), Vec::new());
        for batch in 0..self.inputs.len() {
            let slot = &self.slots[batch % self.slots.len()];
            if matches!(stage, Stage::All | Stage::Upload | Stage::BothCopies) {
                if all && let Some(earlier) = batch.checked_sub(self.slots.len()) {
                    up.wait_for(&downloads[earlier])?;
                }
                uploads.push(up.upload(mem::take(&mut self.inputs[batch]), slot)?);
            }
            if matches!(stage, Stage::All | Stage::Kernel) {
                if all {
                    compute.wait_for(&uploads[batch])?;
                }
                let (kernel, launched) = compute.lend(slot.view(), |loan| {
                    let at = loan.device_address;
                    // SAFETY: the loan keeps the slot alive, and events order its other uses.
                    unsafe { self.rig.axpb(compute, SCALE, at, OFFSET, at, loan.len) }?;
                    self.rig.busy(compute, self.padding)
                })?;
                launched?;
                kernels.push(kernel);
            }
            if matches!(stage, Stage::All | Stage::Download | Stage::BothCopies) {
                if all {
                    down.wait_for(&kernels[batch])?;
                }
                let source = if all { slot } else { &self.spare };
                downloads.push(down.download(source, mem::take(&mut self.outputs[batch]))?);
            }
        }
        for (input, upload) in self.inputs.iter_mut().zip(uploads) {
            *input = upload.wait()?;
        }
        for kernel in kernels {
            kernel.wait()?;
        }
        for (output, download) in self.outputs.iter_mut().zip(downloads) {
            *output = download.wait()?;
        }
        Ok(())
    }
}
