//! One running member: what its admin API and its gRPC services share, and the way to write.

use std::error::Error;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::grpc::{LEADER_HEADER, Trust};
use belfry_shared::step_span;
use belfry_shared::tenant::TenantSettings;
use belfry_shared::timings::Timings;
use parking_lot::RwLock;
use secrecy::SecretString;
use serde_json::Value;
use tokio::sync::watch;
use tonic::Status;
use tracing::Instrument;

use crate::leader::Term;
use crate::metrics::Moves;
use crate::placement::PlacementSettings;
use crate::raft::{self, Network, Raft, Seat, SharedIdentity};
use crate::sessions::Sessions;
use crate::state::{Command, Outcome};
use crate::store::{Replica, Store};
use crate::tenant::TenantRecord;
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
        let Store { identity, log, machine, lock } = opening.await??;

        let (replica, sessions) = (machine.replica().clone(), Arc::new(Sessions::default()));
        replica.on_change({
            let sessions = sessions.clone();
            move |change| sessions.handle_change(change)
        });
        let (raft_id, identity) = (identity.raft_id, Arc::new(RwLock::new(identity)));
        let network = Network { trust: settings.trust.clone(), identity: identity.clone() };
        let raft_config = Arc::new(raft::config(settings.snapshot_every));
        let member = Self {
            raft: Raft::new(raft_id, raft_config, network, log, machine).await?,
            settings,
            identity,
            replica,
            vault,
            sessions,
            term: watch::Sender::default(),
            changing_seats: tokio::sync::Mutex::default(),
            moves: Moves::default(),
        };
        Ok((Arc::new(member), lock))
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

    pub(crate) async fn write(&self, command: Command) -> Result<Outcome, WriteError> {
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
