//! The `belfry` binary: flags, the wiring of the two planes, and the client commands.

mod cli;
mod client;
mod dev_files;
mod error;
mod logging;
mod secrets;
mod server;
mod text;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use clap::CommandFactory;
use cli::{Cli, Command};
use error::MissingFlag;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// For blocking calls that are still under way at the end. A DNS lookup can hang for minutes.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    let cli = match Cli::read() {
        Ok(cli) => cli,
        Err(mistake) => return fail(&mistake, 2),
    };
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever read our output has seen enough, as `head` does.
        Err(error) if error.is::<client::OutputClosed>() => ExitCode::SUCCESS,
        Err(error) if error.is::<MissingFlag>() => fail(&error.to_string(), 2),
        Err(error) => fail(&format!("{error:#}"), 1),
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(run_command(cli));
    runtime.shutdown_timeout(EXIT_TIMEOUT);
    outcome
}

async fn run_command(cli: Cli) -> anyhow::Result<()> {
    // An error means that one is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let _logging = logging::start(&cli.logging, cli.command.instance())?;
    belfry_shared::tasks::report_panics();
    match cli.command {
        Command::Dev(flags) => server::dev::run(*flags).await,
        Command::Standalone(flags) => server::standalone::run(*flags).await,
        Command::ControlPlane(flags) => server::control_plane::run(*flags).await,
        Command::DataPlane(flags) => server::data_plane::run(*flags).await,
        Command::Tenant(flags) => client::tenant::run(*flags).await,
        Command::Cluster(flags) => client::cluster::run(flags).await,
        Command::Doctor(flags) => client::diagnosis::doctor(flags).await,
        Command::Explain(flags) => client::diagnosis::explain(*flags).await,
        Command::Listen(flags) => client::listen::run(flags).await,
        Command::Send(flags) => client::send::run(flags).await,
        Command::Token(flags) => client::token::run(&flags),
        Command::Completions(flags) => client::completions::run(&flags, Cli::command()),
    }
}

fn fail(message: &str, code: u8) -> ExitCode {
    let _ = writeln!(std::io::stderr(), "belfry: {message}");
    ExitCode::from(code)
}
