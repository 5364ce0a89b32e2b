//! What safety adds to a small upload.

use anyhow::Result;
use cuda_pinned::Stream;

use super::frame::{Benchmark, Context, Direction, Route, Row, Setting, Watch, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "latency",
    about: "a small upload and its wait, against the bare calls",
    settings: &[
        Setting::new("sizes", "4K", "4K"),
        Setting::new("repeats", "100", "3"),
        Setting::new("rounds", "200", "2"),
    ],
    run,
};

const WITH_STREAM: &str = "cudaMemcpyAsync, cudaStreamSynchronize";
const WITH_EVENT: &str = "cudaMemcpyAsync, cudaEventRecord, cudaEventSynchronize";

fn run(cx: &Context) -> Result<()> {
    let stream = Stream::new(cx.device())?;
    let repeats = cx.number("repeats")?;
    for bytes in cx.numbers("sizes")? {
        let (mut owned, mut scoped) = (Route::ours(cx, bytes)?, Route::ours(cx, bytes)?);
        let mut theirs = match cx.bare() {
            Some(bare) => Some((bare, Route::bare(cx, bare, bytes)?, bare.event()?)),
            None => None,
        };
        let samples = interleave(cx.number("rounds")?, |way, watch| {
            match (way, &mut theirs) {
                (0, _) => repeat(watch, repeats, || {
                    owned.upload(&stream).and_then(|up| owned.finish(up))
                }),
                (1, _) => repeat(watch, repeats, || {
                    Ok(stream.scope(|s| s.upload(&scoped.host, &scoped.dev))?)
                }),
                (2, Some((bare, route, _))) => {
                    repeat(watch, repeats, || route.copy(bare, &stream, Direction::Up))
                }
                (_, Some((bare, route, event))) => repeat(watch, repeats, || {
                    // SAFETY: the event stands behind the copy, and is waited for.
                    unsafe { route.start(bare, &stream, Direction::Up) }?;
                    event.record(&stream)?;
                    event.synchronize()
                }),
                (_, None) => Ok(()),
            }
        })?;
        owned.check_device(&stream)?;
        scoped.check_device(&stream)?;
        if let Some((_, route, _)) = &mut theirs {
            route.check_device(&stream)?;
        }

        let [owned, scoped, with_stream, with_event] = samples.map(|all| all.per(repeats));
        let row = |name, ours, baseline| Row::time(name, ours, baseline).bytes(bytes);
        let target = (bytes == 4 << 10).then_some(1.15);
        let judged = row("owned", &owned, &with_stream).at_most(target);
        cx.report(judged.against(WITH_STREAM))?;
        cx.report(row("owned, bare with event", &owned, &with_event).against(WITH_EVENT))?;
        cx.report(row("scope", &scoped, &with_stream).against(WITH_STREAM))?;
    }
    Ok(())
}

/// A turn is many calls, so that reading the clock does not count.
fn repeat(watch: &mut Watch, times: usize, mut call: impl FnMut() -> Result<()>) -> Result<()> {
    watch.time(|| (0..times).try_for_each(|_| call()))
}
