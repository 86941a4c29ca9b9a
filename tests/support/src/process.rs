//! A child process with a log. It dies with its test, which prints the log if it failed.

use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use crate::{eventually, transcript};

/// Cargo names the binary only to its own package, but puts it above the tests' `deps`.
pub fn binary() -> PathBuf {
    match std::env::var_os("BELFRY_TEST_BINARY").filter(|given| !given.is_empty()) {
        // Each process starts in a directory of its own.
        Some(given) => std::path::absolute(given).unwrap(),
        None => std::env::current_exe().unwrap().parent().unwrap().with_file_name("belfry"),
    }
}

/// The binary under test, with none of the caller's environment: it reads many variables.
pub fn belfry(args: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.env_clear().args(args);
    command
}

/// Runs a command to its end.
pub async fn run(command: &mut Command) -> Outcome {
    Process::spawn(command).outcome().await
}

/// Returns from `STOP` once the child has stopped. Until one of its threads gets to handle the
/// signal, the others go on answering.
pub(crate) fn signal_child(child: Pid, signal: Signal) {
    kill_process(child, signal).unwrap();
    if signal == Signal::STOP {
        // `NOWAIT` leaves an exit status for `Child`.
        let until = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(child), until).unwrap();
    }
}

pub struct Process {
    child: Child,
    /// Its working directory. Output goes to files there, as a pipe would fill and block it.
    home: TempDir,
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let home = TempDir::new().unwrap();
        let file = |name| File::create(home.path().join(name)).unwrap();
        command.current_dir(&home).stdin(Stdio::null());
        let child = command.stdout(file("stdout")).stderr(file("stderr")).spawn().unwrap();
        Self { child, home }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn log(&self) -> String {
        self.read("stderr")
    }

    /// Waits for a sign of life, and fails at once if the process exits without it.
    pub async fn until<T>(&mut self, what: &str, sign: impl Fn(&Self) -> Option<T>) -> T {
        eventually(what, async || {
            let exit = self.child.try_wait().unwrap();
            let found = sign(self);
            assert!(found.is_some() || exit.is_none(), "waited for {what}, but it ended: {exit:?}");
            found.ok_or("no sign of it")
        })
        .await
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once a child has been waited for, its id may be another process's.
        assert_eq!(self.child.try_wait().unwrap(), None, "the process has already ended");
        signal_child(Pid::from_child(&self.child), signal);
    }

    /// In bytes, from `/proc`. `VmRSS` is what is resident now, and `VmHWM` the most that ever was.
    #[cfg(target_os = "linux")]
    pub fn memory(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// Unless it has ended already.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
    }

    pub async fn outcome(&mut self) -> Outcome {
        let exit = async || self.child.try_wait().unwrap().ok_or("it running");
        let status = eventually("the process to end", exit).await;
        Outcome { status, stdout: self.stdout(), stderr: self.log() }
    }

    pub(crate) fn postmortem(&self) -> String {
        format!("--- the log of process {} ---\n{}", self.id(), self.log())
    }

    fn read(&self, name: &str) -> String {
        let bytes = std::fs::read(self.home.path().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            transcript::add(&self.postmortem());
        }
    }
}

impl Outcome {
    /// What a command printed, given that it succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{self:?}");
        self.stdout
    }

    /// The command failed, and said why in one line that has all of `words`.
    #[track_caller]
    pub fn assert_complains_of(&self, words: &[&str]) {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{self:?}");
        assert_eq!((self.stdout.as_str(), self.stderr.lines().count()), ("", 1), "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{words:?} in {self:?}");
    }
}
