//! The `Control` service: one task per node, for as long as this member leads.

use std::sync::Arc;

use belfry_proto::{FromNode, TenantState, ToNode, control_server, from_node, to_node};
use belfry_shared::tenant::TenantId;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status, Streaming};

use super::Session;
use crate::member::Member;

/// Messages between a session's task and its connection.
const SEND_BUFFER: usize = 64;

pub(crate) struct ControlService {
    pub(crate) member: Arc<Member>,
    pub(crate) tasks: TaskTracker,
}

type Outbound = mpsc::Sender<Result<ToNode, Status>>;

#[tonic::async_trait]
impl control_server::Control for ControlService {
    type SessionStream = ReceiverStream<Result<ToNode, Status>>;

    async fn session(
        &self,
        request: Request<Streaming<FromNode>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let term = self.member.leading.borrow().clone();
        let term = term.ok_or_else(|| Status::unavailable("this member is not the leader"))?;
        let (outbound, stream) = mpsc::channel(SEND_BUFFER);
        let member = self.member.clone();
        self.tasks.spawn(async move {
            let session = member.sessions.open();
            tokio::select! {
                () = term.cancelled() => {}
                () = listen(&session, request.into_inner()) => {}
                _ = tell(&member, &session, outbound) => {}
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

async fn listen(session: &Session, mut inbound: Streaming<FromNode>) {
    while let Ok(Some(FromNode { message })) = inbound.message().await {
        match message {
            Some(from_node::Message::Follow(id)) => {
                if let Ok(id) = id.parse::<TenantId>() {
                    session.followed.lock().insert(id.clone());
                    session.owe(|owed| owed.stale.insert(id));
                }
            }
            Some(from_node::Message::Unfollow(id)) => {
                session.followed.lock().remove(id.as_str());
                session.owed.lock().stale.remove(id.as_str());
            }
            Some(from_node::Message::Receipt(receipt)) => {
                session.receipt.send_replace(receipt);
            }
            // From a newer node.
            None => {}
        }
    }
}

/// Ends when the node has gone.
async fn tell(member: &Member, session: &Session, outbound: Outbound) -> Option<()> {
    let send = async |message| outbound.send(Ok(ToNode { message: Some(message) })).await.ok();
    let mut last_receipt = 0;
    loop {
        session.has_owed.notified().await;
        let owed = session.take_owed();
        for id in owed.stale {
            match member.tenant(id.as_str()).map(|record| record.open(&member.vault)).transpose() {
                Ok(tenant) => {
                    let state = TenantState { id: id.to_string(), tenant: tenant.map(Into::into) };
                    send(to_node::Message::Tenant(state)).await?;
                }
                Err(error) => tracing::error!(%error, "cannot send a tenant to a node"),
            }
        }
        for disconnect in owed.disconnects {
            send(to_node::Message::DisconnectUser(disconnect)).await?;
        }
        if owed.receipt > last_receipt {
            last_receipt = owed.receipt;
            send(to_node::Message::Receipt(last_receipt)).await?;
        }
    }
}
