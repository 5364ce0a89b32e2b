//! One suite, run on the simulator and on the GPU. docs/testing.md says how to add a case.

#[macro_use]
mod harness;

mod rig;
mod surface;

fn main() -> std::process::ExitCode {
    harness::run(&[
        // One module a line.
        rig::cases,
        surface::cases,
    ])
}
