//! Who may call the gRPC services.

use std::net::SocketAddr;

use belfry_proto::control_client::ControlClient;
use belfry_proto::members_client::MembersClient;
use belfry_proto::peer_client::PeerClient;
use belfry_proto::raft_client::RaftClient;
use belfry_proto::{ProbeRequest, RaftRequest, SeatRequest, WorkerClaim, WorkerEpoch};
use belfry_shared::grpc::{Tls, Trust};
use belfry_test_support::cluster::{
    ADMIN_SECRET, CLUSTER_SECRET, Cluster, OTHER_SECRET, Plan, chatter_during, trust,
};
use belfry_test_support::{Ask, eventually, get, sign};
use futures_util::stream::empty;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::json;
use tempfile::TempDir;
use tonic::body::Body;
use tonic::client::GrpcService;
use tonic::codegen::{Body as HttpBody, Bytes, StdError};
use tonic::transport::Endpoint;
use tonic::{Code, Status};

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

/// Calls every method of member 1 and of node `a`, with requests that ask for nothing.
async fn call_all<T>(cluster: &Cluster, connect: impl Fn(SocketAddr) -> T) -> [Code; 11]
where
    T: GrpcService<Body, ResponseBody: HttpBody<Data = Bytes> + Send + 'static>,
    <T::ResponseBody as HttpBody>::Error: Into<StdError> + Send,
{
    let member = || connect(cluster.site.member(1));
    [
        code(ControlClient::new(member()).session(empty()).await),
        code(ControlClient::new(member()).claim_worker(WorkerClaim::default()).await),
        code(ControlClient::new(member()).mark_worker_ready(WorkerEpoch::default()).await),
        code(ControlClient::new(member()).release_worker(WorkerEpoch::default()).await),
        code(RaftClient::new(member()).append_entries(RaftRequest::default()).await),
        code(RaftClient::new(member()).vote(RaftRequest::default()).await),
        code(RaftClient::new(member()).install_snapshot(RaftRequest::default()).await),
        code(MembersClient::new(member()).probe(ProbeRequest {}).await),
        code(MembersClient::new(member()).take_seat(SeatRequest::default()).await),
        code(MembersClient::new(member()).forward(empty()).await),
        code(PeerClient::new(connect(cluster.site.peers("a"))).lane(empty()).await),
    ]
}

async fn call_all_with(cluster: &Cluster, trust: Trust) -> [Code; 11] {
    call_all(cluster, |address| trust.connect(&address.to_string()).unwrap()).await
}

#[tokio::test]
async fn every_service_refuses_a_caller_without_the_cluster_secret() {
    let cluster = Plan::of(1, &["a"]).start().await;
    let bare = |address| Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    for codes in
        [call_all(&cluster, bare).await, call_all_with(&cluster, trust(OTHER_SECRET)).await]
    {
        assert!(!codes.iter().any(is_answer), "{codes:?}");
    }

    let admitted = call_all_with(&cluster, trust(CLUSTER_SECRET)).await;
    let is_refusal = |code: &Code| matches!(code, Code::Unauthenticated | Code::Unimplemented);
    assert!(!admitted.iter().any(is_refusal), "{admitted:?}");
}

/// Only a service gives these, so the connection was let in.
fn is_answer(code: &Code) -> bool {
    matches!(code, Code::Ok | Code::Unauthenticated)
}

#[tokio::test]
async fn cleartext_is_served_only_where_it_is_allowed_and_still_needs_the_secret() {
    let cluster = Plan::of(1, &["a"]).variable("BELFRY_ALLOW_CLEARTEXT", "true").start().await;
    let bare = |address| Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    assert_eq!(call_all(&cluster, bare).await, [Code::Unauthenticated; 11]);
    assert!(call_all_with(&cluster, trust(CLUSTER_SECRET)).await.contains(&Code::Ok));
}

