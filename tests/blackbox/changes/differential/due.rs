//! What one binding is due for one change, by the manual's rules and the oracle's answers.

use serde_json::{Value, json};

use super::binding::Binding;
use super::columns::EXTRA;
use super::filter::Condition;
use super::oracle::{Access, Row, Sight, Version};
use super::policies::Path;
use super::setting::Setting;
use super::table::Table;

#[derive(Debug)]
pub(super) struct Change {
    pub(super) table: usize,
    pub(super) sql: String,
    pub(super) old: Option<Version>,
    pub(super) new: Option<Version>,
    /// The columns of the new row that the WAL lacks.
    pub(super) lacking: Vec<&'static str>,
    /// `EXTRA` was added, retyped or dropped after it, in the same transaction.
    pub(super) predates_extra: bool,
    /// A later write of the round replaced the new row, perhaps before the check.
    pub(super) is_superseded: bool,
}

impl Change {
    fn action(&self) -> &'static str {
        match (&self.old, &self.new) {
            (None, _) => "INSERT",
            (_, None) => "DELETE",
            _ => "UPDATE",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Due {
    /// The event may come in any of these forms. With none, it must not come.
    pub(super) forms: Vec<Value>,
    /// The channel cannot go on without it. If it has no form either, the channel must be told.
    pub(super) is_owed: bool,
    /// It may be beyond judging, which is the only excuse for telling.
    pub(super) is_doubtful: bool,
    /// The binding asks for it, and the policies alone keep it back.
    pub(super) is_hidden: bool,
}

/// Whose rows the check may have to look up in the live table.
#[derive(PartialEq)]
enum Probed {
    Nobody,
    Admitted,
    Everybody,
}

pub(super) struct Case<'a> {
    pub(super) setting: &'a Setting,
    pub(super) table: &'a Table,
    pub(super) change: &'a Change,
    pub(super) watcher: usize,
    pub(super) access: &'a Access,
    pub(super) binding: &'a Binding,
}

impl Case<'_> {
    /// The word that the row has left, and the change itself.
    pub(super) fn dues(&self) -> [Due; 2] {
        [self.due_for_leaving(), self.due()]
    }

    fn due_for_leaving(&self) -> Due {
        let Change { old: Some(old), new: Some(new), is_superseded, .. } = self.change else {
            return Due::default();
        };
        if !(self.binding.has_leave && self.is_served() && self.passes(old, |_| true)) {
            return Due::default();
        }
        let keeps_key = self.table.key.iter().all(|name| old.row[*name] == new.row[*name]);
        let stays = keeps_key && self.is_visible(new) && self.passes(new, |_| true);
        // A policy that reads its own table finds a later version there, as of the check.
        let reads_later = self.is_under(Path::OwnTable);
        let is_doubtful = !self.can_judge_old() && (!stays || *is_superseded);
        if stays || !self.is_visible(old) {
            return Due { is_doubtful, ..Due::default() };
        }
        let forms = self.forms("DELETE", &[Value::Null], &[self.key_alone(old)]);
        Due { forms, is_owed: !reads_later, is_doubtful, is_hidden: false }
    }

    fn is_served(&self) -> bool {
        self.binding.covers(self.change.table)
            && self.binding.hears(self.change.action())
            && self.access.has_key(self.table)
            && self.binding.can_be_served(self.access)
    }

    fn due(&self) -> Due {
        let Change { table, old, new, .. } = self.change;
        if !self.binding.covers(*table) {
            return Due::default();
        }
        let is_served = self.is_served();
        let mut due = match (old, new) {
            (_, Some(new)) if is_served => self.due_for_row(old.as_ref(), new),
            (Some(old), None) if is_served => self.due_for_delete(old),
            _ => Due::default(),
        };
        // One question about a whole batch fails as a whole.
        due.is_doubtful |=
            old.iter().chain(new).any(|it| matches!(self.sight(it), Sight::Raised(_)));
        due
    }

    fn due_for_row(&self, old: Option<&Version>, new: &Version) -> Due {
        let Change { lacking, is_superseded, predates_extra, .. } = self.change;
        let is_doubtful = match self.probed(lacking, *predates_extra) {
            Probed::Nobody => false,
            Probed::Admitted => *is_superseded,
            // A connection that is itself under the policies cannot tell hidden from gone.
            Probed::Everybody => {
                *is_superseded || (!self.setting.is_superuser && !self.is_visible(new))
            }
        };
        if !self.passes(new, |column| !lacking.contains(&column)) {
            // A pattern is tried only on a row that the policies have admitted.
            let filter = self.binding.filter.text();
            let has_pattern = filter.contains("like.") || filter.contains("match.");
            return Due { is_doubtful: is_doubtful && has_pattern, ..Due::default() };
        }
        let seen = match self.sight(new) {
            Sight::Row(seen) => seen,
            Sight::Hidden => return Due { is_doubtful, is_hidden: true, ..Due::default() },
            Sight::Raised(_) => return Due { is_owed: true, is_hidden: true, ..Due::default() },
        };

        let mut records = vec![self.narrow(seen, |column| !lacking.contains(&column))];
        if *predates_extra {
            records.push(self.narrow(seen, |column| !lacking.contains(&column) && column != EXTRA));
        }
        let old_records = old.map_or(vec![Value::Null], |old| self.old_records(old, new));
        // A policy that reads its own table finds the later version there, as of the check.
        let reads_later = *is_superseded && self.is_under(Path::OwnTable);
        let forms = self.forms(self.change.action(), &records, &old_records);
        Due { forms, is_owed: !reads_later, is_doubtful, is_hidden: false }
    }

