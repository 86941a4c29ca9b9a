//! Places workers when nodes claim them, at a bounded rate, and moves them home.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::time::Duration;

use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::TenantId;
use tokio::time::{Instant, sleep_until};

use super::Term;
use crate::member::{Member, WRITE_TIMEOUT, WriteError};
use crate::placement::{Candidate, Claim, home_nodes, place};
use crate::state::{ClusterState, Command, NodeId, NodeState, Outcome, Worker, WorkerKind};
use crate::tenant::TenantRecord;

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
        let node = self.choose_node(
            term,
            &*self.tenant(tenant.as_str()).ok_or(WriteError::NotFound)?,
            claimant,
        )?;
        term.placements
            .lock()
            .recent
            .entry(node.name.clone())
            .or_default()
            .push_back(Instant::now());
        match self.write(Command::ClaimWorker { tenant, kind, node }).await? {
            Outcome::Claimed(worker) => Ok(worker),
            _ => Err(WriteError::Refused("the tenant or the chosen node has just gone".into())),
        }
    }

    pub(super) fn choose_node(
        &self,
        term: &Term,
        tenant: &TenantRecord,
        claimant: &str,
    ) -> Result<NodeId, WriteError> {
        let state = self.replica.state();
        let claim = Claim {
            tenant: tenant.id.as_str(),
            region: tenant.region(),
            claimant,
            now: unix_now(),
        };
        let chosen = place(&self.settings.placement, &claim, &self.candidates(term, &state));
        let chosen = chosen.and_then(|name| state.nodes.get(name)).map(|node| node.id.clone());
        chosen.ok_or(WriteError::Refused("no node is up".into()))
    }

    /// Frees workers that run outside their tenant's region although it has a node, so that their
    /// next claim takes them home. A node that has only just come up may not stay, and does not count.
    pub(super) async fn keep_workers_home(&self, term: &Term) -> Infallible {
        let interval = self.settings.timings.rebalance;
        loop {
            tokio::time::sleep(interval).await;
            let strays: Vec<_> = {
                let state = self.replica.state();
                let nodes = self.candidates(term, &state);
                let is_stray = |(tenant, _, worker): &(&TenantId, WorkerKind, &Worker)| {
                    let region = state.tenants.get(*tenant).and_then(|tenant| tenant.region());
                    let home = home_nodes(&self.settings.placement, region, &nodes);
                    home.iter().any(|node| node.uptime >= interval)
                        && home.iter().all(|node| node.name != worker.node.name)
                };
                let release = |(tenant, kind, worker): (&TenantId, _, &Worker)| {
                    Command::ReleaseWorker { tenant: tenant.clone(), kind, epoch: worker.epoch }
                };
                state.workers().filter(is_stray).map(release).collect()
            };
            for release in strays {
                // One that fails is found again next time.
                let _ = self.write(release).await;
                tokio::time::sleep(START_INTERVAL).await;
            }
        }
    }

    fn candidates<'a>(&self, term: &Term, state: &'a ClusterState) -> Vec<Candidate<'a>> {
        let (vitals, now) = (term.vitals.lock(), Instant::now());
        let recent = &mut term.placements.lock().recent;
        recent.retain(|_, times| {
            times.drain(..times.partition_point(|&at| now - at >= self.settings.placement.bucket));
            !times.is_empty()
        });
        let nodes = state.nodes.values().filter(|node| node.state == NodeState::Up).map(|node| {
            let (load, uptime) =
                vitals.pulse(&node.id).map(|pulse| (pulse.load, pulse.uptime)).unwrap_or_default();
            let new_workers = recent.get(&node.id.name).map_or(0, VecDeque::len);
            Candidate { name: &node.id.name, region: &node.region, load, uptime, new_workers }
        });
        nodes.collect()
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
