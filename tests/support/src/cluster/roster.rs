//! A client in `room` that adds up presence as the stock ones do.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Socket, Tenant};

pub struct Roster {
    pub socket: Socket,
    /// The key and the tracked `mood`, by `phx_ref`.
    entries: BTreeMap<String, (String, String)>,
}

impl Roster {
    pub async fn enter(tenant: &Tenant, key: &str) -> Self {
        let config = json!({"presence": {"key": key, "enabled": true}});
        let mut socket = tenant.joined("room", config).await;
        let entries = entries(&socket.presence_state("room").await).collect();
        Self { socket, entries }
    }

    /// Leaves the reply to `sees`, since other clients' diffs may come before it.
    pub async fn track(&mut self, mood: &str) {
        let track = json!({"type": "presence", "event": "track", "payload": {"mood": mood}});
        self.socket.push("room", "presence", track).await;
    }

    /// Each entry as `key:mood`, sorted.
    pub fn present(&self) -> Vec<String> {
        let mut present: Vec<_> =
            self.entries.values().map(|(key, mood)| format!("{key}:{mood}")).collect();
        present.sort();
        present
    }

    /// Reads until exactly these are present. Only diffs and replies may come.
    pub async fn sees(&mut self, expected: &[&str]) {
        while self.present() != expected {
            let frame = self.socket.next().await;
            let payload = frame.payload();
            if *payload == json!({"status": "ok", "response": {}}) {
                continue;
            }
            assert!(payload["joins"].is_object(), "{frame:?} while waiting for {expected:?}");
            for (reference, entry) in entries(&payload["joins"]) {
                assert_eq!(self.entries.insert(reference, entry), None, "a repeat in {frame:?}");
            }
            for (reference, _) in entries(&payload["leaves"]) {
                assert!(self.entries.remove(&reference).is_some(), "a stranger in {frame:?}");
            }
        }
    }
}

fn entries(by_key: &Value) -> impl Iterator<Item = (String, (String, String))> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    by_key.as_object().unwrap().iter().flat_map(move |(key, entry)| {
        let metas = entry["metas"].as_array().unwrap().iter();
        metas.map(move |meta| (text(&meta["phx_ref"]), (key.clone(), text(&meta["mood"]))))
    })
}
