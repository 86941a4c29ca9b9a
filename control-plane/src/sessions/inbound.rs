//! What a node says in its session.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::from_node::Message;
use belfry_proto::{FromNode, Heartbeat};
use belfry_shared::tenant::TenantId;
use belfry_shared::usage::urgency;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tonic::{Status, Streaming};

use super::reported::Reported;
use crate::consensus::Consensus;
use crate::leader::Leader;
use crate::mailboxes::{Mailbox, Mailboxes};
use crate::state::Command;

pub(super) struct Inbound {
    session: u64,
    mailbox: Arc<Mailbox>,
    mailboxes: Arc<Mailboxes>,
    consensus: Arc<Consensus>,
    leader: Arc<Leader>,
    reported: Mutex<Reported>,
    has_reported: Notify,
    draining: CancellationToken,
}

impl Inbound {
    pub(super) fn new(
        session: u64,
        mailbox: Arc<Mailbox>,
        mailboxes: Arc<Mailboxes>,
        consensus: Arc<Consensus>,
        leader: Arc<Leader>,
    ) -> Self {
        let (reported, has_reported) = (Mutex::default(), Notify::new());
        let draining = CancellationToken::new();
        Self { session, mailbox, mailboxes, consensus, leader, reported, has_reported, draining }
    }

    /// Reading never waits for the log, or a slow write would pass for the node's silence.
    /// Returns whether the node has said goodbye.
    pub(super) async fn run(&self, inbound: Streaming<FromNode>) -> Result<bool, Status> {
        tokio::select! {
            read = self.read(inbound) => read,
            Err(cause) = self.log_what_is_reported() => Err(cause),
        }
    }

    /// A node that stays listed as down is a problem of the cluster, and one that has left is none.
    pub(super) async fn handle_goodbye(&self) -> Result<(), Status> {
        let node = &self.mailbox.node;
        self.consensus.write(Command::DeclareNodeDown { node: node.clone() }).await?;
        self.consensus.write(Command::ForgetNode { node: node.clone() }).await?;
        Ok(())
    }

