//! One running member: what its admin API and its gRPC services share, and the way to write.

use std::error::Error;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::grpc::{LEADER_HEADER, Trust};
use belfry_shared::jwt::SecretDigest;
use belfry_shared::step_span;
use belfry_shared::tenant::TenantSettings;
use belfry_shared::timings::Timings;
use openraft::LogId;
use openraft::storage::RaftLogStorage;
use parking_lot::RwLock;
use secrecy::SecretString;
use serde_json::Value;
use tokio::sync::watch;
use tonic::Status;
use tracing::Instrument;

use crate::leader::Term;
use crate::metrics::Moves;
use crate::placement::PlacementSettings;
use crate::raft::{self, Network, Raft, RaftId, Seat, SharedIdentity};
use crate::sessions::Sessions;
use crate::state::{Change, Command, Outcome};
use crate::store::{Replica, Store};
use crate::tenant::{SecretIndex, TenantRecord};
use crate::vault::{Unopenable, Vault};

/// For a write to commit, retries included.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Member {
    pub(crate) settings: Settings,
    pub(crate) identity: SharedIdentity,
    pub(crate) raft: Raft,
    pub(crate) replica: Arc<Replica>,
    pub(crate) vault: Vault,
    pub(crate) sessions: Arc<Sessions>,
    /// While this member leads, has a quorum and has caught up.
    pub(crate) term: watch::Sender<Option<Arc<Term>>>,
    /// Raft takes one change of members at a time, and each takes several steps.
    pub(crate) changing_seats: tokio::sync::Mutex<()>,
    pub(crate) moves: Moves,
    secrets: RwLock<SecretIndex>,
    /// Where the log ended at the start. Until that is applied, the state lacks tenants.
    stored_log_end: Option<LogId<RaftId>>,
}

pub(crate) struct Settings {
    pub(crate) seat: u64,
    pub(crate) data_dir: PathBuf,
    pub(crate) snapshot_every: u64,
    pub(crate) trust: Trust,
    pub(crate) timings: Arc<Timings>,
    pub(crate) tenant_defaults: TenantSettings,
    pub(crate) placement: PlacementSettings,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("not found")]
    NotFound,
    #[error("invalid tenant: {0}")]
    Invalid(Value),
    /// It cannot be done as things stand, and nothing changed.
    #[error("{0}")]
    Refused(String),
    #[error(
        "The control plane has no leader with a quorum; if this was a change, it may or may not have applied"
    )]
    NoQuorum,
    #[error("Node {0} has not confirmed it; try again")]
    Unconfirmed(String),
    #[error(transparent)]
    Unopenable(#[from] Unopenable),
}

impl From<WriteError> for Status {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NotFound => Self::not_found(error.to_string()),
            WriteError::NoQuorum => Self::unavailable(error.to_string()),
            _ => Self::failed_precondition(error.to_string()),
        }
    }
}

impl Member {
    /// Loads the data directory and starts Raft on it. The file keeps other processes out of it.
    pub(crate) async fn open(
        settings: Settings,
        encryption_key: &SecretString,
    ) -> Result<(Arc<Self>, File), Box<dyn Error + Send + Sync>> {
        let vault = Vault::new(encryption_key);
        let (directory, key) = (settings.data_dir.clone(), vault.fingerprint().clone());
        let opening =
            tokio::task::spawn_blocking(move || Store::open(&directory, settings.seat, &key));
        let Store { identity, mut log, machine, lock } = opening.await??;

        let (replica, raft_id) = (machine.replica().clone(), identity.read().raft_id);
        let stored_log_end = log.get_log_state().await?.last_log_id;
        let network = Network { trust: settings.trust.clone(), identity: identity.clone() };
        let raft_config = Arc::new(raft::config(settings.snapshot_every));
        let member = Arc::new(Self {
            raft: Raft::new(raft_id, raft_config, network, log, machine).await?,
            settings,
            identity,
            replica,
            vault,
            sessions: Arc::default(),
            term: watch::Sender::default(),
            changing_seats: tokio::sync::Mutex::default(),
            moves: Moves::default(),
            secrets: RwLock::default(),
            stored_log_end,
        });
        let listener = Arc::downgrade(&member);
        member.replica.on_change(move |change| {
            if let Some(member) = listener.upgrade() {
                member.handle_change(change);
            }
        });
        member.handle_change(&Change::Everything);
        Ok((member, lock))
    }

    fn handle_change(&self, change: &Change) {
        match change {
            Change::Tenant(id) => {
                let touched = self.secrets.write().update(
                    id,
                    self.tenant(id.as_str()).as_deref(),
                    &self.vault,
                );
                self.sessions.handle_secrets(&touched);
            }
            Change::Everything => {
                let mut secrets = self.secrets.write();
                *secrets = SecretIndex::default();
                for (id, record) in &self.replica.state().tenants {
                    secrets.update(id, Some(record), &self.vault);
                }
            }
            _ => {}
        }
        self.sessions.handle_change(change);
    }

    /// Whether it is certain that no tenant has this secret.
    pub(crate) fn is_unshared(&self, secret: SecretDigest) -> bool {
        self.knows_tenants() && !self.secrets.read().contains(secret)
    }

    /// False if this member has not caught up within the time that an election takes.
    pub(crate) async fn wait_to_know_tenants(&self) -> bool {
        let mut metrics = self.raft.metrics();
        let caught_up = metrics.wait_for(|_| self.knows_tenants());
        tokio::time::timeout(self.settings.timings.leader_wait, caught_up).await.is_ok()
    }

    /// A new member votes only once it has copied the state.
    fn knows_tenants(&self) -> bool {
        let own = self.identity.read().raft_id;
        self.replica.last_applied() >= self.stored_log_end
            && self.replica.membership().voter_ids().any(|voter| voter == own)
    }

    pub(crate) fn tenant(&self, id: &str) -> Option<Arc<TenantRecord>> {
        self.replica.state().tenants.get(id).cloned()
    }

    pub(crate) fn term(&self) -> Option<Arc<Term>> {
        self.term.borrow().clone()
    }

    /// The term, or else a refusal that says where to go.
    pub(crate) fn term_or_redirect(&self) -> Result<Arc<Term>, Status> {
        self.term().ok_or_else(|| {
            let mut refusal = Status::unavailable("the member does not lead");
            if let Some(Ok(address)) = self.leader().map(|seat| seat.address.parse()) {
                refusal.metadata_mut().insert(LEADER_HEADER, address);
            }
            refusal
        })
    }

    /// As far as this member knows. Itself only while it has a quorum.
    pub(crate) fn leader(&self) -> Option<Seat> {
        let server = self.raft.server_metrics().borrow().clone();
        let leader =
            server.current_leader.filter(|&id| id != server.id || self.term().is_some())?;
        server.membership_config.membership().get_node(&leader).cloned()
    }

    /// Refuses a command that some member could not read.
    pub(crate) async fn write(&self, command: Command) -> Result<Outcome, WriteError> {
        self.require_format(command.format()).await?;
        self.propose(command).await
    }

    pub(crate) async fn propose(&self, command: Command) -> Result<Outcome, WriteError> {
        let moves = self.moves.of(&command, &self.replica.state());
        let writing = self.raft.client_write(command).instrument(step_span!("commit to Raft"));
        let Ok(Ok(response)) = tokio::time::timeout(WRITE_TIMEOUT, writing).await else {
            return Err(WriteError::NoQuorum);
        };
        if let Some((counter, count)) = moves.filter(|_| response.data == Outcome::Done) {
            counter.inc_by(count);
        }
        Ok(response.data)
    }
}
