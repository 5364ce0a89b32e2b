//! A decode step: a few small uploads, a kernel, a small download and a wait.

use anyhow::{Context as _, Result, ensure};
use cuda_pinned::gather::{self, Piece, Plan};
use cuda_pinned::{DeviceBuf, HostView, Stream};
use cuda_pinned_rig::{Graph, data};

use super::frame::{Bare, BareBuffer, Benchmark, Context, Row, Setting, Watch, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "step",
    about: "small uploads, a kernel, a download and a wait, by calls and as a graph",
    settings: &[
        Setting::new("inputs", "6", "6").costs(64 << 10),
        Setting::new("size", "2K", "2K").costs(64),
        Setting::new("output", "512", "512"),
        Setting::new("threads", "auto", "auto"),
        Setting::new("repeats", "100", "2"),
        Setting::new("rounds", "50", "2"),
    ],
    run,
};

const SCALE: f64 = 2.5;
const OFFSET: f64 = -1.0;

/// Sizes are in bytes. The kernel makes the output from the start of the last input.
#[derive(Clone, Copy)]
struct Shape {
    inputs: usize,
    size: usize,
    output: usize,
}

impl Shape {
    /// New inputs for each turn, so that an earlier turn's bytes cannot pass.
    fn values(self, turn: u64) -> Vec<Vec<u8>> {
        let input = |index: usize| {
            let numbers = data::random::<u32>(self.size / 8, turn << 32 | index as u64);
            Vec::from_iter(numbers.into_iter().flat_map(|x| f64::from(x).to_ne_bytes()))
        };
        Vec::from_iter((0..self.inputs).map(input))
    }

    fn launch(self, cx: &Context, stream: &Stream, from: u64, to: u64) -> Result<()> {
        // SAFETY: callers pass their last input and their output, which outlive their work and
        // their graph. Each has at least `output` bytes.
        Ok(unsafe {
            cx.rig()
                .axpb(stream, SCALE, from, OFFSET, to, self.output / 8)
        }?)
    }

    fn check(self, values: &[Vec<u8>], on_device: &[Vec<u8>], output: &[u8]) -> Result<()> {
        ensure!(values == on_device, "the uploaded data is wrong");
        let (last, _) = values[self.inputs - 1][..self.output].as_chunks();
        let results = last.iter().map(|&x| SCALE * f64::from_ne_bytes(x) + OFFSET);
        let expected = Vec::from_iter(results.flat_map(f64::to_ne_bytes));
        data::compare(output, &expected).context("the downloaded data is wrong")
    }
}

/// One side's stream and device memory.
struct Model<'a> {
    cx: &'a Context<'a>,
    shape: Shape,
    stream: Stream,
    inputs: Vec<DeviceBuf<u8>>,
    output: DeviceBuf<u8>,
}

impl<'a> Model<'a> {
    fn new(cx: &'a Context, shape: Shape) -> Result<Self> {
        let inputs = (0..shape.inputs).map(|_| DeviceBuf::zeroed(cx.device(), shape.size));
        Ok(Self {
            cx,
            shape,
            stream: Stream::new(cx.device())?,
            inputs: inputs.collect::<Result<_, _>>()?,
            output: DeviceBuf::zeroed(cx.device(), shape.output)?,
        })
    }

    fn launch(&self) -> Result<()> {
        let from = self.inputs[self.shape.inputs - 1].device_address();
        (self.shape).launch(self.cx, &self.stream, from, self.output.device_address())
    }

    fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut enqueued = Ok(());
        let graph = self.cx.rig().capture(&self.stream, || {
            enqueued = enqueue();
            Ok(())
        });
        enqueued.and(Ok(graph?))
    }

    fn check(&self, values: &[Vec<u8>], output: &[u8]) -> Result<()> {
        let mut on_device = vec![vec![0; self.shape.size]; self.shape.inputs];
        for (input, back) in self.inputs.iter().zip(&mut on_device) {
            self.stream.scope(|s| s.download(input, back))?;
        }
        self.shape.check(values, &on_device, output)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Pieces,
    Graph,
    CopyCalls,
    /// As `Pieces`, and each step also writes the views and reads the result.
    FromVecs,
}

struct Ours<'a> {
    model: Model<'a>,
    inputs: Vec<HostView<u8>>,
    output: HostView<u8>,
    up: Plan,
    down: Plan,
}

