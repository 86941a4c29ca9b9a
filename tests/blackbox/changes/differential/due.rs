//! What one binding is due for one change, by the manual's rules and the oracle's answers.

use serde_json::{Value, json};

use super::binding::Binding;
use super::columns::{BODY, EXTRA, SIZE};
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
    /// The columns of the new row that are not published.
    pub(super) lacking: Vec<&'static str>,
    /// The WAL lacks the new row's body, which it left alone.
    pub(super) keeps_large_body: bool,
    /// The old row was written in this round, so the trailing snapshot may lack it.
    pub(super) is_old_recent: bool,
    /// The memberships of its round had not changed yet.
    pub(super) precedes_move: bool,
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

/// A change of memberships in the middle of a round.
#[derive(Default)]
pub(super) struct Move {
    /// The watchers whose memberships differ.
    pub(super) watchers: Vec<usize>,
    /// With its table, each row just before the change and just after it.
    pub(super) glimpses: Vec<(usize, Version)>,
}

pub(super) struct Case<'a> {
    pub(super) setting: &'a Setting,
    pub(super) table: &'a Table,
    pub(super) change: &'a Change,
    pub(super) watcher: usize,
    pub(super) access: &'a Access,
    pub(super) binding: &'a Binding,
    pub(super) moved: &'a Move,
}

