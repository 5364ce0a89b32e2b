//! The decode loop of a language model, as a CUDA graph that cudarc captures once. Each replay
//! uploads that step's tokens and positions, runs a kernel, and downloads the next tokens.
//!
//! This example needs a GPU.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["cudarc-fallback"] }
//! cudarc = { version = "0.19.10", default-features = false, features = ["driver", "nvrtc", "std"] }
//! ```

use std::array;
use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use cuda_pinned::gather::{self, Piece};
use cuda_pinned::{Device, DeviceBuf, HostView, Stream};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaStream, LaunchConfig, PushKernelArg,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const BATCH: usize = 64;
const STEPS: u32 = 1000;

/// What the kernel computes, in place of a model.
fn next_token(token: u32, position: u32) -> u32 {
    (token * 31 + position) % 50_257
}

/// One block, with a thread for each sequence.
const PTX: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry decode(.param .u64 tokens, .param .u64 positions, .param .u64 next) {
    .reg .u32 %index, %token, %position;
    .reg .u64 %at;
    mov.u32 %index, %tid.x;
    ld.param.u64 %at, [tokens];
    mad.wide.u32 %at, %index, 4, %at;
    ld.u32 %token, [%at];
    ld.param.u64 %at, [positions];
    mad.wide.u32 %at, %index, 4, %at;
    ld.u32 %position, [%at];
    mad.lo.u32 %token, %token, 31, %position;
    rem.u32 %token, %token, 50257;
    ld.param.u64 %at, [next];
    mad.wide.u32 %at, %index, 4, %at;
    st.u32 [%at], %token;
    ret;
}";

/// The host's side of a step.
struct Views {
    tokens: HostView<u32>,
    positions: HostView<u32>,
    next: HostView<u32>,
}

/// Captures one step. No handle to its device memory is returned: the graph keeps that alive.
fn capture(theirs: &Arc<CudaStream>, kernel: &CudaFunction, host: &Views) -> Result<CudaGraph> {
    let stream = Stream::from_cudarc(theirs)?;
    let gpu = stream.device();
    let buffer = || DeviceBuf::<u32>::zeroed(gpu, BATCH);
    let (tokens, positions, next) = (buffer()?, buffer()?, buffer()?);
    let addresses = [&tokens, &positions, &next].map(|buffer| buffer.device_address());
    let whole = |index| Piece::new(BATCH).host(index, 0).device(index, 0);
    gather::load_kernel(gpu)?;

    let record = || -> Result<()> {
        let (from, to) = ([&host.tokens, &host.positions], [&tokens, &positions]);
        stream.enqueue_upload_pieces(from, to, [whole(0), whole(1)])?;
        let mut launch = theirs.launch_builder(kernel);
        for address in &addresses {
            launch.arg(address);
        }
        let one_block = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (BATCH as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: these are the kernel's parameters. Each buffer has an element for each thread,
        // and lives as long as the graph because a copy in the graph uses it.
        unsafe { launch.launch(one_block) }?;
        Ok(stream.enqueue_download_pieces([&next], [&host.next], [whole(0)])?)
    };
    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let recorded = record();
    let graph = theirs.end_capture(CUgraphInstantiate_flags(0));
    recorded?;
    Ok(graph?.ok_or("the capture gave no graph")?)
}

fn main() -> Result<()> {
    if std::env::args_os().any(|argument| argument == "--sim") {
        return Err("this example needs a GPU: cudarc cannot run on the simulator".into());
    }
    // Asked before cudarc is, which panics without a driver.
    let gpu = Device::open(0).map_err(|why| format!("this example needs a GPU: {why}"))?;
    let context = CudaContext::new(gpu.ordinal())?;
    let kernel = context.load_module(PTX.into())?.load_function("decode")?;
    let stream = context.new_stream()?;

    let all = HostView::from(cuda_pinned::alloc::<u32>(&gpu, 3 * BATCH)?);
    let host = Views {
        tokens: all.slice(..BATCH)?,
        positions: all.slice(BATCH..2 * BATCH)?,
        next: all.slice(2 * BATCH..)?,
    };
    let graph = capture(&stream, &kernel, &host)?;

    let mut tokens: [u32; BATCH] = array::from_fn(|sequence| sequence as u32);
    let start = Instant::now();
    for step in 0..STEPS {
        let positions: [u32; BATCH] = array::from_fn(|sequence| step + 7 * sequence as u32);
        let expected = array::from_fn(|i| next_token(tokens[i], positions[i]));

        // The replay before this one has ended, so nothing is reading these.
        host.tokens.write(&tokens)?;
        host.positions.write(&positions)?;
        graph.launch()?;
        stream.synchronize()?;
        host.next.read(&mut tokens)?;
        assert_eq!(tokens, expected, "step {step}");
    }
    let micros = start.elapsed().as_secs_f64() * 1e6 / f64::from(STEPS);
    println!("{STEPS} steps of {BATCH} sequences, every token checked: {micros:.1} us a step");
    Ok(())
}
