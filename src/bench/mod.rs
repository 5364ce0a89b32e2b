//! The benchmarks. Each is one file with a `BENCHMARK`, and one line in each list below.
//! `alloc.rs` is a short model, and `frame/` has what they are written with.

mod frame;

mod alloc;
mod beside;
mod copy;
mod duplex;
#[cfg(target_os = "linux")]
mod fork;
mod gather;
mod latency;
mod packed;
mod pipeline;
mod pool;
#[cfg(target_os = "linux")]
mod sharing;
mod staging;
mod step;
mod texture;
mod view;

pub use frame::{Options, run};

/// In the order in which they run.
#[rustfmt::skip]
const ALL: &[frame::Benchmark] = &[
    alloc::BENCHMARK,
    copy::BENCHMARK,
    latency::BENCHMARK,
    step::BENCHMARK,
    view::BENCHMARK,
    duplex::BENCHMARK,
    pipeline::BENCHMARK,
    gather::BENCHMARK,
    packed::BENCHMARK,
    beside::BENCHMARK,
    texture::BENCHMARK,
    staging::memory::BENCHMARK,
    staging::per_thread::BENCHMARK,
    staging::futures::BENCHMARK,
    staging::busy::BENCHMARK,
    staging::files::BENCHMARK,
    staging::loaders::BENCHMARK,
    staging::checkpoint::BENCHMARK,
    staging::tuning::BENCHMARK,
    pool::BENCHMARK,
    #[cfg(target_os = "linux")]
    fork::BENCHMARK,
    #[cfg(target_os = "linux")]
    sharing::BENCHMARK,
];
