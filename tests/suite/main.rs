//! One suite, run on the simulator and on the GPU. docs/testing.md says how to add a case.

#[macro_use]
mod harness;

mod device;
mod fixture;
mod gather;
mod image;
mod interop;
mod memory;
mod packed;
mod pool;
mod random;
mod rig;
mod safetensors;
mod staging;
mod surface;
mod sweep;
mod transfer;

fn main() -> std::process::ExitCode {
    harness::run(&[
        // One module a line.
        #[cfg(target_os = "linux")]
        device::forks::cases,
        device::neighbours::cases,
        #[cfg(target_os = "linux")]
        device::process::cases,
        gather::cases,
        image::cases,
        image::texture_lifetimes::cases,
        image::textures::cases,
        #[cfg(feature = "interop")]
        interop::bytes::cases,
        #[cfg(feature = "interop")]
        interop::cudarc::cases,
        #[cfg(feature = "interop")]
        interop::cudarc_per_thread::cases,
        #[cfg(feature = "interop")]
        interop::cudarc_graphs::cases,
        interop::dlpack::export::cases,
        interop::dlpack::import::cases,
        #[cfg(target_os = "linux")]
        interop::dlpack::process::cases,
        #[cfg(feature = "interop")]
        interop::mappings::cases,
        #[cfg(feature = "interop")]
        interop::numbers::cases,
        #[cfg(feature = "interop")]
        interop::tracing::cases,
        memory::buffers::cases,
        memory::chunks::cases,
        memory::host_views::cases,
        #[cfg(target_os = "linux")]
        memory::pages::cases,
        memory::raw_calls::cases,
        memory::registration::cases,
        #[cfg(target_os = "linux")]
        memory::seams::cases,
        #[cfg(target_os = "linux")]
        memory::shared::cases,
        packed::cases,
        packed::scratch::cases,
        pool::cases,
        #[cfg(target_os = "linux")]
        pool::fork::cases,
        #[cfg(target_os = "linux")]
        pool::shared::cases,
        pool::waiting::cases,
        random::cases,
        rig::cases,
        safetensors::cases,
        safetensors::damage::cases,
        safetensors::folders::cases,
        staging::cases,
        staging::cancelling::cases,
        #[cfg(target_os = "linux")]
        staging::checkpoints::cases,
        staging::files::cases,
        staging::fill::cases,
        staging::futures::cases,
        staging::jobs::cases,
        #[cfg(target_os = "linux")]
        staging::linux::cases,
        #[cfg(target_os = "linux")]
        staging::process::cases,
        staging::ring::cases,
        staging::rows::cases,
        staging::sharing::cases,
        staging::small::cases,
        surface::cases,
        sweep::cases,
        transfer::events::cases,
        transfer::failures::cases,
        transfer::futures::cases,
        transfer::graphs::cases,
        transfer::lending::cases,
        transfer::owned::cases,
        transfer::per_thread::cases,
        transfer::raw_events::cases,
        transfer::releasing::cases,
        transfer::scopes::cases,
        transfer::stream_ordered::cases,
    ])
}
