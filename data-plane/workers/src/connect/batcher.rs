//! The queue for the pool. Whoever has the turn also asks for the read probes that wait behind it.
//!
//! Groups grow with the queue and no timer adds delay, so a crowd that reconnects costs a few round
//! trips for dozens of joins. A group has one role, since PL/pgSQL checks the right to call a
//! function only once in a transaction. A client has one place in the queue, so its slow calls keep
//! another waiting for one of them at most.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use belfry_postgres::{DatabaseError, sqlstate};
use belfry_proto::connect_call::Call;
use belfry_proto::{ConnectReply, DatabaseFault as Fault, Probe};
use parking_lot::Mutex;
use serde::Deserialize;
use sqlx::PgConnection;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::Instant;

use super::queries;

const MAX_GROUP: usize = 256;

/// After a turn on which a group answered nothing, as when the policies are too slow for groups.
const BACKOFF: Duration = Duration::from_secs(2);

type Answer = Result<ConnectReply, DatabaseError>;

type Place = tokio::sync::Mutex<()>;

pub(super) struct Batcher {
    turns: Semaphore,
    /// By client.
    places: Mutex<HashMap<u64, Weak<Place>>>,
    /// By role, and oldest first. Those that have stopped waiting go as they reach the front.
    reads: Mutex<HashMap<String, VecDeque<Waiting>>>,
    backs_off_until: Mutex<Instant>,
}

struct Waiting {
    probe: Probe,
    answer: oneshot::Sender<Answer>,
}

pub(super) enum Waited<'a> {
    Turn(SemaphorePermit<'a>),
    Answered(Answer),
}

impl Batcher {
    pub(super) fn new(pool_size: u32) -> Self {
        Self {
            turns: Semaphore::new(pool_size.max(1) as usize),
            places: Mutex::default(),
            reads: Mutex::default(),
            backs_off_until: Mutex::new(Instant::now()),
        }
    }

    pub(super) async fn wait(&self, call: &Call, client: u64) -> Waited<'_> {
        if let Ok(turn) = self.turns.try_acquire() {
            return Waited::Turn(turn);
        }
        let (answer, answered) = oneshot::channel();
        if let Some((role, probe)) = groupable_call(call) {
            let mut reads = self.reads.lock();
            reads.retain(|_, alike| {
                while alike.pop_front_if(|waiting| waiting.answer.is_closed()).is_some() {}
                !alike.is_empty()
            });
            reads.entry(role).or_default().push_back(Waiting { probe: probe.clone(), answer });
        }
        let queuing = async {
            let place = self.place_of(client);
            let _in_batcher = place.lock().await;
            self.turns.acquire().await
        };
        tokio::select! {
            biased;
            Ok(answer) = answered => Waited::Answered(answer),
            // The semaphore is never closed.
            Ok(turn) = queuing => Waited::Turn(turn),
        }
    }

    /// For work that is no client's.
    pub(super) async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    fn place_of(&self, client: u64) -> Arc<Place> {
        let mut places = self.places.lock();
        if places.len() == places.capacity() {
            places.retain(|_, place| place.strong_count() > 0);
        }
        let known = places.get(&client).and_then(Weak::upgrade).filter(|_| client != 0);
        let place = known.unwrap_or_default();
        places.insert(client, Arc::downgrade(&place));
        place
    }

    /// `None` if the call is to be made alone.
    pub(super) async fn ask_as_group(
        &self,
        connection: &mut PgConnection,
        call: &Call,
    ) -> Option<Answer> {
        let is_alone = self.reads.lock().values().all(VecDeque::is_empty);
        if is_alone || Instant::now() < *self.backs_off_until.lock() {
            return None;
        }
        let (role, own) = groupable_call(call)?;
        let others = Some(self.take_others(&role)).filter(|others| !others.is_empty())?;
        let probes: Vec<_> =
            [own].into_iter().chain(others.iter().map(|other| &other.probe)).collect();
        let mut answers =
            queries::answer_reads(connection, &probes).await.unwrap_or_default().into_iter();
        let (own_answer, mut others) = (answers.next().filter(is_final), others.into_iter());
        // Those without a final answer go on waiting, for a turn of their own.
        for (answer, other) in answers.zip(&mut others).filter(|(answer, _)| is_final(answer)) {
            let _ = other.answer.send(answer);
        }
        if own_answer.is_none() {
            *self.backs_off_until.lock() = Instant::now() + BACKOFF;
        }
        let mut reads = self.reads.lock();
        let alike = reads.entry(role).or_default();
        others.rev().for_each(|unasked| alike.push_front(unasked));
        own_answer
    }

    fn take_others(&self, role: &str) -> Vec<Waiting> {
        let mut reads = self.reads.lock();
        let Some(alike) = reads.get_mut(role) else { return Vec::new() };
        let waiting = std::iter::from_fn(|| alike.pop_front());
        waiting.filter(|waiting| !waiting.answer.is_closed()).take(MAX_GROUP - 1).collect()
    }
}

fn groupable_call(call: &Call) -> Option<(String, &Probe)> {
    let Call::Probe(probe) = call else { return None };
    Some((groupable(probe)?, probe))
}

/// The role of a read probe. A NUL would make Postgres refuse its whole group.
pub(super) fn groupable(probe: &Probe) -> Option<String> {
    #[derive(Deserialize)]
    struct Claims {
        role: String,
    }
    if probe.is_write || probe.topic.contains('\0') {
        return None;
    }
    Some(serde_json::from_str::<Claims>(&probe.claims).ok()?.role)
}

/// Alone, a probe has more time, and a missing table or partition is made for it.
pub(super) fn is_final(answer: &Answer) -> bool {
    answer
        .as_ref()
        .err()
        .is_none_or(|error| error.fault == Fault::Policy && !error.is(sqlstate::UNDEFINED_TABLE))
}
