//! Declares silent nodes down, and in the end forgets them.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::timings::Timings;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::node_health::NodeHealth;
use crate::consensus::Consensus;
use crate::state::{Command, NodeState};

/// Between polls of the nodes' heartbeats.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct FailureDetector {
    pub(super) consensus: Arc<Consensus>,
    pub(super) health: Arc<Mutex<NodeHealth>>,
    pub(super) timings: Arc<Timings>,
}

impl FailureDetector {
    pub(super) async fn run(&self) -> Infallible {
        loop {
            let asleep_at = Instant::now();
            sleep(POLL_INTERVAL).await;
            // A leader that was itself frozen has not heard the nodes, which is not their silence.
            if asleep_at.elapsed() > self.timings.node_down / 2 {
                self.health.lock().grant_grace(Instant::now());
            }
            // Together, since a whole region may have gone. One that fails is proposed again.
            let commands = self.poll(Instant::now());
            join_all(commands.into_iter().map(|command| self.consensus.write(command))).await;
        }
    }

    pub(crate) fn poll(&self, now: Instant) -> Vec<Command> {
        let timings = &self.timings;
        let (state, mut health) = (self.consensus.replica.state(), self.health.lock());
        health.forget(now, timings.node_forgotten, |name| state.nodes.contains_key(name));
        let mut commands = Vec::new();
        for node in state.nodes.values() {
            let (is_down, silence) = (node.state == NodeState::Down, health.silence(&node.id, now));
            if is_down && silence >= timings.node_forgotten {
                commands.push(Command::ForgetNode { node: node.id.clone() });
            } else if !is_down && silence >= timings.node_down {
                let name = &node.id.name;
                tracing::warn!(node = name, "a node has fallen silent, and is declared down");
                commands.push(Command::DeclareNodeDown { node: node.id.clone() });
            }
        }
        commands
    }
}
