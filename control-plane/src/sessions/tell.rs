//! What a node is told in its session.

use belfry_proto::to_node::Message;
use belfry_proto::{self as proto, ToNode};
use belfry_shared::tenant::TenantId;
use tokio::sync::mpsc;
use tonic::Status;

use super::Session;
use crate::state::{NodeRecord, NodeState, Worker, WorkerKind};
use crate::vault::Unopenable;

pub(super) type Outbound = mpsc::Sender<Result<ToNode, Status>>;

impl Session {
    /// Ends when the node has gone.
    pub(super) async fn tell(&self, outbound: &Outbound) -> Option<()> {
        let send = async |message| outbound.send(Ok(ToNode { message: Some(message) })).await.ok();
        let mut last_receipt = 0;
        loop {
            self.mailbox.has_owed.notified().await;
            let owed = self.mailbox.take_owed();
            if owed.cluster {
                send(Message::Cluster(self.cluster())).await?;
            }
            for id in owed.tenants {
                match self.tenant_state(&id) {
                    Ok(state) => send(Message::Tenant(state)).await?,
                    Err(error) => tracing::error!(%error, "cannot send a tenant to a node"),
                }
            }
            for id in owed.assigned {
                send(Message::Assigned(id.to_string())).await?;
            }
            for job in owed.jobs {
                send(Message::Job(job)).await?;
            }
            for disconnect in owed.disconnects {
                send(Message::DisconnectUser(disconnect)).await?;
            }
            if owed.heartbeat_reply {
                send(Message::HeartbeatReply(self.heartbeat_reply())).await?;
            }
            if owed.receipt > last_receipt {
                last_receipt = owed.receipt;
                send(Message::Receipt(last_receipt)).await?;
            }
        }
    }

    fn cluster(&self) -> proto::Cluster {
        let members = self.member.replica.membership();
        proto::Cluster {
            id: self.member.identity.read().cluster_id.unwrap_or_default(),
            nodes: self.member.replica.state().nodes.values().map(Into::into).collect(),
            member_addresses: members.nodes().map(|(_, seat)| seat.address.clone()).collect(),
        }
    }

    fn tenant_state(&self, id: &TenantId) -> Result<proto::TenantState, Unopenable> {
        let usage_elsewhere = Some(self.term.vitals.lock().usage_elsewhere(id, self.id));
        let state = self.member.replica.state();
        let tenant =
            state.tenants.get(id).map(|record| record.to_proto(&self.member.vault)).transpose()?;
        let worker = |kind| Some(state.worker(id.as_str(), kind)?.to_proto(kind));
        Ok(proto::TenantState {
            id: id.to_string(),
            tenant,
            routes: state.routes(id.as_str()).map(|node| node.incarnation).collect(),
            usage_elsewhere,
            workers: [WorkerKind::Connect, WorkerKind::Changes]
                .into_iter()
                .filter_map(worker)
                .collect(),
        })
    }

    fn heartbeat_reply(&self) -> proto::HeartbeatReply {
        let stale = std::mem::take(&mut *self.mailbox.stale_usage.lock());
        let vitals = self.term.vitals.lock();
        let usage = stale.iter().map(|id| (id.to_string(), vitals.usage_elsewhere(id, self.id)));
        proto::HeartbeatReply { usage_elsewhere: usage.collect() }
    }
}

impl From<&NodeRecord> for proto::Node {
    fn from(node: &NodeRecord) -> Self {
        let state = match node.state {
            NodeState::Up => proto::NodeState::Up,
            NodeState::Draining => proto::NodeState::Draining,
            NodeState::Down => proto::NodeState::Down,
        };
        Self {
            name: node.id.name.clone(),
            incarnation: node.id.incarnation,
            region: node.region.clone(),
            address: node.address.clone(),
            state: state.into(),
            ..Self::default()
        }
    }
}

impl Worker {
    pub(super) fn to_proto(&self, kind: WorkerKind) -> proto::Worker {
        let kind = match kind {
            WorkerKind::Connect => proto::WorkerKind::Connect,
            WorkerKind::Changes => proto::WorkerKind::Changes,
        };
        let Self { epoch, is_ready, .. } = *self;
        proto::Worker { kind: kind.into(), node: self.node.incarnation, epoch, is_ready }
    }
}
