//! Polls the publication, and says what a change there means for its subscribers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::{Relation, Trouble, Visibility};
use belfry_proto::GapCause;
use belfry_rls::{Change, Court, Start};
use tokio::time::{Instant, sleep};

use super::lane::Lane;
use super::publication::Upheaval;
use super::state::LaneState;
use super::stream::Wanted;
use crate::lease::moved;

/// Between two polls, while a subscription or a new table waits for a commit to become visible.
pub(super) const VISIBILITY_RETRY: Duration = Duration::from_millis(5);

pub(super) struct Poller {
    pub(super) due_at: Instant,
    /// The publication has changed since the bindings were last put on its tables.
    pub(super) is_rebind_due: bool,
    /// As the stream last described each table. It does so anew after any DDL.
    relations: HashMap<u32, Arc<Relation>>,
    /// The `synchronous_standby_names` under which the reader was taken for a standby.
    standby_names: Option<String>,
}

impl Poller {
    pub(super) fn new() -> Self {
        let (is_rebind_due, relations, standby_names) = Default::default();
        Self { due_at: Instant::now(), is_rebind_due, relations, standby_names }
    }

    /// Reads the publication. Returns the start for bindings that are made now.
    pub(super) async fn look(
        &mut self,
        state: &mut LaneState,
        court: &mut Court,
    ) -> Result<Start, Trouble> {
        let term = &state.worker.term;
        let mut look = state
            .publication
            .look(court.connection(), &term.database.publication, &term.slot.name)
            .await?;
        if term.has_moved_from(look.server, court.opened_at) {
            return Err(moved());
        }
        court.set_search_path(look.search_path.as_deref()).await?;
        let seen = Visibility::read(&look.snapshot)?;
        court.note_snapshot(&seen);
        self.due_at = Instant::now() + term.timings().publication_check;
        state.cursor.note_visible(&seen);

        if look.publication != state.publication.version {
            state
                .registry
                .served()
                .for_each(|id| state.outgoing.gaps.end(id, GapCause::Publication, ""));
            self.relations.clear();
        }
        if let Some(Upheaval { renewed, reshaped }) = state.publication.update(&mut look) {
            for table in reshaped {
                state
                    .registry
                    .views
                    .of_table(table)
                    .for_each(|view| view.end_lists(&mut state.outgoing.gaps));
            }
            for table in renewed {
                state
                    .registry
                    .views
                    .of_table(table)
                    .for_each(|view| view.end_all(GapCause::Publication, &mut state.outgoing.gaps));
            }
            self.is_rebind_due = true;
        }
        if state.lane == Lane::Fast {
            let would_be_standby =
                look.is_standby || self.standby_names.as_ref() == Some(&look.standby_names);
            self.standby_names = would_be_standby.then_some(look.standby_names);
            let wanted = Some(Wanted { publication: look.publication, would_be_standby });
            state
                .worker
                .wanted
                .send_if_modified(|known| std::mem::replace(known, wanted) != wanted);
        }
        Ok(Start {
            from: state.cursor.first_unseen(),
            seen: seen.into(),
            seen_before: look.wal_inserted,
            round: state.cursor.round,
        })
    }

    /// Polls the publication if a table is new or has had DDL, so that it takes effect with the
    /// first change. True if it has.
    pub(super) async fn meet_new_relations(
        &mut self,
        state: &mut LaneState,
        court: &mut Court,
        changes: &[Arc<Change>],
    ) -> Result<bool, Trouble> {
        let latest: HashMap<_, _> = changes
            .chunk_by(|one, other| Arc::ptr_eq(&one.row.relation, &other.row.relation))
            .map(|alike| (alike[0].row.relation.id, &alike[0]))
            .collect();
        let is_new = |change: &&Arc<Change>| {
            self.relations
                .get(&change.row.relation.id)
                .is_none_or(|known| !Arc::ptr_eq(known, &change.row.relation))
        };
        let new: Vec<_> = latest.into_values().filter(is_new).collect();
        if new.is_empty() {
            return Ok(false);
        }
        // The DDL may be in the change's own transaction.
        let deadline = Instant::now() + state.worker.term.timings().heartbeat;
        loop {
            let seen = self.look(state, court).await?.seen;
            if new.iter().all(|change| seen.sees(change.commit.xid)) || Instant::now() >= deadline {
                break;
            }
            sleep(VISIBILITY_RETRY).await;
        }
        self.relations.extend(
            new.into_iter().map(|change| (change.row.relation.id, change.row.relation.clone())),
        );
        Ok(true)
    }
}
