//! One alternative of a [`Condition`](super::condition::Condition), as the query that names whom it admits.

use belfry_postgres::quote_identifier;

use super::condition::Term;
use super::values::{Claim, Column, Source};
use crate::definitions::Relation;

pub(super) struct Branch {
    /// What a token must have, and the column that gives it. Without one, the claim must be true.
    /// With no claim either, anybody may pass.
    pub claim: Option<(Claim, Option<Column>)>,
    /// The rest of what is asked, without claims.
    terms: Vec<Term>,
    /// Each is joined with one before it.
    pub sources: Vec<Source>,
}

impl Branch {
    /// `None` if these terms hold for anybody and any row, as far as can be told.
    pub(super) fn new(terms: &[Term]) -> Option<Self> {
        let of_row = joined_with(Source::Row, terms);
        let named = || {
            terms.iter().filter_map(|term| match term {
                Term::Names(column, claim) => Some((column, claim)),
                _ => None,
            })
        };
        let holding = terms.iter().find_map(|term| match term {
            Term::Holds(claim) => Some(claim),
            _ => None,
        });
        // A claim that is tied to the row names the fewest.
        let best = named().find(|(column, _)| of_row.contains(&column.source)).or(named().next());
        let (claim, sources) = match best {
            Some((column, claim)) => {
                let is_of_row = of_row.contains(&column.source);
                let sources = if is_of_row { of_row } else { joined_with(column.source, terms) };
                (Some((claim.clone(), Some(column.clone()))), sources)
            }
            None => (holding.map(|claim| (claim.clone(), None)), of_row),
        };
        let is_kept = |term: &&Term| {
            !matches!(term, Term::Names(..) | Term::Holds(_))
                && term.sources().iter().all(|source| sources.contains(source))
        };
        let terms: Vec<_> = terms.iter().filter(is_kept).cloned().collect();
        let tests_values = terms.iter().any(|term| !matches!(term, Term::Join(..)));
        (claim.is_some() || tests_values).then_some(Self { claim, terms, sources })
    }

    pub(super) fn columns(&self) -> impl Iterator<Item = &Column> {
        let of_terms = self.terms.iter().flat_map(|term| match term {
            Term::Join(one, other) => [Some(one), Some(other)],
            Term::Among(column, _) | Term::IsNull(column) => [Some(column), None],
            Term::Names(..) | Term::Holds(_) => [None, None],
        });
        of_terms.chain(self.claim.iter().map(|(_, column)| column.as_ref())).flatten()
    }

    /// For each of its tables, the columns by which the query looks rows up in it.
    pub(super) fn entries(&self) -> Vec<(usize, Vec<&str>)> {
        let mut entries = Vec::new();
        for (at, &source) in self.sources.iter().enumerate() {
            let Source::Table(table) = source else { continue };
            let is_earlier = |column: &Column| self.sources[..at].contains(&column.source);
            let columns = self.terms.iter().filter_map(|term| match term {
                Term::Join(own, other) | Term::Join(other, own)
                    if own.source == source && is_earlier(other) =>
                {
                    Some(own.name.as_str())
                }
                Term::Among(own, _) if own.source == source && at == 0 => Some(own.name.as_str()),
                _ => None,
            });
            entries.push((table, columns.collect()));
        }
        entries
    }

    /// Gives a text for each token that may pass: the number of the tuple or 0 for all, and then
    /// `claim_number` and the claim's value, unless anybody may. `row` has the tuples' `FROM` clause,
    /// and the name of the row in it.
    pub(super) fn sql(
        &self,
        claim_number: usize,
        tables: &[&Relation],
        (tuples, row): (&str, &str),
    ) -> String {
        let column = |column: &Column| {
            let range = match column.source {
                Source::Row => quote_identifier(row),
                Source::Table(number) => format!("belfry_{number}"),
            };
            let cast = if column.is_cast_to_text { "::pg_catalog.text" } else { "" };
            format!("{range}.{}{cast}", quote_identifier(&column.name))
        };
        let mut conditions = vec!["true".to_owned()];
        conditions.extend(self.terms.iter().filter_map(|term| match term {
            Term::Join(one, other) => Some(format!("{} = {}", column(one), column(other))),
            Term::Among(it, all) => Some(format!("{} in ({})", column(it), all.join(", "))),
            Term::IsNull(it) => Some(format!("{} is null", column(it))),
            Term::Names(..) | Term::Holds(_) => None,
        }));
        let has_row = self.sources.contains(&Source::Row);
        let tuple = if has_row { "belfry_n" } else { "0" };
        let text = match &self.claim {
            Some((_, Some(key))) => {
                conditions.push(format!("{} is not null", column(key)));
                format!("pg_catalog.concat({tuple}, ' {claim_number} ', {})", column(key))
            }
            Some((_, None)) => format!("distinct pg_catalog.concat({tuple}, ' {claim_number} t')"),
            None => format!("distinct pg_catalog.concat({tuple})"),
        };
        let from = self.sources.iter().map(|source| match *source {
            Source::Row => tuples.trim_start_matches("from ").to_owned(),
            Source::Table(number) => format!("{} as belfry_{number}", tables[number].sql_name()),
        });
        let (from, conditions) = (Vec::from_iter(from).join(", "), conditions.join(" and "));
        format!(r#"select {text} collate "C" from {from} where {conditions}"#)
    }
}

/// `first`, and all that equalities lead to from it.
fn joined_with(first: Source, terms: &[Term]) -> Vec<Source> {
    let mut found = vec![first];
    for next in 0.. {
        let Some(&source) = found.get(next) else { break };
        for sources in terms.iter().map(Term::sources).filter(|it| it.contains(&source)) {
            for other in sources {
                if !found.contains(&other) {
                    found.push(other);
                }
            }
        }
    }
    found
}
