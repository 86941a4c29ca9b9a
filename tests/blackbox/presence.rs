//! Presence: states, diffs, and the rules that let clients add them up.

use std::collections::BTreeMap;

use belfry_test_support::{Dev, Format, Socket, Tenant};
use serde_json::{Value, json};

/// Joins `room` under `key`, and returns the state too.
async fn enter(tenant: &Tenant, key: &str) -> (Socket, Value) {
    let mut socket =
        tenant.joined("room", json!({"presence": {"key": key, "enabled": true}})).await;
    let state = socket.presence_state("room").await;
    (socket, state)
}

/// Tracks, and returns the meta that the sender is told of.
async fn track(socket: &mut Socket, key: &str, payload: Value) -> Value {
    socket.track("room", payload).await;
    socket.presence_diff("room").await["joins"][key]["metas"][0].clone()
}

fn joined(key: &str, meta: &Value) -> Value {
    json!({"joins": {key: {"metas": [meta]}}, "leaves": {}})
}

fn left(key: &str, meta: &Value) -> Value {
    json!({"joins": {}, "leaves": {key: {"metas": [meta]}}})
}

#[tokio::test]
async fn an_entry_is_tracked_replaced_and_untracked() {
    let dev = Dev::start().await;
    let mut bob = dev.tenant.connect_as(Format::V1).await;
    bob.join("room", json!({"presence": {"enabled": true}})).await;
    assert_eq!(bob.presence_state("room").await, json!({}));
    let (mut ann, _) = enter(&dev.tenant, "ann").await;

    let first = track(&mut ann, "ann", json!({"mood": "ok", "seat": 1})).await;
    assert_eq!(first, json!({"phx_ref": first["phx_ref"].as_str(), "mood": "ok", "seat": 1}));
    assert_eq!(bob.presence_diff("room").await, joined("ann", &first));

    // An equal payload makes no diff, so the next one is the replacement's.
    ann.track("room", json!({"mood": "ok", "seat": 1})).await;
    let second = track(&mut ann, "ann", json!({"mood": "busy"})).await;
    assert_ne!(second["phx_ref"], first["phx_ref"]);
    assert_eq!(
        second,
        json!({"phx_ref": second["phx_ref"], "phx_ref_prev": first["phx_ref"], "mood": "busy"})
    );
    assert_eq!(
        bob.presence_diff("room").await,
        json!({"joins": {"ann": {"metas": [second]}}, "leaves": {"ann": {"metas": [first]}}})
    );
    assert_eq!(enter(&dev.tenant, "cat").await.1, json!({"ann": {"metas": [second]}}));

    ann.call_ok("room", "presence", json!({"type": "presence", "event": "untrack"})).await;
    assert_eq!(ann.presence_diff("room").await, left("ann", &second));
    assert_eq!(bob.presence_diff("room").await, left("ann", &second));
}

#[tokio::test]
async fn channels_that_share_a_key_add_a_meta_each_oldest_first() {
    let dev = Dev::start().await;
    let (mut laptop, _) = enter(&dev.tenant, "ann").await;
    let older = track(&mut laptop, "ann", json!({"on": "laptop"})).await;
    let (mut phone, _) = enter(&dev.tenant, "ann").await;
    let newer = track(&mut phone, "ann", json!({"on": "phone"})).await;

    let (mut bob, state) = enter(&dev.tenant, "bob").await;
    assert_eq!(state, json!({"ann": {"metas": [older, newer]}}));
    drop(laptop);
    assert_eq!(bob.presence_diff("room").await, left("ann", &older));
}

#[tokio::test]
async fn any_end_of_a_channel_is_a_leave() {
    let dev = Dev::start().await;
    let (mut bob, _) = enter(&dev.tenant, "bob").await;
    let token = |token: &str| json!({"access_token": token});
    let expired = dev.tenant.token(json!({"exp": 1}));
    for (event, payload) in [
        ("phx_leave", json!({})),
        ("phx_join", json!({"config": {}})),
        ("phx_join", json!({"config": "refused"})),
        ("access_token", token("junk")),
        ("access_token", token(&expired)),
    ] {
        let (mut ann, state) = enter(&dev.tenant, "ann").await;
        assert_eq!(state, json!({}));
        let meta = track(&mut ann, "ann", json!({"until": event})).await;
        assert_eq!(bob.presence_diff("room").await, joined("ann", &meta));
        ann.push("room", event, payload).await;
        assert_eq!(bob.presence_diff("room").await, left("ann", &meta));
    }
}

