//! Answers a node's claim for a worker: places it, at a bounded rate, unless it has a place.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::TenantId;
use tokio::time::{Instant, sleep_until};

use super::Term;
use crate::member::{Member, WRITE_TIMEOUT, WriteError};
use crate::placement::{Candidate, Claim, place};
use crate::state::{Command, NodeId, NodeState, Outcome, Worker, WorkerKind};

/// At most 200 workers start in a second, so that a dead node's do not all connect at once.
const START_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Placements {
    next_start: Option<Instant>,
    /// When each node was given workers, within the last bucket.
    recent: HashMap<String, VecDeque<Instant>>,
}

impl Member {
    pub(crate) async fn claim_worker(
        &self,
        term: &Term,
        tenant: TenantId,
        kind: WorkerKind,
        claimant: &str,
    ) -> Result<Worker, WriteError> {
        let placed = || self.replica.state().worker(tenant.as_str(), kind).cloned();
        if let Some(worker) = placed() {
            return Ok(worker);
        }
        let turn = term.placements.lock().take_turn(Instant::now());
        sleep_until(turn.ok_or(WriteError::Refused("too many workers are starting".into()))?).await;
        if let Some(worker) = placed() {
            return Ok(worker);
        }
        let node = self.choose_node(term, &tenant, claimant)?;
        match self.write(Command::ClaimWorker { tenant, kind, node }).await? {
            Outcome::Claimed(worker) => Ok(worker),
            _ => Err(WriteError::Refused("the tenant or the chosen node has just gone".into())),
        }
    }

    fn choose_node(
        &self,
        term: &Term,
        tenant: &TenantId,
        claimant: &str,
    ) -> Result<NodeId, WriteError> {
        let (settings, now) = (&self.settings.placement, Instant::now());
        let (state, vitals) = (self.replica.state(), term.vitals.lock());
        let region = state.tenants.get(tenant).ok_or(WriteError::NotFound)?.region();
        let recent = &mut term.placements.lock().recent;
        recent.retain(|_, times| {
            times.drain(..times.partition_point(|&at| now - at >= settings.bucket));
            !times.is_empty()
        });
        let nodes = state.nodes.values().filter(|node| node.state == NodeState::Up).map(|node| {
            let (load, uptime) =
                vitals.pulse(&node.id).map(|pulse| (pulse.load, pulse.uptime)).unwrap_or_default();
            let new_workers = recent.get(&node.id.name).map_or(0, VecDeque::len);
            Candidate { name: &node.id.name, region: &node.region, load, uptime, new_workers }
        });
        let claim = Claim { tenant: tenant.as_str(), region, claimant, now: unix_now() };
        let chosen = place(settings, &claim, &nodes.collect::<Vec<_>>())
            .and_then(|name| state.nodes.get(name));
        let chosen = chosen.ok_or(WriteError::Refused("no node is up".into()))?;
        recent.entry(chosen.id.name.clone()).or_default().push_back(now);
        Ok(chosen.id.clone())
    }
}

impl Placements {
    /// `None` if the queue is longer than a caller would wait.
    fn take_turn(&mut self, now: Instant) -> Option<Instant> {
        let turn = self.next_start.map_or(now, |next| next.max(now));
        (turn - now < WRITE_TIMEOUT).then(|| {
            self.next_start = Some(turn + START_INTERVAL);
            turn
        })
    }
}
