//! Logs go to standard error, which leaves standard output to what a command prints. Traces go to a
//! collector, if one is named.

mod throttle;
mod traces;

use std::io::IsTerminal;

use tokio::task::JoinSet;
use tracing::{Level, Metadata};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use throttle::Throttle;
use traces::Traces;

#[derive(clap::Args)]
#[group(id = "logging")]
#[command(next_help_heading = "Logs and traces", next_display_order = 900)]
pub(crate) struct Flags {
    /// The least severe messages to log
    #[arg(long, global = true, default_value = "info", ignore_case = true)]
    log_level: LogLevel,
    /// Lines for people, or a JSON object on each
    #[arg(long, global = true, default_value = "text", ignore_case = true)]
    log_format: LogFormat,
    /// An OpenTelemetry collector's gRPC address, such as http://localhost:4317, for traces
    #[arg(long, global = true, value_name = "URL", value_parser = traces::endpoint)]
    otlp_endpoint: Option<String>,
    /// The share of joins and HTTP broadcasts to trace, unless the caller has decided
    #[arg(long, global = true, value_name = "0…1", default_value = "0.1", value_parser = traces::ratio)]
    trace_sample_ratio: f64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogLevel {
    #[value(aliases = ["critical", "alert", "emergency"])]
    Error,
    #[value(alias = "warn")]
    Warning,
    #[value(alias = "notice")]
    Info,
    Debug,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// Sends the last spans when it is dropped.
pub(crate) struct Logging {
    _traces: Option<Traces>,
    _throttling: JoinSet<()>,
}

/// `instance` tells this process's spans from those of the rest of its cluster.
pub(crate) fn start(flags: &Flags, instance: Option<String>) -> anyhow::Result<Logging> {
    let level = match flags.log_level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warning => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match flags.log_format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => {
            lines.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed()
        }
    };
    let traces = flags.otlp_endpoint.as_deref();
    let traces =
        traces.map(|to| Traces::start(to, flags.trace_sample_ratio, instance)).transpose()?;

    // Asked once for each place in the code, so that a span that is off costs one load.
    let wants_spans = traces.is_some();
    let is_wanted = move |what: &Metadata| {
        if what.target().starts_with("belfry") {
            if what.is_span() { wants_spans } else { *what.level() <= level }
        } else {
            // Other libraries log frames and entries, and Belfry reports their errors itself.
            what.target() == "opentelemetry_sdk" && *what.level() <= level.min(Level::WARN)
        }
    };
    let throttle = Throttle::default();
    tracing_subscriber::registry()
        .with(lines.with_filter(throttle.clone()))
        .with(traces.as_ref().map(Traces::layer))
        .with(filter_fn(is_wanted))
        .init();
    Ok(Logging { _traces: traces, _throttling: JoinSet::from_iter([throttle.keep_time()]) })
}