#[tokio::test]
async fn odd_presence_messages_get_their_replies_and_change_nothing() {
    let dev = Dev::start().await;
    let (mut ann, _) = enter(&dev.tenant, "ann").await;
    let no_map = json!({"reason": "Presence track payload must be a map"});
    for (payload, status, response) in [
        (json!({"event": "track", "payload": null}), "error", &no_map),
        (json!({"event": "track", "payload": [1]}), "error", &no_map),
        (json!({"event": "dance"}), "error", &json!({})),
        (json!({"payload": {"a": 1}}), "ok", &json!({})),
        (json!({"event": "untrack"}), "ok", &json!({})),
    ] {
        let reply = ann.call("room", "presence", payload).await;
        assert_eq!(reply, json!({"status": status, "response": response}));
    }

    ann.call_ok("room", "presence", json!({"event": "TRACK"})).await;
    let diff = ann.presence_diff("room").await;
    let phx_ref = diff["joins"]["ann"]["metas"][0]["phx_ref"].as_str().unwrap();
    assert_eq!(diff, joined("ann", &json!({"phx_ref": phx_ref})));
}

#[tokio::test]
async fn a_user_cannot_choose_refs() {
    let dev = Dev::start().await;
    let (mut ann, _) = enter(&dev.tenant, "ann").await;
    let meta =
        track(&mut ann, "ann", json!({"phx_ref": "mine", "phx_ref_prev": "x", "a": 1})).await;
    assert_ne!(meta["phx_ref"], "mine");
    assert_eq!(meta, json!({"phx_ref": meta["phx_ref"].as_str(), "a": 1}));
}

#[tokio::test]
async fn a_channel_that_turned_presence_off_gets_diffs_only_once_it_tracks() {
    let dev = Dev::start().await;
    let mut silent = dev.tenant.joined("room", json!({})).await;
    let mut off =
        dev.tenant.joined("room", json!({"presence": {"key": "off", "enabled": false}})).await;
    let (mut ann, _) = enter(&dev.tenant, "ann").await;

    let meta = track(&mut ann, "ann", json!({})).await;
    assert_eq!(silent.presence_diff("room").await, joined("ann", &meta));
    off.expect_quiet().await;

    let meta = track(&mut off, "off", json!({})).await;
    assert_eq!(ann.presence_diff("room").await, joined("off", &meta));
}

#[tokio::test]
async fn a_tenant_can_force_presence_on() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({"presence_enabled": true})).await;
    let mut ann = shop.joined("room", json!({"presence": {"enabled": false}})).await;
    assert_eq!(ann.presence_state("room").await, json!({}));
}

/// What a client knows: each meta by its ref, with its key.
#[derive(Debug, Default, PartialEq)]
struct View(BTreeMap<String, (String, Value)>);

impl View {
    fn of(entries: &Value) -> Self {
        let mut view = Self::default();
        for (key, entry) in entries.as_object().unwrap() {
            for meta in entry["metas"].as_array().unwrap() {
                view.0.insert(meta["phx_ref"].to_string(), (key.clone(), meta.clone()));
            }
        }
        view
    }

    fn apply(&mut self, diff: &Value) {
        let (joins, leaves) = (Self::of(&diff["joins"]).0, Self::of(&diff["leaves"]).0);
        assert!(joins.keys().all(|it| !self.0.contains_key(it)), "a join twice in {diff}");
        for (phx_ref, entry) in leaves {
            assert_eq!(self.0.remove(&phx_ref), Some(entry), "an unknown leave in {diff}");
        }
        self.0.extend(joins);
    }
}

#[tokio::test]
async fn coalesced_diffs_add_up_for_watchers_who_join_during_the_churn() {
    let dev = Dev::start().await;
    let (mut crowd, mut watchers) = (Vec::new(), Vec::new());
    for number in 0..20 {
        let config = json!({"presence": {"key": format!("user {}", number % 7)}});
        crowd.push(dev.tenant.joined("room", config).await);
    }
    for round in 0..10 {
        for (number, member) in crowd.iter_mut().enumerate() {
            let event = if (number + round) % 3 == 0 { "untrack" } else { "track" };
            member
                .push("room", "presence", json!({"event": event, "payload": {"round": round}}))
                .await;
        }
        watchers.push(enter(&dev.tenant, "watcher").await);
    }
    for member in &mut crowd {
        member.drain().await;
    }
    // Its entry comes after all the churn, so a watcher who has it must have the rest.
    let (mut last, _) = enter(&dev.tenant, "last").await;
    last.push("room", "presence", json!({"event": "track"})).await;
    last.drain().await;

    let mut views = Vec::new();
    for (mut watcher, state) in watchers {
        let mut view = View::of(&state);
        while !view.0.values().any(|(key, _)| key == "last") {
            view.apply(&watcher.presence_diff("room").await);
        }
        views.push(view);
    }
    let truth = View::of(&enter(&dev.tenant, "judge").await.1);
    assert_eq!(truth.0.values().filter(|(_, meta)| meta["round"] == 9).count(), 13);
    assert_eq!(truth.0.len(), 14);
    for view in views {
        assert_eq!(view, truth);
    }
}