/// All that a caller sends to a listener which answers as cleartext HTTP/2 does.
async fn overheard(caller: Trust) -> String {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let channel = caller.connect(&listener.local_addr().unwrap().to_string()).unwrap();
    let mut heard = Vec::new();
    let listening = async {
        loop {
            let (mut stream, _) = listener.accept().await.unwrap();
            stream.write_all(b"\0\0\0\x04\0\0\0\0\0").await.unwrap();
            stream.read_buf(&mut heard).await.unwrap();
        }
    };
    let mut client = MembersClient::new(channel);
    tokio::select! {
        _ = client.probe(ProbeRequest {}) => {}
        _ = listening => {}
    }
    String::from_utf8_lossy(&heard).into()
}

#[tokio::test]
async fn a_caller_falls_back_to_cleartext_only_where_that_is_allowed() {
    assert!(!overheard(trust(CLUSTER_SECRET)).await.contains("PRI * HTTP/2.0"));
    assert!(overheard(trust(CLUSTER_SECRET).allowing_cleartext()).await.contains("PRI * HTTP/2.0"));
}

#[tokio::test]
async fn a_nodes_metrics_take_no_token_without_a_role_once_a_tenant_has_their_secret() {
    let cluster = Plan::of(1, &["a"]).start().await;
    // The cluster's own token has no role.
    let (url, bare) =
        (format!("http://{}/metrics", cluster.site.clients("a")), cluster.admin().token);
    get(&url).bearer_auth(&bare).ask().await.assert_status(200);
    cluster.admin().put("twin", json!({"jwt_secret": ADMIN_SECRET})).await.assert_status(201);
    eventually("a refusal", async || {
        let status = get(&url).bearer_auth(&bare).ask().await.status;
        if status == 403 { Ok(()) } else { Err(status) }
    })
    .await;
    let operator = sign(&json!({"role": "supabase_admin"}), ADMIN_SECRET);
    get(&url).bearer_auth(operator).ask().await.assert_status(200);
}

const SERVER_NAME: &str = "cluster.belfry.test";

/// A new authority's certificate, and a certificate that it signed with its key, all in PEM.
fn issue() -> [String; 3] {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    let (key, params) = (KeyPair::generate(), CertificateParams::new([SERVER_NAME.into()]));
    let key = key.unwrap();
    let certificate = params.unwrap().signed_by(&key, &authority).unwrap();
    [authority.pem(), certificate.pem(), key.serialize_pem()]
}

fn with_tls(secret: &str, [ca, certificate, key]: [String; 3]) -> Trust {
    let tls = Tls { ca, certificate, key: key.into(), server_name: Some(SERVER_NAME.into()) };
    trust(secret).with_tls(tls).unwrap()
}

#[tokio::test]
async fn over_mutual_tls_a_caller_needs_both_a_certificate_and_the_secret() {
    let (dir, pems) = (TempDir::new().unwrap(), issue());
    let mut plan = Plan::of(3, &["a", "c"]).variable("BELFRY_TLS_SERVER_NAME", SERVER_NAME);
    for (name, pem) in ["BELFRY_TLS_CA", "BELFRY_TLS_CERT", "BELFRY_TLS_KEY"].iter().zip(&pems) {
        let file = dir.path().join(name);
        std::fs::write(&file, pem).unwrap();
        plan = plan.variable(name, file.display());
    }
    let cluster = plan.start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    cluster.admin_at(cluster.follower().await).update("shop", json!({"name": "Shop"})).await;
    assert!(chatter_during(&shop, &["a", "c"], async {}).await.is_empty());

    // A service's own answer shows that the connection was let in.
    let codes = call_all_with(&cluster, with_tls(OTHER_SECRET, pems.clone())).await;
    assert_eq!(codes, [Code::Unauthenticated; 11]);
    assert!(
        call_all_with(&cluster, with_tls(CLUSTER_SECRET, pems.clone())).await.contains(&Code::Ok)
    );

    let [_, certificate, key] = issue();
    let foreign = [pems[0].clone(), certificate, key];
    for secret in [CLUSTER_SECRET, OTHER_SECRET] {
        for caller in [trust(secret), with_tls(secret, foreign.clone())] {
            let codes = call_all_with(&cluster, caller).await;
            assert!(!codes.iter().any(is_answer), "{codes:?}");
        }
    }
}
