//! Transfers beside matrix products: how fast each is, and how much of their speed the products keep.
//!
//! Under each load the data goes down, comes up into zeroed memory, and is compared.
#![forbid(unsafe_code)]

use std::time::Instant;
use std::{mem, thread};

use anyhow::{Result, bail};
use cuda_pinned::gather::{Piece, Plan};
use cuda_pinned::packed::{self, Packed};
use cuda_pinned::{DeviceBuf, PinnedBuf, Pool, Stager, Stream};
use cuda_pinned_rig::{Products, data};

use super::frame::{Benchmark, Context, Direction, Route, Row, Setting, Side, interleave};
use super::gather::shuffled;
use super::packed::{Case, KV_BLOCK, check, download, repeated, upload};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "beside",
    about: "packed and scattered transfers beside cuBLAS products, against a pinned copy",
    settings: &[
        Setting::new("works", WORKS, WORKS),
        // As for `packed`.
        Setting::new("weights_file", "none", "none"),
        Setting::new("kv_file", "none", "none"),
        Setting::new("size", "1G", "128K").costs(6),
        Setting::new("pieces", "4096", "8").costs(12 * KV_BLOCK),
        Setting::new("rounds", "3", "1"),
        // The work of one turn of products.
        Setting::new("gigaflop", "70000", "1"),
        // Every combination of these is run.
        Setting::new("scratch", "auto", "auto"),
        Setting::new("least", "auto", "auto"),
        Setting::new("slots", "auto", "auto"),
        Setting::new("grid", "auto", "auto"),
        Setting::new("part", "auto", "auto"),
        Setting::new("blocks", "auto", "auto"),
        Setting::new("threads", "auto", "auto"),
    ],
    run,
};

const WORKS: &str = "plain,weights,kv,random,run,scattered,batch,run-4K,scattered-4K,staged";
const TUNED: [&str; 7] = [
    "scratch", "least", "slots", "grid", "part", "blocks", "threads",
];
const SHAPES: [(&str, [u16; 3]); 2] = [
    ("large", [4096, 4096, 14336]),
    ("small", [2048, 3072, 3072]),
];

/// The host's side of a work.
enum Host {
    Plain(PinnedBuf<u8>),
    Packed(Pool, Packed),
    Pieces(Vec<PinnedBuf<u8>>, Plan),
    Staged(Stager, Vec<u8>),
}

struct Work {
    case: Case,
    bytes: usize,
    stream: Stream,
    host: Host,
    source: DeviceBuf<u8>,
    restored: DeviceBuf<u8>,
    read_back: PinnedBuf<u8>,
}

/// The least for a work alone and beside products, and that each shape of products keeps.
fn targets(name: &str) -> [Option<f64>; 4] {
    match name {
        "weights" => [1.38, 1.1, 0.88, 0.88].map(Some),
        "kv" => [1.28, 1.0, 0.88, 0.88].map(Some),
        "random" => [Some(0.9), None, None, None],
        "run" => [0.85, 0.7, 0.88, 0.88].map(Some),
        "scattered" => [Some(0.85), None, Some(0.7), Some(0.5)],
        _ => [None; 4],
    }
}

fn run(cx: &Context) -> Result<()> {
    let mut loads = Vec::new();
    for (name, shape) in SHAPES {
        let gigaflop = cx.number("gigaflop")?;
        match cx.rig().products(shape) {
            Ok(products) => {
                let count = gigaflop.div_ceil(products.flop() / 1_000_000_000);
                loads.push((name, products, count));
            }
            Err(error) => cx.note(&format!(
                "skipped: the rows beside {name} products: {error}"
            ))?,
        }
    }
    let mut tunings = vec![Vec::new()];
    for setting in TUNED {
        let (values, earlier) = (cx.choices(setting)?, mem::take(&mut tunings));
        for tuning in earlier {
            tunings.extend(values.iter().map(|&value| [&tuning[..], &[value]].concat()));
        }
    }
    let usual_scratch = cx.device().set_max_scratch(0)?;
    let mut measure_all = || {
        for name in cx.words("works")? {
            let Some(mut work) = Work::new(cx, name)? else {
                continue;
            };
            for tuning in &tunings {
                work.tune(cx, tuning, usual_scratch)?;
                for row in work.measure(cx, name, &mut loads)? {
                    let noted = TUNED.iter().zip(tuning);
                    cx.report(noted.fold(row, |row, (name, &value)| row.with(name, value)))?;
                }
            }
        }
        Ok(())
    };
    let result = measure_all();
    cx.device().set_max_scratch(usual_scratch)?;
    cx.device().tune_scratch([None; 3]);
    packed::set_part_bytes(cx.device(), None)?;
    result
}

