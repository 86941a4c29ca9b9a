//! What a resume brings, and to whom.

use belfry_test_support::changes::{ANN, BOB, Stage, all_of, anon, user};
use belfry_test_support::connect::until_delivered;
use belfry_test_support::{Ask, BYTES, Format, Frame, cases, eventually, note, now};
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Resumer;
use super::post;

const UNKNOWN: &str = "No server keeps this channel";
const DROPPED: &str = "Some of what the channel missed is no longer kept";
const GAP: &str = "The server has missed messages itself";
const ACCESS: &str = "The user, or the user's access, has changed";

cases! {
    mod with_a_database on Stage::with(json!({}), "access_check=200");
    a_lost_reply_and_a_cut_while_catching_up_cost_nothing,
    a_socket_that_is_still_open_gives_the_channel_up,
    an_id_or_a_cursor_that_is_not_its_own_gets_nothing,
    only_resumable_channels_get_cursors_and_no_sender_can_forge_one,
    a_cut_within_a_snapshot_is_a_reset,
    an_expired_token_is_no_gap,
    a_member_who_was_removed_gets_no_later_row,
    a_user_who_was_out_of_a_private_channel_gets_nothing_from_that_time,
    a_revoked_user_starts_afresh,
}

/// Returns once the node has delivered all that was committed or published before.
async fn settle(stage: &Stage, table: &str) {
    let mut witness = stage.watch(anon(), table).await;
    witness.events().await;
}

