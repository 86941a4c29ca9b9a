//! What a node says in its session.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::from_node::Message;
use belfry_proto::{self as proto, FromNode, Heartbeat};
use belfry_shared::tenant::TenantId;
use tokio::time::Instant;
use tonic::{Status, Streaming};

use super::Session;
use crate::leader::Term;
use crate::member::Member;
use crate::state::{Command, NodeId, NodeState};

impl Session {
    /// Registers the node, unless a live one has its name.
    pub(super) async fn open(
        member: Arc<Member>,
        term: Arc<Term>,
        hello: proto::Node,
    ) -> Result<Self, Status> {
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
        if !term.vitals.lock().open_session(
            &node,
            namesake.as_ref(),
            id,
            Instant::now(),
            member.settings.timings.node_down,
        ) {
            let refusal = format!("another running node is named {}; change --name", node.name);
            return Err(Status::already_exists(refusal));
        }
        term.vitals.lock().set_client_address(&node, client_address);
        let session = Self {
            id,
            node: node.clone(),
            mailbox: member.sessions.open(node.clone()),
            member,
            term,
        };
        if session.member.replica.state().node(&node).is_none() {
            if !address.is_empty() {
                tracing::info!(node = node.name, region, address, "a node is up");
            }
            session.member.write(Command::RegisterNode { node, region, address }).await?;
        }
        let assigned: Vec<_> = {
            let state = session.member.replica.state();
            let own = state.workers().filter(|(.., worker)| worker.node == session.node);
            own.map(|(tenant, ..)| tenant.clone()).collect()
        };
        session.mailbox.owe(|owed| {
            owed.cluster = true;
            owed.assigned.extend(assigned);
        });
        Ok(session)
    }

    pub(super) async fn listen(&self, mut inbound: Streaming<FromNode>) -> Result<(), Status> {
        let mut routes = BTreeSet::new();
        while let Some(FromNode { message }) = inbound.message().await? {
            match message {
                Some(Message::Follow(id)) => {
                    if let Ok(id) = id.parse::<TenantId>() {
                        self.mailbox.followed.lock().insert(id.clone());
                        self.mailbox.owe(|owed| owed.tenants.insert(id));
                    }
                }
                Some(Message::Unfollow(id)) => {
                    self.mailbox.followed.lock().remove(id.as_str());
                    self.mailbox.owed.lock().tenants.remove(id.as_str());
                }
                Some(Message::Receipt(receipt)) => {
                    self.mailbox.receipt.send_replace(receipt);
                }
                Some(Message::Heartbeat(heartbeat)) => {
                    self.handle_heartbeat(heartbeat, &mut routes).await?
                }
                Some(Message::JobResult(result)) => {
                    let asker = self.mailbox.jobs.lock().remove(&result.id);
                    asker.map(|asker| asker.send(result));
                }
                Some(Message::Goodbye(_)) => {
                    self.member.write(Command::DeclareNodeDown { node: self.node.clone() }).await?;
                    break;
                }
                // `None` comes from a newer node.
                Some(Message::Hello(_)) | None => {}
            }
        }
        Ok(())
    }

    /// `routes` are the node's, as this session has been told them.
    async fn handle_heartbeat(
        &self,
        heartbeat: Heartbeat,
        routes: &mut BTreeSet<TenantId>,
    ) -> Result<(), Status> {
        let Heartbeat { load, uptime_ms, is_draining, routes_added, routes_removed, usage } =
            heartbeat;
        let mut changed = Vec::new();
        {
            let (mut vitals, uptime) = (self.term.vitals.lock(), Duration::from_millis(uptime_ms));
            if !vitals.handle_heartbeat(&self.node, self.id, Instant::now(), load, uptime) {
                return Err(Status::aborted("a later session has replaced this one"));
            }
            for (tenant, usage) in
                usage.into_iter().filter_map(|(id, usage)| Some((id.parse().ok()?, usage)))
            {
                vitals.set_usage(&tenant, self.id, usage);
                changed.push(tenant);
            }
        }
        self.member.sessions.handle_usage(&changed, &self.mailbox);
        self.mailbox.owe(|owed| owed.heartbeat_reply = true);

        routes.extend(routes_added.iter().filter_map(|id| id.parse().ok()));
        for id in routes_removed {
            routes.remove(id.as_str());
        }
        for command in self.differences_from_log(routes, is_draining)? {
            self.member.write(command).await?;
        }
        Ok(())
    }

    fn differences_from_log(
        &self,
        routes: &BTreeSet<TenantId>,
        is_draining: bool,
    ) -> Result<Vec<Command>, Status> {
        let state = self.member.replica.state();
        let logged =
            state.node(&self.node).ok_or_else(|| Status::aborted("this node was declared down"))?;
        let mut commands = Vec::new();
        if is_draining && logged.state == NodeState::Up {
            commands.push(Command::DrainNode { node: self.node.clone() });
        }
        if logged.routes != *routes {
            let (added, removed) =
                (routes.difference(&logged.routes), logged.routes.difference(routes));
            let (added, removed) = (added.cloned().collect(), removed.cloned().collect());
            commands.push(Command::ChangeRoutes { node: self.node.clone(), added, removed });
        }
        Ok(commands)
    }
}