impl<'a> Ours<'a> {
    fn new(cx: &'a Context, shape: Shape) -> Result<Self> {
        gather::load_kernel(cx.device())?;
        let view = |bytes| cuda_pinned::alloc(cx.device(), bytes).map(HostView::from);
        let threads = cx.choice("threads")?.map(u32::try_from).transpose()?;
        let tuned = |plan| threads.into_iter().fold(plan, Plan::threads_per_block);
        let whole = |index| Piece::new(shape.size).host(index, 0).device(index, 0);
        Ok(Self {
            model: Model::new(cx, shape)?,
            inputs: (0..shape.inputs)
                .map(|_| view(shape.size))
                .collect::<Result<_, _>>()?,
            output: view(shape.output)?,
            up: tuned((0..shape.inputs).map(whole).collect()),
            down: tuned(Plan::new([Piece::new(shape.output)])),
        })
    }

    fn enqueue_pieces(&self) -> Result<()> {
        let Model {
            stream,
            inputs,
            output,
            ..
        } = &self.model;
        stream.enqueue_upload_pieces(&self.inputs, inputs, &self.up)?;
        self.model.launch()?;
        Ok(stream.enqueue_download_pieces([output], [&self.output], &self.down)?)
    }

    fn enqueue_copy_calls(&self) -> Result<()> {
        let Model {
            stream,
            inputs,
            output,
            ..
        } = &self.model;
        for (from, to) in self.inputs.iter().zip(inputs) {
            stream.enqueue_upload(from, to)?;
        }
        self.model.launch()?;
        Ok(stream.enqueue_download(output, &self.output)?)
    }

    fn turn(&self, way: Way, graph: &Graph, turn: Turn<'_>) -> Result<()> {
        let (stream, values) = (&self.model.stream, turn.values);
        let write = || (self.inputs.iter().zip(values)).try_for_each(|(view, x)| view.write(x));
        let mut result = vec![0; self.output.len()];
        write()?;
        turn.time(|| {
            match way {
                Way::Pieces => self.enqueue_pieces()?,
                Way::Graph => graph.launch(stream)?,
                Way::CopyCalls => self.enqueue_copy_calls()?,
                Way::FromVecs => {
                    write()?;
                    self.enqueue_pieces()?;
                }
            }
            stream.synchronize()?;
            if way == Way::FromVecs {
                self.output.read(&mut result)?;
            }
            Ok(())
        })?;
        self.model.check(values, &self.output.to_vec())
    }
}

/// `cudaHostAlloc` memory and a `cudaMemcpyAsync` for each copy.
struct Baseline<'a> {
    model: Model<'a>,
    bare: &'a Bare,
    inputs: Vec<BareBuffer<'a>>,
    output: BareBuffer<'a>,
}

impl<'a> Baseline<'a> {
    fn new(cx: &'a Context, bare: &'a Bare, shape: Shape) -> Result<Self> {
        let inputs = (0..shape.inputs).map(|_| bare.host_alloc(shape.size));
        Ok(Self {
            model: Model::new(cx, shape)?,
            bare,
            inputs: inputs.collect::<Result<_>>()?,
            output: bare.host_alloc(shape.output)?,
        })
    }

    fn capture(&mut self) -> Result<Graph> {
        let Self {
            model,
            bare,
            inputs,
            output,
        } = self;
        model.capture(|| enqueue_bare(model, bare, inputs, output))
    }

    fn turn(&mut self, graph: Option<&Graph>, turn: Turn<'_>) -> Result<()> {
        let (
            Self {
                model,
                bare,
                inputs,
                output,
            },
            values,
        ) = (self, turn.values);
        for (input, values) in inputs.iter_mut().zip(values) {
            input.copy_from_slice(values);
        }
        turn.time(|| {
            match graph {
                Some(graph) => graph.launch(&model.stream)?,
                None => enqueue_bare(model, bare, inputs, output)?,
            }
            bare.synchronize(&model.stream)
        })?;
        model.check(values, output)
    }
}

fn enqueue_bare(
    model: &Model,
    bare: &Bare,
    inputs: &[BareBuffer],
    output: &mut [u8],
) -> Result<()> {
    for (from, to) in inputs.iter().zip(&model.inputs) {
        // SAFETY: the sides have one size, outlive the graph, and are left alone until each wait.
        unsafe { bare.upload(&model.stream, from, to.device_address()) }?;
    }
    model.launch()?;
    // SAFETY: as above.
    unsafe { bare.download(&model.stream, model.output.device_address(), output) }
}

struct Turn<'a> {
    watch: &'a mut Watch,
    repeats: usize,
    values: &'a [Vec<u8>],
}

