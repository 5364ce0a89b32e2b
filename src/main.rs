//! The `cuda-pinned` command.

mod bench;
mod machine;
mod output;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use machine::Choice;
use output::Output;

/// Checks and measures CUDA pinned memory on this machine.
#[derive(Debug, Parser)]
#[command(name = "cuda-pinned", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    choice: Choice,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Measure the library beside its baselines
    Bench(bench::Options),
}

fn run(arguments: &Arguments, output: &Output) -> Result<()> {
    match &arguments.command {
        Command::Bench(options) => bench::run(options, arguments.choice, output),
    }
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let output = Output::new(arguments.json);
    match run(&arguments, &output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output.failure(&error);
            ExitCode::FAILURE
        }
    }
}
