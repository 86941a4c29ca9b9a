//! Declares silent nodes down, and in the end forgets them.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Term;
use crate::member::Member;
use crate::state::{Command, NodeState};

/// Between looks at the nodes' heartbeats.
const ROLL_CALL_INTERVAL: Duration = Duration::from_millis(250);

impl Member {
    pub(super) async fn keep_the_roll(&self, term: &Term) -> Infallible {
        loop {
            let asleep_at = Instant::now();
            sleep(ROLL_CALL_INTERVAL).await;
            // A leader that was itself frozen has not heard the nodes, which is not their silence.
            if asleep_at.elapsed() > self.settings.timings.node_down / 2 {
                term.vitals.lock().grant_grace(Instant::now());
            }
            // Together, since a whole region may have gone. One that fails is proposed again.
            let commands = self.call_the_roll(term, Instant::now());
            join_all(commands.into_iter().map(|command| self.write(command))).await;
        }
    }

    pub(crate) fn call_the_roll(&self, term: &Term, now: Instant) -> Vec<Command> {
        let timings = &self.settings.timings;
        let (state, mut vitals) = (self.replica.state(), term.vitals.lock());
        let mut commands = Vec::new();
        for node in state.nodes.values() {
            let (is_down, silence) = (node.state == NodeState::Down, vitals.silence(&node.id, now));
            if is_down && silence >= timings.node_forgotten {
                vitals.forget(&node.id);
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
