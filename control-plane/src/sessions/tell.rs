//! What a node is told in its session.

use belfry_proto::to_node::Message;
use belfry_proto::{self as proto, ToNode};
use belfry_shared::tenant::TenantId;
use tokio::sync::mpsc;
use tonic::Status;

use super::Session;
use super::mailbox::Owed;
use crate::state::WorkerKind;
use crate::vault::Unopenable;

pub(super) type Outbound = mpsc::Sender<Result<ToNode, Status>>;

impl Session {
    /// Ends when the node has gone.
    pub(super) async fn tell(&self, outbound: &Outbound) -> Option<()> {
        loop {
            self.mailbox.has_owed.notified().await;
            for message in self.messages(self.take_owed()) {
                outbound.send(Ok(ToNode { message: Some(message) })).await.ok()?;
            }
        }
    }

    pub(super) fn take_owed(&self) -> Owed {
        self.member.sessions.followers.lock().take_owed(&self.mailbox)
    }

    /// Each is made only when it is asked for, from the state as it is then.
    pub(super) fn messages(&self, owed: Owed) -> Box<dyn Iterator<Item = Message> + Send + '_> {
        let tenants = owed.tenants.into_iter().filter_map(|id| {
            let state = self.tenant_state(&id);
            state
                .inspect_err(|error| tracing::error!(%error, "cannot send a tenant to a node"))
                .ok()
        });
        let reply = owed.heartbeat_reply.into_iter().map(|stale| self.heartbeat_reply(&stale));
        let messages = (owed.cluster.then(|| Message::Cluster(self.cluster())).into_iter())
            .chain(tenants.map(|state| Message::Tenant(state.into())))
            .chain(owed.assigned.into_iter().map(|id| Message::Assigned(id.to_string())))
            .chain(owed.jobs.into_iter().map(|job| Message::Job(job.into())))
            .chain(owed.disconnects.into_iter().map(Message::DisconnectUser))
            .chain(reply.map(Message::HeartbeatReply))
            .chain(owed.receipt.map(Message::Receipt));
        Box::new(messages)
    }

    fn cluster(&self) -> proto::Cluster {
        let members = self.member.replica.membership();
        let is_metrics_secret_unshared =
            self.mailbox.metrics_secret.is_some_and(|secret| self.member.is_unshared(secret));
        proto::Cluster {
            is_metrics_secret_unshared,
            id: self.member.identity.read().cluster_id.unwrap_or_default(),
            nodes: self.member.replica.state().nodes.values().map(Into::into).collect(),
            member_addresses: members.nodes().map(|(_, seat)| seat.address.clone()).collect(),
        }
    }

    fn tenant_state(&self, id: &TenantId) -> Result<proto::TenantState, Unopenable> {
        let usage_elsewhere = Some(self.term.vitals.lock().ledger.usage_elsewhere(id, self.id));
        let state = self.member.replica.state();
        let (record, routes) = (state.tenants.get(id).cloned(), state.routes(id.as_str()).to_vec());
        let worker = |kind| Some(state.worker(id.as_str(), kind)?.to_proto(kind));
        let workers = WorkerKind::ALL.into_iter().filter_map(worker).collect();
        let is_deleted = state.deleted.contains(id);
        drop(state);
        let tenant = record.map(|record| record.to_proto(&self.member.vault)).transpose()?;
        Ok(proto::TenantState {
            id: id.to_string(),
            tenant,
            routes,
            usage_elsewhere,
            workers,
            is_deleted,
        })
    }

    fn heartbeat_reply(&self, stale: &[TenantId]) -> proto::HeartbeatReply {
        let vitals = self.term.vitals.lock();
        let usages: Vec<_> =
            stale.iter().map(|id| vitals.ledger.usage_elsewhere(id, self.id)).collect();
        drop(vitals);
        let usage_elsewhere = stale.iter().map(TenantId::to_string).zip(usages).collect();
        proto::HeartbeatReply { usage_elsewhere }
    }
}
