//! Benchmarks Belfry beside its peers: fresh servers, interleaved runs, every delivery checked.
//!
//! A `scenario` names a `workload` and who takes part. The `runner` starts each `server` and
//! drives it with a `swarm` of clients that speak its `wire` dialect, and `report` compares the
//! medians with each `goal`. Belfry may run as a `cluster`, whose control plane `tenants` measures.
//! The `database` scenarios set it beside Postgres's own tools, and `overload` floods it.
//! Linux only: CPU and memory are read from `/proc`.

mod client;
mod cluster;
mod database;
mod goal;
mod http;
mod jwt;
mod latency;
mod metric;
mod options;
mod overload;
mod process;
mod report;
mod runner;
mod scenario;
mod scheduling;
mod server;
mod swarm;
mod tenants;
mod tether;
mod usage;
mod users;
mod wire;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::options::Options;
use crate::report::Report;
use crate::runner::Runner;

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    tether::exec_if_asked()?;
    let options = Options::parse();
    raise_open_file_limit()?;

    let runner = Runner::prepare(&options)?;
    let mut report = Report::new(&options, runner.versions());
    if !options.json {
        println!("{report}");
    }
    for scenario in options.scenarios() {
        let Some(outcome) = runner.run(scenario)? else {
            eprintln!("{}: skipped, as none of the chosen servers takes part", scenario.name);
            continue;
        };
        // Printed at once, so that a later failure does not take these figures with it.
        if !options.json {
            println!("\n{outcome}");
        }
        report.add(outcome);
    }
    if options.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    }
    Ok(())
}

/// The servers inherit the raised limit.
fn raise_open_file_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })
        .context("cannot raise the open-file limit")
}
