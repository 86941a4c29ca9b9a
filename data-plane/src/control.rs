//! The node's session with the control plane, kept up for as long as the node runs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use belfry_proto::control_client::ControlClient;
use belfry_proto::{FromNode, ToNode, from_node, to_node};
use belfry_shared::grpc::Channel;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::hub::Notice;
use crate::tenant::Directory;

/// Between two tries. Short, since a node that is cut off learns of no new tenant.
const RETRY: Duration = Duration::from_millis(100);

/// Messages between the session's task and its connection.
const SEND_BUFFER: usize = 64;

pub(crate) struct ControlLink {
    pub(crate) members: Vec<ControlClient<Channel>>,
    pub(crate) directory: Arc<Directory>,
    /// Set once the node has what it needs to serve. An outage does not unset it.
    pub(crate) is_ready: watch::Sender<bool>,
}

type Outbound = mpsc::Sender<FromNode>;

impl ControlLink {
    pub(crate) async fn run(self) {
        let mut last_fault = String::new();
        for member in self.members.iter().cycle() {
            let Err(fault) = self.converse(member.clone()).await;
            self.directory.handle_disconnected();
            if fault.message() != last_fault {
                last_fault = fault.message().to_owned();
                tracing::warn!(cause = last_fault, "no session with the control plane");
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn converse(&self, mut member: ControlClient<Channel>) -> Result<Infallible, Status> {
        let (outbound, requests) = mpsc::channel(SEND_BUFFER);
        let inbound = member.session(ReceiverStream::new(requests)).await?.into_inner();
        self.directory.handle_connected();
        tokio::select! {
            fault = self.listen(inbound, &outbound) => fault,
            fault = self.follow_tenants(&outbound) => fault,
        }
    }

    async fn listen(
        &self,
        mut inbound: Streaming<ToNode>,
        outbound: &Outbound,
    ) -> Result<Infallible, Status> {
        loop {
            if self.directory.has_default() {
                self.is_ready.send_if_modified(|is_ready| !std::mem::replace(is_ready, true));
            }
            match inbound.message().await?.ok_or_else(ended)?.message {
                Some(to_node::Message::Tenant(state)) => {
                    if let Ok(id) = state.id.parse() {
                        self.directory.handle_state(id, state.tenant);
                    }
                }
                Some(to_node::Message::DisconnectUser(user)) => {
                    if let Some(tenant) = self.directory.get(&user.tenant) {
                        tenant.notify_sockets(&Notice::DisconnectUser(user.sub.into()));
                    }
                }
                Some(to_node::Message::Receipt(receipt)) => {
                    send(outbound, from_node::Message::Receipt(receipt)).await?;
                }
                // From a newer member.
                None => {}
            }
        }
    }

    async fn follow_tenants(&self, outbound: &Outbound) -> Result<Infallible, Status> {
        loop {
            for (id, is_wanted) in self.directory.next_changes().await {
                let message = if is_wanted {
                    from_node::Message::Follow
                } else {
                    from_node::Message::Unfollow
                };
                send(outbound, message(id.to_string())).await?;
            }
        }
    }
}

async fn send(outbound: &Outbound, message: from_node::Message) -> Result<(), Status> {
    outbound.send(FromNode { message: Some(message) }).await.map_err(|_| ended())
}

fn ended() -> Status {
    Status::unavailable("the member ended the session")
}
