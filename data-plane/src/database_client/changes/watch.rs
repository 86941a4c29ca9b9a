//! A channel's hold on its subscription.

use std::sync::Arc;

use belfry_fanout::JoinedChannel;
use belfry_proto::DetachedBinding;
use belfry_protocol::{Bindings, lasting_claims};
use tokio::sync::watch;

use super::Changes;
use super::binding_state::BindingState;
use super::entry::{Entry, Progress};

/// The subscription ends with it.
pub(crate) struct Watch {
    changes: Arc<Changes>,
    id: u64,
    pub(crate) bindings: Arc<Bindings>,
    pub(crate) progress: watch::Receiver<Progress>,
}

impl Changes {
    /// What it is told and sent goes to `subscription` through the hub, which must be listening.
    pub(crate) fn watch(
        self: &Arc<Self>,
        subscription: JoinedChannel,
        bindings: Arc<Bindings>,
        claims: String,
    ) -> Watch {
        self.watch_from(subscription, (bindings, Vec::new()), claims)
    }

    /// Goes on from where another node has detached it.
    pub(crate) fn adopt(
        self: &Arc<Self>,
        subscription: JoinedChannel,
        detached: Vec<DetachedBinding>,
        claims: String,
    ) -> Watch {
        let entries = detached.iter().filter_map(|it| it.binding.as_ref());
        let entries = entries.map(|it| serde_json::from_str(&it.entry).unwrap_or_default());
        let bindings = Arc::new(Bindings::new(entries.collect(), false));
        let budget = subscription.connection.budget();
        let states = detached.into_iter().map(|it| BindingState::from_proto(it, budget)).collect();
        self.watch_from(subscription, (bindings, states), claims)
    }

    fn watch_from(
        self: &Arc<Self>,
        subscription: JoinedChannel,
        (bindings, states): (Arc<Bindings>, Vec<BindingState>),
        claims: String,
    ) -> Watch {
        self.locator.note_trace();
        self.hub.expect_changes(subscription.clone());
        let (id, progress) =
            self.edit(|all| all.insert(subscription, (bindings.clone(), states), claims));
        Watch { changes: self.clone(), id, bindings, progress }
    }
}

impl Watch {
    /// No change that this node has not had yet is checked under the old claims.
    pub(crate) fn renew(&self, claims: String) {
        self.changes.edit(|subscriptions| subscriptions.renew(self.id, claims));
    }

    /// For a join that is answered early: its channel is sent nothing of what is served, since it
    /// is about to be interrupted. False if the report has come after all.
    pub(crate) fn hold_for_rejoin(&self) -> bool {
        let hold = |entry: &mut Entry| {
            entry.is_held = !matches!(*entry.progress.borrow(), Progress::Reported { .. });
            entry.is_held
        };
        self.with_entry(hold) == Some(true)
    }

    /// Hands it to a rejoin, unless that asks for something else or the subscription has ended.
    pub(crate) fn move_to(
        self,
        subscription: &JoinedChannel,
        bindings: &Bindings,
        claims: &str,
    ) -> Option<Self> {
        if *self.bindings != *bindings || bindings.has_snapshot() {
            return None;
        }
        let old = self.with_entry(|entry| entry.claims.clone())?;
        if old != claims {
            // A refreshed token keeps its place, or every rejoin could be late again.
            if lasting_claims(&old) != lasting_claims(claims) {
                return None;
            }
            self.renew(claims.into());
        }
        let hub = &self.changes.hub;
        hub.expect_changes(subscription.clone());
        let moved = self.with_entry(|entry| {
            (entry.subscription, entry.is_held) = (subscription.clone(), false);
            entry.tell_again(hub);
        });
        moved.map(|()| self)
    }

    /// For a resumable channel that loses its client, or gets it back.
    pub(crate) fn send_to(&self, subscription: &JoinedChannel) {
        self.with_entry(|entry| entry.subscription = subscription.clone());
    }

    /// For the join that has resumed it, once the hub listens. `bindings` have the same entries.
    pub(crate) fn resume(&mut self, bindings: Arc<Bindings>, claims: String) {
        self.bindings = bindings;
        let hub = &self.changes.hub;
        let is_renewed = self.with_entry(|entry| {
            hub.expect_changes(entry.subscription.clone());
            if entry.claims == claims {
                entry.tell_again(hub);
            }
            entry.claims != claims
        });
        if is_renewed == Some(true) {
            self.renew(claims);
        }
    }

    /// Gives the subscription up, for another node. The worker keeps what that is still to get
    /// until this is dropped. `None` if it has ended.
    pub(crate) fn detach(&self) -> Option<Vec<DetachedBinding>> {
        self.changes.edit(|subscriptions| subscriptions.detach(self.id))
    }

    /// `None` if it has ended.
    fn with_entry<T>(&self, work: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.changes.subscriptions.lock().get_mut(self.id).map(work)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.changes.edit(|subscriptions| {
            subscriptions.remove(self.id);
            subscriptions.unpin(self.id);
        });
    }
}
