//! A seeded trace of allocations with mixed sizes and lifetimes.

use std::collections::BTreeSet;

/// One event of a trace. Blocks are numbered from zero in the order of their allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Allocates the next block, of this many bytes.
    Alloc(usize),
    /// Frees this block.
    Free(usize),
}

/// `count` allocations, of sizes spread evenly over the logarithm from 1 KiB to `largest`.
///
/// Lifetimes are exponential and independent of size: a mean of 50 allocations for 70% of blocks,
/// 1,000 for 25% and 10,000 for 5%. So about 800 blocks come to be live, which is 16 GiB when the
/// largest is 256 MiB. Those live at the end are not freed.
pub fn mixed(seed: u64, count: usize, largest: usize) -> Vec<Step> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut steps, mut deaths) = (Vec::new(), BTreeSet::new());
    for block in 0..count {
        while let Some(&(_, dead)) = deaths.first().filter(|&&(at, _)| at <= block) {
            deaths.pop_first();
            steps.push(Step::Free(dead));
        }
        let bytes = 1024.0 * (largest as f64 / 1024.0).powf(random.f64());
        let mean = match random.u8(..100) {
            ..70 => 50.0,
            70..95 => 1e3,
            _ => 1e4,
        };
        let life = -mean * (1.0 - random.f64()).ln();
        deaths.insert((block + 1 + life as usize, block));
        steps.push(Step::Alloc(bytes as usize));
    }
    steps
}
