//! The `cuda-pinned` command.

mod bench;
mod info;
mod machine;
mod output;
mod round_trip;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Parser, Subcommand};

use machine::Choice;
use output::Output;

/// The exit status for a command line that cannot be understood.
const USAGE: u8 = 2;

/// Checks and measures CUDA pinned memory on this machine.
///
/// With no command, sends data to the GPU and back, checks every byte, and prints the speed of
/// pinned memory beside that of ordinary memory.
#[derive(Debug, Parser)]
#[command(name = "cuda-pinned", version)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Send this file instead of generated data; `-` is standard input
    file: Option<PathBuf>,
    #[command(flatten)]
    choice: Choice,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Say what was found, and what limits pinning here
    Info,
    /// Measure the library beside its baselines
    Bench(bench::Options),
}

fn parse() -> Result<Arguments> {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => help.exit(),
        Err(error) => {
            let text = error.to_string();
            let complaint = text.split("\n\n").next().unwrap_or_default();
            bail!("{}", complaint.trim_start_matches("error: ").trim_end());
        }
    };
    // clap misses a conflict between flags on either side of the command's name.
    let Choice { sim, gpu } = arguments.choice;
    ensure!(!(sim && gpu), "give --sim or --gpu, not both");
    ensure!(
        arguments.file.is_none() || arguments.command.is_none(),
        "give a file or a command, not both"
    );
    Ok(arguments)
}

fn run(arguments: &Arguments, output: &Output) -> Result<()> {
    match &arguments.command {
        None => round_trip::run(arguments.file.as_deref(), arguments.choice, output),
        Some(Command::Info) => info::run(arguments.choice, output),
        Some(Command::Bench(options)) => bench::run(options, arguments.choice, output),
    }
}

fn main() -> ExitCode {
    let arguments = match parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let mut flags = env::args_os().take_while(|argument| argument != "--");
            let output = Output::new(flags.any(|flag| flag == "--json"));
            output.failure(&anyhow!("{error}; see --help"));
            return ExitCode::from(USAGE);
        }
    };
    let output = Output::new(arguments.json);
    match run(&arguments, &output) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output.failure(&error);
            ExitCode::FAILURE
        }
    }
}
