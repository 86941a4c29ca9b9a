//! A binding with `*` or `%`: an answer for each table that it covers.

use std::time::Duration;

use belfry_postgres::DatabaseError;
use belfry_proto::TableExplanation;
use belfry_rls::executor::{Failure, PolicyExecutor};
use tokio::time::Instant;

use super::row::Lookup;
use super::{End, Inquiry};
use crate::diagnosis::raising::raises;
use crate::diagnosis::tables::TableFacts;
use crate::diagnosis::{Steps, listed};

/// No table is begun after this long.
const TABLES_TIME: Duration = Duration::from_secs(15);

const MAX_TABLES: usize = 500;

const NAME_IT: &str = "Ask about the table by its name.";

impl Inquiry<'_> {
    pub(super) async fn walk_each(
        &self,
        executor: &mut PolicyExecutor,
        tables: &[TableFacts],
        steps: &mut Steps,
    ) -> Result<(), DatabaseError> {
        if tables.len() > MAX_TABLES {
            let message = format!("Of these, only the first {MAX_TABLES} are checked.");
            steps.unfinished("binding", message, "Ask about fewer tables, as with `a%`.");
        }
        let deadline = Instant::now() + TABLES_TIME;
        let (mut refusing, mut is_complete) = (Vec::new(), true);
        for facts in tables.iter().take(MAX_TABLES) {
            let (mut own, mut end) = (Steps::default(), End::default());
            if Instant::now() > deadline {
                own.unfinished("table", "There was no time to check it.", NAME_IT);
                is_complete = false;
            } else {
                match self.walk(executor, facts, &Lookup::new(), &mut own).await {
                    Err(Failure::Rejected { sqlstate, .. }) => {
                        own.unfinished(
                            "table",
                            format!("Its check {}.", raises(&sqlstate)),
                            NAME_IT,
                        );
                        is_complete = false;
                    }
                    walked => end = walked?,
                }
            }
            if end.is_refused {
                refusing.push(&facts.name);
            }
            let (name, reach, rows) = (facts.name.clone(), end.reach.into(), end.rows);
            steps.tables.push(TableExplanation { name, steps: own.finish().steps, reach, rows });
        }
        if !refusing.is_empty() {
            let message = format!(
                "The binding is refused for every table, since it does not suit {}.",
                listed(refusing)
            );
            steps.stops("binding", message, "Give each table a binding of its own.".to_owned());
        } else if !is_complete && self.binding.needs_columns() {
            let message = "A table that was not checked could make the worker refuse the binding.";
            steps.unfinished("binding", message, NAME_IT);
        }
        Ok(())
    }
}
