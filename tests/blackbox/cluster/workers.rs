//! The registry of workers, called as a node would.

use belfry_proto::control_client::ControlClient;
use belfry_proto::{Worker, WorkerClaim, WorkerEpoch, WorkerKind};
use belfry_shared::grpc::{Channel, LEADER_HEADER};
use belfry_test_support::cluster::{CLUSTER_SECRET, Cluster, NODES, Plan, trust};
use belfry_test_support::eventually;
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tonic::{Code, Status};

fn control(cluster: &Cluster, seat: u16) -> ControlClient<Channel> {
    let address = cluster.site.member(seat).to_string();
    ControlClient::new(trust(CLUSTER_SECRET).connect(&address).unwrap())
}

async fn add_tenant_in(cluster: &Cluster, id: &str, region: &str) {
    // No database listens there. The region is one of a database's settings.
    let settings = json!({"db_host": cluster.site.0.to_string(), "db_port": "1", "db_name": "db",
                          "db_user": "user", "db_password": "password", "region": region});
    let extensions = json!([{"type": "postgres_cdc_rls", "settings": settings}]);
    cluster.add_tenant(id, json!({"extensions": extensions})).await;
}

async fn claim(cluster: &Cluster, seat: u16, tenant: &str, by: &str) -> Result<Worker, Status> {
    let kind = WorkerKind::Connect.into();
    let claim = WorkerClaim { tenant: tenant.into(), kind, claimant: by.into() };
    Ok(control(cluster, seat).claim_worker(claim).await?.into_inner())
}

fn epoch_of(worker: &Worker) -> WorkerEpoch {
    WorkerEpoch { tenant: "shop".into(), kind: worker.kind, epoch: worker.epoch }
}

async fn host(cluster: &Cluster, tenant: &str) -> String {
    cluster.placement(tenant).await["connect"]["node"].as_str().unwrap().into()
}

#[tokio::test]
async fn concurrent_claims_get_one_answer_in_the_tenants_region() {
    let cluster = Plan::full().start().await;
    let leader = cluster.leader().await;
    for number in 0..10 {
        let (id, (region, hosts)) = (
            format!("shop-{number}"),
            [("ca-central-1", &NODES[..2]), ("eu-north-1", &NODES[2..])][number % 2],
        );
        add_tenant_in(&cluster, &id, region).await;
        let answers = join_all(NODES.map(|node| claim(&cluster, leader, &id, node))).await;
        let workers: Vec<_> = answers.into_iter().map(Result::unwrap).collect();
        assert!(workers.iter().all(|worker| *worker == workers[0]), "{workers:?}");
        assert!(hosts.contains(&host(&cluster, &id).await.as_str()), "{id} in {region}");
    }

    // A region without nodes leaves the worker with the node that asks.
    add_tenant_in(&cluster, "remote", "ap-south-1").await;
    claim(&cluster, leader, "remote", "d").await.unwrap();
    assert_eq!(host(&cluster, "remote").await, "d");

    assert_eq!(claim(&cluster, leader, "unknown", "a").await.unwrap_err().code(), Code::NotFound);
    let redirect = claim(&cluster, cluster.follower().await, "remote", "a").await.unwrap_err();
    assert_eq!(redirect.code(), Code::Unavailable);
    let named = redirect.metadata().get(LEADER_HEADER).unwrap();
    assert_eq!(*named, cluster.site.member(leader).to_string());
}

#[tokio::test]
async fn a_worker_becomes_ready_and_each_successor_has_a_higher_epoch() {
    let timings = "heartbeat=200,node_down=3000";
    let mut cluster = Plan::of(1, &["a", "c", "d"]).timings(timings).start().await;
    add_tenant_in(&cluster, "shop", "eu-west-1").await;
    let mut control = control(&cluster, 1);

    let first = claim(&cluster, 1, "shop", "a").await.unwrap();
    assert!(!first.is_ready);
    control.mark_worker_ready(epoch_of(&first)).await.unwrap();
    assert_eq!(claim(&cluster, 1, "shop", "c").await.unwrap(), Worker { is_ready: true, ..first });
    let placement = cluster.placement("shop").await;
    assert_eq!(placement["connect"]["epoch"], first.epoch);
    assert_eq!(placement["changes"], Value::Null);

    control.release_worker(epoch_of(&first)).await.unwrap();
    assert_eq!(cluster.placement("shop").await["connect"], Value::Null);
    let second = claim(&cluster, 1, "shop", "a").await.unwrap();
    assert!(second.epoch > first.epoch && !second.is_ready, "{second:?} after {first:?}");

    let doomed = host(&cluster, "shop").await;
    cluster.stop_node(&doomed, Signal::KILL).await;
    let third = eventually("a successor", async || {
        let worker = claim(&cluster, 1, "shop", "a").await.unwrap();
        if worker == second { Err(worker) } else { Ok(worker) }
    })
    .await;
    assert!(third.epoch > second.epoch, "{third:?} after {second:?}");
    assert_eq!(host(&cluster, "shop").await, if doomed == "c" { "d" } else { "c" });

    // A deposed worker cannot touch its successor.
    let ready = control.mark_worker_ready(epoch_of(&second)).await.unwrap_err();
    let release = control.release_worker(epoch_of(&second)).await.unwrap_err();
    assert_eq!([ready.code(), release.code()], [Code::FailedPrecondition; 2]);
    assert_eq!(claim(&cluster, 1, "shop", "a").await.unwrap(), third);
}
