//! Places workers when nodes claim them, and moves them home.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;

use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::TenantId;
use belfry_shared::timings::Timings;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::node_health::NodeHealth;
use super::placement_queue::{PlacementQueue, START_INTERVAL};
use crate::consensus::{Consensus, WRITE_TIMEOUT, WriteError};
use crate::placement::{Candidate, Claim, PlacementSettings, home_nodes, place};
use crate::state::{ClusterState, Command, NodeId, Outcome, Worker, WorkerKind};
use crate::tenant::TenantRecord;

pub(crate) struct Scheduler {
    consensus: Arc<Consensus>,
    health: Arc<Mutex<NodeHealth>>,
    settings: PlacementSettings,
    timings: Arc<Timings>,
    pub(crate) queue: Mutex<PlacementQueue>,
    /// When each node, by name, was given workers within the last bucket.
    new_workers: Mutex<HashMap<String, VecDeque<Instant>>>,
}

impl Scheduler {
    pub(super) fn new(
        consensus: Arc<Consensus>,
        health: Arc<Mutex<NodeHealth>>,
        settings: PlacementSettings,
        timings: Arc<Timings>,
    ) -> Self {
        Self {
            consensus,
            health,
            settings,
            timings,
            queue: Mutex::default(),
            new_workers: Mutex::default(),
        }
    }

    pub(crate) async fn claim_worker(
        &self,
        tenant: TenantId,
        kind: WorkerKind,
        claimant: &str,
    ) -> Result<Worker, WriteError> {
        let placed = || self.consensus.replica.state().worker(tenant.as_str(), kind).cloned();
        if let Some(worker) = placed() {
            return Ok(worker);
        }
        self.consensus.replica.tenant(tenant.as_str()).ok_or(WriteError::NotFound)?;
        let entry = self.queue.lock().enqueue(&tenant, kind, Instant::now());
        let waiting = async {
            sleep_until(entry.at).await;
            entry.is_proposed.lock().await
        };
        let mut is_proposed = timeout(WRITE_TIMEOUT, waiting)
            .await
            .map_err(|_| WriteError::Refused("too many workers are starting".into()))?;
        if let Some(worker) = placed() {
            return Ok(worker);
        } else if *is_proposed {
            return Err(WriteError::Refused("the worker is being placed".into()));
        }
        let node = self.assign_node(&tenant, claimant, Instant::now())?;
        *is_proposed = true;
        let outcome = self.consensus.write(Command::ClaimWorker { tenant, kind, node }).await?;
        *is_proposed = false;
        match outcome {
            Outcome::Claimed(worker) => Ok(worker),
            _ => Err(WriteError::Refused("the tenant or the chosen node has just gone".into())),
        }
    }

    /// Chooses a node for a worker, and counts the worker toward its load.
    pub(crate) fn assign_node(
        &self,
        tenant: &TenantId,
        claimant: &str,
        now: Instant,
    ) -> Result<NodeId, WriteError> {
        let tenant = self.consensus.replica.tenant(tenant.as_str()).ok_or(WriteError::NotFound)?;
        let node = self.choose_node(&tenant, claimant, now)?;
        self.new_workers.lock().entry(node.name.clone()).or_default().push_back(now);
        Ok(node)
    }

    pub(super) fn choose_node(
        &self,
        tenant: &TenantRecord,
        claimant: &str,
        now: Instant,
    ) -> Result<NodeId, WriteError> {
        let state = self.consensus.replica.state();
        let claim = Claim {
            tenant: tenant.id.as_str(),
            region: tenant.region(),
            claimant,
            now: unix_now(),
        };
        let chosen = place(&self.settings, &claim, &self.candidates(&state, now));
        let chosen = chosen.and_then(|name| state.nodes.get(name)).map(|node| node.id.clone());
        chosen.ok_or(WriteError::Refused("no node is up".into()))
    }

    /// Frees workers that run outside their tenant's region although it has a node, so that their
    /// next claim takes them home.
    pub(super) async fn rebalance(&self) -> Infallible {
        loop {
            sleep(self.timings.rebalance).await;
            for release in self.releases_of_misplaced() {
                // One that fails is found again next time.
                let _ = self.consensus.write(release).await;
                sleep(START_INTERVAL).await;
            }
        }
    }

    fn releases_of_misplaced(&self) -> Vec<Command> {
        let state = self.consensus.replica.state();
        let nodes = self.candidates(&state, Instant::now());
        // A node that has only just come up may not stay, and does not count.
        let has_settled = |node: &&Candidate| node.uptime >= self.timings.rebalance;
        let (mut homes, mut releases) = (HashMap::new(), Vec::new());
        for (tenant, kind, worker) in state.workers() {
            let region = state.tenants.get(tenant).and_then(|tenant| tenant.region());
            let home =
                homes.entry(region).or_insert_with(|| home_nodes(&self.settings, region, &nodes));
            let is_home = home.binary_search_by_key(&&*worker.node.name, |node| node.name).is_ok();
            if !is_home && home.iter().any(has_settled) {
                let (tenant, epoch) = (tenant.clone(), worker.epoch);
                releases.push(Command::ReleaseWorker { tenant, kind, epoch });
            }
        }
        releases
    }

    /// In the order of their names.
    fn candidates<'a>(&self, state: &'a ClusterState, now: Instant) -> Vec<Candidate<'a>> {
        let (health, mut recent) = (self.health.lock(), self.new_workers.lock());
        recent.retain(|_, times| {
            times.drain(..times.partition_point(|&at| now - at >= self.settings.bucket));
            !times.is_empty()
        });
        let nodes = state.nodes_up().map(|node| {
            let (load, uptime) = health
                .last_heartbeat(&node.id)
                .map(|heartbeat| (heartbeat.load, heartbeat.uptime))
                .unwrap_or_default();
            let new_workers = recent.get(&node.id.name).map_or(0, VecDeque::len);
            Candidate { name: &node.id.name, region: &node.region, load, uptime, new_workers }
        });
        nodes.collect()
    }
}
