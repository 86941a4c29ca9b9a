use std::sync::Arc;
use std::time::Duration;

use belfry_shared::tenant::TenantId;
use belfry_shared::timings::Timings;
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout};

use super::placement_queue::START_INTERVAL;
use super::state::Leader;
use crate::consensus::Consensus;
use crate::consensus::testing::consensus;
use crate::placement::PlacementSettings;
use crate::state::{Command, NodeId, WorkerKind};
use crate::testing::{create_tenant, vault};

const TENANTS: usize = 20;
const CLAIMANTS_EACH: usize = 25;
const TIMEOUT: Duration = Duration::from_secs(60);

/// A cluster of one member and one node, whose tenants have no workers yet.
async fn cluster() -> (Arc<Consensus>, Vec<TenantId>, TempDir) {
    let (consensus, directory) = consensus().await;
    let node = NodeId { name: "node".into(), incarnation: 1 };
    let register = Command::RegisterNode { node, region: "r".into(), address: "node:1".into() };
    consensus.write(register).await.unwrap();
    let tenants: Vec<TenantId> = (0..TENANTS).map(|id| id.to_string().parse().unwrap()).collect();
    for id in &tenants {
        consensus.write(create_tenant(&vault(), id, "r")).await.unwrap();
    }
    (consensus, tenants, directory)
}

fn elect(consensus: &Arc<Consensus>) -> Leader {
    Leader::new(consensus.clone(), PlacementSettings::default(), Arc::default())
}

/// Each claimant gives up after `call_timeout` and calls again, until it has its worker.
async fn claim_all(consensus: &Arc<Consensus>, tenants: &[TenantId], call_timeout: Duration) {
    let leader = elect(consensus);
    let claim = async |tenant: &TenantId| {
        let call = || leader.scheduler.claim_worker(tenant.clone(), WorkerKind::Connect, "node");
        while !matches!(timeout(call_timeout, call()).await, Ok(Ok(_))) {
            sleep(START_INTERVAL).await;
        }
    };
    let claimants = tenants.iter().flat_map(|tenant| [tenant; CLAIMANTS_EACH]);
    timeout(TIMEOUT, join_all(claimants.map(claim))).await.unwrap();
    assert_eq!(consensus.replica.state().workers().count(), tenants.len());
}

#[tokio::test]
async fn workers_are_placed_although_their_queue_outlasts_every_call() {
    let (consensus, tenants, _directory) = cluster().await;
    claim_all(&consensus, &tenants, 5 * START_INTERVAL).await;
}

#[tokio::test]
async fn all_claims_of_one_worker_make_one_log_entry() {
    let (consensus, tenants, _directory) = cluster().await;
    let barrier =
        async || consensus.raft.client_write(Command::Barrier).await.unwrap().log_id.index;
    let before = barrier().await;
    claim_all(&consensus, &tenants, TIMEOUT).await;
    assert_eq!(barrier().await - before - 1, TENANTS as u64);
}

#[tokio::test]
async fn a_new_leader_declares_a_node_down_only_after_a_full_silence() {
    let (consensus, _, _directory) = cluster().await;
    let detector = elect(&consensus).failure_detector;
    assert!(detector.poll(Instant::now()).is_empty());

    let commands = detector.poll(Instant::now() + Timings::default().node_down);
    assert!(matches!(&commands[..], [Command::DeclareNodeDown { node }] if node.name == "node"));
}
