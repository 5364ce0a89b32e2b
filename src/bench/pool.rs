//! The pool: a warm call against the driver's host pool, and how it scales, wastes and waits.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::{Barrier, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use anyhow::{Context as _, Result, anyhow, ensure};
use cuda_pinned::{DeviceBuf, PinnedBuf, Pool, Stream};
use cuda_pinned_rig::data;
use cuda_pinned_rig::trace::{self, Step};

use super::frame::{Bare, Benchmark, Context, Row, Setting, Side, Watch, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "pool",
    about: "reusing pinned memory, against the driver's host pool",
    settings: &[
        Setting::new("parts", PARTS, PARTS),
        Setting::new("calls", "500000", "200").costs(1),
        Setting::new("threads", "16", "2").costs(2 * MIB),
        Setting::new("oversized", "4097M", "5M").costs(1),
        Setting::new("seeds", "1", "1").costs(1),
        Setting::new("steps", "50000", "1000"),
        Setting::new("largest", "256M", "256K"),
        Setting::new("slab", "auto", "auto").costs(1),
        Setting::new("live", "1000000", "2000").costs(4096 + 256),
        Setting::new("kernel_ms", "300", "5"),
    ],
    run,
};

const PARTS: &str = "warm,threads,oversized,trace,live,kernel";
const MIB: usize = 1 << 20;

fn run(cx: &Context) -> Result<()> {
    for part in cx.words("parts")? {
        match part {
            "warm" => warm(cx),
            "threads" => threads(cx),
            "oversized" => oversized(cx),
            "trace" => (cx.numbers("seeds")?.into_iter()).try_for_each(|seed| mixed(cx, seed)),
            "live" => many_live(cx),
            "kernel" => beside_a_kernel(cx),
            _ => Err(anyhow!("no part is named {part:?}; there are: {PARTS}")),
        }?;
    }
    Ok(())
}

/// A pool whose limit plays no part, so that it is free to waste memory.
fn unlimited(cx: &Context) -> Result<Pool> {
    let builder = Pool::builder(cx.device()).limit(usize::MAX);
    Ok(match cx.choice("slab")? {
        Some(bytes) => builder.slab_size(bytes).build()?,
        None => builder.build()?,
    })
}

fn mib(bytes: usize) -> f64 {
    bytes as f64 / MIB as f64
}

fn cycle(pool: &Pool, calls: usize) -> Result<()> {
    for _ in 0..calls {
        drop(black_box(pool.alloc_dirty::<u8>(black_box(MIB))?));
    }
    Ok(())
}

fn warm(cx: &Context) -> Result<()> {
    let (pool, stream) = (unlimited(cx)?, Stream::new(cx.device())?);
    let calls = cx.number("calls")?.div_ceil(25);
    let theirs = cx.bare().map(DriverPool::new).transpose()?;
    data::fill(&mut pool.alloc_dirty::<u8>(MIB)?, 1);
    let (ours, baseline) = cx.compare(15, |side, watch| match (side, &theirs) {
        (Side::Baseline(bare), Some(theirs)) => {
            watch.time(|| theirs.cycle(&stream, calls))?;
            bare.synchronize(&stream)
        }
        _ => watch.time(|| cycle(&pool, calls)),
    })?;
    data::check(&pool.alloc_dirty::<u8>(MIB)?, 1)?;
    let row = Row::rate("warm alloc and drop", calls, &ours, &baseline).bytes(MIB);
    cx.report(row.against("cudaMallocFromPoolAsync").at_least(20.0))
}

fn threads(cx: &Context) -> Result<()> {
    let (pool, calls) = (unlimited(cx)?, cx.number("calls")?);
    for count in cx.numbers("threads")? {
        // Far beyond this, a thread that has started can abort for want of mappings.
        ensure!(count <= 4096, "there can be 4096 threads at most");
        pool.reserve(count.saturating_mul(MIB))?;
        let [many, one] = interleave(7, |way, watch| {
            together(&pool, [count, 1][way], calls, watch)
        })?;
        let row = Row::rate("warm, all threads", calls, &many.per(count), &one);
        let row = row.with("threads", Some(count)).against("one thread");
        cx.report(row.at_least(count as f64 / 2.0))?;
    }
    Ok(())
}

/// Times from the first thread's start to the last one's end.
fn together(pool: &Pool, threads: usize, calls: usize, watch: &mut Watch) -> Result<()> {
    let barrier = Barrier::new(threads);
    // Set once all have started. If one cannot, the others must not wait for it.
    let started = OnceLock::new();
    let work = |seed: u64| {
        ensure!(*started.wait(), "another thread did not start");
        let block = pool.alloc_dirty::<u8>(MIB);
        let block = block.map(|mut block| {
            data::fill(&mut block, seed);
            block
        });
        barrier.wait();
        drop(block?);
        let start = Instant::now();
        cycle(pool, calls)?;
        let end = Instant::now();
        data::check(&pool.alloc_dirty::<u8>(MIB)?, seed)?;
        anyhow::Ok([start, end])
    };
    let times = thread::scope(|s| {
        let spawn = |seed| thread::Builder::new().spawn_scoped(s, move || work(seed));
        let running: io::Result<Vec<_>> = (0..threads as u64).map(spawn).collect();
        _ = started.set(running.is_ok());
        let running = running.context("cannot start that many threads")?;
        let joined = running.into_iter().map(|thread| thread.join());
        joined
            .map(|times| times.map_err(|_| anyhow!("a thread panicked"))?)
            .collect::<Result<Vec<_>>>()
    })?;
    let times = times.as_flattened();
    if let (Some(first), Some(last)) = (times.iter().min(), times.iter().max()) {
        watch.add((*last - *first).as_secs_f64());
    }
    Ok(())
}

