//! A new kind of command is proposed only once every member reads it.

use belfry_proto::members_server::{Members, MembersServer};
use belfry_proto::{HttpPart, ProbeReply, ProbeRequest, SeatReply, SeatRequest};
use belfry_test_support::cluster::{CLUSTER_SECRET, Cluster, Plan, trust};
use belfry_test_support::{Ask, eventually, run};
use futures_util::stream::BoxStream;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

/// Answers probes as a member of the first release does.
struct OldMember(ProbeReply);

#[tonic::async_trait]
impl Members for OldMember {
    type ForwardStream = BoxStream<'static, Result<HttpPart, Status>>;

    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeReply>, Status> {
        Ok(Response::new(self.0.clone()))
    }

    async fn take_seat(&self, _: Request<SeatRequest>) -> Result<Response<SeatReply>, Status> {
        Err(Status::unavailable("it does not lead"))
    }

    async fn forward(
        &self,
        _: Request<Streaming<HttpPart>>,
    ) -> Result<Response<Self::ForwardStream>, Status> {
        Err(Status::unavailable("it does not lead"))
    }
}

fn identity(cluster: &Cluster, seat: u16) -> Value {
    serde_json::from_slice(&std::fs::read(cluster.data_dir(seat).join("member.json")).unwrap())
        .unwrap()
}

async fn start_old_member(cluster: &Cluster, seat: u16, identity: &Value) -> JoinSet<()> {
    let reply = ProbeReply {
        seat: seat.into(),
        raft_id: identity["raft_id"].as_u64().unwrap(),
        key_fingerprint: identity["key_fingerprint"].as_str().unwrap().into(),
        format: 1,
        ..ProbeReply::default()
    };
    let listener = TcpListener::bind(cluster.site.member(seat)).await.unwrap();
    let routes = Routes::new(MembersServer::new(OldMember(reply)));
    JoinSet::from_iter([trust(CLUSTER_SECRET).serve(listener, routes, Default::default())])
}

#[tokio::test]
async fn nothing_new_is_written_while_a_member_is_old_and_no_old_member_joins_afterwards() {
    // A member that waits for its peers has made its identity, and lends it to the old one.
    let mut cluster = Plan::of(3, &[]).prepare().await;
    cluster.spawn_member(3).await;
    cluster.stop_member(3, Signal::TERM).await;
    let third = identity(&cluster, 3);
    let mut old = start_old_member(&cluster, 3, &third).await;
    cluster.start_members(&[1, 2]).await;

    let limited = json!({"max_client_events_per_second": 5});
    cluster.add_tenant("shop", json!({})).await;
    let refusal = cluster.admin().put("shop", limited.clone()).await;
    assert!(refusal.assert_status(409).body.contains("member 3 runs an older release"));
    cluster.admin().put("shop", json!({"jwt_secret_next": "next"})).await.assert_status(409);
    cluster.admin().update("shop", json!({"jwt_secret": "in place of one that has leaked"})).await;
    cluster.add_tenant("gone", json!({})).await;
    cluster.admin().delete("gone").await;
    cluster.admin().get("gone").await.assert_status(404);
    assert_eq!(identity(&cluster, 1)["format"], 1);

    old.shutdown().await;
    // A child that another test is just starting has a copy of the listener.
    eventually("the old member's port to be free", async || {
        TcpStream::connect(cluster.site.member(3)).await.err().ok_or("it listening")
    })
    .await;
    cluster.start_members(&[3]).await;
    eventually("the new format", async || {
        let formats = [1, 2, 3].map(|seat| identity(&cluster, seat)["format"].take());
        if formats == [2, 2, 2] { Ok(()) } else { Err(formats) }
    })
    .await;
    // The files have it before it is committed. A later write shows that it has been.
    cluster.add_tenant("later", json!({})).await;
    cluster.stop_member(3, Signal::KILL).await;
    cluster.admin().update("shop", limited).await;

    let _old = start_old_member(&cluster, 4, &third).await;
    let adding = cluster.admin().request(Method::PUT, "/api/cluster/members/4");
    let refusal = adding.json(&json!({"address": cluster.site.member(4)})).ask().await;
    assert!(refusal.assert_status(409).body.contains("older release"));
}

#[tokio::test]
async fn a_backup_carries_deleted_ids_and_refuses_any_change_to_its_header() {
    let cluster = Plan::of(1, &[]).start().await;
    cluster.add_tenant("kept", json!({})).await;
    let gone = cluster.add_tenant("gone", json!({})).await;
    cluster.admin().delete("gone").await;
    let backup = cluster.admin().request(Method::GET, "/api/cluster/backup").ask().await.body;
    drop(cluster);

    let cluster = Plan::of(1, &["a"]).variable("BELFRY_DEFAULT_TENANT", "kept").start().await;
    let restore = async |file: String| {
        cluster.admin().request(Method::POST, "/api/cluster/restore").body(file).ask().await
    };
    let (header, tenants) = backup.split_once('\n').unwrap();
    let header: Value = serde_json::from_str(header).unwrap();
    for (field, value) in [
        ("format", json!(1)),
        ("format", json!(0)),
        ("cluster_id", json!(7)),
        ("tenants", json!(2)),
        ("last_epoch", json!(9)),
        ("deleted", json!([])),
        ("key_fingerprint", json!("00")),
    ] {
        let mut changed = header.clone();
        changed[field] = value;
        let answer = restore(format!("{changed}\n{tenants}")).await;
        assert!(answer.assert_status(422).body.contains("damaged"), "{field}: {answer:?}");
    }
    restore(backup).await.assert_status(200);
    let client = belfry_test_support::Tenant::new("gone", &gone.secret, cluster.site.clients("a"));
    client.expect_refusal(404, "Tenant not found").await;
}

#[tokio::test]
async fn one_flipped_bit_costs_no_answered_write_without_a_word() {
    let mut cluster = Plan::of(1, &[]).start().await;
    cluster.add_tenant("last", json!({})).await;
    cluster.stop_member(1, Signal::KILL).await;
    let flip = |name: &str, find: &dyn Fn(&[u8]) -> usize| {
        let path = cluster.data_dir(1).join(name);
        let mut bytes = std::fs::read(&path).unwrap();
        let at = find(&bytes);
        bytes[at] ^= 1;
        std::fs::write(path, bytes).unwrap();
    };
    let last_digit_of_id = |json: &[u8]| {
        let text = str::from_utf8(json).unwrap();
        let start = text.find("raft_id").unwrap();
        start + text[start..].find(',').unwrap() - 1
    };
    flip("member.json", &last_digit_of_id);
    run(&mut cluster.member_command(1)).await.assert_complains_of(&["member.json", "damaged"]);
    flip("member.json", &last_digit_of_id);
    flip("log.redb", &|_| 9);
    run(&mut cluster.member_command(1)).await.assert_complains_of(&["log.redb", "damaged"]);
}