impl Turn<'_> {
    fn time(self, mut step: impl FnMut() -> Result<()>) -> Result<()> {
        // One step first, which pays for whatever the turn before has left cold.
        step()?;
        self.watch
            .time(|| (0..self.repeats).try_for_each(|_| step()))
    }
}

/// cudarc's copies from and to `Vec`s, with its event tracking off, which is its fastest.
#[cfg(feature = "interop")]
fn with_cudarc(cx: &Context, shape: Shape, turn: Turn<'_>) -> Result<()> {
    use cudarc::driver::{CudaContext, DevicePtr};

    let context = CudaContext::new(cx.device().ordinal())?;
    // SAFETY: everything here is on one stream.
    unsafe { context.disable_event_tracking() };
    let (theirs, values) = (context.new_stream()?, turn.values);
    let stream = Stream::from_cudarc(&theirs)?;
    let inputs = values.iter().map(|_| theirs.alloc_zeros::<u8>(shape.size));
    let mut inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let (output, mut result) = (
        theirs.alloc_zeros::<u8>(shape.output)?,
        vec![0; shape.output],
    );
    let [from, to] = [&inputs[shape.inputs - 1], &output].map(|x| x.device_ptr(&theirs).0);
    turn.time(|| {
        for (values, input) in values.iter().zip(&mut inputs) {
            theirs.memcpy_htod(values, input)?;
        }
        shape.launch(cx, &stream, from, to)?;
        theirs.memcpy_dtoh(&output, &mut result)?;
        Ok(theirs.synchronize()?)
    })?;
    let on_device = inputs.iter().map(|input| theirs.clone_dtoh(input));
    let on_device = on_device.collect::<Result<Vec<_>, _>>()?;
    theirs.synchronize()?;
    shape.check(values, &on_device, &result)
}

fn run(cx: &Context) -> Result<()> {
    let shape = Shape {
        inputs: cx.number("inputs")?,
        size: cx.number("size")?,
        output: cx.number("output")?,
    };
    let Shape {
        inputs,
        size,
        output,
    } = shape;
    ensure!(
        size.is_multiple_of(8) && output.is_multiple_of(8) && output <= size,
        "size and output must be multiples of 8, and output no more than size"
    );
    cx.require_memory(inputs.saturating_mul(size).saturating_mul(8))?;
    let ours = Ours::new(cx, shape)?;
    let graph = ours.model.capture(|| ours.enqueue_pieces())?;
    let mut theirs = cx
        .bare()
        .map(|bare| Baseline::new(cx, bare, shape))
        .transpose()?;
    let their_graph = theirs.as_mut().map(Baseline::capture).transpose()?;

    let (repeats, mut turns) = (cx.number("repeats")?, 0);
    let samples = interleave(cx.number("rounds")?, |way, watch| {
        turns += 1;
        let values = &shape.values(turns);
        let turn = Turn {
            watch,
            repeats,
            values,
        };
        match (way, &mut theirs) {
            (0, _) => ours.turn(Way::Pieces, &graph, turn),
            (1, _) => ours.turn(Way::Graph, &graph, turn),
            (2, _) => ours.turn(Way::CopyCalls, &graph, turn),
            (3, _) => ours.turn(Way::FromVecs, &graph, turn),
            (4, Some(theirs)) => theirs.turn(None, turn),
            (5, Some(theirs)) => theirs.turn(their_graph.as_ref(), turn),
            #[cfg(feature = "interop")]
            (6, Some(_)) => with_cudarc(cx, shape, turn),
            _ => Ok(()),
        }
    })?;
    let [pieces, replay, calls, from_vecs, bare, bare_replay, cudarc] =
        samples.map(|all| all.per(repeats));

    let threads = cx.choice("threads")?;
    let row = |name, ours, baseline, against| {
        let row = Row::time(name, ours, baseline).bytes(inputs * size + output);
        row.with("threads", threads).against(against)
    };
    let target = |ratio| ((inputs, size, output) == (6, 2 << 10, 512)).then_some(ratio);
    const CALLS: &str = "a cudaMemcpyAsync for each copy, of pinned memory";
    cx.report(row("one call each way", &pieces, &bare, CALLS).at_most(target(0.75)))?;
    let their_graph = "a graph of those cudaMemcpyAsync calls";
    cx.report(row("as a graph", &replay, &bare_replay, their_graph).at_most(target(0.5)))?;
    cx.report(row("one call for each copy", &calls, &bare, CALLS))?;
    if cfg!(feature = "interop") {
        let theirs = "cudarc's memcpy_htod and memcpy_dtoh";
        cx.report(row("from and to Vecs", &from_vecs, &cudarc, theirs))?;
    }
    Ok(())
}
