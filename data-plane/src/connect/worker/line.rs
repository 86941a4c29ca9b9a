//! The line for the pool. Whoever has the turn also asks for the read probes that wait behind it.
//!
//! Groups grow with the line and no timer adds delay, so a crowd that reconnects costs a few round
//! trips for dozens of joins.

use std::collections::VecDeque;

use belfry_proto::connect_call::Call;
use belfry_proto::{ConnectReply, DatabaseFault as Fault, Probe};
use parking_lot::Mutex;
use sqlx::PgConnection;
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::queries;
use crate::postgres::Trouble;

const MAX_GROUP: usize = 64;

type Answer = Result<ConnectReply, Trouble>;

pub(super) struct Line {
    turns: Semaphore,
    /// Oldest first. Those that have stopped waiting are dropped as they reach the front.
    reads: Mutex<VecDeque<Waiting>>,
}

struct Waiting {
    probe: Probe,
    answer: oneshot::Sender<Answer>,
}

pub(super) enum Waited<'a> {
    Turn(Option<SemaphorePermit<'a>>),
    Answered(Answer),
}

impl Line {
    pub(super) fn new(pool_size: u32) -> Self {
        Self { turns: Semaphore::new(pool_size.max(1) as usize), reads: Mutex::default() }
    }

    pub(super) async fn wait(&self, call: &Call) -> Waited<'_> {
        if let Ok(turn) = self.turns.try_acquire() {
            return Waited::Turn(Some(turn));
        }
        let (answer, answered) = oneshot::channel();
        if let Some(probe) = read_probe(call) {
            let mut reads = self.reads.lock();
            while reads.pop_front_if(|waiting| waiting.answer.is_closed()).is_some() {}
            reads.push_back(Waiting { probe: probe.clone(), answer });
        }
        tokio::select! {
            biased;
            Ok(answer) = answered => Waited::Answered(answer),
            turn = self.turns.acquire() => Waited::Turn(turn.ok()),
        }
    }

    /// `None` if the call is to be made alone.
    pub(super) async fn ask_as_group(
        &self,
        connection: &mut PgConnection,
        call: &Call,
    ) -> Option<Answer> {
        let own = read_probe(call)?;
        let others = Some(self.take_others()).filter(|others| !others.is_empty())?;
        let probes: Vec<_> =
            [own].into_iter().chain(others.iter().map(|other| &other.probe)).collect();
        let mut answers = match queries::answer_reads(connection, &probes).await {
            Ok(answers) => answers,
            // A row was refused, and it may be anyone's.
            Err(trouble) if matches!(trouble.fault, Fault::Policy | Fault::MissingPartition) => {
                Vec::new()
            }
            Err(trouble) => vec![Err(trouble)],
        }
        .into_iter();
        let (answer, mut others) = (answers.next(), others.into_iter());
        for (answer, other) in answers.zip(&mut others) {
            let _ = other.answer.send(answer);
        }
        let mut reads = self.reads.lock();
        others.rev().for_each(|unanswered| reads.push_front(unanswered));
        answer
    }

    fn take_others(&self) -> Vec<Waiting> {
        let mut reads = self.reads.lock();
        let waiting = std::iter::from_fn(|| reads.pop_front());
        waiting.filter(|waiting| !waiting.answer.is_closed()).take(MAX_GROUP - 1).collect()
    }
}

fn read_probe(call: &Call) -> Option<&Probe> {
    match call {
        Call::Probe(probe) if !probe.is_write => Some(probe),
        _ => None,
    }
}
