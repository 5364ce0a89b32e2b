//! Batches of `f64` through upload, a kernel and download, double-buffered on two streams: while
//! the kernel works on one batch, the other is copied, checked and refilled.
//!
//! cudarc launches the kernel. With `--sim` a closure stands in for it, and no GPU is needed.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["cudarc-fallback", "sim"] }
//! cudarc = { version = "0.19", default-features = false, features = ["driver", "nvrtc", "std"] }
//! ```

use std::error::Error;
use std::sync::Arc;
use std::{env, ptr, slice};

use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, DeviceView, Loan, PinnedBuf, Stream, Transfer, Upload};
use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};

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
    kernel: Kernel,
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
            // SAFETY: the loan keeps the values alive until the stream has passed. Their upload
            // is ordered before the kernel, and their download after it.
            unsafe { self.kernel.launch(&self.compute, loan) }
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
    let (kernel, compute) = Kernel::load()?;
    let gpu = compute.device().clone();
    let copies = Stream::new(&gpu)?;
    let pipeline = Pipeline {
        kernel,
        copies,
        compute,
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

/// `x[i] = a * x[i] + b` for each `i` below `len`. Yours would come from `nvcc --ptx`.
const PTX: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry axpb(.param .u64 x, .param .u32 len, .param .f64 a, .param .f64 b) {
    .reg .pred past;
    .reg .u32 i, width, thread, n;
    .reg .u64 at;
    .reg .f64 value, scale, offset;
    mov.u32 i, %ctaid.x;
    mov.u32 width, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 i, i, width, thread;
    ld.param.u32 n, [len];
    setp.ge.u32 past, i, n;
    @past ret;
    ld.param.u64 at, [x];
    ld.param.f64 scale, [a];
    ld.param.f64 offset, [b];
    mad.wide.u32 at, i, 8, at;
    ld.f64 value, [at];
    mul.rn.f64 value, value, scale;
    add.rn.f64 value, value, offset;
    st.f64 [at], value;
    ret;
}";

/// Replace this with your own way to launch kernels.
enum Kernel {
    Gpu(Arc<CudaStream>, CudaFunction),
    Sim(Sim),
}

impl Kernel {
    /// The kernel, and the stream that it runs on.
    fn load() -> Result<(Self, Stream)> {
        if env::args().any(|argument| argument == "--sim") {
            let sim = Sim::new();
            let stream = Stream::new(&sim.device(0)?)?;
            return Ok((Self::Sim(sim), stream));
        }
        // Asked before cudarc is, which panics without a driver.
        let context = CudaContext::new(Device::open(0)?.ordinal())?;
        let function = context.load_module(PTX.into())?.load_function("axpb")?;
        let theirs = context.new_stream()?;
        let stream = Stream::from_cudarc(&theirs)?;
        Ok((Self::Gpu(theirs, function), stream))
    }

    /// # Safety
    ///
    /// `stream` is the one from `load`. `values` are `f64`s that are lent to it, and that nothing
    /// else uses while the kernel runs.
    unsafe fn launch(&self, stream: &Stream, values: Loan) -> Result<()> {
        match self {
            Self::Gpu(theirs, function) => {
                let len = u32::try_from(values.len)?;
                let mut launch = theirs.launch_builder(function);
                launch
                    .arg(&values.device_address)
                    .arg(&len)
                    .arg(&SCALE)
                    .arg(&OFFSET);
                // SAFETY: these are the kernel's parameters, and the caller vouches for the memory.
                unsafe { launch.launch(LaunchConfig::for_num_elems(len)) }?;
            }
            Self::Sim(sim) => sim.launch(stream, move || {
                let first = ptr::with_exposed_provenance_mut::<f64>(values.device_address as usize);
                // SAFETY: the simulator's device memory is host memory, and the caller lends it.
                for x in unsafe { slice::from_raw_parts_mut(first, values.len) } {
                    *x = SCALE * *x + OFFSET;
                }
            })?,
        }
        Ok(())
    }
}
