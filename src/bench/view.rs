//! Writing and reading a `HostView`, against `memcpy` to and from a `PinnedBuf`.

use std::hint::black_box;

use anyhow::Result;
use cuda_pinned::HostView;
use cuda_pinned_rig::data;

use super::frame::{Benchmark, Context, Row, Setting, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "view",
    about: "writing and reading a HostView, against memcpy",
    settings: &[
        Setting::new("sizes", "2K,256K,64M", "2K").costs(4),
        Setting::new("rounds", "21", "1"),
    ],
    run,
};

/// Small copies are repeated until a turn has moved this much.
const TURN: usize = 16 << 20;

fn run(cx: &Context) -> Result<()> {
    for bytes in cx.numbers("sizes")? {
        let view = HostView::from(cuda_pinned::alloc::<u8>(cx.device(), bytes)?);
        let mut buffer = cuda_pinned::alloc::<u8>(cx.device(), bytes)?;
        let (values, mut back) = (data::random::<u8>(bytes, 1), vec![0; bytes]);
        let repeats = TURN.div_ceil(bytes);
        for (name, writes) in [("write", true), ("read", false)] {
            let [ours, plain] = interleave(cx.number("rounds")?, |way, watch| {
                let copy = |_| {
                    match (writes, way) {
                        (true, 0) => view.write(&values)?,
                        (true, _) => black_box(&mut buffer).copy_from_slice(&values),
                        (false, 0) => view.read(&mut back)?,
                        (false, _) => black_box(&mut back).copy_from_slice(&buffer),
                    }
                    anyhow::Ok(())
                };
                watch.time(|| (0..repeats).try_for_each(copy))?;
                if !writes {
                    data::compare(&back, &values)?;
                    back.fill(0);
                }
                Ok(())
            })?;
            let row = Row::speed(name, bytes, &ours.per(repeats), &plain.per(repeats));
            cx.report(row.against("memcpy"))?;
        }
    }
    Ok(())
}
