//! Ties a child's life to the benchmark's, even when a signal leaves no chance to clean up.
//!
//! Only the child itself can ask the kernel for that, and asking between fork and exec takes
//! `unsafe`. So a child starts as this program, asks, and then becomes the real one in place.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

const FLAG: &str = "--tethered-to";

/// A command for `program` that is killed when the thread that spawns it ends.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    // Unlike the binary's path, this still works after a rebuild has replaced the file.
    let mut command = Command::new("/proc/self/exe");
    command.arg(FLAG).arg(std::process::id().to_string()).arg(program);
    command
}

/// Becomes the program that [`command`] named. Returns `Ok` if this is an ordinary start.
pub(crate) fn exec_if_asked() -> Result<()> {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let [flag, parent, program, rest @ ..] = arguments.as_slice() else { return Ok(()) };
    if flag != FLAG {
        return Ok(());
    }
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(*parent == *parent_id().to_string(), "the benchmark has already ended");
    Err(Command::new(program).args(rest).exec())
        .with_context(|| format!("cannot run {}", program.display()))
}