fn oversized(cx: &Context) -> Result<()> {
    let (pool, bytes) = (unlimited(cx)?, cx.number("oversized")?);
    let buffer = pool.alloc::<u8>(bytes)?;
    let zeroes = vec![0; MIB];
    let zeroed = buffer.chunks(MIB).all(|part| *part == zeroes[..part.len()]);
    ensure!(zeroed, "new memory is not zeroed");
    let extra = mib(pool.stats().peak_pinned_bytes - bytes);
    let row = Row::count("pinned beyond request", "MiB", extra, None);
    cx.report(row.bytes(bytes).at_most(2.0))
}

/// Live bytes are the trace's own: each free, made on another thread, ends before the next step.
fn mixed(cx: &Context, seed: usize) -> Result<()> {
    let steps = trace::mixed(seed as u64, cx.number("steps")?, cx.number("largest")?);
    let pool = unlimited(cx)?;
    let (mut live, mut peak) = ([0; 2], [0; 2]);
    thread::scope(|s| {
        let (done, freed) = mpsc::channel();
        let freers = [(); 3].map(|()| {
            let (send, received) = mpsc::channel::<PinnedBuf<u8>>();
            let done = done.clone();
            s.spawn(move || {
                received
                    .iter()
                    .try_for_each(|block| done.send(block.free()))
            });
            send
        });
        let mut blocks = Vec::new();
        // The trace adds up to a terabyte, so only the ends of each block are marked.
        let ends = |block: &[u8]| [0, block.len().saturating_sub(256)];
        let with_rounding = |bytes: usize| [bytes, bytes.next_power_of_two()];
        for step in steps {
            match step {
                Step::Alloc(bytes) => {
                    let mut block = pool.alloc_dirty::<u8>(bytes.max(512))?;
                    for at in ends(&block) {
                        data::fill(&mut block[at..][..256], blocks.len() as u64);
                    }
                    let sizes = with_rounding(block.len());
                    live = [0, 1].map(|way| live[way] + sizes[way]);
                    peak = [0, 1].map(|way| live[way].max(peak[way]));
                    blocks.push(block);
                }
                Step::Free(index) => {
                    let block = std::mem::take(&mut blocks[index]);
                    for at in ends(&block) {
                        data::check(&block[at..][..256], index as u64)?;
                    }
                    let sizes = with_rounding(block.len());
                    live = [0, 1].map(|way| live[way] - sizes[way]);
                    freers[index % freers.len()].send(block)?;
                    freed.recv()??;
                }
            }
        }
        anyhow::Ok(())
    })?;
    let row = |name, bytes| {
        let row = Row::count(name, "MiB", mib(bytes), Some(mib(peak[0])));
        row.with("seed", Some(seed)).against("peak live bytes")
    };
    cx.report(row("trace, peak pinned", pool.stats().peak_pinned_bytes).at_most(1.25))?;
    // The least that any allocator with such rounding could pin: it leaves out fragmentation.
    cx.report(row("trace, powers of two", peak[1]))
}

/// Each turn frees blocks from all over the pool, many more than a thread caches, and replaces them.
fn many_live(cx: &Context) -> Result<()> {
    const FEW: usize = 1000;
    const BATCH: usize = 500;
    const WORDS: usize = 512;
    let count = cx.number("live")?.max(FEW);
    let pools = [unlimited(cx)?, unlimited(cx)?];
    let fill = |pool: &Pool, count| -> Result<Vec<PinnedBuf<usize>>> {
        let block = |index| Ok(pool.alloc_from_fn(WORDS, |_| index)?);
        (0..count).map(block).collect()
    };
    let mut held = [fill(&pools[0], count)?, fill(&pools[1], FEW)?];
    let mut seed = 0;
    let [many, few] = interleave(101, |way, watch| {
        let blocks = &mut held[way];
        seed += 1;
        let (mut places, mut batch) = (Vec::new(), Vec::new());
        for random in data::random::<usize>(8 * BATCH, seed) {
            let place = random % blocks.len();
            if batch.len() < BATCH && !blocks[place].is_empty() {
                places.push(place);
                batch.push(std::mem::take(&mut blocks[place]));
            }
        }
        watch.time(|| {
            batch.clear();
            (0..places.len()).try_for_each(|_| pools[way].alloc_dirty(WORDS).map(|b| batch.push(b)))
        })?;
        for (place, mut block) in places.into_iter().zip(batch) {
            block.fill(place);
            blocks[place] = block;
        }
        Ok(())
    })?;
    let mut marked = held.iter().flat_map(|blocks| blocks.iter().enumerate());
    let intact = marked.all(|(index, block)| **block == [index; WORDS]);
    ensure!(intact, "two live blocks overlap");
    let row = Row::time("free and alloc", &many.per(BATCH), &few.per(BATCH));
    let row = row.with("live", Some(count)).against("1,000 live blocks");
    cx.report(row.at_most(3.0))?;
    let row = Row::count("registrations", "", pools[0].stats().pin_calls as f64, None);
    cx.report(row.with("live", Some(count)).at_most(99.0))
}

