//! When the engine looks at the publication, and what a change there means for its subscribers.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_postgres::{Trouble, Visibility};
use belfry_proto::GapCause;
use belfry_rls::{Change, Court, Start};
use tokio::time::{Instant, sleep};

use super::engine::{Engine, VISIBILITY_RETRY};
use super::lane::Lane;
use super::publication::Upheaval;
use super::stream::Wanted;
use crate::lease::moved;

impl Engine {
    /// Reads the publication. Returns the start for bindings that are made now: an app's first fetch
    /// misses the commits that are not visible yet, also those that the stream has passed.
    pub(super) async fn look(&mut self, court: &mut Court) -> Result<Start, Trouble> {
        let term = &self.worker.term;
        let mut look = self
            .publication
            .look(court.connection(), &term.database.publication, &term.slot.name)
            .await?;
        if term.has_moved_from(look.server, court.opened_at) {
            return Err(moved());
        }
        court.set_search_path(look.search_path.as_deref()).await?;
        let seen = Visibility::read(&look.snapshot)?;
        court.note_snapshot(&seen);
        self.look_at = Instant::now() + term.timings().publication_check;
        self.unseen.retain(|&(_, xid)| !seen.sees(xid));

        if look.publication != self.publication.version {
            self.registry
                .served()
                .for_each(|id| self.outgoing.gaps.end(id, GapCause::Publication, ""));
            self.relations.clear();
        }
        if let Some(Upheaval { renewed, reshaped }) = self.publication.update(&mut look) {
            for table in reshaped {
                self.registry
                    .views
                    .of_table(table)
                    .for_each(|view| view.end_lists(&mut self.outgoing.gaps));
            }
            for table in renewed {
                self.registry
                    .views
                    .of_table(table)
                    .for_each(|view| view.end_all(GapCause::Publication, &mut self.outgoing.gaps));
            }
            self.is_rebind_due = true;
        }
        if self.lane == Lane::Fast {
            let would_be_standby =
                look.is_standby || self.standby_names.as_ref() == Some(&look.standby_names);
            self.standby_names = would_be_standby.then_some(look.standby_names);
            let wanted = Some(Wanted { publication: look.publication, would_be_standby });
            self.worker.wanted.send_if_modified(|known| std::mem::replace(known, wanted) != wanted);
        }
        Ok(Start {
            from: self.unseen.first().map_or(self.cursor, |&(position, _)| position),
            seen: seen.into(),
            seen_before: look.wal_inserted,
            round: self.round,
        })
    }

    /// Looks at the publication if a table is new or has had DDL, so that it takes effect with the
    /// first change. True if it has looked.
    pub(super) async fn meet_new_relations(
        &mut self,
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
        let deadline = Instant::now() + self.worker.term.timings().heartbeat;
        loop {
            let seen = self.look(court).await?.seen;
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