    async fn read(&self, mut inbound: Streaming<FromNode>) -> Result<bool, Status> {
        while let Some(FromNode { message }) = inbound.message().await? {
            match message {
                Some(Message::Goodbye(_)) => return Ok(true),
                Some(message) => self.handle_message(message, Instant::now())?,
                // From a newer node.
                None => {}
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(false)
    }

    async fn log_what_is_reported(&self) -> Result<Infallible, Status> {
        loop {
            self.has_reported.notified().await;
            while let Some(command) = self.next_command()? {
                let routes = match &command {
                    Command::ChangeRoutes { added, removed, .. } => added.len() + removed.len(),
                    _ => 0,
                };
                // Until a drain is in the log, the node is given workers. So it does not wait.
                let turn = self.leader.route_writes.acquire_many(routes as u32);
                let _turn = self.draining.run_until_cancelled(turn).await;
                self.consensus.write(command).await?;
            }
        }
    }

    pub(super) fn next_command(&self) -> Result<Option<Command>, Status> {
        if !self.leader.health.lock().is_current(&self.mailbox.node, self.session) {
            return Err(replaced());
        }
        let state = self.consensus.replica.state();
        let logged = state
            .node(&self.mailbox.node)
            .ok_or_else(|| Status::aborted("this node was declared down"))?;
        Ok(self.reported.lock().next_command(logged))
    }

    pub(super) fn handle_message(&self, message: Message, now: Instant) -> Result<(), Status> {
        let consumers = &self.mailboxes.consumers;
        match message {
            Message::Follow(id) => {
                if let Ok(id) = id.parse() {
                    consumers.lock().add(id, &self.mailbox);
                }
            }
            Message::Unfollow(id) => consumers.lock().remove(&id, &self.mailbox),
            Message::Receipt(receipt) => {
                self.mailbox.receipt.send_replace(receipt);
            }
            Message::Heartbeat(heartbeat) => self.handle_heartbeat(heartbeat, now)?,
            Message::JobResult(result) => {
                if let Some(waiter) = self.mailbox.job_waiters.lock().remove(&result.id) {
                    let _ = waiter.send(result);
                }
            }
            Message::Hello(_) | Message::Goodbye(_) => {}
        }
        Ok(())
    }

    fn handle_heartbeat(&self, heartbeat: Heartbeat, now: Instant) -> Result<(), Status> {
        let (load, uptime) = (heartbeat.load, Duration::from_millis(heartbeat.uptime_ms));
        let node = &self.mailbox.node;
        if !self.leader.health.lock().handle_heartbeat(node, self.session, now, load, uptime) {
            return Err(replaced());
        }
        let (connections, nodes) = self.handle_usage(&heartbeat, now);
        self.leader.health.lock().set_connections(node, self.session, connections);
        self.mailboxes.consumers.lock().handle_heartbeat(nodes);
        self.mailbox.enqueue(|pending| pending.heartbeat_reply = Some(Vec::new()));
        self.reported.lock().handle_heartbeat(&heartbeat);
        self.has_reported.notify_one();
        if heartbeat.is_draining {
            self.draining.cancel();
        }
        Ok(())
    }

    /// Adds it to the totals, and passes on this heartbeat's part of those that have changed.
    /// Returns the node's connections, and how many nodes have a session.
    fn handle_usage(&self, heartbeat: &Heartbeat, now: Instant) -> (u64, usize) {
        let mut totals = self.leader.usage.lock();
        for (id, &usage) in &heartbeat.usage {
            if let Ok(tenant) = id.parse::<TenantId>() {
                totals.set(&tenant, self.session, usage);
            }
        }
        totals.weigh(now, |tenant, change, total| {
            let state = self.consensus.replica.state();
            state.tenants.get(tenant).map_or(0.0, |record| urgency(change, total, &record.settings))
        });
        let consumers = self.mailboxes.consumers.lock();
        totals.tell(now, |tenant| consumers.handle_usage(tenant));
        (totals.connections(self.session), totals.nodes())
    }
}

fn replaced() -> Status {
    Status::aborted("a later session has replaced this one")
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::consensus::testing::consensus;
    use crate::leader::MAX_ROUTES_IN_FLIGHT;
    use crate::state::{NodeId, NodeState};

    #[tokio::test]
    async fn routes_wait_for_other_nodes_routes_and_a_drain_does_not() {
        let (consensus, _directory) = consensus().await;
        let (node, now) = (NodeId { name: "a".into(), incarnation: 1 }, Instant::now());
        let (region, address) = (String::new(), String::new());
        consensus
            .write(Command::RegisterNode { node: node.clone(), region, address })
            .await
            .unwrap();
        let leader = Arc::new(Leader::new(consensus.clone(), Default::default(), Arc::default()));
        leader.health.lock().open_session(&node, None, 1, now, Duration::ZERO);
        let mailbox = Arc::new(Mailbox::new(node, None, true));
        let inbound = Inbound::new(1, mailbox, Arc::default(), consensus.clone(), leader.clone());
        let _others = leader.route_writes.acquire_many(MAX_ROUTES_IN_FLIGHT as u32).await.unwrap();

        let mut logging = Box::pin(inbound.log_what_is_reported());
        let heartbeat = Heartbeat { routes_added: vec!["shop".into()], ..Heartbeat::default() };
        inbound.handle_heartbeat(heartbeat, now).unwrap();
        assert!((&mut logging).now_or_never().is_none());
        consensus.write(Command::Barrier).await.unwrap();
        assert!(!consensus.replica.state().has_clients("shop"));

        inbound
            .handle_heartbeat(Heartbeat { is_draining: true, ..Heartbeat::default() }, now)
            .unwrap();
        let mut metrics = consensus.raft.metrics();
        let drained =
            metrics.wait_for(|_| consensus.replica.state().nodes["a"].state == NodeState::Draining);
        tokio::select! {
            Err(cause) = logging => panic!("{cause}"),
            drained = tokio::time::timeout(Duration::from_secs(60), drained) => assert!(drained.is_ok()),
        }
        assert!(consensus.replica.state().has_clients("shop"));
    }
}
