//! Runs the worker's own code for one subscriber and one change.

use std::sync::Arc;

use crate::changes::Holder;
use belfry_postgres::Visibility;
use belfry_postgres::replication::Position;
use belfry_proto::{Action, GapCause};
use belfry_rls::executor::{Answer, Failure, Query, Statement, key_of};
use belfry_rls::filter::Filter;
use belfry_rls::predicate::{FilterQuery, Predicate};
use belfry_rls::{
    Batch, Gaps, Principal, Recipient, Start, SubscriberId, SubscriptionId, TableRole,
};
use belfry_rls::{Change, Past, TrailingSnapshot};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::time::Instant;

use super::Walk;
use super::row::Stored;
use crate::diagnosis::raising::raises;

pub(super) const SERVED: Recipient =
    Recipient { subscription: SubscriptionId { link: 0, key: 0 }, binding: 0 };

/// An error's text can quote data, so it is not repeated.
pub(super) const SEE_ERROR: &str = "Correct it. A SELECT as this user shows the error's text.";

pub(super) enum Outcome {
    /// What the client gets as `data`.
    Sent(Value),
    Withheld,
    /// The channel is interrupted, for this reason.
    Gap(String),
}

/// The stored row is still there, so the present stands for the time before its change.
struct Present(Arc<TrailingSnapshot>);

impl Past for Present {
    fn snapshot_before(&self, _: &[u32]) -> Option<Arc<TrailingSnapshot>> {
        Some(self.0.clone())
    }

    fn changes_since(&self, _: &TrailingSnapshot, _: u32, _: Position) -> Option<Vec<Arc<Change>>> {
        Some(Vec::new())
    }

    fn count_writes(&self, _: u32) -> u64 {
        0
    }

    fn floor(&self) -> Position {
        Position::default()
    }

    fn streams_every_action(&self, _: u32) -> bool {
        true
    }

    fn streams_whole(&self, _: u32) -> bool {
        true
    }

    fn reach(&self, _: u64) -> BoxFuture<'_, bool> {
        std::future::ready(true).boxed()
    }
}

impl Walk<'_> {
    pub(super) fn principal(&self) -> Principal {
        let (role, claims) = (self.user.role.as_str().into(), self.user.claims.as_str().into());
        Principal { role, claims, client: 0 }
    }
    pub(super) async fn subscribe(&mut self) -> Result<(TableRole, SubscriberId), Failure> {
        let mut table_role = TableRole::new(self.table.id, self.user.role.as_str().into());
        table_role.refresh(self.executor, &mut Gaps::default()).await?;
        let accepted = table_role.accept(self.executor, &self.binding).await?;
        let seen = Default::default();
        let start = Start { from: Position::default(), seen, seen_before: 0, round: 0 };
        let principal = self.principal();
        let place =
            table_role.insert(SERVED, self.binding.clone(), &principal, accepted, Some(start));
        Ok((table_role, place))
    }

    pub(super) async fn try_change(
        &mut self,
        stored: &Stored,
        action: Action,
    ) -> Result<Outcome, Failure> {
        let (mut table_role, _) = self.subscribe().await?;
        let (change, mut gaps) = (stored.change(action), Gaps::default());
        table_role.layouts.insert(&change.row.relation, &stored.numbers);
        let mut holder = Holder::open(self.site.database, self.site.timings.snapshot_age).await?;
        let name = holder.begin("explain", change.position).await?.name;
        let seen = Visibility::read(&format!("{0}:{0}:", change.commit.xid))?;
        let snapshot = TrailingSnapshot { name, seen, from: change.position };
        let batch = Batch {
            database: self.site.database,
            changes: &[&change],
            round: None,
            visible_by: Instant::now(),
            past: &Present(snapshot.into()),
        };
        let deliveries = table_role.evaluate(self.executor, &batch, &mut gaps).await?;
        let delivery = deliveries.unwrap_or_default().pop();
        Ok(match (gaps.0.into_values().next(), delivery) {
            (Some(gap), _) => Outcome::Gap(match gap.cause() {
                GapCause::Check => format!("its check {}", raises(&gap.sqlstate)),
                GapCause::VersionGone => {
                    "the policies need more of the row than the WAL has".into()
                }
                _ => "the table is not as the subscription needs it".into(),
            }),
            (None, Some(sent)) => {
                Outcome::Sent(serde_json::from_slice(&sent.change.data).unwrap_or_default())
            }
            (None, None) => Outcome::Withheld,
        })
    }

    /// On the whole row. The inner error is an SQLSTATE.
    pub(super) async fn try_filter(
        &mut self,
        filter: &Filter,
        stored: &Stored,
    ) -> Result<Result<bool, String>, Failure> {
        let predicate = Predicate::resolve(self.executor, &self.table, filter).await?;
        let mut filter_query = FilterQuery::default();
        filter_query.add(&predicate, &stored.image);
        self.executor.begin().await?;
        let findings = filter_query.ask(self.executor).await;
        let findings = self.executor.end(findings).await?;
        Ok(predicate.may_pass(&stored.image, &findings).map_err(String::from))
    }

    /// Runs a query for one array under the user's claims.
    pub(super) async fn ask(
        &mut self,
        role: &str,
        sql: String,
        input: String,
    ) -> Result<Answer, Failure> {
        let query = Query { claims: &self.user.claims, requester: key_of(role), input };
        self.executor.begin().await?;
        let answers = self.executor.ask(role, &Statement::new(sql, role), &[query]).await;
        Ok(self.executor.end(answers).await?.remove(0))
    }
}