#[tokio::test]
async fn every_source_comes_once_and_in_order() {
    let stage = &Stage::with(json!({}), "access_check=200").await;
    let tenant = &stage.project.tenant;
    // A public channel's join does not wait for the database's stream.
    stage.allow_all().await;
    until_delivered(tenant, stage).await;
    stage.table("todos", "id int primary key, owner uuid").await;
    stage.protect("todos", "owner = auth.uid()").await;
    let config = json!({"postgres_changes": [all_of("todos")]});
    let mut ann = Resumer::start(tenant, "all", user(ANN), config).await;
    let mut bob =
        Resumer::start(tenant, "all", user(BOB), json!({"broadcast": {"self": true}})).await;
    post(tenant, "all", 1, "").await;
    ann.expect(json!([1])).await;
    ann.socket().push("all", "broadcast", json!({"type": "broadcast", "payload": {"n": 2}})).await;
    bob.expect(json!([1, 2])).await;
    ann.cut();

    bob.socket().push("all", "broadcast", json!({"type": "broadcast", "payload": {"n": 3}})).await;
    bob.expect(json!([3])).await;
    stage.run("insert into todos values (1, ann()), (2, bob()); update todos set id = id; delete from todos").await;
    settle(stage, "todos").await;
    post(tenant, "all", 4, "").await;
    stage.run(r#"select realtime.send('{"n": 5}', 'count', 'all', false)"#).await;
    bob.expect(json!([4, 5])).await;

    assert_eq!(ann.rejoin(tenant).await, "resumed");
    post(tenant, "all", 6, "").await;
    ann.expect(json!([3, ["INSERT", 1], ["UPDATE", 1], ["DELETE", 1], 4, 5, 6])).await;
    stage.run("insert into todos values (3, ann())").await;
    ann.expect(json!([["INSERT", 3]])).await;
    ann.expect_quiet().await;
}

async fn a_lost_reply_and_a_cut_while_catching_up_cost_nothing(stage: &Stage) {
    let tenant = &stage.project.tenant;
    let mut ann = Resumer::start(tenant, "flaky", anon(), json!({})).await;
    ann.cut();
    for number in 1..=3 {
        post(tenant, "flaky", number, "").await;
    }
    assert_eq!(ann.copy().rejoin(tenant).await, "resumed");
    assert_eq!(ann.rejoin(tenant).await, "resumed");
    ann.expect(json!([1])).await;
    assert_eq!(ann.rejoin(tenant).await, "resumed");
    ann.expect(json!([2, 3])).await;
    assert_eq!(ann.join_again().await, "resumed");
    ann.expect_quiet().await;

    ann.socket().leave("flaky").await;
    assert_eq!(ann.join_again().await, UNKNOWN);
}

async fn a_socket_that_is_still_open_gives_the_channel_up(stage: &Stage) {
    let tenant = &stage.project.tenant;
    let mut old = Resumer::start(tenant, "tunnel", anon(), json!({})).await;
    let mut new = old.copy();
    post(tenant, "tunnel", 1, "").await;
    assert_eq!(new.rejoin(tenant).await, "resumed");
    post(tenant, "tunnel", 2, "").await;
    new.expect(json!([1, 2])).await;
    old.expect(json!([1])).await;
    assert_eq!(
        old.socket().interrupted("tunnel").await,
        "The channel was resumed on another socket"
    );
}

async fn an_id_or_a_cursor_that_is_not_its_own_gets_nothing(stage: &Stage) {
    let tenant = &stage.project.tenant;
    stage.table("others", "id int primary key").await;
    let mut earlier = Resumer::start(tenant, "mine", user(ANN), json!({})).await;
    post(tenant, "mine", 1, "").await;
    earlier.expect(json!([1])).await;
    post(tenant, "mine", 2, "").await;
    let mut ann = Resumer::start(tenant, "mine", user(ANN), json!({})).await;
    ann.cut();
    post(tenant, "mine", 3, "").await;

    let before_its_join = earlier.place["cursor"].clone();
    type Edit<'a> = &'a dyn Fn(&mut Resumer);
    let forgeries: [(Edit, &str); 7] = [
        (&|it| it.claims = user(BOB), ACCESS),
        (&|it| it.name = "other".into(), UNKNOWN),
        (&|it| it.place["id"] = "1".repeat(32).into(), UNKNOWN),
        (&|it| it.place["id"] = json!(["' or 1"]), UNKNOWN),
        (&|it| it.place["cursor"] = "0".into(), DROPPED),
        (&|it| it.place["cursor"] = before_its_join.clone(), DROPPED),
        (
            &|it| it.config["postgres_changes"] = json!([all_of("others")]),
            "The join has other postgres_changes entries than before",
        ),
    ];
    for (forge, reason) in forgeries {
        let mut forger = ann.copy();
        forge(&mut forger);
        assert_eq!(forger.rejoin(tenant).await, reason);
        assert_ne!(forger.place["id"], ann.place["id"]);
        forger.expect_quiet().await;
    }
    let neighbour = stage.project.dev.add_tenant("neighbour", json!({})).await;
    assert_eq!(ann.copy().rejoin(&neighbour).await, UNKNOWN);

    assert_eq!(ann.rejoin(tenant).await, "resumed");
    ann.expect(json!([3])).await;
}

async fn only_resumable_channels_get_cursors_and_no_sender_can_forge_one(stage: &Stage) {
    let tenant = &stage.project.tenant;
    let mut plain = tenant.joined("mixed", json!({"broadcast": {"self": true}})).await;
    let mut ann = Resumer::start(tenant, "mixed", anon(), json!({})).await;
    for meta in [json!({"cursor": "1", "own": 1}), json!("text"), json!({}), Value::Null] {
        let mut payload = note("meta");
        payload["meta"] = meta.clone();
        plain.push("mixed", "broadcast", payload.clone()).await;
        assert_eq!(*plain.next().await.payload(), payload);
        let found = ann.next_payload().await;
        assert_eq!((&found["meta"]["own"], &found["payload"]), (&meta["own"], &payload["payload"]));
        assert_eq!(found["meta"]["cursor"].as_str().unwrap().len(), 16);
    }

    let mut socket = tenant.connect_as(Format::V2).await;
    plain.push_binary("mixed", BYTES, &[1, 2]).await;
    let config = json!({"config": {"broadcast": {"resume": ann.place}}});
    let resume = socket.ask_to_join("mixed", config).await.unwrap()["resume"].take();
    assert_eq!(resume["outcome"], "resumed");
    let Frame::Binary(frame) = socket.next().await else { panic!("bytes came as text") };
    let meta = &frame[5 + "realtime:mixedblob".len()..frame.len() - 2];
    assert!(serde_json::from_slice::<Value>(meta).unwrap()["cursor"].is_string());
    assert!(frame.ends_with(&[1, 2]));
}

fn live(table: &str) -> Value {
    let mut binding = all_of(table);
    (binding["snapshot"], binding["leave"]) = (json!(true), json!(true));
    json!({"postgres_changes": [binding]})
}

/// It has a server of its own, since it counts that server's snapshots.
#[tokio::test]
async fn a_live_query_goes_on_without_a_snapshot() {
    let stage = Stage::with(json!({}), "access_check=200").await;
    let tenant = &stage.project.tenant;
    stage.chat("kept", true).await;
    stage.run("insert into kept_messages values (1, 1, 'a')").await;
    let mut ann = Resumer::start(tenant, "list", user(ANN), live("kept_messages")).await;
    ann.expect(json!([["INSERT", 1]])).await;
    assert_eq!(ann.next_payload().await["key"], json!(["id"]));
    let snapshots = async || stage.project.dev.metrics().await.value("belfry_snapshots_total", &[]);
    let before = snapshots().await;
    ann.cut();

    stage.run("insert into kept_messages values (2, 1, 'b'); update kept_messages set room = 2 where id = 1").await;
    ann.claims["jti"] = "a new token".into();
    assert_eq!(ann.rejoin(tenant).await, "resumed");
    ann.expect(json!([["INSERT", 2], ["DELETE", 1]])).await;
    assert_eq!((snapshots().await, before.is_some()), (before, true));

    // Its list is still followed.
    stage.run("update kept_members set room = 2 where member = ann()").await;
    ann.expect(json!(["The rows that this user may select have changed, and need a new snapshot"]))
        .await;
    assert_eq!(ann.rejoin(tenant).await, UNKNOWN);
    ann.expect(json!([["INSERT", 1], "Snapshot complete"])).await;
}

async fn a_cut_within_a_snapshot_is_a_reset(stage: &Stage) {
    let tenant = &stage.project.tenant;
    stage.table("halves", "id int primary key").await;
    stage.run("insert into halves values (1), (2)").await;
    let mut ann = Resumer::start(tenant, "half", anon(), live("halves")).await;
    ann.expect(json!([["INSERT", 1]])).await;
    assert_eq!(ann.rejoin(tenant).await, DROPPED);
    ann.expect(json!([["INSERT", 1], ["INSERT", 2], "Snapshot complete"])).await;

    ann.cut();
    stage.run("truncate halves").await;
    settle(stage, "halves").await;
    assert!([GAP, UNKNOWN].contains(&&*ann.rejoin(tenant).await));
    ann.expect(json!(["Snapshot complete"])).await;
}

async fn an_expired_token_is_no_gap(stage: &Stage) {
    let (tenant, mut claims) = (&stage.project.tenant, user(ANN));
    claims["exp"] = (now() + 3).into();
    let mut ann = Resumer::start(tenant, "expiry", claims, json!({})).await;
    assert!(ann.socket().interrupted("expiry").await.contains("expired"));
    post(tenant, "expiry", 1, "").await;
    assert!(ann.join_again().await.contains("expired"));

    ann.claims = user(ANN);
    assert_eq!(ann.rejoin(tenant).await, "resumed");
    ann.expect(json!([1])).await;
}

async fn a_member_who_was_removed_gets_no_later_row(stage: &Stage) {
    let tenant = &stage.project.tenant;
    stage.chat("left", true).await;
    let config = json!({"postgres_changes": [all_of("left_messages")]});
    let mut ann = Resumer::start(tenant, "left", user(ANN), config).await;
    ann.cut();
    for step in [
        "insert into left_messages values (1, 1, 'a')",
        "delete from left_members; insert into left_messages values (2, 1, 'b')",
        "insert into left_members (room, member) values (1, ann()); insert into left_messages values (3, 1, 'c')",
    ] {
        stage.run(step).await;
        settle(stage, "left_messages").await;
    }
    assert_eq!(ann.rejoin(tenant).await, "resumed");
    ann.expect(json!([["INSERT", 1], ["INSERT", 3]])).await;
}

async fn a_user_who_was_out_of_a_private_channel_gets_nothing_from_that_time(stage: &Stage) {
    let tenant = &stage.project.tenant;
    stage
        .run(
            "create table seats as select ann() as member union select bob();
             grant select on seats to authenticated;
             create policy readers on realtime.messages for select using (auth.uid() in (table seats))",
        )
        .await;
    let config = json!({"private": true});
    let mut ann = Resumer::start(tenant, "secret", user(ANN), config.clone()).await;
    let mut bob = Resumer::start(tenant, "secret", user(BOB), config.clone()).await;
    ann.cut();
    bob.cut();
    let mut witness = Resumer::start(tenant, "secret", user(ANN), config).await;

    stage.run("delete from seats where member = ann()").await;
    witness.socket().ended("secret").await;
    stage.run(r#"select realtime.send('{"n": 1}', 'count', 'secret')"#).await;
    assert!(ann.rejoin(tenant).await.starts_with("Unauthorized"));
    assert_eq!(bob.rejoin(tenant).await, "resumed");
    bob.expect(json!([1])).await;

    stage.run("insert into seats values (ann())").await;
    assert_eq!(ann.rejoin(tenant).await, ACCESS);
    ann.expect_quiet().await;
}

async fn a_revoked_user_starts_afresh(stage: &Stage) {
    let (tenant, mut claims) = (&stage.project.tenant, user("eve"));
    claims["iat"] = (now() - 10).into();
    let mut eve = Resumer::start(tenant, "revoked", claims, json!({})).await;
    let revoking = stage.project.dev.admin.request(Method::POST, "/api/tenants/shop/revoke");
    revoking.json(&json!({"sub": "eve"})).ask().await.assert_status(204);
    post(tenant, "revoked", 1, "").await;

    let later = now() + 1;
    eventually("the next second", async || (now() > later).then_some(()).ok_or(())).await;
    eve.claims["iat"] = now().into();
    assert_eq!(eve.rejoin(tenant).await, ACCESS);
    eve.expect_quiet().await;
}
