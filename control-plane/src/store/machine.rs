//! Applies committed entries to the state in memory, and snapshots it.

use std::io::Cursor;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use openraft::storage::RaftStateMachine;
use openraft::{
    Entry, EntryPayload, LogId, RaftSnapshotBuilder, Snapshot, StorageIOError, StoredMembership,
};
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use tokio::sync::watch;

use super::error::{StoreError, Stored};
use super::identity::IdentityFile;
use super::snapshot::{self, Meta};
use crate::raft::{MemberInfo, RaftId, Types};
use crate::state::{Change, ClusterState, Outcome};
use crate::tenant::TenantRecord;

type Listener = Box<dyn Fn(&Change) + Send + Sync>;

/// This member's copy of the state.
#[derive(Default)]
pub(crate) struct Replica {
    applied: RwLock<Applied>,
    listener: OnceLock<Listener>,
}

#[derive(Clone, Default)]
struct Applied {
    last: Option<LogId<RaftId>>,
    membership: StoredMembership<RaftId, MemberInfo>,
    state: ClusterState,
}

impl Replica {
    pub(crate) fn state(&self) -> MappedRwLockReadGuard<'_, ClusterState> {
        RwLockReadGuard::map(self.applied.read(), |applied| &applied.state)
    }

    pub(crate) fn tenant(&self, id: &str) -> Option<Arc<TenantRecord>> {
        self.state().tenants.get(id).cloned()
    }

    /// `listener` hears of each change after it is visible, and before its write returns.
    pub(crate) fn on_change(&self, listener: impl Fn(&Change) + Send + Sync + 'static) {
        self.listener.get_or_init(|| Box::new(listener));
    }

    /// As committed. Raft's own may be ahead.
    pub(crate) fn membership(&self) -> StoredMembership<RaftId, MemberInfo> {
        self.applied.read().membership.clone()
    }

    pub(crate) fn apply(&self, entries: impl IntoIterator<Item = Entry<Types>>) -> Vec<Outcome> {
        let (mut outcomes, mut changes) = (Vec::new(), Vec::new());
        for Entry { log_id, payload } in entries {
            let mut applied = self.applied.write();
            applied.last = Some(log_id);
            outcomes.push(match payload {
                EntryPayload::Normal(command) => applied.state.apply(command, &mut changes),
                EntryPayload::Membership(membership) => {
                    applied.membership = StoredMembership::new(Some(log_id), membership);
                    changes.push(Change::Cluster);
                    Outcome::Done
                }
                EntryPayload::Blank => Outcome::Done,
            });
        }
        if let Some(listener) = self.listener.get() {
            changes.iter().for_each(listener);
        }
        outcomes
    }

    pub(crate) fn last_applied(&self) -> Option<LogId<RaftId>> {
        self.applied.read().last
    }
}

#[derive(Clone)]
pub(crate) struct StateMachine {
    replica: Arc<Replica>,
    path: Arc<PathBuf>,
    identity: Arc<IdentityFile>,
    /// Where the file's snapshot ends. One that was slow to build must not replace a later one.
    saved: watch::Sender<Option<LogId<RaftId>>>,
    saving: Arc<Mutex<()>>,
}

impl StateMachine {
    pub(super) fn load(path: PathBuf, identity: Arc<IdentityFile>) -> Result<Self, StoreError> {
        let (replica, saved, saving) = Default::default();
        let machine = Self { replica, path: path.into(), identity, saved, saving };
        if let Some((meta, json)) = snapshot::read(&machine.path)? {
            machine.saved.send_replace(meta.last_log_id);
            *machine.replica.applied.write() = machine.parse(meta, &json)?;
        }
        Ok(machine)
    }

    pub(crate) fn replica(&self) -> &Arc<Replica> {
        &self.replica
    }

    /// Where the snapshot on disk ends.
    pub(super) fn snapshot_end(&self) -> watch::Receiver<Option<LogId<RaftId>>> {
        self.saved.subscribe()
    }

    fn parse(&self, meta: Meta, json: &[u8]) -> Result<Applied, StoreError> {
        let state = ClusterState::from_json(json)
            .map_err(|error| StoreError::damaged(&self.path, error))?;
        Ok(Applied { last: meta.last_log_id, membership: meta.last_membership, state })
    }

    fn save(&self, format: u32, meta: &Meta, json: &[u8]) -> Result<(), StoreError> {
        let _one_at_a_time = self.saving.lock();
        if meta.last_log_id >= *self.saved.borrow() {
            self.identity.raise_format(format)?;
            snapshot::write(&self.path, format, meta, json)?;
            self.saved.send_replace(meta.last_log_id);
        }
        Ok(())
    }

    async fn off_runtime<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T, StoreError> + Send + 'static,
    ) -> Stored<T> {
        let machine = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&machine)).await;
        let done = done.map_err(|error| StorageIOError::write_snapshot(None, &error))?;
        Ok(done.map_err(|error| StorageIOError::write_snapshot(None, &error))?)
    }
}

fn in_memory(meta: Meta, json: Vec<u8>) -> Snapshot<Types> {
    Snapshot { meta, snapshot: Box::new(Cursor::new(json)) }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        self.off_runtime(|machine| {
            let Applied { last, membership, state } = machine.replica.applied.read().clone();
            let snapshot_id = uuid::Uuid::new_v4().to_string();
            let meta = Meta { last_log_id: last, last_membership: membership, snapshot_id };
            let json = serde_json::to_vec(&state).expect("the state is plain data");
            machine.save(state.format(), &meta, &json)?;
            Ok(in_memory(meta, json))
        })
        .await
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> Stored<(Option<LogId<RaftId>>, StoredMembership<RaftId, MemberInfo>)> {
        let applied = self.replica.applied.read();
        Ok((applied.last, applied.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> Stored<Vec<Outcome>>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
    {
        Ok(self.replica.apply(entries))
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(&mut self, meta: &Meta, json: Box<Cursor<Vec<u8>>>) -> Stored<()> {
        let meta = meta.clone();
        self.off_runtime(move |machine| {
            let applied = machine.parse(meta.clone(), json.get_ref())?;
            machine.save(applied.state.format(), &meta, json.get_ref())?;
            *machine.replica.applied.write() = applied;
            if let Some(listener) = machine.replica.listener.get() {
                listener(&Change::Everything);
            }
            Ok(())
        })
        .await
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let saved = self.off_runtime(|machine| snapshot::read(&machine.path)).await?;
        Ok(saved.map(|(meta, json)| in_memory(meta, json)))
    }
}