impl Case<'_> {
    /// The word that the row has left, and the change itself.
    pub(super) fn dues(&self) -> [Due; 2] {
        [self.due_for_leaving(), self.due()]
    }

    fn due_for_leaving(&self) -> Due {
        let Change { old: Some(old), new: Some(new), .. } = self.change else {
            return Due::default();
        };
        if !(self.binding.has_leave && self.is_served()) {
            return Due::default();
        }
        let keeps_key = self.table.key.iter().all(|name| old.row[*name] == new.row[*name]);
        let stays = keeps_key && self.is_visible(new) && self.passes(new);
        let due = self.due_for_going(old, self.narrow(&old.row, |it| self.table.key.contains(&it)));
        if self.is_moved() {
            return Due { is_owed: due.is_owed && !stays && !self.was_ever_visible(new), ..due };
        }
        if stays { Due { is_doubtful: due.is_doubtful, ..Due::default() } } else { due }
    }

    /// For a row that is deleted, or leaves.
    fn due_for_going(&self, old: &Version, old_record: Value) -> Due {
        let is_doubtful = self.may_lack_old();
        if !self.passes(old) {
            return Due { is_doubtful, ..Due::default() };
        }
        let forms = self.forms("DELETE", &[Value::Null], &[old_record]);
        if self.is_moved() {
            let has_key =
                |it: &Version| self.table.key.iter().all(|name| it.row[*name] == old.row[*name]);
            let knows_key = self.is_visible(old)
                || self
                    .glimpses()
                    .any(|it| has_key(it) && self.is_visible(it) && !self.change.precedes_move);
            let is_owed =
                self.is_visible(old) && self.change.precedes_move && !self.change.is_old_recent;
            let forms = if knows_key { forms } else { Vec::new() };
            return Due { forms, is_owed, is_doubtful: true, is_hidden: !knows_key };
        }
        match self.is_visible(old) {
            true => Due { forms, is_owed: true, is_doubtful, is_hidden: false },
            false => Due { is_doubtful, is_hidden: true, ..Due::default() },
        }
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
        let Change { lacking, predates_extra, .. } = self.change;
        let is_doubtful = self.may_lack_new(new);
        if !self.passes(new) {
            // A pattern is tried only on what has been admitted.
            let filter = self.binding.filter.text();
            let has_pattern = filter.contains("like.") || filter.contains("match.");
            return Due {
                is_doubtful: is_doubtful && (has_pattern || self.may_lack_body()),
                ..Due::default()
            };
        }
        // Somebody who has come since may have the version for as long as it is the live row.
        let later = self.glimpses().filter(|it| self.is_moved() && it.row["rev"] == new.row["rev"]);
        let seen = match [new]
            .into_iter()
            .chain(later)
            .map(|it| self.sight(it))
            .find(|it| **it != Sight::Hidden)
        {
            Some(Sight::Row(seen)) => seen,
            Some(Sight::Raised(_)) => {
                return Due { is_owed: true, is_hidden: true, ..Due::default() };
            }
            _ => return Due { is_doubtful, is_hidden: true, ..Due::default() },
        };

        let mut records = vec![self.narrow(seen, |column| !lacking.contains(&column))];
        for (may_lack, name) in [(*predates_extra, EXTRA), (self.may_lack_body(), SIZE.name)] {
            records.extend(
                may_lack.then(|| self.narrow(seen, |it| !lacking.contains(&it) && it != name)),
            );
        }
        let old_records = old.map_or(vec![Value::Null], |old| self.old_records(old, new));
        let forms = self.forms(self.change.action(), &records, &old_records);
        let is_owed = !self.is_moved() || !self.change.precedes_move;
        Due { forms, is_owed, is_doubtful, is_hidden: false }
    }

    fn old_records(&self, old: &Version, new: &Version) -> Vec<Value> {
        let logged = self.table.logged();
        let whole = self.narrow(&old.row, |column| logged.contains(&column));
        let is_news = logged.iter().any(|name| old.row[*name] != new.row[*name]);
        if !self.was_ever_visible(old) && is_news {
            vec![self.key_alone(new)]
        } else if self.is_visible(old) && !self.may_lack_old() && !self.is_moved() {
            vec![whole]
        } else {
            vec![whole, self.key_alone(new)]
        }
    }

    fn due_for_delete(&self, old: &Version) -> Due {
        let logged = self.table.logged();
        let old_record =
            if self.binding.has_leave && !self.table.key.iter().all(|it| logged.contains(it)) {
                self.narrow(&old.row, |column| self.table.key.contains(&column))
            } else if self.table.rules.has_row_security {
                self.key_alone(old)
            } else {
                self.narrow(&old.row, |column| logged.contains(&column))
            };
        self.due_for_going(old, old_record)
    }

    /// Whether the new version may be beyond judging.
    fn may_lack_new(&self, new: &Version) -> bool {
        let Change { is_superseded, predates_extra, .. } = *self.change;
        // A connection that is itself under the policies cannot tell hidden from gone.
        let seems_gone = is_superseded || !self.setting.is_superuser && !self.is_visible(new);
        self.needs_live_row(predates_extra) && seems_gone
            || self.may_lack_body() && (seems_gone || !self.access.has(BODY.name))
            || is_superseded && (self.is_under(Path::OwnTable) || self.is_moved())
            // It was written before the trailing snapshot had the round's rules.
            || is_superseded && predates_extra && self.reads_members()
    }

    /// A connection that is under the policies reads rows only as a subscriber.
    fn may_lack_body(&self) -> bool {
        self.change.keeps_large_body && !self.setting.is_superuser
    }

    /// Whether the old version may be beyond judging.
    fn may_lack_old(&self) -> bool {
        let can_look_up = self.table.logged().iter().all(|column| self.access.has(column))
            && !self.is_under(Path::Raises);
        let mut judged = [BODY.name, SIZE.name].into_iter();
        let judges_body = judged.any(|column| {
            self.table.rules.need(column)
                || self.binding.filter.conditions().iter().any(|it| it.column == column)
        });
        let is_recent = self.change.is_old_recent;
        is_recent && (self.needs_live_row(false) || self.is_under(Path::OwnTable))
            || !self.setting.is_superuser && (!can_look_up || is_recent && judges_body)
    }

    /// Whether the policies cannot be evaluated on what the stream has of a version.
    fn needs_live_row(&self, predates_extra: bool) -> bool {
        let mut lacking = self.change.lacking.iter().chain(predates_extra.then_some(&EXTRA));
        (self.access.is_under_policies && lacking.any(|column| self.table.rules.need(column)))
            || self.is_under(Path::Probe)
            || (self.is_under(Path::Citext) && !self.setting.is_citext_on_path)
    }

    /// Its memberships change in this round, and the policies may read them.
    fn is_moved(&self) -> bool {
        self.moved.watchers.contains(&self.watcher)
            && (self.reads_members() || self.is_under(Path::Probe))
    }

    fn reads_members(&self) -> bool {
        self.access.is_under_policies && self.table.rules.read_members()
    }

    fn glimpses(&self) -> impl Iterator<Item = &Version> {
        let of_table = self.moved.glimpses.iter().filter(|(table, _)| *table == self.change.table);
        of_table.map(|(_, version)| version)
    }

    fn was_ever_visible(&self, version: &Version) -> bool {
        let same = self.glimpses().filter(|it| it.row["rev"] == version.row["rev"]);
        same.chain([version]).any(|it| self.is_visible(it))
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

    fn passes(&self, version: &Version) -> bool {
        self.binding.filter.passes(&|it: &Condition| version.truths[&it.sql])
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