impl Work {
    fn new(cx: &Context, name: &str) -> Result<Option<Self>> {
        let (gpu, size) = (cx.device(), cx.number("size")?);
        let piece = if name.ends_with("-4K") {
            4 << 10
        } else {
            KV_BLOCK
        };
        // Half of a cache's blocks, in random order.
        let blocks = (cx.number("pieces")? * piece).div_ceil(KV_BLOCK);
        let some = shuffled(2 * blocks, 1)[..blocks].to_vec();
        let (contents, indices) = match name {
            "weights" => (repeated(cx, "weights_file", size)?, None),
            "kv" => (repeated(cx, "kv_file", 2 * blocks * KV_BLOCK)?, Some(some)),
            "plain" | "random" => (Some(data::random(size, 2)), None),
            _ => (Some(data::random(2 * blocks * KV_BLOCK, 2)), Some(some)),
        };
        let Some(contents) = contents else {
            return Ok(None);
        };
        let bytes = indices.as_ref().map_or(size, |_| blocks * KV_BLOCK);
        let pieces = |room: usize, plan: fn(Plan) -> Plan| -> Result<_> {
            let starts = indices.iter().flatten().map(|index| index * KV_BLOCK);
            let on_device = starts.flat_map(|start| (start..start + KV_BLOCK).step_by(piece));
            let pairs = shuffled(room / piece, 3).into_iter().zip(on_device);
            let pieces =
                pairs.map(|(slot, at)| Piece::new(piece).host(0, slot * piece).device(0, at));
            Ok(Host::Pieces(
                vec![cuda_pinned::alloc(gpu, room)?],
                plan(pieces.collect()),
            ))
        };
        let host = match name {
            "plain" => Host::Plain(cuda_pinned::alloc(gpu, bytes)?),
            "weights" | "kv" | "random" => {
                Host::Packed(Pool::builder(gpu).build()?, Packed::default())
            }
            "run" | "run-4K" => pieces(bytes, |plan| plan)?,
            "scattered" | "scattered-4K" => pieces(2 * bytes, |plan| plan)?,
            "batch" => pieces(2 * bytes, |plan| plan.max_blocks(0))?,
            "staged" => Host::Staged(Stager::new(gpu)?, vec![0; bytes]),
            _ => bail!("there is no work {name:?}; there are: {WORKS}"),
        };
        let (stream, source) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, contents.len())?);
        let read_back = PinnedBuf::from_slice(gpu, &contents)?;
        stream.scope(|s| s.upload(&read_back, &source))?;
        Ok(Some(Self {
            case: Case {
                name: "beside",
                contents,
                indices,
                targets: None,
            },
            bytes,
            stream,
            host,
            source,
            restored: DeviceBuf::zeroed(gpu, 0)?,
            read_back,
        }))
    }

    fn tune(&mut self, cx: &Context, tuning: &[Option<usize>], usual_scratch: usize) -> Result<()> {
        let [scratch, least, slots, grid, part, blocks, threads] = tuning.try_into()?;
        cx.device()
            .set_max_scratch(scratch.unwrap_or(usual_scratch))?;
        cx.device().tune_scratch([least, slots, grid]);
        packed::set_part_bytes(cx.device(), part)?;
        if let Host::Pieces(_, plan) = &mut self.host {
            if let Some(blocks) = blocks {
                *plan = plan.clone().max_blocks(blocks.try_into()?);
            }
            if let Some(threads) = threads {
                *plan = plan.clone().threads_per_block(threads.try_into()?);
            }
        }
        Ok(())
    }

    /// One whole move.
    fn go(&mut self, direction: Direction) -> Result<()> {
        let (stream, source, restored) = (&self.stream, &self.source, &self.restored);
        let indices = self.case.indices.as_deref();
        let block =
            |all: &DeviceBuf<u8>, index: usize| all.slice(index * KV_BLOCK..(index + 1) * KV_BLOCK);
        match (&mut self.host, direction) {
            (Host::Plain(host), Direction::Down) => stream.scope(|s| s.download(source, host))?,
            (Host::Plain(host), Direction::Up) => stream.scope(|s| s.upload(host, restored))?,
            (Host::Packed(pool, kept), Direction::Down) => {
                *kept = Packed::default();
                *kept = download(stream, source, indices, pool)?;
            }
            (Host::Packed(_, kept), Direction::Up) => {
                *kept = upload(stream, mem::take(kept), restored, indices)?;
            }
            (Host::Pieces(hosts, plan), Direction::Down) => {
                stream.scope(|s| s.download_pieces([source], hosts, &*plan))?;
            }
            (Host::Pieces(hosts, plan), Direction::Up) => {
                stream.scope(|s| s.upload_pieces(&*hosts, [restored], &*plan))?;
            }
            (Host::Staged(stager, host), Direction::Down) => {
                let mut job = stager.downloads(stream);
                for (to, &index) in host.chunks_mut(KV_BLOCK).zip(indices.unwrap_or_default()) {
                    job.slice(block(source, index)?, to);
                }
                job.run()?;
            }
            (Host::Staged(stager, host), Direction::Up) => {
                let mut job = stager.uploads(stream);
                for (from, &index) in host.chunks(KV_BLOCK).zip(indices.unwrap_or_default()) {
                    job.slice(from, block(restored, index)?);
                }
                job.run()?;
                stream.synchronize()?;
            }
        }
        Ok(())
    }

    /// Gives `measure` each direction, between wiping both destinations and checking the result.
    fn there_and_back(
        &mut self,
        mut measure: impl FnMut(&mut Self, &str, Direction) -> Result<()>,
    ) -> Result<()> {
        self.restored = DeviceBuf::zeroed(self.stream.device(), self.source.len())?;
        match &mut self.host {
            Host::Plain(host) => host.fill(0),
            Host::Packed(..) => {}
            Host::Pieces(hosts, _) => hosts[0].fill(0),
            Host::Staged(_, host) => host.fill(0),
        }
        measure(self, "down", Direction::Down)?;
        measure(self, "up", Direction::Up)?;
        (self.stream).scope(|s| s.download(&self.restored, &mut self.read_back))?;
        check(&self.case, &self.read_back)
    }

    fn measure(
        &mut self,
        cx: &Context,
        name: &str,
        loads: &mut [(&str, Products, usize)],
    ) -> Result<Vec<Row>> {
        let (rounds, bytes) = (cx.number("rounds")?, self.bytes);
        let [alone, beside, kept @ ..] =
            targets(name).map(|target| target.filter(|_| bytes >= 128 << 20));
        let route = |bare| Route::bare(cx, bare, bytes)?.reversed(&self.stream);
        let mut plain = cx.bare().map(route).transpose()?;
        let (mut rows, mut pinned) = (Vec::new(), Vec::new());
        self.there_and_back(|work, way, direction| {
            let (ours, baseline) =
                cx.compare(3 * rounds, |side, watch| match (side, &mut plain) {
                    (Side::Baseline(bare), Some(plain)) => {
                        watch.time(|| plain.copy(bare, &work.stream, direction))
                    }
                    _ => watch.time(|| work.go(direction)),
                })?;
            let row = Row::speed(&format!("{name} {way}"), bytes, &ours, &baseline);
            rows.push(row.against("a pinned copy").at_least(alone));
            pinned.push(baseline);
            Ok(())
        })?;
        for ((shape, products, count), kept) in loads.iter_mut().zip(kept) {
            let mut pinned = pinned.iter();
            self.there_and_back(|work, way, direction| {
                let mut means = Vec::new();
                let [idle, busy] = interleave(rounds, |side, watch| {
                    let mut multiply = || watch.time(|| products.run(*count));
                    match side {
                        0 => multiply()?,
                        _ => means.push(work.during(direction, multiply)?),
                    }
                    Ok(())
                })?;
                let [moves] = interleave(rounds, |_, watch| {
                    watch.add(means.remove(0));
                    Ok(())
                })?;
                let name = format!("{name} {way}, {shape}");
                let row = Row::speed(&name, bytes, &moves, pinned.next().unwrap_or(&moves));
                rows.push(row.against("a pinned copy alone").at_least(beside));
                let row = Row::flops(
                    &format!("{name}: kept"),
                    *count * products.flop(),
                    &busy,
                    &idle,
                );
                rows.push(row.against("the products alone").at_least(kept));
                Ok(())
            })?;
        }
        Ok(rows)
    }

    /// Repeats the move while `other` runs, and gives the mean seconds of those that ended meanwhile.
    fn during(
        &mut self,
        direction: Direction,
        other: impl FnOnce() -> cuda_pinned_rig::Result + Send,
    ) -> Result<f64> {
        thread::scope(|threads| {
            let (other, start) = (threads.spawn(other), Instant::now());
            self.go(direction)?;
            let (mut count, mut time) = (1, start.elapsed());
            while !other.is_finished() {
                self.go(direction)?;
                if !other.is_finished() {
                    (count, time) = (count + 1, start.elapsed());
                }
            }
            other
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(time.as_secs_f64() / f64::from(count))
        })
    }
}
