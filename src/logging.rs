//! Logs go to standard error, which leaves standard output to what a command prints.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum LogLevel {
    #[value(aliases = ["critical", "alert", "emergency"])]
    Error,
    #[value(alias = "warn")]
    Warning,
    #[value(alias = "notice")]
    Info,
    Debug,
}

pub(crate) fn start(level: LogLevel) {
    let level = match level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warning => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    // Libraries stay silent: they log frames and entries, and Belfry reports their errors itself.
    let only_belfry = Targets::new().with_target("belfry", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(only_belfry).init();
}
