//! Getting zeroed pinned memory, against `cudaHostAlloc`.
#![forbid(unsafe_code)]

use anyhow::{Result, ensure};
use cuda_pinned::{AllocOptions, MemoryKind};

use super::frame::{Benchmark, Context, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "alloc",
    about: "getting zeroed pinned memory, against cudaHostAlloc",
    settings: &[
        Setting::new("sizes", "2M,3M,4092K,4M,8M,16M,64M,256M,1G", "2M,3M").costs(1),
        Setting::new("threads", "auto", "auto"),
        Setting::new("rounds", "auto", "1"),
    ],
    run,
};

const GIB: usize = 1 << 30;

fn run(cx: &Context) -> Result<()> {
    for bytes in cx.numbers("sizes")? {
        let rounds = cx.choice("rounds")?.unwrap_or((GIB / bytes).clamp(3, 21));
        for threads in cx.choices("threads")? {
            let options = match threads {
                Some(threads) => AllocOptions::new().threads(threads),
                None => AllocOptions::new(),
            };
            let (ours, baseline) = cx.compare(rounds, |side, watch| match side {
                Side::Ours => {
                    let buffer = watch.time(|| options.alloc::<u8>(cx.device(), bytes))?;
                    check(cx, &buffer)?;
                    Ok(buffer.free()?)
                }
                Side::Baseline(bare) => watch.time(|| bare.host_alloc(bytes)).map(drop),
            })?;
            let row = Row::speed("zeroed", bytes, &ours, &baseline)
                .against("cudaHostAlloc")
                .with("threads", threads)
                .at_least(if bytes >= GIB { 8.0 } else { 1.0 });
            cx.report(row)?;
        }
    }
    Ok(())
}

pub fn check(cx: &Context, buffer: &[u8]) -> Result<()> {
    static ZEROS: [u8; 4096] = [0; 4096];
    let mut pages = buffer.chunks(ZEROS.len());
    ensure!(
        pages.all(|page| *page == ZEROS[..page.len()]),
        "new memory is not zeroed"
    );
    let kind = cuda_pinned::query(cx.device(), buffer.as_ptr())?.kind;
    ensure!(kind == MemoryKind::Pinned, "new memory is {kind:?}");
    Ok(())
}
