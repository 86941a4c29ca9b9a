//! How a node's session starts and ends.

use std::sync::Arc;

use belfry_proto as proto;
use belfry_shared::jwt::SecretDigest;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tonic::Status;

use super::mailbox::Mailbox;
use super::reported::Reported;
use crate::leader::Term;
use crate::member::Member;
use crate::state::{Command, NodeId, NodeState};

pub(super) struct Session {
    pub(super) id: u64,
    pub(super) member: Arc<Member>,
    pub(super) term: Arc<Term>,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) reported: Mutex<Reported>,
    pub(super) has_reported: Notify,
}

impl Session {
    /// Registers the node, unless a live one has its name.
    pub(super) async fn open(
        member: Arc<Member>,
        term: Arc<Term>,
        hello: proto::Node,
    ) -> Result<Self, Status> {
        let metrics_secret = hello.metrics_secret.map(SecretDigest);
        let proto::Node { name, incarnation, region, address, client_address, cluster_id, .. } =
            hello;
        let (own, restored_from) =
            (member.identity.read().cluster_id, member.replica.state().restored_from);
        if cluster_id.is_some() && cluster_id != own && cluster_id != restored_from {
            // It would be told that all its tenants have gone.
            let refusal = "the member is of another cluster than this node; restart the node to join that one";
            return Err(Status::failed_precondition(refusal));
        }
        let (id, node) = (rand::random(), NodeId { name, incarnation });
        // Two processes cannot have one address, so the same address means a restart.
        let namesake = member.replica.state().nodes.get(&node.name).and_then(|known| {
            let may_live =
                known.id != node && known.state != NodeState::Down && known.address != address;
            may_live.then(|| known.id.clone())
        });
        let patience = member.settings.timings.node_down;
        let opened =
            term.vitals.lock().open_session(&node, namesake.as_ref(), id, Instant::now(), patience);
        let Some(fallen) = opened else {
            let refusal = format!("another running node is named {}; change --name", node.name);
            return Err(Status::already_exists(refusal));
        };
        term.vitals.lock().set_client_address(&node, client_address);
        let session = Self {
            id,
            mailbox: member.sessions.open(node.clone(), metrics_secret),
            member,
            term,
            reported: Mutex::default(),
            has_reported: Notify::new(),
        };
        session.member.sessions.followers.lock().handle_usage(&fallen, &session.mailbox);
        if session.member.replica.state().node(&node).is_none() {
            if !address.is_empty() {
                tracing::info!(node = node.name, region, address, "a node is up");
            }
            session.member.write(Command::RegisterNode { node, region, address }).await?;
        }
        let assigned: Vec<_> =
            session.member.replica.state().workers_on(session.node()).cloned().collect();
        session.mailbox.owe(|owed| {
            owed.cluster = true;
            owed.assigned.extend(assigned);
        });
        Ok(session)
    }

    pub(super) fn node(&self) -> &NodeId {
        &self.mailbox.node
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.member.sessions.close(&self.mailbox);
        let fallen = self.term.vitals.lock().close_session(self.node(), self.id);
        self.member.sessions.followers.lock().handle_usage(&fallen, &self.mailbox);
    }
}
