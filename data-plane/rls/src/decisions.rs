//! Evaluates the policies on row versions, per identity and batch.
//!
//! The policies' own expressions are evaluated over the images. Where that cannot be trusted, *the
//! recheck* selects the live row as the subscriber, and counts only if it is still that version.

use std::collections::HashMap;
use std::fmt;

use belfry_postgres::{Datum, sqlstate};
use belfry_proto::GapCause;
use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use crate::executor::{
    Answer, Failure, OWN_ROLE, PolicyExecutor, Query, Statement, answered, has_read_rewritten,
    is_denied,
};
use crate::image::Image;
use crate::index::SubscriberId;
use crate::policy::Rule;
use crate::subscribers::{Subscriber, Subscribers};
use crate::table::{Column, TUPLES, Table, text_of};
use crate::{Gaps, Recipient};

/// An identity is asked about this many tuples at once,
/// so that a slow policy still fits in its time.
const TUPLES_PER_QUERY: usize = 250;

/// Whether the policies have read the table `$1` itself, and whether any other.
const TABLES_READ: &str = "
    select coalesce(bool_or(is_own), false), coalesce(bool_or(not is_own), false) from (
      select coalesce(pg_partition_root(l.relation), l.relation) = coalesce(pg_partition_root($1::int8::oid), $1::int8::oid)
      from pg_locks l join pg_class c on c.oid = l.relation
      where l.pid = pg_backend_pid() and l.relation >= 16384 and c.relkind not in ('i', 'I', 't')
    ) as read (is_own)";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Decision {
    Admitted,
    Hidden,
    /// Only the recheck could tell, and it cannot see an old version.
    Unsure,
}

/// A version, and the subscribers for whom it is to be checked.
pub(crate) struct VersionCheck<'a> {
    pub image: &'a Image<'a>,
    pub is_new: bool,
    /// Other tables may have changed too much since its commit.
    pub(crate) is_stale: bool,
    /// By place.
    pub(crate) decisions: Vec<(SubscriberId, Decision)>,
}

pub(crate) struct PolicyEvaluator<'a> {
    pub executor: &'a mut PolicyExecutor,
    pub table: &'a Table,
    pub role: &'a str,
    /// The catalog version that the catalog check found.
    pub(crate) scope: &'a str,
    pub subscribers: &'a Subscribers,
    pub gaps: &'a mut Gaps,
}

/// The tuples that each identity is asked about, each once, and then what it answered.
#[derive(Default)]
struct QueryBatch<'a> {
    tuples: IndexSet<String>,
    requesters: IndexMap<u64, Requester<'a>>,
}

struct Requester<'a> {
    /// One of that identity. `None` is the connection itself.
    subscriber: Option<&'a Subscriber>,
    asked: Vec<usize>,
    /// Sorted. The error is an SQLSTATE.
    admitted: Result<Vec<usize>, String>,
}

/// Written as a JSON array.
struct Tuples<'a> {
    all: &'a IndexSet<String>,
    chosen: &'a [usize],
}

impl fmt::Display for Tuples<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tuples: Vec<_> = self.chosen.iter().map(|&tuple| self.all[tuple].as_str()).collect();
        write!(formatter, "[{}]", tuples.join(","))
    }
}

impl<'a> QueryBatch<'a> {
    fn number(&mut self, tuple: String) -> usize {
        self.tuples.insert_full(tuple).0
    }

    fn add(&mut self, identity: u64, subscriber: Option<&'a Subscriber>, tuple: usize) {
        self.requesters
            .entry(identity)
            .or_insert_with(|| Requester {
                subscriber,
                asked: Vec::new(),
                admitted: Ok(Vec::new()),
            })
            .asked
            .push(tuple);
    }

    /// True if an answer was that the role lacks a privilege.
    async fn hold(
        &mut self,
        executor: &mut PolicyExecutor,
        role: &str,
        statement: &Statement,
    ) -> Result<bool, Failure> {
        let mut queries = Vec::new();
        for requester in self.requesters.values_mut() {
            requester.asked.sort_unstable();
            requester.asked.dedup();
        }
        for requester in self.requesters.values() {
            for chunk in requester.asked.chunks(TUPLES_PER_QUERY) {
                let input = Tuples { all: &self.tuples, chosen: chunk };
                queries.push(match requester.subscriber {
                    Some(subscriber) => subscriber.query(input),
                    None => Query { claims: "", input, requester: 0 },
                });
            }
        }
        let answers = executor.ask(role, statement, &queries).await?;
        let was_denied = answers.iter().any(is_denied);
        let mut answers = answers.into_iter();
        for requester in self.requesters.values_mut() {
            let chunks: Vec<_> = requester
                .asked
                .chunks(TUPLES_PER_QUERY)
                .zip(&mut answers)
                .map(admitted_of)
                .collect();
            requester.admitted =
                chunks.into_iter().collect::<Result<Vec<_>, _>>().map(|chunks| chunks.concat());
        }
        Ok(was_denied)
    }

