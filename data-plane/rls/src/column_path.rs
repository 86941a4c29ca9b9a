//! What a condition looks at: a column, or a value at a JSON path inside one.

use std::borrow::Cow;

use belfry_postgres::Datum;
use belfry_protocol::json;
use serde_json::value::RawValue;

use crate::executor::Failure;
use crate::image::Image;
use crate::table::{Column, Table, types};

const MAX_PATH_STEPS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ColumnPath {
    pub column: usize,
    path: Vec<Step>,
    /// The path's last arrow is `->>`.
    pub(crate) ends_in_text: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Step {
    Key(String),
    Index(i32),
}

impl ColumnPath {
    pub(crate) fn of_column(column: usize) -> Self {
        Self { column, path: Vec::new(), ends_in_text: false }
    }

    /// A column whose own name has an arrow in it comes first.
    pub fn find<'a>(table: &'a Table, written: &str) -> Result<(Self, &'a Column), Failure> {
        if let Some(column) = table.readable(written) {
            return Ok((Self::of_column(column.number), column));
        }
        let mut parts = written.split("->");
        let name = parts.next().unwrap_or_default();
        let column = table
            .readable(name)
            .ok_or_else(|| Failure::invalid(format!("invalid column for filter {name}")))?;
        if !matches!(column.base_id, types::JSON | types::JSONB) {
            return Err(Failure::invalid(format!(
                "a JSON path requires a json or jsonb column, got {}",
                column.base_type
            )));
        }
        let mut subject = Self::of_column(column.number);
        for part in parts {
            let key = part.strip_prefix('>').unwrap_or(part);
            if key.is_empty() || subject.ends_in_text || subject.path.len() == MAX_PATH_STEPS {
                return Err(Failure::invalid(format!(
                    "invalid JSON path {written}: it takes up to {MAX_PATH_STEPS} keys, and ->> only before the last"
                )));
            }
            subject.ends_in_text = key.len() < part.len();
            let unquoted =
                key.strip_prefix('"').and_then(|key| key.strip_suffix('"')).unwrap_or(key);
            subject.path.push(key.parse().map_or_else(|_| Step::Key(unquoted.into()), Step::Index));
        }
        Ok((subject, column))
    }

    pub(crate) fn has_path(&self) -> bool {
        !self.path.is_empty()
    }

    /// `None` if the image lacks the column, and then `None` for null.
    pub fn value<'a>(&self, image: &'a Image) -> Option<Option<Cow<'a, str>>> {
        match image.get(self.column) {
            Datum::Absent => None,
            Datum::Text(text) if self.has_path() => Some(self.follow(text)),
            value => Some(value.text().map(Cow::Borrowed)),
        }
    }

    fn follow<'a>(&self, text: &'a str) -> Option<Cow<'a, str>> {
        let step = |text: &'a str, step: &Step| {
            let found: &RawValue = match step {
                Step::Key(key) => {
                    serde_json::from_str::<json::Members>(text).ok()?.remove(key.as_str())?
                }
                &Step::Index(index) => {
                    let items: Vec<&RawValue> = serde_json::from_str(text).ok()?;
                    let from = if index < 0 { items.len() } else { 0 };
                    items.get(from.checked_add_signed(index as isize)?)?
                }
            };
            Some(found.get())
        };
        match self.path.iter().try_fold(text, step)? {
            "null" if self.ends_in_text => None,
            string if self.ends_in_text && string.starts_with('"') => {
                serde_json::from_str::<json::Text>(string).ok().map(|text| text.0)
            }
            other => Some(other.into()),
        }
    }

    /// The keys that [`Self::sql`] takes as parameters.
    pub fn keys(&self) -> Vec<Option<&str>> {
        self.path
            .iter()
            .map(|step| if let Step::Key(key) = step { Some(key.as_str()) } else { None })
            .collect()
    }

    /// `column` is the SQL for the column's value,
    /// and `keys` that for a JSON array of [`Self::keys`].
    pub fn sql(&self, column: &str, keys: &str) -> String {
        let steps = self.path.iter().enumerate().map(|(at, step)| {
            let arrow = if self.ends_in_text && at + 1 == self.path.len() { "->>" } else { "->" };
            match step {
                Step::Key(_) => format!(" {arrow} (select {keys} ->> {at})"),
                Step::Index(index) => format!(" {arrow} ({index})"),
            }
        });
        format!("({column}{})", steps.collect::<String>())
    }
}
