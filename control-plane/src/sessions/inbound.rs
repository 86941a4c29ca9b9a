//! What a node says in its session.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::from_node::Message;
use belfry_proto::{FromNode, Heartbeat};
use belfry_shared::tenant::TenantId;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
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
        Self { session, mailbox, mailboxes, consensus, leader, reported, has_reported }
    }

    /// Reading never waits for the log, or a slow write would pass for the node's silence.
    pub(super) async fn run(&self, inbound: Streaming<FromNode>) -> Result<(), Status> {
        let has_said_goodbye = tokio::select! {
            read = self.read(inbound) => read?,
            Err(cause) = self.log_what_is_reported() => return Err(cause),
        };
        if has_said_goodbye {
            self.consensus
                .write(Command::DeclareNodeDown { node: self.mailbox.node.clone() })
                .await?;
        }
        Ok(())
    }

    /// Returns whether the node has said goodbye.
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
        let (tenants, usages): (Vec<_>, Vec<_>) = (heartbeat.usage.iter())
            .filter_map(|(id, &usage)| Some((id.parse::<TenantId>().ok()?, usage)))
            .unzip();
        {
            let mut health = self.leader.health.lock();
            if !health.handle_heartbeat(&self.mailbox.node, self.session, now, load, uptime) {
                return Err(replaced());
            }
            for (tenant, usage) in tenants.iter().zip(usages) {
                health.usage_totals.set(tenant, self.session, usage);
            }
        }
        self.mailboxes.consumers.lock().handle_usage(&tenants, &self.mailbox);
        self.mailbox.enqueue(|pending| pending.heartbeat_reply = Some(Vec::new()));
        self.reported.lock().handle_heartbeat(&heartbeat);
        self.has_reported.notify_one();
        Ok(())
    }
}

fn replaced() -> Status {
    Status::aborted("a later session has replaced this one")
}
