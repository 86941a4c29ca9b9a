//! Traffic that checks itself, to keep up while something is done to the cluster.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::time::{MissedTickBehavior, interval};

use super::Everywhere;
use crate::{Frame, Socket};

/// Leaves the machine time for whatever is being done meanwhile.
const PACE: Duration = Duration::from_millis(20);

pub fn with_acks() -> Value {
    json!({"broadcast": {"ack": true}})
}

/// A client on each of `nodes` broadcasts before, during and after `action`. Each must hear all
/// that the others had acknowledged, in order and once, and no gap notice. Only a restarting node
/// may close its client's socket: returns the nodes that did.
pub async fn chatter_during(
    tenant: &Everywhere,
    nodes: &[&'static str],
    action: impl Future<Output = ()>,
) -> Vec<&'static str> {
    let room = format!("chatter-{}", rand::random::<u32>());
    let mut talkers = Vec::new();
    for &node in nodes {
        let socket = Some(tenant.at(node).joined(&room, with_acks()).await);
        talkers.push(Talker { node, room: &room, socket, acked: 0, heard: HashMap::new() });
    }
    join_all(talkers.iter_mut().map(Talker::talk)).await;

    let is_over = Cell::new(false);
    let acting = async {
        action.await;
        is_over.set(true);
    };
    tokio::join!(acting, join_all(talkers.iter_mut().map(|talker| talker.talk_until(&is_over))));

    let said: Vec<_> = talkers.iter().map(|talker| (talker.node, talker.acked)).collect();
    join_all(talkers.iter_mut().map(|talker| talker.catch_up(&said))).await;
    talkers.iter().filter(|talker| talker.socket.is_none()).map(|talker| talker.node).collect()
}

struct Talker<'a> {
    node: &'static str,
    room: &'a str,
    /// Until the node closes it.
    socket: Option<Socket>,
    acked: usize,
    /// How many broadcasts have come from each other node.
    heard: HashMap<String, usize>,
}

impl Talker<'_> {
    async fn talk_until(&mut self, is_over: &Cell<bool>) {
        let mut pace = interval(PACE);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !is_over.get() {
            self.talk().await;
            pace.tick().await;
        }
        self.talk().await;
    }

    async fn talk(&mut self) {
        let Some(socket) = &mut self.socket else { return };
        let number = self.acked;
        socket.say(self.room, &format!("{} {number}", self.node)).await;
        while self.socket.is_some() && self.acked == number {
            self.listen().await;
        }
    }

    async fn catch_up(&mut self, said: &[(&str, usize)]) {
        for &(node, count) in said {
            let is_behind = |it: &Self| it.heard.get(node).copied().unwrap_or(0) < count;
            while node != self.node && self.socket.is_some() && is_behind(self) {
                self.listen().await;
            }
        }
    }

    async fn listen(&mut self) {
        let frame = self.socket.as_mut().unwrap().next().await;
        if let Some(text) = frame.payload()["payload"]["text"].as_str() {
            let (node, number) = text.split_once(' ').unwrap();
            let heard = self.heard.entry(node.into()).or_default();
            assert_eq!(number, heard.to_string(), "from {node} to {}", self.node);
            *heard += 1;
        } else if *frame.payload() == json!({"status": "ok", "response": {}}) {
            self.acked += 1;
        } else {
            assert_eq!(frame, Frame::Close(1012, "Server is restarting".into()), "{}", self.node);
            self.socket = None;
        }
    }
}
