//! One suite, run on the simulator and on the GPU. docs/testing.md says how to add a case.

#[macro_use]
mod harness;

mod buffers;
mod dlpack;
mod events;
mod failures;
mod fixture;
mod futures;
mod gather;
mod images;
#[cfg(feature = "interop")]
mod interop;
mod lending;
mod neighbours;
mod owned;
#[cfg(target_os = "linux")]
mod pages;
mod pool;
#[cfg(target_os = "linux")]
mod pool_fork;
mod pool_waiting;
#[cfg(target_os = "linux")]
mod process;
mod random;
mod raw_calls;
mod registration;
mod rig;
mod ring;
mod scopes;
mod staging;
#[cfg(target_os = "linux")]
mod staging_checkpoints;
mod staging_files;
mod staging_fill;
mod staging_jobs;
#[cfg(target_os = "linux")]
mod staging_linux;
mod staging_rows;
mod staging_sharing;
mod staging_small;
mod surface;
mod sweep;
mod texture_lifetimes;
mod textures;

fn main() -> std::process::ExitCode {
    harness::run(&[
        // One module a line.
        buffers::cases,
        dlpack::export::cases,
        dlpack::import::cases,
        #[cfg(target_os = "linux")]
        dlpack::process::cases,
        events::cases,
        failures::cases,
        futures::cases,
        #[cfg(feature = "interop")]
        interop::bytes::cases,
        #[cfg(feature = "interop")]
        interop::cudarc::cases,
        #[cfg(feature = "interop")]
        interop::mappings::cases,
        #[cfg(feature = "interop")]
        interop::numbers::cases,
        #[cfg(feature = "interop")]
        interop::tracing::cases,
        images::cases,
        lending::cases,
        neighbours::cases,
        owned::cases,
        #[cfg(target_os = "linux")]
        pages::cases,
        #[cfg(target_os = "linux")]
        process::cases,
        random::cases,
        raw_calls::cases,
        registration::cases,
        scopes::cases,
        gather::cases,
        pool::cases,
        #[cfg(target_os = "linux")]
        pool_fork::cases,
        pool_waiting::cases,
        rig::cases,
        ring::cases,
        staging::cases,
        #[cfg(target_os = "linux")]
        staging_checkpoints::cases,
        staging_files::cases,
        staging_fill::cases,
        staging_jobs::cases,
        #[cfg(target_os = "linux")]
        staging_linux::cases,
        staging_rows::cases,
        staging_sharing::cases,
        staging_small::cases,
        surface::cases,
        sweep::cases,
        texture_lifetimes::cases,
        textures::cases,
    ])
}
