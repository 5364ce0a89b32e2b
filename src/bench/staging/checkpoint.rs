//! Device memory into new files, as far as the page cache, against a loop of plain writes.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, ensure};

use super::{Ground, MIB, compare, tuning};
use crate::bench::frame::{Benchmark, Context, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "checkpoint",
    about: "device memory into new files, against a loop of writes from ordinary memory",
    settings: &[
        Setting::new("size", "4G", "12M"),
        Setting::new("files", "1,8", "1,3"),
        Setting::new("variants", "default", "default"),
        Setting::new("rounds", "3", "1"),
    ],
    run,
};

/// One file is opened to read and write. Several are opened to write only, as `File::create` does.
fn run(cx: &Context) -> Result<()> {
    let bytes = cx.number("size")?;
    let ground = Ground::new(cx, bytes)?;
    for (variant, stager) in tuning::stagers(cx)? {
        for count in cx.numbers("files")? {
            ensure!(count <= bytes.min(256), "too many files");
            let shards =
                Vec::from_iter(ground.source[..bytes / count * count].chunks(bytes / count));
            let (ours, plain) = cx.compare(cx.number("rounds")?, |side, watch| {
                let folder = tempfile::tempdir()?;
                let path = |index: usize| folder.path().join(index.to_string());
                let mut options = File::options();
                options.read(count == 1).write(true).create_new(true);
                let files = (0..count).map(|index| options.open(path(index)));
                let files = files.collect::<Result<Vec<_>, _>>()?;
                watch.time(|| {
                    let mut job = stager.downloads(&ground.stream);
                    for (index, (mut file, shard)) in files.iter().zip(&shards).enumerate() {
                        let (start, end) = (index * shard.len(), (index + 1) * shard.len());
                        match side {
                            Side::Ours => _ = job.file(ground.mirror.slice(start..end)?, file, 0),
                            // It is spared the download.
                            Side::Baseline(_) => {
                                (shard.chunks(4 * MIB)).try_for_each(|part| file.write_all(part))?
                            }
                        }
                    }
                    anyhow::Ok(job.run()?)
                })?;
                shards.iter().enumerate().try_for_each(|(index, shard)| {
                    // SAFETY: the folder is this turn's own, and nothing writes the file any more.
                    compare(
                        &unsafe { memmap2::Mmap::map(&File::open(path(index))?) }?,
                        shard,
                    )
                })
            })?;
            let row = Row::speed("save", bytes / count * count, &ours, &plain).against("pwrite");
            let row = row.with("files", Some(count)).with("variant", variant);
            cx.report(row.at_least((count == 1).then_some(3.0)))?;
        }
    }
    Ok(())
}
