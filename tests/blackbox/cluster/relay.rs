//! The console's socket, through a member that does not lead.

use belfry_test_support::cluster::Plan;
use belfry_test_support::{Ask, Tenant};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

#[tokio::test]
async fn a_follower_carries_a_socket_with_a_token_that_another_leader_minted() {
    let mut cluster = Plan::of(3, &["a", "b"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mint = cluster.admin().request(Method::POST, "/api/tenants/shop/token");
    let minted = mint.json(&json!({"claims": {"role": "anon"}})).ask().await.json();
    let token = minted["data"]["token"].as_str().unwrap();

    let first = cluster.leader().await;
    cluster.stop_member(first, Signal::KILL).await;
    cluster.start_members(&[first]).await;
    let addresses = ["a", "b"].map(|node| cluster.site.clients(node).to_string());
    cluster.until_column("nodes", "client_address", json!(addresses)).await;

    let member = Tenant { address: cluster.site.admin(cluster.follower().await), ..shop.at("b") };
    let target = format!("/api/nodes/b/tenants/shop/websocket?vsn=2.0.0&apikey={token}");
    let bearer = format!("Bearer {}", cluster.admin().token);
    let mut operator = member.handshake(&target, &[("authorization", &bearer)]).await.unwrap();
    operator.join("room", json!({})).await;
    cluster.until_column("nodes", "connections", json!([0, 1])).await;
    shop.at("a").joined("room", json!({})).await.say("room", "hello").await;
    operator.hear("room", "hello").await;
}
