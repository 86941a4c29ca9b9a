//! What nodes' heartbeats have told this leader: who is alive, and how loaded.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::state::NodeId;

/// A quarter of an hour, at one every `rate_tick`.
const MAX_SAMPLES: usize = 180;

pub(crate) struct NodeHealth {
    /// No silence counts from before this.
    grace_from: Instant,
    /// By name.
    nodes: HashMap<String, LastHeartbeat>,
    /// By name, where the node has said.
    client_addresses: HashMap<String, String>,
    /// By name, oldest first. It runs on across a node's restarts.
    history: HashMap<String, VecDeque<Sample>>,
}

#[derive(Clone, Copy)]
pub(crate) struct LastHeartbeat {
    incarnation: u64,
    /// The one that is open, if any.
    session: Option<u64>,
    heard_at: Instant,
    pub(crate) load: f64,
    pub(crate) uptime: Duration,
    /// Sockets that have joined a channel, while a session is open.
    pub(crate) connections: u64,
    /// The open session has brought a heartbeat. Until then, the zeros above mean nothing.
    has_reported: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub(crate) at: Instant,
    pub(crate) load: f64,
    pub(crate) connections: u64,
}

impl LastHeartbeat {
    fn is_current(&self, now: Instant, max_age: Duration) -> bool {
        self.has_reported && now - self.heard_at < max_age
    }
}

impl NodeHealth {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            grace_from: now,
            nodes: HashMap::new(),
            client_addresses: HashMap::new(),
            history: HashMap::new(),
        }
    }

    pub(super) fn grant_grace(&mut self, now: Instant) {
        self.grace_from = now;
    }

    pub(crate) fn last_heartbeat(&self, node: &NodeId) -> Option<LastHeartbeat> {
        self.nodes
            .get(&node.name)
            .filter(|heartbeat| heartbeat.incarnation == node.incarnation)
            .copied()
    }

    /// The last heartbeat, unless it is older than `max_age` or its session has ended.
    pub(crate) fn report(
        &self,
        node: &NodeId,
        now: Instant,
        max_age: Duration,
    ) -> Option<LastHeartbeat> {
        self.last_heartbeat(node).filter(|heartbeat| heartbeat.is_current(now, max_age))
    }

    pub(super) fn silence(&self, node: &NodeId, now: Instant) -> Duration {
        now - self
            .last_heartbeat(node)
            .map_or(self.grace_from, |heartbeat| heartbeat.heard_at.max(self.grace_from))
    }

    /// Forgets the nodes that have been silent for `limit`, unless they are still listed.
    pub(super) fn forget(
        &mut self,
        now: Instant,
        limit: Duration,
        is_listed: impl Fn(&str) -> bool,
    ) {
        self.nodes.retain(|name, heartbeat| now - heartbeat.heard_at < limit || is_listed(name));
        self.client_addresses.retain(|name, _| self.nodes.contains_key(name));
        self.history.retain(|name, _| self.nodes.contains_key(name));
    }

    pub(crate) fn set_client_address(&mut self, node: &NodeId, address: String) {
        self.client_addresses.insert(node.name.clone(), address);
    }

    pub(crate) fn client_address(&self, node: &NodeId) -> Option<&str> {
        self.client_addresses.get(&node.name).map(String::as_str).filter(|said| !said.is_empty())
    }

    /// Of the nodes that report, so that an outage shows as a gap.
    pub(super) fn take_samples(&mut self, at: Instant, max_age: Duration) {
        for (name, heartbeat) in self.nodes.iter().filter(|(_, it)| it.is_current(at, max_age)) {
            let sample = Sample { at, load: heartbeat.load, connections: heartbeat.connections };
            let history = self.history.entry(name.clone()).or_default();
            if history.len() == MAX_SAMPLES {
                history.pop_front();
            }
            history.push_back(sample);
        }
    }

    pub(crate) fn history(&self, node: &NodeId) -> impl Iterator<Item = &Sample> {
        self.history.get(&node.name).into_iter().flatten()
    }

    /// False if another process has a session under the node's name, and was heard within `timeout`.
    pub(crate) fn open_session(
        &mut self,
        node: &NodeId,
        namesake: Option<&NodeId>,
        session: u64,
        now: Instant,
        timeout: Duration,
    ) -> bool {
        let is_taken = self.nodes.get(&node.name).is_some_and(|heartbeat| {
            heartbeat.incarnation != node.incarnation
                && heartbeat.session.is_some()
                && now - heartbeat.heard_at < timeout
        });
        // A new leader has not heard from it yet, which does not mean that it has gone.
        let is_taken = is_taken
            || namesake.is_some_and(|other| {
                self.last_heartbeat(other).is_none() && self.silence(other, now) < timeout
            });
        if is_taken {
            return false;
        }
        let (incarnation, session) = (node.incarnation, Some(session));
        let heartbeat = LastHeartbeat {
            incarnation,
            session,
            heard_at: now,
            load: 0.0,
            uptime: Duration::ZERO,
            connections: 0,
            has_reported: false,
        };
        self.nodes.insert(node.name.clone(), heartbeat);
        true
    }

    /// False if a later session has replaced this one.
    pub(crate) fn is_current(&self, node: &NodeId, session: u64) -> bool {
        self.nodes.get(&node.name).is_some_and(|heartbeat| heartbeat.session == Some(session))
    }

    /// False unless the session is current.
    pub(crate) fn handle_heartbeat(
        &mut self,
        node: &NodeId,
        session: u64,
        now: Instant,
        load: f64,
        uptime: Duration,
    ) -> bool {
        let Some(heartbeat) = self.in_session(node, session) else { return false };
        *heartbeat = LastHeartbeat { heard_at: now, load, uptime, ..*heartbeat };
        true
    }

    pub(crate) fn set_connections(&mut self, node: &NodeId, session: u64, connections: u64) {
        if let Some(heartbeat) = self.in_session(node, session) {
            (heartbeat.connections, heartbeat.has_reported) = (connections, true);
        }
    }

    pub(crate) fn close_session(&mut self, node: &NodeId, session: u64) {
        if let Some(heartbeat) = self.in_session(node, session) {
            (heartbeat.session, heartbeat.connections) = (None, 0);
            heartbeat.has_reported = false;
        }
    }

    fn in_session(&mut self, node: &NodeId, session: u64) -> Option<&mut LastHeartbeat> {
        self.nodes.get_mut(&node.name).filter(|heartbeat| heartbeat.session == Some(session))
    }
}
