//! Scattered pieces, against a loop of copies, the batch call and one copy of the same bytes.
//!
//! The pieces are shuffled on both sides. Before each turn the destination is zeroed, and after it
//! every byte is compared.

use std::ffi::c_void;
use std::mem;

use anyhow::{Context as _, Result, bail, ensure};
use cuda_pinned::gather::{Method, Piece, Pieces, Plan, load_kernel};
use cuda_pinned::{DeviceBuf, PinnedBuf, Pool, Stream};
use cuda_pinned_rig::data;
use cuda_pinned_sys::{Api, v12, v13};

use super::frame::{
    Bare, Benchmark, Context, Direction, Row, Samples, Setting, Status, Watch, interleave,
};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "gather",
    about: "scattered pieces, against the faster of a copy loop and the batch call, and one copy",
    settings: &[
        Setting::new("parts", "targets,methods", PARTS),
        Setting::new("pieces", "4096", "24"),
        Setting::new("rounds", "9", "1"),
        // For `methods`.
        Setting::new("sizes", "512,4K,32K,128K,512K,1M,4M", "512,4K"),
        // For `tuning`, which changes one of these at a time from the default.
        Setting::new("tuning_sizes", "4K", "4K"),
        Setting::new("blocks", "16,32,128", "2"),
        Setting::new("threads", "256,1024", "64"),
        Setting::new("per_launch", "128,680", "5"),
    ],
    run,
};

const PARTS: &str = "targets,methods,tuning";
const KIB: usize = 1 << 10;
/// Larger pieces are fewer, so that no job passes this.
const MAX_BYTES: usize = 128 << 20;

fn run(cx: &Context) -> Result<()> {
    load_kernel(cx.device())?;
    for part in cx.words("parts")? {
        match part {
            "targets" => targets(cx)?,
            "methods" => methods(cx)?,
            "tuning" => tuning(cx)?,
            _ => bail!("there is no part {part:?}; there are: {PARTS}"),
        }
    }
    Ok(())
}

fn targets(cx: &Context) -> Result<()> {
    let rounds = cx.number("rounds")?;
    for (pooled, shape) in [(false, "one"), (true, "pooled")] {
        let mut job = Job::new(cx, 4 * KIB, pooled)?;
        let plan = Plan::new(job.pieces.clone());
        for direction in [Direction::Up, Direction::Down] {
            let ways = [
                Way::Unplanned,
                Way::Planned(&plan),
                Way::Loop,
                Way::Batch,
                Way::Link,
            ];
            let [checked, reused, looped, batched, pinned] = job.time(rounds, direction, ways)?;
            let (rival, against) = match (batched.median(), looped.median()) {
                (Some(batch), Some(each)) if batch < each => (&batched, "cudaMemcpyBatchAsync"),
                _ => (&looped, "a loop of cudaMemcpyAsync"),
            };
            for (name, ours, share) in [("checked", &checked, 0.7), ("reused", &reused, 0.8)] {
                let report = |row: Row| cx.report(row.with("buffers", Some(shape)));
                report(job.row(name, direction, ours, rival).against(against))?;
                let row = job.row(name, direction, ours, &pinned);
                report(row.of_pinned().at_least(share))?;
            }
        }
    }
    let mut job = Job::new(cx, 32 * KIB, false)?;
    for direction in [Direction::Up, Direction::Down] {
        let [ours, link] = job.time(rounds, direction, [Way::Unplanned, Way::Link])?;
        cx.report(job.row("checked", direction, &ours, &link).at_least(0.85))?;
    }
    Ok(())
}

