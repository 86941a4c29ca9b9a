use belfry_shared::tenant::TenantId;
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::time::timeout;

use super::*;
use crate::state::{NodeId, WorkerKind};
use crate::testing::{create_tenant, member};

const TENANTS: usize = 20;
const CLAIMANTS_EACH: usize = 25;
const PATIENCE: Duration = Duration::from_secs(60);

/// A cluster of one member and one node, whose tenants have no workers yet.
async fn cluster() -> (Arc<Member>, Vec<TenantId>, TempDir) {
    let (member, directory) = member().await;
    member.take_seat(&Seat { number: 1, address: "member:1".into() }, &[]).await.unwrap();
    member.raft.wait(Some(PATIENCE)).state(ServerState::Leader, "alone").await.unwrap();
    let node = NodeId { name: "node".into(), incarnation: 1 };
    let register = Command::RegisterNode { node, region: "r".into(), address: "node:1".into() };
    member.write(register).await.unwrap();
    let tenants: Vec<TenantId> = (0..TENANTS).map(|id| id.to_string().parse().unwrap()).collect();
    for id in &tenants {
        member.write(create_tenant(&member, id, "r")).await.unwrap();
    }
    (member, tenants, directory)
}

/// Each claimant gives up after `patience` and calls again, until it has its worker.
async fn claim_all(member: &Member, tenants: &[TenantId], patience: Duration) {
    let term = Term::new(Instant::now());
    let claim = async |tenant: &TenantId| {
        let call = || member.claim_worker(&term, tenant.clone(), WorkerKind::Connect, "node");
        while !matches!(timeout(patience, call()).await, Ok(Ok(_))) {
            sleep(START_INTERVAL).await;
        }
    };
    let claimants = tenants.iter().flat_map(|tenant| [tenant; CLAIMANTS_EACH]);
    timeout(PATIENCE, join_all(claimants.map(claim))).await.unwrap();
    assert_eq!(member.replica.state().workers().count(), tenants.len());
}

#[tokio::test]
async fn workers_are_placed_although_their_queue_outlasts_every_call() {
    let (member, tenants, _directory) = cluster().await;
    claim_all(&member, &tenants, 5 * START_INTERVAL).await;
}

#[tokio::test]
async fn all_claims_of_one_worker_make_one_log_entry() {
    let (member, tenants, _directory) = cluster().await;
    let barrier = async || member.raft.client_write(Command::Barrier).await.unwrap().log_id.index;
    let before = barrier().await;
    claim_all(&member, &tenants, PATIENCE).await;
    assert_eq!(barrier().await - before - 1, TENANTS as u64);
}
