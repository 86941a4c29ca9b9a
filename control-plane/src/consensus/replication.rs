//! This member's Raft, its copy of the state, and the way to write.

use std::error::Error;
use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use belfry_shared::grpc::Trust;
use belfry_shared::step_span;
use openraft::LogId;
use openraft::storage::RaftLogStorage;
use tracing::Instrument;

use super::contacts::Contacts;
use super::error::{WRITE_TIMEOUT, WriteError};
use super::membership::Membership;
use super::moves::Moves;
use super::network::Network;
use super::probe::Prober;
use crate::raft::{self, Raft, RaftId};
use crate::state::{Command, Encryption, Outcome};
use crate::store::{IdentityFile, Replica, Store};
use crate::vault::KeyFingerprint;

pub(crate) struct Consensus {
    pub(crate) raft: Raft,
    pub(crate) replica: Arc<Replica>,
    /// Changes once, when an empty member finds or forms its cluster.
    pub(crate) identity: Arc<IdentityFile>,
    pub(crate) membership: Membership,
    pub(crate) moves: Moves,
    pub(crate) contacts: Arc<Contacts>,
    pub(super) prober: Prober,
    /// Where the log ended at the start. Until that is applied, the state lacks tenants.
    stored_log_end: Option<LogId<RaftId>>,
}

impl Consensus {
    /// Starts Raft on `store`, and hands back the lock of its directory.
    pub(crate) async fn start(
        store: Store,
        keys: Vec<KeyFingerprint>,
        trust: Trust,
        snapshot_every: u64,
    ) -> Result<(Self, File), Box<dyn Error + Send + Sync>> {
        let Store { identity, mut log, machine, lock } = store;
        let (replica, raft_id) = (machine.replica().clone(), identity.read().raft_id);
        let stored_log_end = log.get_log_state().await?.last_log_id;
        let contacts = Arc::new(Contacts::default());
        let network = Network {
            trust: trust.clone(),
            identity: identity.clone(),
            contacts: contacts.clone(),
        };
        let config = Arc::new(raft::config(snapshot_every));
        let raft = Raft::new(raft_id, config, network, log, machine).await?;

        let prober = Prober { trust, keys, identity: identity.clone(), replica: replica.clone() };
        let membership =
            Membership::new(raft.clone(), replica.clone(), identity.clone(), prober.clone());
        let moves = Moves::default();
        Ok((
            Self { raft, replica, identity, membership, moves, contacts, prober, stored_log_end },
            lock,
        ))
    }

    /// A new member votes only once it has copied the state.
    pub(crate) fn knows_tenants(&self) -> bool {
        let own = self.identity.read().raft_id;
        self.replica.last_applied() >= self.stored_log_end
            && self.replica.membership().voter_ids().any(|voter| voter == own)
    }

    /// False if this member has not caught up within `timeout`.
    pub(crate) async fn wait_to_know_tenants(&self, timeout: Duration) -> bool {
        let mut metrics = self.raft.metrics();
        let caught_up = metrics.wait_for(|_| self.knows_tenants());
        tokio::time::timeout(timeout, caught_up).await.is_ok()
    }

    pub(crate) fn encryption(&self) -> Encryption {
        // Read first: the directory follows the state, and so is never the newer of the two.
        let first_key = self.identity.read().key_fingerprint.clone();
        self.replica.state().encryption.clone().unwrap_or_else(|| Encryption::first(first_key))
    }

    /// Refuses a command that some member could not read.
    pub(crate) async fn write(&self, command: Command) -> Result<Outcome, WriteError> {
        self.require_format(command.format()).await?;
        self.propose(command).await
    }

    /// Raises the cluster's format to `format` if it is lower, or names the member in the way.
    ///
    /// That every member reads it is itself written to the log, so a member that is down later holds
    /// nothing up, and one of an older release is not let in.
    pub(crate) async fn require_format(&self, format: u32) -> Result<(), WriteError> {
        if self.replica.state().format() >= format {
            return Ok(());
        }
        let _members_stay = self.membership.lock_if_all_read(format).await?;
        self.propose(Command::RaiseFormat { to: format }).await.map(drop)
    }

    async fn propose(&self, command: Command) -> Result<Outcome, WriteError> {
        let moves = self.moves.of(&command, &self.replica.state());
        let writing = self.raft.client_write(command).instrument(step_span!("commit to Raft"));
        let Ok(Ok(response)) = tokio::time::timeout(WRITE_TIMEOUT, writing).await else {
            return Err(WriteError::NoQuorum);
        };
        if let Some((counter, count)) = moves
            && response.data == Outcome::Done
        {
            counter.inc_by(count);
        }
        Ok(response.data)
    }
}
