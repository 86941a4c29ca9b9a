//! What a change carries: its columns, and what a delete has of its row.

use belfry_proto::{Action, StepStatus};
use belfry_rls::executor::Failure;
use belfry_rls::record::Writer;
use belfry_rls::table::{Column, types};

use super::row::Stored;
use super::trial::Outcome;
use super::{Walk, names};
use crate::diagnosis::{fix, listed};

/// A JavaScript number holds this many digits for certain.
const SAFE_DIGITS: usize = 15;

impl Walk<'_> {
    pub(super) fn explain_columns(&mut self, stored: Option<&Stored>, outcome: Option<&Outcome>) {
        let Self { table, facts, publication, role, .. } = &*self;
        let list = publication.streamed.iter().find(|streamed| streamed.id == table.id);
        let list = list.and_then(|streamed| streamed.columns.as_ref());
        let is_unpublished = |column: &&Column| match stored {
            Some(stored) => stored.is_unpublished(column),
            None => !column.is_generated && list.is_some_and(|list| !list.contains(&column.name)),
        };
        let (unpublished, sent): (Vec<&Column>, Vec<_>) =
            Writer::new(table, &self.binding.form, 0).columns().partition(is_unpublished);
        let text =
            |column: &Column| stored.and_then(|stored| stored.image.get(column.number).text());
        let mut remarks = vec![(
            StepStatus::Ok,
            format!("A row has these columns: {}.", names(sent.iter().copied())),
            None,
        )];
        let mut remark = |status, columns: Vec<&Column>, what: &str, fix: String| {
            if !columns.is_empty() {
                remarks.push((
                    status,
                    format!("{what}: {}.", names(columns.into_iter())),
                    Some(fix),
                ));
            }
        };

        let hidden: Vec<_> = table.columns.iter().filter(|column| !column.is_readable).collect();
        let quoted: Vec<_> = hidden.iter().map(|column| column.sql_name()).collect();
        let grant = format!("grant select ({}) on {} to {role};", quoted.join(", "), facts.name);
        remark(
            StepStatus::Note,
            hidden,
            &format!("Left out, since {role} may not select them"),
            grant,
        );

        let publish = fix::publish_whole(&publication.name, &facts.name);
        remark(StepStatus::Note, unpublished, "Left out by the publication's column list", publish);

        let is_rounded = |column: &&Column| {
            let digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count();
            let is_wide = |text: &str| text.split(',').any(|number| digits(number) > SAFE_DIGITS);
            !self.binding.form.has_numbers_as_text
                && matches!(column.item_id, types::INT8 | types::NUMERIC)
                && text(column).is_some_and(is_wide)
        };
        remark(
            StepStatus::Note,
            sent.iter().copied().filter(is_rounded).collect(),
            "These have more digits than a JavaScript number is sure to keep",
            "Add `numbers: \"text\"` to the binding.".into(),
        );

        if matches!(outcome, Some(Outcome::Sent(data)) if !data["errors"].is_null()) {
            let limit = self.site.database.max_record_bytes;
            remarks.push((
                StepStatus::Note,
                format!("The change is over {limit} bytes, so it has a 413 error and only its short values."),
                Some("Select fewer columns, or raise the tenant's `poll_max_record_bytes`.".into()),
            ));
        }
        for (status, message, fix) in remarks {
            self.steps.add(status, "columns", message, fix);
        }
    }

    /// `is_hidden` says that the policies hide the row.
    pub(super) async fn explain_deletes(
        &mut self,
        stored: Option<&Stored>,
        is_hidden: bool,
    ) -> Result<(), Failure> {
        if !self.binding.wants(Action::Delete) {
            return Ok(());
        }
        let lost = if self.action == Action::Delete { StepStatus::Stops } else { StepStatus::Note };
        if self.publication.leaves_out("DELETE") {
            let fix = fix::publish_all_events(&self.publication.name);
            self.steps.note("delete", "The publication leaves out every DELETE.", fix);
            return Ok(());
        }
        let outcome = match stored {
            Some(stored) => Some(self.try_change(stored, Action::Delete).await?),
            None => None,
        };
        let is_whole = stored.map_or(self.table.logs_old_rows, |stored| stored.is_old_whole);
        let carried = match &outcome {
            Some(Outcome::Sent(data)) => {
                listed(data["old_record"].as_object().into_iter().flat_map(|old| old.keys()))
            }
            _ if is_whole && !self.table.has_row_security => "the whole old row".into(),
            _ => names(self.table.key()),
        };
        let (status, message) = match outcome {
            Some(Outcome::Gap(why)) => {
                (lost, format!("A delete interrupts the channel, since {why}."))
            }
            Some(Outcome::Withheld) => (lost, "A delete of this row does not arrive.".into()),
            None if is_hidden => (lost, "No delete arrives.".into()),
            None if self.table.policies_apply => (
                StepStatus::Note,
                format!("A delete arrives with {carried}, if the policies admit its row."),
            ),
            _ => (StepStatus::Ok, format!("A delete arrives with {carried}.")),
        };
        self.steps.add(status, "delete", message, None);
        Ok(())
    }
}
