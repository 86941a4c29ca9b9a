//! What `doctor` and `explain` have found so far.

use belfry_proto::{
    Diagnosis, Explanation, Finding, SlotReport, Step, StepStatus, TableExplanation,
};

const MAX_FINDINGS: usize = 500;

/// Names that a sentence spells out.
const MAX_LISTED: usize = 20;

#[derive(Default)]
pub(super) struct Findings {
    found: Vec<Finding>,
    /// `None` until they have been read.
    pub(super) slots: Option<Vec<SlotReport>>,
    /// There is no role `authenticated`.
    pub(super) lacks_users: bool,
}

#[derive(Default)]
pub(crate) struct Steps {
    taken: Vec<Step>,
    pub(super) tables: Vec<TableExplanation>,
}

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

    /// Something was not checked, so the lack of a fault says nothing of it.
    pub(super) fn unchecked(&mut self, message: impl Into<String>, fix: &str) {
        self.advice("unchecked", message, fix.to_owned());
    }

    /// For a fix that names the role `authenticated`.
    pub(super) fn for_users(&self, sql: &str) -> String {
        if self.lacks_users {
            format!("-- First make the role authenticated, with the fix for missing_role.\n{sql}")
        } else {
            sql.into()
        }
    }

    pub(super) fn has(&self, code: &str) -> bool {
        self.found.iter().any(|finding| finding.code == code)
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
        let are_slots_unknown = self.slots.is_none();
        Diagnosis { findings: self.found, slots: self.slots.unwrap_or_default(), are_slots_unknown }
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

    /// The check ends here without an answer.
    pub(crate) fn unfinished(&mut self, name: &str, message: impl Into<String>, fix: &str) {
        let (name, message, fix) = (name.into(), message.into(), Some(fix.into()));
        let status = StepStatus::Stops.into();
        self.taken.push(Step { name, status, message, fix, is_unfinished: true });
    }

    pub(crate) fn add(
        &mut self,
        status: StepStatus,
        name: &str,
        message: impl Into<String>,
        fix: impl Into<Option<String>>,
    ) {
        let (name, message, fix) = (name.into(), message.into(), fix.into());
        self.taken.push(Step { name, status: status.into(), message, fix, is_unfinished: false });
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.first_stop().is_some()
    }

    pub(super) fn first_stop(&self) -> Option<&Step> {
        self.taken.iter().find(|step| step.status() == StepStatus::Stops)
    }

    pub(super) fn finish(self) -> Explanation {
        Explanation { steps: self.taken, tables: self.tables }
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
