//! One connection to the database, through a `psql` that stays open.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};

use super::STEP_LIMIT;
use super::tools::Tools;
use crate::process::Process;

const DONE: &str = "done";
const QUEUED_LINES: usize = 16;

pub(super) struct Psql {
    input: UnixStream,
    lines: Receiver<(String, Instant)>,
    _process: Process,
}

pub(super) struct Answer {
    pub(super) text: String,
    pub(super) at: Instant,
}

impl Psql {
    pub(super) fn open(tools: &Tools) -> Result<Self> {
        let mut command = tools.command("psql");
        command.args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only", "--no-password"]);
        command.args(["--set=ON_ERROR_STOP=1", &tools.db_url]);
        let (process, input) = Process::converse(command)?;
        input.set_write_timeout(Some(STEP_LIMIT))?;
        let (output, (sender, lines)) =
            (BufReader::new(input.try_clone()?), mpsc::sync_channel(QUEUED_LINES));
        // A thread notes when answers come while the caller reads a socket. It ends with `psql`.
        thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|it| sender.send((it, Instant::now())))
        });
        Ok(Self { input, lines, _process: process })
    }

    pub(super) fn run(&mut self, sql: &str) -> Result<String> {
        self.send(sql)?;
        Ok(self.answer()?.text)
    }

    /// Each call is to be followed by one of [`Self::answer`].
    pub(super) fn send(&mut self, sql: &str) -> Result<()> {
        self.write(&format!("{sql};\n\\echo {DONE}\n"))
    }

    /// For a statement that prints nothing. If it fails, `psql` ends, and so does a later call.
    pub(super) fn queue(&mut self, sql: &str) -> Result<()> {
        self.write(&format!("{sql};\n"))
    }

    fn write(&mut self, script: &str) -> Result<()> {
        self.input.write_all(script.as_bytes()).context("psql takes no more statements")
    }

    pub(super) fn answer(&mut self) -> Result<Answer> {
        let mut text = String::new();
        loop {
            let (line, at) = self.lines.recv_timeout(STEP_LIMIT).context("psql did not answer")?;
            if line == DONE {
                return Ok(Answer { text, at });
            }
            text.push_str(&line);
        }
    }
}
