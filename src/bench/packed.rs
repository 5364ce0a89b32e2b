//! Packed transfers, against one plain copy of as many bytes.
#![forbid(unsafe_code)]

use std::fs::File;
use std::io::Read;
use std::mem;

use anyhow::{Context as _, Result, ensure};
use cuda_pinned::packed::{self, Format, Packed};
use cuda_pinned::{DeviceBuf, PinnedBuf, Pool, Stream};
use cuda_pinned_rig::data;

use super::frame::{Benchmark, Context, Direction, Route, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "packed",
    about: "packed transfers, against cudaMemcpyAsync on cudaHostAlloc memory",
    settings: &[
        // Files of bf16 values, which are repeated to size.
        Setting::new("weights_file", "none", "none"),
        Setting::new("kv_file", "none", "none"),
        Setting::new("size", "1G", "128K").costs(5),
        Setting::new("kv_blocks", "4096", "8").costs(8 * KV_BLOCK),
        Setting::new("blocks", "auto", "auto"),
        Setting::new("rounds", "10", "1"),
    ],
    run,
};

pub const KV_BLOCK: usize = 32 << 10;

pub struct Case {
    pub name: &'static str,
    /// What the device holds.
    pub contents: Vec<u8>,
    /// The blocks of it that move, unless all of it does.
    pub indices: Option<Vec<usize>>,
    /// The least speed and the most pinned bytes, as shares of the plain copy's.
    pub targets: Option<(f64, f64)>,
}

fn run(cx: &Context) -> Result<()> {
    let (size, count) = (cx.number("size")?, cx.number("kv_blocks")?);
    if let Some(contents) = repeated(cx, "weights_file", size)? {
        let case = Case {
            name: "weights",
            contents,
            indices: None,
            targets: (size >= 1 << 30).then_some((1.3, 0.72)),
        };
        measure(cx, &case)?;
    }
    if let Some(contents) = repeated(cx, "kv_file", 2 * count * KV_BLOCK)? {
        // Half of the cache's blocks, in random order.
        let mut indices = super::gather::shuffled(2 * count, 1);
        indices.truncate(count);
        let case = Case {
            name: "KV cache",
            contents,
            indices: Some(indices),
            targets: (count >= 4096).then_some((1.2, 0.78)),
        };
        measure(cx, &case)?;
    }
    let case = Case {
        name: "random bytes",
        contents: data::random(size, 2),
        indices: None,
        targets: (size >= 1 << 30).then_some((0.92, 1.01)),
    };
    measure(cx, &case)
}

/// The file that a setting names, repeated or cut to `bytes`.
pub fn repeated(cx: &Context, setting: &str, bytes: usize) -> Result<Option<Vec<u8>>> {
    let path = cx.words(setting)?.join(",");
    if path == "none" {
        cx.note(&format!("skipped: the rows that need --set {setting}=FILE"))?;
        return Ok(None);
    }
    let mut contents = Vec::with_capacity(bytes);
    File::open(&path)
        .and_then(|file| file.take(bytes as u64).read_to_end(&mut contents))
        .with_context(|| format!("cannot read {setting}={path}"))?;
    // An odd length would put every other repeat out of step with the values.
    contents.truncate(contents.len() / 2 * 2);
    ensure!(!contents.is_empty(), "{setting}={path} holds no values");
    while contents.len() < bytes {
        contents.extend_from_within(..contents.len().min(bytes - contents.len()));
    }
    Ok(Some(contents))
}

