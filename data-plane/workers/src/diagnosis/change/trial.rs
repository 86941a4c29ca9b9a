//! Runs the worker's own code for one subscriber and one change.

use belfry_postgres::replication::Position;
use belfry_proto::{Action, GapCause};
use belfry_rls::court::{Answer, Failure, Question, Statement, key_of};
use belfry_rls::filter::Filter;
use belfry_rls::predicate::{Inquiry, Predicate};
use belfry_rls::{Batch, Gaps, Place, Principal, Recipient, Start, SubscriptionId, View};
use serde_json::Value;
use tokio::time::Instant;

use super::Walk;
use super::row::Stored;
use crate::diagnosis::checking::raises;

pub(super) const SUBSCRIBER: Recipient =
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

impl Walk<'_> {
    pub(super) fn principal(&self) -> Principal {
        let (role, claims) = (self.user.role.as_str().into(), self.user.claims.as_str().into());
        Principal { role, claims, client: 0 }
    }
    pub(super) async fn subscribe(&mut self) -> Result<(View, Place), Failure> {
        let mut view = View::new(self.table.id, self.user.role.as_str().into());
        view.refresh(&mut self.court, &mut Gaps::default()).await?;
        let accepted = view.accept(&mut self.court, &self.binding).await?;
        let seen = Default::default();
        let start = Start { from: Position::default(), seen, seen_before: 0, round: 0 };
        let principal = self.principal();
        let place =
            view.insert(SUBSCRIBER, self.binding.clone(), &principal, accepted, Some(start));
        Ok((view, place))
    }

    pub(super) async fn try_change(
        &mut self,
        stored: &Stored,
        action: Action,
    ) -> Result<Outcome, Failure> {
        let (mut view, _) = self.subscribe().await?;
        let (change, mut gaps) = (stored.change(action), Gaps::default());
        view.layouts.insert(change.row.relation.clone(), &stored.numbers);
        let batch = Batch {
            database: self.site.database,
            changes: &[&change],
            round: None,
            visible_by: Instant::now(),
        };
        let delivery = view.judge(&mut self.court, &batch, &mut gaps).await?.pop();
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
        let predicate = Predicate::resolve(&mut self.court, &self.table, filter).await?;
        let mut inquiry = Inquiry::default();
        inquiry.add(&predicate, &stored.image);
        self.court.begin().await?;
        let findings = inquiry.ask(&mut self.court).await;
        let findings = self.court.end(findings).await?;
        Ok(predicate.passes(&stored.image, &findings).map_err(String::from))
    }

    /// Runs a query for one array under the user's claims.
    pub(super) async fn ask(
        &mut self,
        role: &str,
        sql: String,
        input: String,
    ) -> Result<Answer, Failure> {
        let question = Question { claims: &self.user.claims, asker: key_of(role), input };
        self.court.begin().await?;
        let answers = self.court.ask(role, &Statement::new(sql, role), &[question]).await;
        Ok(self.court.end(answers).await?.remove(0))
    }
}
