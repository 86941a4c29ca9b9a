//! One running member: what its admin API and its gRPC services share, and the way to write.

use std::sync::Arc;
use std::time::Duration;

use belfry_shared::jwt::unix_now;
use belfry_shared::tenant::{TenantId, TenantSettings};
use belfry_shared::timings::Timings;
use openraft::ServerState;
use serde_json::{Map, Value};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::raft::Raft;
use crate::sessions::Sessions;
use crate::state::{Command, Outcome};
use crate::store::Replica;
use crate::tenant::{OpenTenant, TenantRecord};
use crate::vault::{Unopenable, Vault};

/// For a write to commit, retries included. It outlasts an election.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Member {
    pub(crate) raft: Raft,
    pub(crate) replica: Arc<Replica>,
    pub(crate) vault: Vault,
    pub(crate) sessions: Arc<Sessions>,
    pub(crate) timings: Arc<Timings>,
    pub(crate) tenant_defaults: TenantSettings,
    /// While this member leads and has caught up: a token that is cancelled when that ends.
    pub(crate) leading: watch::Sender<Option<CancellationToken>>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("not found")]
    NotFound,
    #[error("invalid tenant: {0}")]
    Invalid(Value),
    #[error("The control plane has no leader with a quorum; the change may or may not apply")]
    NoQuorum,
    #[error(transparent)]
    Unopenable(#[from] Unopenable),
}

pub(crate) struct Written {
    pub(crate) record: Arc<TenantRecord>,
    pub(crate) is_new: bool,
}

impl Member {
    /// Keeps `leading` true to Raft. Returns the fault if Raft stops by itself.
    pub(crate) async fn follow_leadership(&self) -> String {
        let mut server = self.raft.server_metrics();
        loop {
            let (state, vote) = {
                let server = server.borrow_and_update();
                (server.state, server.vote)
            };
            let term = CancellationToken::new();
            let _ends_with_this_turn = term.clone().drop_guard();
            let lead = async {
                if state == ServerState::Leader
                    && self.raft.client_write(Command::Barrier).await.is_ok()
                {
                    self.leading.send_replace(Some(term));
                }
                std::future::pending().await
            };
            let is_running = tokio::select! {
                changed = server.wait_for(|now| (now.state, now.vote) != (state, vote)) => {
                    changed.is_ok()
                }
                never = lead => never,
            };
            self.leading.send_replace(None);
            if !is_running {
                let fault = self.raft.metrics().borrow().running_state.clone().err();
                return fault.map_or("it was shut down".into(), |fault| fault.to_string());
            }
        }
    }

    pub(crate) fn tenant(&self, id: &str) -> Option<Arc<TenantRecord>> {
        self.replica.state().tenants.get(id).cloned()
    }

    pub(crate) async fn write(&self, command: Command) -> Result<Outcome, WriteError> {
        match tokio::time::timeout(WRITE_TIMEOUT, self.raft.client_write(command)).await {
            Ok(Ok(response)) => Ok(response.data),
            Ok(Err(_)) | Err(_) => Err(WriteError::NoQuorum),
        }
    }

    /// Creates the tenant or changes the fields in `patch`.
    pub(crate) async fn put_tenant(
        &self,
        id: &TenantId,
        patch: &Map<String, Value>,
    ) -> Result<Written, WriteError> {
        let now = unix_now().as_secs().cast_signed();
        self.edit_tenant(id, |known| {
            let blank = || OpenTenant::blank(id.clone(), self.tenant_defaults.clone(), now);
            let mut patch = patch.clone();
            if known.is_none() {
                patch.remove("name");
            }
            let before = known.unwrap_or_else(blank);
            before.patched(&patch, &self.tenant_defaults, now).map_err(WriteError::Invalid)
        })
        .await
    }

    /// What `put_tenant` would refuse in `patch` on creation, whatever the tenant's id.
    pub(crate) fn faults_of_new_tenant(&self, patch: &Map<String, Value>) -> Value {
        let id = "any".parse().expect("a host label");
        let blank = OpenTenant::blank(id, self.tenant_defaults.clone(), 0);
        blank.patched(patch, &self.tenant_defaults, 0).err().unwrap_or_default()
    }

    /// Replaces a tenant by what `edit` makes of it, again if another write came first. Returns
    /// once the nodes that serve the tenant have the result, or have had their chance.
    pub(crate) async fn edit_tenant(
        &self,
        id: &TenantId,
        edit: impl Fn(Option<OpenTenant>) -> Result<OpenTenant, WriteError>,
    ) -> Result<Written, WriteError> {
        let attempts = async {
            loop {
                let known = self.tenant(id.as_str());
                let before = known.as_ref().map(|known| known.open(&self.vault)).transpose()?;
                let record = Arc::new(edit(before)?.seal(&self.vault));
                let replaces = known.map(|known| known.revision);
                let command = Command::PutTenant { record: record.clone(), replaces };
                if self.write(command).await? == Outcome::Done {
                    return Ok(Written { record, is_new: replaces.is_none() });
                }
            }
        };
        let written = tokio::time::timeout(WRITE_TIMEOUT, attempts).await;
        let written = written.unwrap_or(Err(WriteError::NoQuorum))?;
        self.sessions.settle(id, self.timings.receipt).await;
        Ok(written)
    }

    pub(crate) async fn delete_tenant(&self, id: &TenantId) -> Result<(), WriteError> {
        self.write(Command::DeleteTenant { id: id.clone() }).await?;
        self.sessions.settle(id, self.timings.receipt).await;
        Ok(())
    }
}