fn measure(cx: &Context, case: &Case) -> Result<()> {
    let (gpu, rounds, len) = (cx.device(), cx.number("rounds")?, case.contents.len());
    let indices = case.indices.as_deref();
    let bytes = indices.map_or(len, |indices| indices.len() * KV_BLOCK);
    let (stream, source) = (Stream::new(gpu)?, DeviceBuf::<u8>::zeroed(gpu, len)?);
    let mut host = PinnedBuf::from_slice(gpu, &case.contents)?;
    stream.scope(|s| s.upload(&host, &source))?;
    let limit = Packed::room_for(bytes).next_multiple_of(2 << 20);
    let pool = Pool::builder(gpu).limit(limit).build()?;
    pool.reserve(limit)?;
    let mut plain = None;
    if let Some(bare) = cx.bare() {
        plain = Some(Route::bare(cx, bare, bytes)?.reversed(&stream)?);
    }

    for blocks in cx.choices("blocks")? {
        let cap = blocks.map(|blocks| packed::set_max_blocks(gpu, blocks.min(1 << 20) as u32));
        let usual_cap = cap.transpose()?;
        let (restored, mut kept) = (DeviceBuf::<u8>::zeroed(gpu, len)?, Packed::default());
        let mut rows = Vec::new();
        for (way, direction) in [("down", Direction::Down), ("up", Direction::Up)] {
            let (ours, baseline) = cx.compare(rounds, |side, watch| {
                if let (Side::Baseline(bare), Some(plain)) = (side, &mut plain) {
                    return watch.time(|| plain.copy(bare, &stream, direction));
                }
                let last = mem::take(&mut kept);
                kept = match direction {
                    Direction::Down => {
                        drop(last);
                        watch.time(|| download(&stream, &source, indices, &pool))?
                    }
                    Direction::Up => watch.time(|| upload(&stream, last, &restored, indices))?,
                };
                Ok(())
            })?;
            let row = Row::speed(&format!("{} {way}", case.name), bytes, &ours, &baseline);
            let target = case.targets.map(|(speed, _)| speed);
            rows.push(row.against("cudaMemcpyAsync").at_least(target));
        }
        if let Some(cap) = usual_cap {
            packed::set_max_blocks(gpu, cap)?;
        }
        stream.scope(|s| s.download(&restored, &mut host))?;
        check(case, &host)?;
        plain.iter().try_for_each(Route::check_host)?;

        let [pinned, whole] = [kept.pinned_bytes(), bytes].map(|n| n as f64 / f64::from(1 << 20));
        let row = Row::count(&format!("{} pinned", case.name), "MiB", pinned, Some(whole));
        let target = case.targets.map(|(_, share)| share);
        rows.push(row.bytes(bytes).against("a plain copy").at_most(target));
        for row in rows {
            cx.report(row.with("blocks", blocks))?;
        }
    }
    Ok(())
}

pub fn download(
    stream: &Stream,
    source: &DeviceBuf<u8>,
    indices: Option<&[usize]>,
    pool: &Pool,
) -> Result<Packed> {
    let transfer = match indices {
        Some(some) => stream.download_packed_blocks(source, KV_BLOCK, some, Format::Bf16, pool),
        None => stream.download_packed(source, Format::Bf16, pool),
    };
    Ok(transfer?.wait()?)
}

pub fn upload(
    stream: &Stream,
    packed: Packed,
    destination: &DeviceBuf<u8>,
    indices: Option<&[usize]>,
) -> Result<Packed> {
    let transfer = match indices {
        Some(some) => stream.upload_packed_blocks(packed, destination, KV_BLOCK, some),
        None => stream.upload_packed(packed, destination),
    };
    Ok(transfer?.wait()?)
}

/// What moved is back, and the other blocks are still zero.
pub fn check(case: &Case, restored: &[u8]) -> Result<()> {
    let mut moved = vec![case.indices.is_none(); restored.len().div_ceil(KV_BLOCK)];
    for &index in case.indices.iter().flatten() {
        moved[index] = true;
    }
    let blocks = restored
        .chunks(KV_BLOCK)
        .zip(case.contents.chunks(KV_BLOCK));
    for (index, (got, source)) in blocks.enumerate() {
        let expected = if moved[index] { source } else { &[0; KV_BLOCK] };
        ensure!(got == expected, "{}: block {index} is wrong", case.name);
    }
    Ok(())
}
