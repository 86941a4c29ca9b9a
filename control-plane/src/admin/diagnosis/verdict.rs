//! What the steps of `belfry explain` come to. Only what has been shown to arrive is said to.

use belfry_proto::{Reach, RowCount, Step, StepStatus, TableExplanation};
use serde::Serialize;
use utoipa::ToSchema;

use super::counted;

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Verdict {
    Arrives,
    DoesNotArrive,
    DependsOnRow,
    /// The tables of a wildcard have different verdicts.
    DependsOnTable,
    /// The channel admits the user to its presence, and not to its broadcasts.
    PresenceOnly,
    /// The check could not finish.
    Unknown,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Conclusion {
    /// The user can join the channel, or the change of some row would arrive.
    arrives: bool,
    verdict: Verdict,
    /// The verdict as a sentence.
    summary: String,
}

impl Conclusion {
    fn new(arrives: bool, verdict: Verdict, summary: impl Into<String>) -> Self {
        Self { arrives, verdict, summary: summary.into() }
    }

    fn unknown() -> Self {
        Self::new(false, Verdict::Unknown, "There is no answer: the check could not finish.")
    }

    /// If any of `steps` stops it. `refusal` is the summary of one that is certain.
    fn stopped<'a>(steps: impl IntoIterator<Item = &'a Step>, refusal: &str) -> Option<Self> {
        let mut stops = steps.into_iter().filter(|it| it.status() == StepStatus::Stops).peekable();
        stops.peek()?;
        Some(if stops.all(|step| step.is_unfinished) {
            Self::unknown()
        } else {
            Self::new(false, Verdict::DoesNotArrive, refusal)
        })
    }

    pub(super) fn of_channel(steps: &[Step]) -> Self {
        if let Some(stopped) = Self::stopped(steps, "This user cannot join the channel.") {
            return stopped;
        }
        let is_denied =
            |name: &str| !steps.iter().any(|it| it.name == name && it.status() == StepStatus::Ok);
        if is_denied("read_broadcast") {
            let summary = "This user can join the channel only with presence enabled, and receives no broadcasts.";
            return Self::new(true, Verdict::PresenceOnly, summary);
        }
        let deeds = [
            ("read_presence", "see presence"),
            ("write_broadcast", "send broadcasts"),
            ("write_presence", "track presence"),
        ];
        let denied: Vec<_> = deeds.iter().filter(|it| is_denied(it.0)).map(|it| it.1).collect();
        if denied.is_empty() {
            return Self::new(true, Verdict::Arrives, "This user can join the channel.");
        }
        let summary =
            format!("This user can join the channel, but may not {}.", denied.join(" or "));
        Self::new(true, Verdict::Arrives, summary)
    }

    pub(super) fn of_row(steps: &[Step]) -> Self {
        Self::stopped(steps, "The change does not arrive.")
            .unwrap_or_else(|| Self::new(true, Verdict::Arrives, "The change arrives."))
    }

    /// `shared` are the steps that are not the table's own.
    pub(super) fn of_table(shared: &[Step], table: &TableExplanation) -> Self {
        if let Some(stopped) =
            Self::stopped(shared.iter().chain(&table.steps), "The change does not arrive.")
        {
            return stopped;
        }
        match table.reach() {
            Reach::Unknown => Self::unknown(),
            Reach::All => {
                Self::new(true, Verdict::Arrives, "The change arrives, whatever the row.")
            }
            reach => {
                let arrives = reach == Reach::Some;
                let summary = format!("It depends on the row. {}", describe(table.rows, arrives));
                Self::new(arrives, Verdict::DependsOnRow, summary)
            }
        }
    }

    /// From the conclusion for each table of a wildcard.
    pub(super) fn of_tables(shared: &[Step], tables: &[&Self]) -> Self {
        if let Some(stopped) = Self::stopped(shared, "No change of any table arrives.") {
            return stopped;
        }
        let Some(first) = tables.first() else { return Self::unknown() };
        let mut parts = Vec::new();
        for (verdict, words) in [
            (Verdict::Arrives, "changes arrive from"),
            (Verdict::DependsOnRow, "it depends on the row in"),
            (Verdict::DoesNotArrive, "nothing arrives from"),
            (Verdict::Unknown, "there is no answer for"),
        ] {
            let count = tables.iter().filter(|table| table.verdict == verdict).count();
            if count > 0 {
                parts.push(format!("{words} {count}"));
            }
        }
        Self::new(
            tables.iter().any(|table| table.arrives),
            if parts.len() == 1 { first.verdict } else { Verdict::DependsOnTable },
            format!("Of {}, {}.", counted(tables.len(), "table"), parts.join("; ")),
        )
    }
}

fn describe(rows: Option<RowCount>, arrives: bool) -> String {
    let Some(RowCount { selectable, matching, has_more }) = rows else {
        return "The rows that this user can select could not be counted.".into();
    };
    let over = if has_more { "over " } else { "" };
    let mut text = format!("This user can select {over}{}", counted(selectable as usize, "row"));
    if matching < selectable {
        text += &format!(", and the filters leave {matching}");
    }
    if matching > 0 && !arrives {
        text += ", but the change of the one that was tried does not arrive";
    }
    text + "."
}
