//! Cases that share a stage, and still report as tests of their own.
//!
//! The first of a group's tests to start runs the group, and each test reports its own outcome.
//! A stage thus begins and ends within one test, and cannot outlive the harness.

use std::collections::HashSet;
use std::env;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};

use futures_util::future::LocalBoxFuture;
pub use inventory::submit;
use tokio::runtime::Builder;

use super::Stage;
use crate::transcript::record;

/// Makes a module with a test for each case, which is an `async fn(&Stage)` beside the call.
///
/// Cases run in their written order. Selecting one also runs those before it, as it may count on
/// what they leave.
#[macro_export]
macro_rules! cases {
    (mod $group:ident on $stage:expr; $($case:ident),+ $(,)?) => {
        mod $group {
            use $crate::changes::group::{Case, Group, submit};

            use super::*;

            const CASES: &[Case] =
                &[$(Case { name: stringify!($case), run: |stage| Box::pin(super::$case(stage)) }),+];
            static GROUP: Group = Group::new(module_path!(), || Box::pin($stage), CASES);
            submit!(&GROUP);

            $(
                #[test]
                fn $case() {
                    GROUP.report(stringify!($case));
                }
            )+
        }
    };
}

/// The tests of this run. The harness is asked, so that its filters mean the same here.
static SELECTED: LazyLock<HashSet<String>> = LazyLock::new(|| {
    // Unlike `current_exe`, this outlasts a rebuild.
    let mut harness = Command::new("/proc/self/exe");
    let listing = harness.arg("--list").args(env::args_os().skip(1)).output().unwrap();
    assert!(listing.status.success(), "{listing:?}");
    let listing = String::from_utf8(listing.stdout).unwrap();
    listing.lines().filter_map(|line| line.strip_suffix(": test")).map(String::from).collect()
});

pub struct Case {
    pub name: &'static str,
    pub run: fn(&Stage) -> LocalBoxFuture<'_, ()>,
}

pub struct Group {
    module: &'static str,
    start: fn() -> LocalBoxFuture<'static, Stage>,
    cases: &'static [Case],
    is_claimed: AtomicBool,
    /// In the order of `cases`.
    outcomes: OnceLock<Vec<Result<(), String>>>,
}

inventory::collect!(&'static Group);

impl Group {
    pub const fn new(
        module: &'static str,
        start: fn() -> LocalBoxFuture<'static, Stage>,
        cases: &'static [Case],
    ) -> Self {
        Self { module, start, cases, is_claimed: AtomicBool::new(false), outcomes: OnceLock::new() }
    }

    #[track_caller]
    pub fn report(&self, name: &str) {
        if !self.claim() {
            self.run_others_meanwhile();
        }
        let index = self.cases.iter().position(|case| case.name == name).unwrap();
        if let Err(failure) = self.outcomes().get(index).expect("the harness did not list it") {
            panic!("{failure}");
        }
    }

    /// A group's tests start together, so by merely waiting they would idle the harness's threads.
    fn run_others_meanwhile(&self) {
        let mut groups: Vec<_> = inventory::iter::<&Self>().collect();
        // The harness goes by name, so it comes to the last ones when they are long done.
        groups.sort_by_key(|group| group.module);
        while self.outcomes.get().is_none()
            && let Some(other) = groups.pop()
        {
            if !other.due().is_empty() && other.claim() {
                other.outcomes();
            }
        }
    }

    /// True for the first caller only.
    fn claim(&self) -> bool {
        !self.is_claimed.swap(true, Ordering::Relaxed)
    }

    /// The cases up to the last that is selected.
    fn due(&self) -> &[Case] {
        let (_crate, module) = self.module.split_once("::").unwrap();
        let is_selected = |case: &Case| SELECTED.contains(&format!("{module}::{}", case.name));
        &self.cases[..self.cases.iter().rposition(is_selected).map_or(0, |last| last + 1)]
    }

    /// Runs the group, or waits for the thread that does.
    fn outcomes(&self) -> &[Result<(), String>] {
        self.outcomes.get_or_init(|| self.run(self.due()))
    }

    fn run(&self, cases: &[Case]) -> Vec<Result<(), String>> {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let stage = match record(|| runtime.block_on((self.start)())) {
            Ok(stage) => stage,
            Err(why) => return vec![Err(format!("the stage did not start: {why}")); cases.len()],
        };
        let with_logs = |failure| {
            let belfry = stage.project.dev.process.postmortem();
            format!("{failure}{belfry}\n{}", stage.postgres.postmortem())
        };
        let run = |case: &Case| record(|| runtime.block_on((case.run)(&stage))).map_err(with_logs);
        cases.iter().map(run).collect()
    }
}
