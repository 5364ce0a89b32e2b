//! Large copies, against the bare call on the driver's own pinned memory.
#![forbid(unsafe_code)]

use anyhow::Result;
use cuda_pinned::Stream;

use super::frame::{Benchmark, Context, Direction, Route, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "copy",
    about: "owned transfers, against cudaMemcpyAsync on cudaHostAlloc memory",
    settings: &[
        Setting::new("sizes", "16M,64M,256M,1G", "64K,1M").costs(2),
        Setting::new("rounds", "auto", "2"),
    ],
    run,
};

fn run(cx: &Context) -> Result<()> {
    let stream = Stream::new(cx.device())?;
    for bytes in cx.numbers("sizes")? {
        // Short copies vary more, and cost less to repeat.
        let enough = ((1 << 30) / bytes * 8).clamp(20, 400);
        let rounds = cx.choice("rounds")?.unwrap_or(enough);
        let mut ours = Route::ours(cx, bytes)?;
        let theirs = cx.bare().map(|bare| Route::bare(cx, bare, bytes));
        let mut theirs = theirs.transpose()?;

        let mut rows = Vec::new();
        for (name, direction) in [("upload", Direction::Up), ("download", Direction::Down)] {
            if direction == Direction::Down {
                ours.host.fill(0);
                theirs.iter_mut().for_each(|route| route.host.fill(0));
            }
            let (samples, baseline) = cx.compare(rounds, |side, watch| {
                watch.time(|| match (side, direction) {
                    (Side::Ours, Direction::Up) => {
                        ours.upload(&stream).and_then(|up| ours.finish(up))
                    }
                    (Side::Ours, Direction::Down) => {
                        ours.download(&stream).and_then(|down| ours.finish(down))
                    }
                    (Side::Baseline(bare), _) => theirs
                        .iter_mut()
                        .try_for_each(|route| route.copy(bare, &stream, direction)),
                })
            })?;
            rows.push(Row::speed(name, bytes, &samples, &baseline));
        }
        // The bytes are back only if both directions moved them.
        ours.check_host()?;
        theirs.iter().try_for_each(Route::check_host)?;
        for row in rows {
            let target = (bytes >= 16 << 20).then_some(0.98);
            cx.report(row.against("cudaMemcpyAsync").at_least(target))?;
        }
    }
    Ok(())
}
