//! Batches of `f64` through upload, a kernel and download, double-buffered on two streams: while
//! the kernel works on one batch, the other is copied, checked and refilled.
//!
//! `cargo run --example pipeline`, with `-- --sim` to use the simulator.

use std::error::Error;

use cuda_pinned::{Device, DeviceBuf, DeviceView, PinnedBuf, Stream, Transfer, Upload};
use cuda_pinned_rig::Rig;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BATCH: usize = 1 << 18;
/// The last batch is short.
const TOTAL: usize = 7 * BATCH + 12_345;
const SCALE: f64 = 2.5;
const OFFSET: f64 = -1.0;

/// The memory for one batch. It is allocated once, since pinning is slow.
struct Slot {
    input: PinnedBuf<f64>,
    dev: DeviceBuf<f64>,
    output: PinnedBuf<f64>,
}

/// A slot whose upload and kernel are queued. The upload owns the input until it is waited for.
struct InFlight {
    upload: Upload<PinnedBuf<f64>>,
    kernel: Transfer<DeviceView<f64>>,
    dev: DeviceBuf<f64>,
    output: PinnedBuf<f64>,
    first: usize,
    len: usize,
}

struct Pipeline {
    rig: Rig,
    copies: Stream,
    compute: Stream,
}

impl Slot {
    fn new(gpu: &Device) -> Result<Self> {
        Ok(Self {
            input: cuda_pinned::alloc(gpu, BATCH)?,
            dev: DeviceBuf::zeroed(gpu, BATCH)?,
            output: cuda_pinned::alloc(gpu, BATCH)?,
        })
    }
}

impl Pipeline {
    /// Fills the slot with the values from `first` on, and queues their upload and the kernel.
    fn start(&self, mut slot: Slot, first: usize) -> Result<InFlight> {
        let len = BATCH.min(TOTAL - first);
        for (x, index) in slot.input[..len].iter_mut().zip(first..) {
            *x = index as f64;
        }
        let values = slot.dev.slice(..len)?;
        let upload = self.copies.upload_range(slot.input, ..len, &values)?;

        // The GPU waits here, and the CPU goes on.
        self.compute.wait_for(&upload)?;
        let (kernel, launched) = self.compute.lend(values, |loan| {
            let (stream, at) = (&self.compute, loan.device_address);
            // SAFETY: the loan keeps the values alive until the stream has passed. Their upload
            // is ordered before the kernel, and their download after it.
            unsafe { self.rig.axpb(stream, SCALE, at, OFFSET, at, loan.len) }
        })?;
        launched?;
        Ok(InFlight {
            upload,
            kernel,
            dev: slot.dev,
            output: slot.output,
            first,
            len,
        })
    }

    /// Downloads and checks the results, and gives the slot back.
    fn finish(&self, batch: InFlight) -> Result<Slot> {
        let InFlight { dev, len, .. } = batch;
        self.copies.wait_for(&batch.kernel)?;
        let results = dev.slice(..len)?;
        let download = self.copies.download_range(results, batch.output, ..len)?;
        let input = batch.upload.wait()?;
        batch.kernel.wait()?;
        let output = download.wait()?;

        for (y, index) in output[..len].iter().zip(batch.first..) {
            if *y != SCALE * index as f64 + OFFSET {
                return Err(format!("result {index} is wrong: {y}").into());
            }
        }
        Ok(Slot { input, dev, output })
    }
}

fn main() -> Result<()> {
    // The rig opens the GPU or the simulator, and stands in for your own way to launch kernels.
    let rig = Rig::from_args()?;
    let gpu = rig.device().clone();
    let pipeline = Pipeline {
        rig,
        copies: Stream::new(&gpu)?,
        compute: Stream::new(&gpu)?,
    };

    let mut free = Slot::new(&gpu)?;
    let mut current = pipeline.start(Slot::new(&gpu)?, 0)?;
    for first in (BATCH..TOTAL).step_by(BATCH) {
        let next = pipeline.start(free, first)?;
        free = pipeline.finish(current)?;
        current = next;
    }
    pipeline.finish(current)?;

    let (batches, name) = (TOTAL.div_ceil(BATCH), gpu.info().name);
    println!("{TOTAL} values in {batches} batches on {name}: every result is right");
    Ok(())
}
