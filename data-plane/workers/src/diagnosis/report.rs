//! What `doctor` and `explain` have found so far.

use belfry_proto::{Diagnosis, Explanation, Finding, SlotReport, Step, StepStatus};

const MAX_FINDINGS: usize = 500;

/// Names that a sentence spells out.
const MAX_LISTED: usize = 20;

#[derive(Default)]
pub(super) struct Findings {
    found: Vec<Finding>,
    pub(super) slots: Vec<SlotReport>,
}

#[derive(Default)]
pub(crate) struct Steps(Vec<Step>);

impl Findings {
    /// It stops a feature or a published table for everyone.
    pub(super) fn fault(
        &mut self,
        code: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        self.add(true, code, message, fix);
    }

    pub(super) fn advice(
        &mut self,
        code: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        self.add(false, code, message, fix);
    }

    pub(super) fn add(
        &mut self,
        is_fault: bool,
        code: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        let (code, message, fix) = (code.into(), message.into(), fix.into());
        self.found.push(Finding { code, is_fault, message, fix });
    }

    pub(super) fn finish(mut self) -> Diagnosis {
        self.found.sort_by_key(|finding| !finding.is_fault);
        let left_out = self.found.len().saturating_sub(MAX_FINDINGS);
        if left_out > 0 {
            self.found.truncate(MAX_FINDINGS);
            self.advice("more", format!("{left_out} more findings are left out."), None);
        }
        Diagnosis { findings: self.found, slots: self.slots }
    }
}

impl Steps {
    pub(crate) fn ok(&mut self, name: &str, message: impl Into<String>) {
        self.add(StepStatus::Ok, name, message, None);
    }

    pub(crate) fn note(
        &mut self,
        name: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        self.add(StepStatus::Note, name, message, fix);
    }

    pub(crate) fn stops(
        &mut self,
        name: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        self.add(StepStatus::Stops, name, message, fix);
    }

    pub(crate) fn add(
        &mut self,
        status: StepStatus,
        name: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        let (name, message, fix) = (name.into(), message.into(), fix.into());
        self.0.push(Step { name, status: status.into(), message, fix });
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.0.iter().any(|step| step.status() == StepStatus::Stops)
    }

    pub(super) fn finish(self) -> Explanation {
        Explanation { steps: self.0 }
    }
}

/// As in a sentence: "a, b and c".
pub(crate) fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names: Vec<String> = names.into_iter().map(|name| name.as_ref().into()).collect();
    if names.len() > MAX_LISTED {
        let more = names.len() - MAX_LISTED;
        names.truncate(MAX_LISTED);
        names.push(format!("{more} more"));
    }
    match names.pop() {
        Some(last) if !names.is_empty() => format!("{} and {last}", names.join(", ")),
        last => last.unwrap_or_else(|| "none".into()),
    }
}
