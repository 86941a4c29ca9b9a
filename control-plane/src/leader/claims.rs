//! Places workers when nodes claim them, and moves them home.

use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;

use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::TenantId;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{START_INTERVAL, Term};
use crate::member::{Member, WRITE_TIMEOUT, WriteError};
use crate::placement::{Candidate, Claim, home_nodes, place};
use crate::state::{ClusterState, Command, NodeId, Outcome, Worker, WorkerKind};
use crate::tenant::TenantRecord;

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
        self.tenant(tenant.as_str()).ok_or(WriteError::NotFound)?;
        let turn = term.turns.lock().take(&tenant, kind, Instant::now());
        let waiting = async {
            sleep_until(turn.at).await;
            turn.is_proposed.lock().await
        };
        let mut is_proposed = timeout(WRITE_TIMEOUT, waiting)
            .await
            .map_err(|_| WriteError::Refused("too many workers are starting".into()))?;
        if let Some(worker) = placed() {
            return Ok(worker);
        } else if *is_proposed {
            return Err(WriteError::Refused("the worker is being placed".into()));
        }
        let node = self.assign_node(term, &tenant, claimant, Instant::now())?;
        *is_proposed = true;
        let outcome = self.write(Command::ClaimWorker { tenant, kind, node }).await?;
        *is_proposed = false;
        match outcome {
            Outcome::Claimed(worker) => Ok(worker),
            _ => Err(WriteError::Refused("the tenant or the chosen node has just gone".into())),
        }
    }

    /// Chooses a node for a worker, and counts the worker toward its load.
    pub(crate) fn assign_node(
        &self,
        term: &Term,
        tenant: &TenantId,
        claimant: &str,
        now: Instant,
    ) -> Result<NodeId, WriteError> {
        let tenant = self.tenant(tenant.as_str()).ok_or(WriteError::NotFound)?;
        let node = self.choose_node(term, &tenant, claimant, now)?;
        term.new_workers.lock().entry(node.name.clone()).or_default().push_back(now);
        Ok(node)
    }

    pub(super) fn choose_node(
        &self,
        term: &Term,
        tenant: &TenantRecord,
        claimant: &str,
        now: Instant,
    ) -> Result<NodeId, WriteError> {
        let state = self.replica.state();
        let claim = Claim {
            tenant: tenant.id.as_str(),
            region: tenant.region(),
            claimant,
            now: unix_now(),
        };
        let chosen = place(&self.settings.placement, &claim, &self.candidates(term, &state, now));
        let chosen = chosen.and_then(|name| state.nodes.get(name)).map(|node| node.id.clone());
        chosen.ok_or(WriteError::Refused("no node is up".into()))
    }

    /// Frees workers that run outside their tenant's region although it has a node, so that their
    /// next claim takes them home.
    pub(super) async fn keep_workers_home(&self, term: &Term) -> Infallible {
        loop {
            sleep(self.settings.timings.rebalance).await;
            for release in self.releases_of_strays(term) {
                // One that fails is found again next time.
                let _ = self.write(release).await;
                sleep(START_INTERVAL).await;
            }
        }
    }

    fn releases_of_strays(&self, term: &Term) -> Vec<Command> {
        let state = self.replica.state();
        let nodes = self.candidates(term, &state, Instant::now());
        // A node that has only just come up may not stay, and does not count.
        let has_settled = |node: &&Candidate| node.uptime >= self.settings.timings.rebalance;
        let (mut homes, mut releases) = (HashMap::new(), Vec::new());
        for (tenant, kind, worker) in state.workers() {
            let region = state.tenants.get(tenant).and_then(|tenant| tenant.region());
            let home = homes
                .entry(region)
                .or_insert_with(|| home_nodes(&self.settings.placement, region, &nodes));
            let is_home = home.binary_search_by_key(&&*worker.node.name, |node| node.name).is_ok();
            if !is_home && home.iter().any(has_settled) {
                let (tenant, epoch) = (tenant.clone(), worker.epoch);
                releases.push(Command::ReleaseWorker { tenant, kind, epoch });
            }
        }
        releases
    }

    /// In the order of their names.
    fn candidates<'a>(
        &self,
        term: &Term,
        state: &'a ClusterState,
        now: Instant,
    ) -> Vec<Candidate<'a>> {
        let (vitals, mut recent) = (term.vitals.lock(), term.new_workers.lock());
        recent.retain(|_, times| {
            times.drain(..times.partition_point(|&at| now - at >= self.settings.placement.bucket));
            !times.is_empty()
        });
        let nodes = state.nodes_up().map(|node| {
            let (load, uptime) =
                vitals.pulse(&node.id).map(|pulse| (pulse.load, pulse.uptime)).unwrap_or_default();
            let new_workers = recent.get(&node.id.name).map_or(0, VecDeque::len);
            Candidate { name: &node.id.name, region: &node.region, load, uptime, new_workers }
        });
        nodes.collect()
    }
}