    fn old_records(&self, old: &Version, new: &Version) -> Vec<Value> {
        let logged = self.table.logged();
        let whole = self.narrow(&old.row, |column| logged.contains(&column));
        let is_news = logged.iter().any(|name| old.row[*name] != new.row[*name]);
        match self.is_admitted(old) {
            Some(true) => vec![whole],
            Some(false) if is_news => vec![self.key_alone(old)],
            _ => vec![whole, self.key_alone(old)],
        }
    }

    fn due_for_delete(&self, old: &Version) -> Due {
        let logged = self.table.logged();
        if !self.passes(old, |column| logged.contains(&column)) {
            return Due::default();
        }
        let is_strict = self.setting.deletes_respect_policies;
        let is_open = !is_strict && self.passes(old, |column| self.is_in_old_key(column));
        let is_admitted = if is_open { Some(true) } else { self.is_admitted(old) };
        // These count on hearing of each row that they could see, so a doubt is told.
        let is_doubtful =
            (is_strict || self.binding.has_leave) && !is_open && !self.can_judge_old();
        if is_admitted == Some(false) {
            return Due { is_doubtful, is_hidden: true, ..Due::default() };
        }
        let old_record = match self.table.rules.has_row_security {
            true => self.key_alone(old),
            false => self.narrow(&old.row, |column| logged.contains(&column)),
        };
        let forms = self.forms("DELETE", &[Value::Null], &[old_record]);
        let is_owed = is_admitted.is_some() || (is_doubtful && !self.is_under(Path::OwnTable));
        Due { forms, is_owed, is_doubtful, is_hidden: false }
    }

    /// None if the subscriber could select the old row, but it may take a probe to know.
    fn is_admitted(&self, old: &Version) -> Option<bool> {
        if self.is_visible(old) { self.can_judge_old().then_some(true) } else { Some(false) }
    }

    fn can_judge_old(&self) -> bool {
        let logged = self.table.logged();
        let lacking: Vec<_> = self.table.names().filter(|name| !logged.contains(name)).collect();
        self.probed(&lacking, false) == Probed::Nobody
    }

    fn probed(&self, lacking: &[&str], predates_extra: bool) -> Probed {
        let mut lacking = lacking.iter().chain(predates_extra.then_some(&EXTRA));
        if (self.access.is_under_policies && lacking.any(|column| self.table.rules.need(column)))
            || self.is_under(Path::Probe)
            || (self.is_under(Path::Citext) && !self.setting.is_citext_on_path)
        {
            Probed::Everybody
        } else if self.is_under(Path::OwnTable)
            || (self.is_under(Path::OtherTable) && !self.setting.allows_lag)
        {
            Probed::Admitted
        } else {
            Probed::Nobody
        }
    }

    fn is_under(&self, path: Path) -> bool {
        self.access.is_under_policies && self.table.rules.take(path)
    }

    fn sight<'v>(&self, version: &'v Version) -> &'v Sight {
        &version.sights[self.watcher]
    }

    fn is_visible(&self, version: &Version) -> bool {
        matches!(self.sight(version), Sight::Row(_))
    }

    fn passes(&self, version: &Version, is_carried: impl Fn(&str) -> bool) -> bool {
        let truth = |it: &Condition| version.truths[&it.sql].filter(|_| is_carried(it.column));
        self.binding.filter.passes(&truth)
    }

    fn is_sent(&self, column: &str) -> bool {
        self.access.has(column) && self.binding.selects(self.table, column)
    }

    fn narrow(&self, row: &Row, keep: impl Fn(&str) -> bool) -> Value {
        row.clone().into_iter().filter(|(name, _)| self.is_sent(name) && keep(name)).collect()
    }

    fn is_in_old_key(&self, column: &str) -> bool {
        self.table.key.contains(&column) && self.table.logged().contains(&column)
    }

    fn key_alone(&self, old: &Version) -> Value {
        self.narrow(&old.row, |column| self.is_in_old_key(column))
    }

    fn forms(&self, action: &str, records: &[Value], old_records: &[Value]) -> Vec<Value> {
        // `columns` may or may not list one that the WAL did not have.
        let mut listed: Vec<_> = self.access.columns.iter().map(String::as_str).collect();
        listed.retain(|column| self.is_sent(column));
        let mut carried = listed.clone();
        carried.retain(|column| !self.table.unpublished.contains(column));
        carried.retain(|column| !(self.change.predates_extra && *column == EXTRA));
        let mut lists = vec![listed, carried];
        lists.dedup();

        let mut forms = Vec::new();
        for record in records {
            for old_record in old_records {
                forms.extend(lists.iter().map(|columns| {
                    json!({"schema": self.table.schema, "table": self.table.name, "type": action,
                           "columns": columns, "record": record, "old_record": old_record,
                           "errors": null})
                }));
            }
        }
        forms
    }
}