    fn admits(&self, identity: u64, tuple: usize) -> Result<bool, &str> {
        let admitted = self.requesters[&identity].admitted.as_ref().map_err(String::as_str)?;
        Ok(admitted.binary_search(&tuple).is_ok())
    }
}

fn admitted_of((asked, answer): (&[usize], Answer)) -> Result<Vec<usize>, String> {
    let tuple = |number: String| asked.get(number.parse::<usize>().ok()?.checked_sub(1)?).copied();
    let mut admitted: Vec<_> = answer?.into_iter().flatten().filter_map(tuple).collect();
    admitted.sort_unstable();
    Ok(admitted)
}

impl PolicyEvaluator<'_> {
    /// Every decision comes in as unsure. Only those of old versions may stay so.
    pub(crate) async fn decide(
        &mut self,
        rule: &Rule,
        cases: &mut [VersionCheck<'_>],
    ) -> Result<(), Failure> {
        self.consult_owners(rule, cases);
        if let Some(statement) = &rule.statement
            && self.ask_policy(rule, statement, cases).await?
            && !rule.is_pure
        {
            self.refuse_rewritten().await?;
            self.doubt_what_read_tables(cases).await?;
        }
        self.recheck(cases).await
    }

    fn consult_owners(&self, rule: &Rule, cases: &mut [VersionCheck<'_>]) {
        let Some(owners) = &rule.owners else { return };
        for case in cases {
            for (place, decision) in &mut case.decisions {
                match self.subscribers[*place].ownership.covers(case.image) {
                    Some(false) => *decision = Decision::Hidden,
                    Some(true) if owners.is_exact => *decision = Decision::Admitted,
                    _ => {}
                }
            }
        }
    }

    /// False if there was nothing to ask.
    async fn ask_policy(
        &mut self,
        rule: &Rule,
        statement: &Statement,
        cases: &mut [VersionCheck<'_>],
    ) -> Result<bool, Failure> {
        let identity = |place: SubscriberId| {
            if rule.depends_on_claims { self.subscribers[place].identity } else { 0 }
        };
        let (mut batch, mut tuples) = (QueryBatch::default(), Vec::new());
        for case in cases.iter() {
            let is_open = case.unsure().next().is_some();
            let tuple = is_open
                .then(|| case.image.tuple(&rule.columns))
                .flatten()
                .map(|tuple| batch.number(tuple));
            for (place, tuple) in case.unsure().zip(tuple.iter().cycle()) {
                batch.add(identity(place), Some(&self.subscribers[place]), *tuple);
            }
            tuples.push(tuple);
        }
        // The policy's text may name what the role cannot, although a `SELECT` works.
        if batch.requesters.is_empty() || batch.hold(self.executor, self.role, statement).await? {
            return Ok(false);
        }
        for (case, tuple) in
            cases.iter_mut().zip(tuples).filter_map(|(case, tuple)| Some((case, tuple?)))
        {
            for (place, decision) in
                case.decisions.iter_mut().filter(|(_, decision)| *decision == Decision::Unsure)
            {
                let is_admitted =
                    batch.admits(identity(*place), tuple).unwrap_or_else(|sqlstate| {
                        self.gaps.add(
                            self.subscribers[*place].recipient,
                            GapCause::Check,
                            sqlstate,
                        );
                        false
                    });
                *decision = if is_admitted { Decision::Admitted } else { Decision::Hidden };
            }
        }
        Ok(true)
    }

    /// The table-role then tries again, in a later snapshot.
    async fn refuse_rewritten(&mut self) -> Result<(), Failure> {
        if has_read_rewritten(self.executor.connection()).await? {
            return Err(Failure::rejected(
                sqlstate::SERIALIZATION_FAILURE,
                "a table was rewritten",
            ));
        }
        Ok(())
    }

    /// A policy reads other rows as they are now. Its own table's row is a later version, perhaps.
    async fn doubt_what_read_tables(
        &mut self,
        cases: &mut [VersionCheck<'_>],
    ) -> Result<(), Failure> {
        let query = sqlx::query_as(TABLES_READ).bind(i64::from(self.table.id));
        let (has_read_own, has_read_other): (bool, bool) =
            answered(query.fetch_one(self.executor.connection())).await?;
        for case in cases.iter_mut().filter(|case| has_read_own || has_read_other && case.is_stale)
        {
            for (_, decision) in
                case.decisions.iter_mut().filter(|(_, decision)| *decision == Decision::Admitted)
            {
                *decision = Decision::Unsure;
            }
        }
        Ok(())
    }

    async fn recheck(&mut self, cases: &mut [VersionCheck<'_>]) -> Result<(), Failure> {
        let mut cases: Vec<_> =
            cases.iter_mut().filter(|case| case.is_new && case.unsure().next().is_some()).collect();
        if cases.is_empty() {
            return Ok(());
        }
        let readable: Vec<_> =
            self.table.columns.iter().filter(|column| column.is_readable).collect();
        let (mut as_served, mut tuples) = (QueryBatch::default(), Vec::new());
        for case in &cases {
            let tuple = as_served.number(recheck_tuple(case.image, &readable));
            case.unsure().for_each(|place| {
                as_served.add(
                    self.subscribers[place].identity,
                    Some(&self.subscribers[place]),
                    tuple,
                )
            });
            tuples.push(tuple);
        }
        as_served
            .hold(self.executor, self.role, &recheck_statement(self.table, &readable, self.scope))
            .await?;

        let mut missed: HashMap<usize, Vec<Recipient>> = HashMap::new();
        let (all, mut as_itself): (Vec<_>, _) =
            (self.table.columns.iter().collect(), QueryBatch::default());
        for (case, tuple) in cases.iter_mut().zip(tuples) {
            let mut missed_by = Vec::new();
            for (place, decision) in
                case.decisions.iter_mut().filter(|(_, decision)| *decision == Decision::Unsure)
            {
                let subscriber = &self.subscribers[*place];
                *decision = Decision::Hidden;
                match as_served.admits(subscriber.identity, tuple) {
                    Ok(true) => *decision = Decision::Admitted,
                    Ok(false) => missed_by.push(subscriber.recipient),
                    Err(sqlstate) => self.gaps.add(subscriber.recipient, GapCause::Check, sqlstate),
                }
            }
            if !missed_by.is_empty() {
                let tuple = as_itself.number(recheck_tuple(case.image, &all));
                as_itself.add(0, None, tuple);
                missed.entry(tuple).or_default().extend(missed_by);
            }
        }
        // If the version is still there, it is merely hidden from those who missed it.
        as_itself
            .hold(self.executor, OWN_ROLE, &recheck_statement(self.table, &all, OWN_ROLE))
            .await?;
        self.refuse_rewritten().await?;
        for (tuple, recipients) in missed {
            let (cause, sqlstate) = match as_itself.admits(0, tuple) {
                Ok(true) => continue,
                Err(code) if sqlstate::is_timeout(code) => (GapCause::Check, code),
                _ => (GapCause::VersionGone, ""),
            };
            recipients.into_iter().for_each(|recipient| self.gaps.add(recipient, cause, sqlstate));
        }
        Ok(())
    }
}

impl VersionCheck<'_> {
    pub(crate) fn decision(&self, place: SubscriberId) -> Decision {
        let found = self.decisions.binary_search_by_key(&place, |&(own, _)| own);
        found.map_or(Decision::Hidden, |at| self.decisions[at].1)
    }

    pub(crate) fn hide_from(&mut self, place: SubscriberId) {
        if let Ok(at) = self.decisions.binary_search_by_key(&place, |&(own, _)| own) {
            self.decisions[at].1 = Decision::Hidden;
        }
    }

    fn unsure(&self) -> impl Iterator<Item = SubscriberId> {
        self.decisions
            .iter()
            .filter(|(_, decision)| *decision == Decision::Unsure)
            .map(|&(place, _)| place)
    }
}

/// `false` stands for a value that the image lacks, and that is not compared.
fn recheck_tuple(image: &Image, columns: &[&Column]) -> String {
    let value = |column: &&Column| match image.get(column.number) {
        Datum::Absent => Value::Bool(false),
        value => value.text().into(),
    };
    columns.iter().map(value).collect::<Value>().to_string()
}

fn recheck_statement(table: &Table, columns: &[&Column], scope: &str) -> Statement {
    let conditions = columns.iter().enumerate().map(|(index, column)| {
        let (live, given) =
            (format!("belfry_live.{}", column.sql_name()), format!("belfry_v ->> {index}"));
        let is_same = format!("{} is not distinct from {given}", text_of(&live));
        if column.is_key {
            format!(
                "{live}::{} {} {} and {is_same}",
                column.base_type,
                column.operator("="),
                column.value_of(&given)
            )
        } else {
            format!("(belfry_v -> {index} = 'false' or {is_same})")
        }
    });
    let (name, conditions) = (table.sql_name(), conditions.collect::<Vec<_>>().join(" and "));
    // The limit keeps it a look-up by key, whatever the planner guesses of the tuples' number.
    let lookup = format!("select from {name} as belfry_live where {conditions} limit 1");
    Statement::new(
        format!("select array_agg(belfry_n::text) from {TUPLES}, lateral ({lookup}) as belfry_hit"),
        scope,
    )
}
