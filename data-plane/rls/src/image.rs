//! One version of a row from the WAL, laid out by the table's columns as they are now.

use std::borrow::Cow;

use belfry_postgres::{Datum, Relation, Row, Tuple};
use belfry_proto::Action;

use crate::table::{Column, Table};

/// By column number.
#[derive(Clone)]
pub struct Image<'a>(Vec<Cell<'a>>);

#[derive(Clone, Default)]
struct Cell<'a> {
    /// `None` if it is absent, and then `None` for null.
    value: Option<Option<Cow<'a, str>>>,
    /// The column has had its type changed since.
    is_outdated: bool,
    /// What Postgres has made of it, for a type that needs conversion.
    json: Option<String>,
}

/// The two versions that a change has.
pub(crate) struct Versions<'a> {
    pub new: Option<Image<'a>>,
    /// For an update that kept its replica identity, that part of the new version.
    pub old: Option<Image<'a>>,
    pub is_old_whole: bool,
    /// The old version holds more than the key, and more than the new one shows.
    pub(crate) is_old_revealing: bool,
}

/// Where each of the table's columns is in a relation's tuples.
/// A partition has an order of its own.
pub(crate) struct Layout<'a> {
    relation: &'a Relation,
    sources: Vec<Option<usize>>,
}

impl<'a> Layout<'a> {
    /// `numbers` has the column of each of the relation's values.
    pub(crate) fn new(table: &Table, relation: &'a Relation, numbers: &[Option<usize>]) -> Self {
        let source = |column: &Column| numbers.iter().position(|&own| own == Some(column.number));
        Self { sources: table.columns.iter().map(source).collect(), relation }
    }

    pub(crate) fn versions(&self, table: &Table, row: &'a Row) -> Versions<'a> {
        // A partitioned table's changes claim its own replica identity,
        // whatever the partition logged.
        let is_claim_false =
            table.is_partitioned && row.relation.id == table.id && !table.logs_old_rows;
        let old = match (&row.old, &row.new) {
            (Some(old), _) => Some(self.image(table, |_, source| {
                Some(old.get(source)).filter(|&value| !is_claim_false || value != Datum::Null)
            })),
            (None, Some(new)) if row.action == Action::Update => {
                let claims_all = row.relation.columns.iter().all(|column| column.is_identity);
                let is_kept = |column: &Column, source: usize| {
                    if claims_all {
                        column.is_key
                    } else {
                        row.relation.columns[source].is_identity
                    }
                };
                Some(self.image(table, |column, source| {
                    is_kept(column, source).then(|| new.get(source))
                }))
            }
            _ => None,
        };
        // TOAST that an update left alone is only in the old version.
        let or_old = |new: &'a Tuple, source| match new.get(source) {
            Datum::Absent => row.old.as_ref()?.get(source).text().map(Datum::Text),
            value => Some(value),
        };
        let has_more_than_key = |old: &Image| {
            table
                .columns
                .iter()
                .any(|column| !column.is_key && old.get(column.number) != Datum::Absent)
        };
        Versions {
            new: row.new.as_ref().map(|new| self.image(table, |_, source| or_old(new, source))),
            is_old_whole: row.is_old_whole && !is_claim_false,
            is_old_revealing: row.old.is_some() && old.as_ref().is_some_and(has_more_than_key),
            old,
        }
    }

    fn image(
        &self,
        table: &Table,
        value: impl Fn(&Column, usize) -> Option<Datum<'a>>,
    ) -> Image<'a> {
        let mut image = Image::empty(table);
        for (column, &source) in table.columns.iter().zip(&self.sources) {
            let Some((source, value)) =
                source.and_then(|source| Some((source, value(column, source)?)))
            else {
                continue;
            };
            let (then, cell) = (&self.relation.columns[source], &mut image.0[column.number]);
            cell.value = (value != Datum::Absent).then(|| value.text().map(Cow::Borrowed));
            cell.is_outdated = (then.type_id, then.modifier) != (column.type_id, column.modifier);
        }
        image
    }
}

impl<'a> Image<'a> {
    pub fn empty(table: &Table) -> Self {
        Self(vec![Cell::default(); table.columns.last().map_or(0, |last| last.number + 1)])
    }

    pub fn get(&self, column: usize) -> Datum<'_> {
        match self.0.get(column).and_then(|cell| cell.value.as_ref()) {
            None => Datum::Absent,
            Some(value) => value.as_deref().map_or(Datum::Null, Datum::Text),
        }
    }

    /// A value that the table's expressions can be trusted to read as they would have then.
    pub fn current(&self, column: usize) -> Datum<'_> {
        if self.is_outdated(column) { Datum::Absent } else { self.get(column) }
    }

    fn is_outdated(&self, column: usize) -> bool {
        self.0.get(column).is_some_and(|cell| cell.is_outdated)
    }

    pub fn json(&self, column: usize) -> Option<&str> {
        self.0.get(column)?.json.as_deref()
    }

    pub fn set(&mut self, column: usize, value: Option<String>) {
        self.0[column] = Cell { value: Some(value.map(Cow::Owned)), ..Cell::default() };
    }

    pub(crate) fn set_json(&mut self, column: usize, json: Option<String>) {
        self.0[column].json = json;
    }

    /// These columns as a JSON array of texts, unless it lacks one.
    pub fn tuple(&self, columns: &[usize]) -> Option<String> {
        let values = columns.iter().map(|&column| {
            Some(self.current(column)).filter(|&value| value != Datum::Absent).map(Datum::text)
        });
        serde_json::to_string(&values.collect::<Option<Vec<_>>>()?).ok()
    }

    pub(crate) fn key_alone(&self, table: &Table) -> Self {
        let mut key = Self::empty(table);
        table.key().for_each(|column| key.0[column.number] = self.0[column.number].clone());
        key
    }
}
