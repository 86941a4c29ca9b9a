//! How a node's session starts and ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use belfry_proto::{self as proto, FromNode};
use belfry_shared::jwt::SecretDigest;
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Status, Streaming};

use super::inbound::Inbound;
use super::outbound::{Outbound, Sender};
use crate::leader::Leader;
use crate::mailboxes::{Mailbox, Mailboxes};
use crate::member::Member;
use crate::state::{Command, NodeId, NodeState};

pub(super) struct Session {
    id: u64,
    mailboxes: Arc<Mailboxes>,
    leader: Arc<Leader>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) inbound: Inbound,
    pub(super) outbound: Outbound,
}

impl Session {
    /// Registers the node, unless a live one has its name.
    pub(super) async fn open(
        member: &Member,
        leader: Arc<Leader>,
        hello: proto::Node,
    ) -> Result<Self, Status> {
        let metrics_secret = hello.metrics_secret.map(SecretDigest);
        let proto::Node { name, incarnation, region, address, client_address, cluster_id, .. } =
            hello;
        let (own, restored_from) = (
            member.consensus.identity.read().cluster_id,
            member.consensus.replica.state().restored_from,
        );
        if cluster_id.is_some() && cluster_id != own && cluster_id != restored_from {
            // It would be told that all its tenants have gone.
            let refusal = "the member is of another cluster than this node; restart the node to join that one";
            return Err(Status::failed_precondition(refusal));
        }
        let (id, node) = (rand::random(), NodeId { name, incarnation });
        // Two processes cannot have one address, so the same address means a restart.
        let namesake = member.consensus.replica.state().nodes.get(&node.name).and_then(|known| {
            let may_live =
                known.id != node && known.state != NodeState::Down && known.address != address;
            may_live.then(|| known.id.clone())
        });
        let timeout = member.settings.timings.node_down;
        let has_opened = {
            // Held, so that of two sessions that open together, both take the same for the later.
            let (mut usage, now) = (leader.usage.lock(), Instant::now());
            let has_opened =
                leader.health.lock().open_session(&node, namesake.as_ref(), id, now, timeout);
            if has_opened {
                usage.open(&node.name, id);
            }
            has_opened
        };
        if !has_opened {
            let refusal = format!("another running node is named {}; change --name", node.name);
            return Err(Status::already_exists(refusal));
        }
        leader.health.lock().set_client_address(&node, client_address);
        let mailbox = Mailbox::new(node.clone(), metrics_secret, hello.knows_placements);
        let session = Self::new(id, member.mailboxes.open(mailbox), member, leader);
        session.mailbox.ignores_revocations.store(!hello.knows_revocations, Ordering::Relaxed);
        if member.consensus.replica.state().node(&node).is_none() {
            if !address.is_empty() {
                tracing::info!(node = node.name, region, address, "a node is up");
            }
            member.consensus.write(Command::RegisterNode { node, region, address }).await?;
        }
        let assigned: Vec<_> =
            member.consensus.replica.state().workers_on(session.node()).cloned().collect();
        session.mailbox.enqueue(|pending| {
            pending.cluster = true;
            pending.assigned.extend(assigned);
        });
        Ok(session)
    }

    fn new(id: u64, mailbox: Arc<Mailbox>, member: &Member, leader: Arc<Leader>) -> Self {
        let (mailboxes, consensus) = (member.mailboxes.clone(), member.consensus.clone());
        let inbound =
            Inbound::new(id, mailbox.clone(), mailboxes.clone(), consensus.clone(), leader.clone());
        let outbound = Outbound {
            session: id,
            mailbox: mailbox.clone(),
            roster: Mutex::default(),
            consensus,
            leader: leader.clone(),
            secrets: member.secrets.clone(),
            vault: member.vault.clone(),
        };
        Self { id, mailboxes, leader, mailbox, inbound, outbound }
    }

    /// Until the node goes, or this member stops leading.
    pub(super) async fn run(&self, from_node: Streaming<FromNode>, to_node: &Sender) {
        let ending = tokio::select! {
            () = self.leader.ended.cancelled() => return,
            _ = self.outbound.run(to_node) => return,
            ending = self.inbound.run(from_node) => ending,
        };
        // Out of the select, since the node may hang up before its goodbye is in the log.
        let ending = match ending {
            Ok(true) => self.inbound.handle_goodbye().await,
            other => other.map(drop),
        };
        if let Err(cause) = ending {
            let _ = to_node.try_send(Err(cause));
        }
    }

    pub(super) fn node(&self) -> &NodeId {
        &self.mailbox.node
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.mailboxes.close(&self.mailbox);
        self.leader.health.lock().close_session(self.node(), self.id);
        self.leader.usage.lock().close(self.id);
    }
}