/// The longest round of calls while a kernel runs, with the pool and with a fresh buffer.
fn beside_a_kernel(cx: &Context) -> Result<()> {
    const SMALL: usize = 64 << 10;
    let (gpu, pool) = (cx.device(), unlimited(cx)?);
    let (busy, copies) = (Stream::new(gpu)?, Stream::new(gpu)?);
    let (dev, values) = (DeviceBuf::zeroed(gpu, SMALL)?, data::random::<u8>(SMALL, 2));
    let kernel = Duration::from_millis(cx.number("kernel_ms")? as u64);
    pool.reserve(32 * MIB)?;
    let before = pool.stats();
    let (ours, baseline) = cx.compare(1, |side, watch| {
        cx.rig().busy(&busy, kernel)?;
        let (end, mut longest) = (busy.record()?, Duration::ZERO);
        for round in 0.. {
            let start = Instant::now();
            match side {
                Side::Ours => {
                    let zeroed = pool.alloc::<u8>(1024 << (round % 11))?;
                    drop(copies.upload(pool.alloc_from_slice(&values)?, &dev)?);
                    zeroed.free()?;
                    copies.synchronize()?;
                }
                Side::Baseline(bare) => drop(bare.host_alloc(SMALL)?),
            }
            longest = longest.max(start.elapsed());
            if end.is_done() {
                break;
            }
        }
        watch.add(longest.as_secs_f64());
        Ok(busy.synchronize()?)
    })?;
    data::compare(&copies.download(&dev, pool.alloc(SMALL)?)?.wait()?, &values)?;
    let after = pool.stats();
    let calls = after.pin_calls - before.pin_calls + after.release_calls;
    ensure!(calls == 0, "a warm pool pinned or released {calls} times");
    let row = Row::time("longest beside a kernel", &ours, &baseline);
    cx.report(row.against("cudaHostAlloc and cudaFreeHost").at_most(0.1))
}

/// `cudaMemPoolProps`, which has this size and these first fields in CUDA 12 and 13.
#[repr(C)]
struct PoolProperties {
    allocation_type: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    rest: [u64; 9],
}

/// The driver's pool of pinned host memory, told to keep all that it has.
struct DriverPool<'a> {
    bare: &'a Bare,
    raw: *mut c_void,
}

impl<'a> DriverPool<'a> {
    fn new(bare: &'a Bare) -> Result<Self> {
        const PINNED: c_int = 1;
        const HOST: c_int = 2;
        const HOST_NUMA: c_int = 3;
        const RELEASE_THRESHOLD: c_int = 4;
        let create = |location| {
            let properties = PoolProperties {
                allocation_type: PINNED,
                handle_types: 0,
                location: [location, 0],
                rest: [0; 9],
            };
            let mut raw = ptr::null_mut();
            // SAFETY: the properties have the C layout, and the call writes only its output.
            unsafe { bare.cudaMemPoolCreate(&mut raw, (&raw const properties).cast()) }?;
            anyhow::Ok(Self { bare, raw })
        };
        // The first is the faster, and CUDA 12 has only the second.
        let pool = create(HOST).or_else(|_| create(HOST_NUMA))?;
        let mut keep = u64::MAX;
        // SAFETY: the pool is live, and this attribute is a 64-bit integer.
        unsafe {
            bare.cudaMemPoolSetAttribute(pool.raw, RELEASE_THRESHOLD, (&raw mut keep).cast())
        }?;
        Ok(pool)
    }

    fn cycle(&self, stream: &Stream, calls: usize) -> Result<()> {
        let (bare, stream, mut block) = (self.bare, stream.as_raw(), ptr::null_mut());
        for _ in 0..calls {
            // SAFETY: the pool and the stream are live, and each block is freed once, unused.
            unsafe {
                bare.cudaMallocFromPoolAsync(&mut block, MIB, self.raw, stream)?;
                bare.cudaFreeAsync(block, stream)?;
            }
        }
        Ok(())
    }
}

impl Drop for DriverPool<'_> {
    fn drop(&mut self) {
        // SAFETY: the pool is live, and is destroyed once.
        _ = unsafe { self.bare.cudaMemPoolDestroy(self.raw) };
    }
}