fn methods(cx: &Context) -> Result<()> {
    let rounds = cx.number("rounds")?.div_ceil(3);
    for size in cx.numbers("sizes")? {
        let mut job = Job::new(cx, size, false)?;
        let plan = Plan::new(job.pieces.clone());
        let chosen = plan.method(&job.stream, &job.hosts)?;
        let plans = [Method::Kernel, Method::Batch, Method::Loop].map(|m| plan.clone().prefer(m));
        for direction in [Direction::Up, Direction::Down] {
            let [kernel, batch, looped] = plans.each_ref().map(Way::Planned);
            let ways = [kernel, batch, looped, Way::Link];
            let [ours @ .., link] = job.time(rounds, direction, ways)?;
            for (plan, ours) in plans.iter().zip(&ours) {
                let used = plan.method(&job.stream, &job.hosts)?;
                let row = job.row(&format!("{used:?}").to_lowercase(), direction, ours, &link);
                cx.report(row.with("chosen", (used == chosen).then_some("yes")))?;
            }
        }
    }
    Ok(())
}

fn tuning(cx: &Context) -> Result<()> {
    let rounds = cx.number("rounds")?.div_ceil(2);
    let mut choices = vec![(None, None, None)];
    choices.extend(
        cx.numbers("blocks")?
            .into_iter()
            .map(|n| (Some(n), None, None)),
    );
    choices.extend(
        cx.numbers("threads")?
            .into_iter()
            .map(|n| (None, Some(n), None)),
    );
    choices.extend(
        cx.numbers("per_launch")?
            .into_iter()
            .map(|n| (None, None, Some(n))),
    );
    for size in cx.numbers("tuning_sizes")? {
        let mut job = Job::new(cx, size, false)?;
        for direction in [Direction::Up, Direction::Down] {
            for &(blocks, threads, per_launch) in &choices {
                let mut plan = Plan::new(job.pieces.clone()).prefer(Method::Kernel);
                if let Some(blocks) = blocks {
                    plan = plan.max_blocks(blocks.try_into().context("too many blocks")?);
                }
                if let Some(threads) = threads {
                    plan = plan.threads_per_block(threads.try_into().context("too many threads")?);
                }
                if let Some(pieces) = per_launch {
                    plan = plan.pieces_per_launch(pieces);
                }
                let [ours, link] = job.time(rounds, direction, [Way::Planned(&plan), Way::Link])?;
                let row = job.row("kernel", direction, &ours, &link);
                let row = row.with("blocks", blocks).with("threads", threads);
                cx.report(row.with("per_launch", per_launch))?;
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Way<'a> {
    /// Ours, from a slice of pieces, so with every check.
    Unplanned,
    Planned(&'a Plan),
    Loop,
    Batch,
    /// One copy of all the bytes from or to one pinned buffer, unshuffled.
    Link,
}

struct Job<'a> {
    bare: Option<&'a Bare>,
    stream: Stream,
    size: usize,
    /// The host slot and the device slot of each piece.
    slots: Vec<(usize, usize)>,
    pieces: Vec<Piece>,
    /// One for all the pieces, or one for each.
    hosts: Vec<PinnedBuf<u8>>,
    device: DeviceBuf<u8>,
    zeros: DeviceBuf<u8>,
    /// What the two sides hold after a move.
    on_host: PinnedBuf<u8>,
    on_device: PinnedBuf<u8>,
    read_back: PinnedBuf<u8>,
}

pub fn shuffled(count: usize, seed: u64) -> Vec<usize> {
    let (keys, mut order) = (data::random::<u64>(count, seed), Vec::from_iter(0..count));
    order.sort_by_key(|&index| keys[index]);
    order
}

impl<'a> Job<'a> {
    fn new(cx: &Context<'a>, size: usize, pooled: bool) -> Result<Self> {
        ensure!(size <= MAX_BYTES, "a piece has {MAX_BYTES} bytes at most");
        let (gpu, count) = (cx.device(), cx.number("pieces")?.min(MAX_BYTES / size));
        let bytes = count * size;
        let whole = || cuda_pinned::alloc::<u8>(gpu, bytes);
        let slots = Vec::from_iter(shuffled(count, 1).into_iter().zip(shuffled(count, 2)));
        let (mut on_host, mut on_device) = (whole()?, whole()?);
        data::fill(&mut on_host, 3);
        for &(host, device) in &slots {
            on_device[device * size..][..size].copy_from_slice(&on_host[host * size..][..size]);
        }
        let hosts = if pooled {
            let pool = Pool::builder(gpu).build()?;
            Result::<_, cuda_pinned::Error>::from_iter((0..count).map(|_| pool.alloc(size)))?
        } else {
            vec![whole()?]
        };
        let piece = |&(host, device): &(usize, usize)| {
            let (index, offset) = if pooled { (host, 0) } else { (0, host * size) };
            Piece::new(size)
                .host(index, offset)
                .device(0, device * size)
        };
        Ok(Self {
            bare: cx.bare(),
            stream: Stream::new(gpu)?,
            size,
            pieces: slots.iter().map(piece).collect(),
            slots,
            hosts,
            device: DeviceBuf::zeroed(gpu, bytes)?,
            zeros: DeviceBuf::zeroed(gpu, bytes)?,
            on_host,
            on_device,
            read_back: whole()?,
        })
    }

    fn row(&self, name: &str, direction: Direction, ours: &Samples, baseline: &Samples) -> Row {
        let name = format!("{name} {direction:?}").to_lowercase();
        Row::speed(&name, self.device.len(), ours, baseline)
            .against("one cudaMemcpyAsync")
            .with("piece", Some(self.size))
    }

    fn time<const N: usize>(
        &mut self,
        rounds: usize,
        direction: Direction,
        ways: [Way<'_>; N],
    ) -> Result<[Samples; N]> {
        let each = self.hosts[0].len();
        match direction {
            Direction::Up => (self.hosts.iter_mut().zip(self.on_host.chunks(each)))
                .for_each(|(host, bytes)| host.copy_from_slice(bytes)),
            Direction::Down => (self.stream).scope(|s| s.upload(&self.on_device, &self.device))?,
        }
        let pieces = self.pieces.clone();
        interleave(rounds, |way, watch| {
            if let (Way::Link, Some(bare)) = (ways[way], self.bare) {
                return self.one_copy(bare, direction, watch);
            }
            self.zero_destination(direction)?;
            let moved = match (ways[way], self.bare) {
                (Way::Unplanned, _) => self.ours(&pieces, direction, watch).map(|()| true),
                (Way::Planned(plan), _) => self.ours(plan, direction, watch).map(|()| true),
                (way, Some(bare)) => self.baseline(bare, way, direction, watch),
                (_, None) => Ok(false),
            };
            if moved? {
                self.check(direction)?;
            }
            Ok(())
        })
    }

    /// By the GPU, so that the memory is not left in the CPU's cache.
    fn zero_destination(&mut self, direction: Direction) -> Result<()> {
        let zeros = self.zeros.slice(..self.hosts[0].len())?;
        if direction == Direction::Down {
            let mut hosts = self.hosts.iter_mut();
            (self.stream).scope(|s| hosts.try_for_each(|host| s.download(&zeros, host)))?;
        } else {
            (self.stream).scope(|s| s.download(&self.zeros, &mut self.read_back))?;
            (self.stream).scope(|s| s.upload(&self.read_back, &self.device))?;
        }
        Ok(())
    }

    /// One checked turn of [`Way::Link`].
    fn one_copy(&mut self, bare: &Bare, direction: Direction, watch: &mut Watch) -> Result<()> {
        let (stream, device) = (&self.stream, self.device.device_address());
        stream.scope(|s| s.download(&self.zeros, &mut self.read_back))?;
        if direction == Direction::Up {
            stream.scope(|s| s.upload(&self.read_back, &self.device))?;
        }
        watch.time(|| {
            // SAFETY: both sides are equally long, and the job's until the wait below.
            let enqueued = unsafe {
                match direction {
                    Direction::Up => bare.upload(stream, &self.on_device, device),
                    Direction::Down => bare.download(stream, device, &mut self.read_back),
                }
            };
            bare.synchronize(stream).and(enqueued)
        })?;
        if direction == Direction::Up {
            stream.scope(|s| s.download(&self.device, &mut self.read_back))?;
        }
        Ok(data::compare(&self.read_back, &self.on_device)?)
    }

    fn check(&mut self, direction: Direction) -> Result<()> {
        if direction == Direction::Up {
            (self.stream).scope(|s| s.download(&self.device, &mut self.read_back))?;
            return Ok(data::compare(&self.read_back, &self.on_device)?);
        }
        let mut pairs = self
            .hosts
            .iter()
            .zip(self.on_host.chunks(self.hosts[0].len()));
        Ok(pairs.try_for_each(|(host, expected)| data::compare(host, expected))?)
    }

    fn ours(&mut self, pieces: impl Pieces, direction: Direction, watch: &mut Watch) -> Result<()> {
        let (hosts, stream, device) = (mem::take(&mut self.hosts), &self.stream, [&self.device]);
        let moved = watch.time(|| match direction {
            Direction::Up => stream.upload_pieces(hosts, device, pieces)?.wait(),
            Direction::Down => stream.download_pieces(device, hosts, pieces)?.wait(),
        });
        self.hosts = moved.map_err(cuda_pinned::Error::from)?;
        Ok(())
    }

    /// Gives `false` if this CUDA cannot do it. The lists of addresses are made outside the timing.
    fn baseline(
        &mut self,
        bare: &Bare,
        way: Way<'_>,
        direction: Direction,
        watch: &mut Watch,
    ) -> Result<bool> {
        let each = self.hosts[0].len();
        let (slots, size) = (&self.slots, self.size);
        let starts = Vec::from_iter(self.hosts.iter_mut().map(|host| host.as_mut_ptr()));
        let pair = |&(host, device): &(usize, usize)| {
            let host = starts[host * size / each].wrapping_add(host * size % each);
            let device = self.device.device_address() as usize + device * size;
            match direction {
                Direction::Up => (device as *mut c_void, host.cast::<c_void>()),
                Direction::Down => (host.cast(), device as *mut c_void),
            }
        };
        let (mut to, mut from): (Vec<_>, Vec<_>) = slots.iter().map(pair).unzip();
        let (stream, count) = (self.stream.as_raw(), slots.len());

        if !matches!(way, Way::Batch) {
            watch.time(|| {
                let enqueued = to.iter().zip(&from).try_for_each(|(&to, &from)| {
                    // SAFETY: both ranges are the job's, which is borrowed until the wait below.
                    unsafe { bare.cudaMemcpyAsync(to, from, size, direction, stream) }
                });
                bare.synchronize(&self.stream).and(enqueued)
            })?;
            return Ok(true);
        }

        let mut sizes = vec![size; count];
        let (to, from, sizes) = (to.as_mut_ptr(), from.as_mut_ptr(), sizes.as_mut_ptr());
        macro_rules! time_batch {
            ($api:ident, $cuda:ident $(, $failed_at:expr)?) => {{
                let Ok(call) = $api.cudaMemcpyBatchAsync() else {
                    return Ok(false);
                };
                let mut order = $cuda::cudaMemcpyAttributes {
                    srcAccessOrder: $cuda::cudaMemcpySrcAccessOrder::cudaMemcpySrcAccessOrderStream,
                    ..Default::default()
                };
                watch.time(|| {
                    // SAFETY: each list has `count` entries, for ranges that are as in the loop.
                    let status = unsafe {
                        let (from, stream) = (from.cast(), stream.cast());
                        call(to, from, sizes, count, &mut order, &mut 0, 1, $($failed_at,)? stream)
                    };
                    let enqueued = Status(status.0).check("cudaMemcpyBatchAsync");
                    bare.synchronize(&self.stream).and(enqueued)
                })?;
            }};
        }
        match bare.library.api() {
            _ if self.stream.device().info().driver_version < (12, 8) => return Ok(false),
            Api::V12(api) => time_batch!(api, v12, &mut 0),
            Api::V13(api) => time_batch!(api, v13),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
