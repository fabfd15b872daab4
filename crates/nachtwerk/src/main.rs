//! The `nachtwerk` binary. Besides the command line it is the few small programs that the daemon starts, so that
//! there is nothing else to install.

mod cli;
mod commands;
mod csv;
mod demo;
mod follow;
mod print;
mod progress;
mod simulate;
mod work;

use std::error::Error;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use nachtwerk_agents::{builtin, client};
use nachtwerk_verify::product;
use nachtwerk_workspace::{sandbox, tether};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const ESCALATED: u8 = 3;
/// As a shell reports a command that it could not run.
const HELPER_FAILED: u8 = 126;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    if let Some(result) = helper(&arguments) {
        return result.unwrap_or_else(|error| {
            eprintln!("{error}");
            ExitCode::from(HELPER_FAILED)
        });
    }
    let cli = cli::Cli::parse();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().expect("threads can be started");
    runtime.block_on(commands::execute(cli)).unwrap_or_else(|error| {
        eprintln!("error: {}", nachtwerk_core::text::printable(&error.to_string()));
        ExitCode::from(if error.is_bad_input() { BAD_INPUT } else { FAILED })
    })
}

/// Runs as one of the helper programs, if the arguments ask for that. Most must start before any thread does.
fn helper(arguments: &[OsString]) -> Option<Result<ExitCode, Box<dyn Error>>> {
    let (program, arguments) = arguments.split_first()?;
    if Path::new(program).ends_with(product::NAME) {
        let argv: Result<_, _> = arguments.iter().map(|argument| argument.clone().into_string()).collect();
        return Some(
            argv.map_err(|_| "arguments must be UTF-8; send other bytes on standard input".into())
                .and_then(|argv| Ok(product::main(argv)?)),
        );
    }
    let (mode, rest) = arguments.split_first()?;
    let result = match mode.to_str()? {
        sandbox::LAUNCH => sandbox::launch(rest.first()?.to_str()?).map(|()| ExitCode::SUCCESS),
        sandbox::INIT => sandbox::init().map(|()| ExitCode::SUCCESS),
        tether::GIT => tether::run(rest),
        builtin::AGENT => return Some(on_one_thread(builtin::main()).map_err(Into::into).flatten()),
        client::HOOK => on_one_thread(client::hook(rest.first()?.to_str()?, rest.get(1)?.to_str()?)),
        _ => return None,
    };
    Some(result.map_err(Into::into))
}

fn on_one_thread<T>(work: impl Future<Output = T>) -> std::io::Result<T> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work))
}
