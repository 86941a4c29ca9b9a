//! What the names in an expression mean, by Postgres's rules. In doubt, a name means nothing.

use super::values::Value;

/// The names of one query, or a function's parameters.
pub(super) struct Scope<'a> {
    pub outer: Option<&'a Self>,
    pub ranges: Vec<Range>,
    pub search_path: &'a str,
    /// Within PL/pgSQL, a setting decides between a column and a parameter of one name.
    pub is_plpgsql: bool,
    /// It runs as the subscriber's role, and not as a function's owner.
    pub is_subscribers: bool,
}

/// A table under its alias, or a function under its name.
#[derive(Clone)]
pub(super) struct Range {
    pub name: String,
    /// All of them, since even one that cannot be compared hides those further out.
    pub columns: Vec<(String, Option<Value>)>,
}

impl<'a> Scope<'a> {
    pub(super) fn inner(&'a self, ranges: Vec<Range>) -> Self {
        Self { outer: Some(self), ranges, ..*self }
    }

    pub(super) fn find(&self, parts: &[String]) -> Option<Value> {
        let levels = std::iter::successors(Some(self), |scope| scope.outer);
        let mut meanings = levels.filter_map(|scope| scope.find_own(parts));
        let nearest = meanings.next()?;
        if self.is_plpgsql && meanings.next().is_some() { None } else { nearest }
    }

    /// `None` if the name is to be looked for further out.
    fn find_own(&self, parts: &[String]) -> Option<Option<Value>> {
        match parts {
            [range, column] => {
                let range = self.ranges.iter().position(|it| it.name == *range)?;
                let is_alone = self.ranges.iter().filter(|it| it.name == parts[0]).count() == 1;
                Some(find_in(&self.ranges[range..=range], column).flatten().filter(|_| is_alone))
            }
            [column] => find_in(&self.ranges, column),
            _ => Some(None),
        }
    }
}

/// `None` if none of them has the column. Otherwise its value, if only one has.
pub(super) fn find_in(ranges: &[Range], column: &str) -> Option<Option<Value>> {
    let all = ranges.iter().flat_map(|range| &range.columns);
    let mut found = all.filter(|(name, _)| name == column);
    let (_, value) = found.next()?;
    Some(value.clone().filter(|_| found.next().is_none()))
}
