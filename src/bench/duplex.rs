//! An upload and a download at once, on two streams.

use anyhow::Result;
use cuda_pinned::Stream;

use super::frame::{Benchmark, Context, Direction, Route, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "duplex",
    about: "both directions at once, against the bare calls; the size is their sum",
    settings: &[
        Setting::new("sizes", "32M,512M", "512K").costs(2),
        Setting::new("rounds", "50", "2"),
    ],
    run,
};

fn run(cx: &Context) -> Result<()> {
    let (up, down) = (Stream::new(cx.device())?, Stream::new(cx.device())?);
    for bytes in cx.numbers("sizes")? {
        let each = bytes.div_ceil(2);
        let mut out = Route::ours(cx, each)?;
        let mut back = Route::ours(cx, each)?.reversed(&down)?;
        let mut theirs = match cx.bare() {
            Some(bare) => Some((
                Route::bare(cx, bare, each)?,
                Route::bare(cx, bare, each)?.reversed(&down)?,
            )),
            None => None,
        };
        let (ours, baseline) = cx.compare(cx.number("rounds")?, |side, watch| {
            watch.time(|| match side {
                Side::Ours => {
                    let (upload, download) = (out.upload(&up)?, back.download(&down)?);
                    out.finish(upload)?;
                    back.finish(download)
                }
                Side::Baseline(bare) => theirs.iter_mut().try_for_each(|(out, back)| {
                    // SAFETY: the stream is waited for below, whatever the download does.
                    unsafe { out.start(bare, &up, Direction::Up) }?;
                    let downloaded = back.copy(bare, &down, Direction::Down);
                    bare.synchronize(&up).and(downloaded)
                }),
            })
        })?;
        out.check_device(&up)?;
        back.check_host()?;
        if let Some((out, back)) = &mut theirs {
            out.check_device(&up)?;
            back.check_host()?;
        }
        let row = Row::speed("up and down", 2 * each, &ours, &baseline);
        cx.report(row.against("cudaMemcpyAsync").at_least(0.95))?;
    }
    Ok(())
}
