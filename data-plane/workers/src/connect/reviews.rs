//! The worker's part in asking the policies again for channels that have joined.

use std::time::Duration;

use belfry_postgres::{DatabaseError, sqlstate};
use belfry_proto::connect_call::Call;
use belfry_proto::{ConnectReply, DatabaseFault as Fault, Probe, Review, WorkerKind};
use belfry_rls::Dependencies;
use sqlx::{Executor, PgConnection};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::batcher::{groupable, is_final};
use super::{Worker, queries, refusal, refusal_for};
use crate::pace::pause_after;

/// A call that would wait longer for its turn gets no replies, and is made again.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// A call ends with the probes that take it past this, since joins wait for the connection.
const MAX_TIME: Duration = Duration::from_millis(40);

/// A migration's lock is not waited for, since the pause would be a multiple of that.
const LIMIT_LOCKS: &str = "set lock_timeout = '50ms'";

pub(super) struct Reviews {
    /// Held by the paced call that has the turn.
    rests_until: tokio::sync::Mutex<Instant>,
    /// With when it was asked for. All nodes ask for it.
    version: tokio::sync::Mutex<Option<(String, Instant)>>,
}

impl Reviews {
    pub(super) fn new() -> Self {
        Self { rests_until: Instant::now().into(), version: tokio::sync::Mutex::default() }
    }
}

impl Worker {
    pub(super) async fn access_version(&self) -> Result<ConnectReply, DatabaseError> {
        // Until a move was found out, the old primary may have answered beside the new one.
        let server = self.lease.server().await.unwrap_or_default();
        let (interval, mut known) =
            (self.timings().access_check, self.reviews.version.lock().await);
        let version = match known.take().filter(|(_, at)| at.elapsed() < interval / 2) {
            Some(version) => version,
            None => {
                let asked_at = Instant::now();
                let read = self.in_turn(Dependencies::of_private_channels).await?;
                (read.map(|it| it.access_version(interval)).unwrap_or_default(), asked_at)
            }
        };
        let access_version = format!("{}/{server}", known.insert(version).0);
        Ok(ConnectReply { access_version, ..ConnectReply::default() })
    }

    pub(super) async fn review(&self, review: &Review) -> Result<ConnectReply, DatabaseError> {
        let (deadline, mut pace) = (Instant::now() + MAX_WAIT, None);
        if review.is_paced {
            let turn = timeout_at(deadline, self.reviews.rests_until.lock()).await;
            let Some(rests_until) = turn.ok().filter(|until| **until <= deadline) else {
                sleep_until(deadline).await;
                return Ok(ConnectReply::default());
            };
            sleep_until(*rests_until).await;
            pace = Some(rests_until);
        }
        let asking = self.in_turn(async |connection| {
            let (began_at, mut replies) = (Instant::now(), Vec::new());
            connection.execute(LIMIT_LOCKS).await?;
            while replies.len() < review.probes.len() && began_at.elapsed() < MAX_TIME {
                replies.extend(self.answer_some(connection, &review.probes[replies.len()..]).await);
            }
            connection.execute("reset lock_timeout").await?;
            Ok((replies, began_at.elapsed()))
        });
        let (replies, took) = asking.await?;
        if let Some(mut rests_until) = pace {
            // Live queries may have rounds too.
            let changes = self.lease.tenant.placement(WorkerKind::Changes).borrow().worker;
            *rests_until = Instant::now() + pause_after(took, 1 + u32::from(changes.is_some()));
        }
        Ok(ConnectReply { replies, ..ConnectReply::default() })
    }

    /// The first of `probes`, and those after it that can share its statement.
    async fn answer_some(
        &self,
        connection: &mut PgConnection,
        probes: &[Probe],
    ) -> Vec<ConnectReply> {
        let role = groupable(&probes[0]);
        let group: Vec<_> =
            probes.iter().take_while(|it| role.is_some() && groupable(it) == role).collect();
        let mut answers = Vec::new();
        if group.len() > 1 {
            let all = queries::answer_reads(connection, &group).await.unwrap_or_default();
            answers.extend(all.into_iter().take_while(is_final));
        }
        if answers.is_empty() {
            answers.push(self.ask_alone(connection, &Call::Probe(probes[0].clone())).await);
        }
        let reply = |answer: Result<ConnectReply, DatabaseError>| match answer {
            Ok(reply) => reply,
            Err(error) if error.is(sqlstate::LOCK_NOT_AVAILABLE) => refusal(Fault::Unavailable),
            Err(error) => refusal_for(&error),
        };
        answers.into_iter().map(reply).collect()
    }
}
