//! Has the replay buffer's next changes checked, and sends what comes of them.
//!
//! A batch is whatever has arrived during the last one, so batches grow with the load and no timer
//! adds delay. Subscriptions that start behind the cursor are served alone until they have caught
//! up.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_accounting::Timed;
use belfry_postgres::DatabaseError;
use belfry_rls::{Batch, Change, Delivery, PolicyExecutor, TableRole};
use belfry_shared::tasks::failpoint;
use indexmap::IndexMap;
use tokio::time::Instant;

use super::poller::Poller;
use super::state::LaneState;
use super::trailing::WorkerPast;

/// A batch ends with the change that takes it past any of these. The cost is in candidates.
const MAX_BATCH_CHANGES: usize = 1000;
const MAX_BATCH_BYTES: usize = 1024 * 1024;
const MAX_BATCH_COST: usize = 2_000_000;

/// False if there was nothing to do.
pub(super) async fn check_batch(
    state: &mut LaneState,
    poller: &mut Poller,
    executor: &mut PolicyExecutor,
) -> Result<bool, DatabaseError> {
    let from = state.cursor.position();
    let (mut changes, mut to) = {
        let replay_buffer = state.worker.lease.replay_buffer.lock();
        if replay_buffer.restarts() != state.cursor.restarts
            || replay_buffer.origin() != state.cursor.origin
        {
            return Ok(true);
        }
        replay_buffer.events_from(from, MAX_BATCH_CHANGES, MAX_BATCH_BYTES)
    };
    if state.cursor.behind.is_some() {
        to = to.min(state.cursor.next);
        changes.retain(|change| change.position < to);
    } else if poller.meet_new_relations(state, executor, &changes).await? {
        return Ok(true);
    }
    let (changes, rest) = changes.split_at(batch_len(state, before_ddl(&changes)));
    let to = rest.first().map_or(to, |next| next.position);
    if !changes.is_empty() {
        failpoint("engine");
    }
    let Some(deliveries) = evaluate(state, executor, changes).await? else { return Ok(true) };
    if executor.has_short_timeout {
        // Their nodes drop what this batch has for them, and the slow lane checks it again.
        let too_slow = state.outgoing.gaps.take_timed_out();
        state.move_out(too_slow);
    }

    let commits = changes.chunk_by(|one, other| one.commit.xid == other.commit.xid);
    state.cursor.advance(to, commits.map(|alike| (alike[0].position, alike[0].commit.xid)));
    state.flush(&deliveries, from);
    Ok(to != from)
}

/// Up to where the stream describes a table anew. A batch has one trailing snapshot, and one from
/// before a rewrite would show the later changes an empty table.
fn before_ddl(changes: &[Arc<Change>]) -> &[Arc<Change>] {
    let (mut described, mut length) = (HashMap::new(), 0);
    for alike in changes.chunk_by(|one, other| Arc::ptr_eq(&one.row.relation, &other.row.relation))
    {
        let relation = &alike[0].row.relation;
        if !Arc::ptr_eq(described.entry(relation.id).or_insert(relation), relation) {
            break;
        }
        length += alike.len();
    }
    &changes[..length]
}

/// How many of `changes` make a batch.
fn batch_len(state: &mut LaneState, changes: &[Arc<Change>]) -> usize {
    let mut cost = 0;
    let fits = |change: &&Arc<Change>| {
        let had_capacity = cost < MAX_BATCH_COST;
        for table in state.publication.with_ancestors(change.row.relation.id) {
            let table_roles = state.registry.table_roles.of_table(table);
            cost += table_roles
                .map(|table_role| table_role.cost(&change.row, &state.worker.lease.database))
                .sum::<usize>();
        }
        had_capacity
    };
    changes.iter().take_while(fits).count()
}

/// Gives each table's changes to its table-roles. The deliveries are in commit order.
/// `None` if one of them needs a smaller batch, for which it has raised its cost.
async fn evaluate(
    state: &mut LaneState,
    executor: &mut PolicyExecutor,
    changes: &[Arc<Change>],
) -> Result<Option<Vec<Delivery>>, DatabaseError> {
    let mut by_table: IndexMap<u32, Vec<&Change>> = IndexMap::new();
    for change in changes {
        for table in state.publication.with_ancestors(change.row.relation.id) {
            by_table.entry(table).or_default().push(change);
        }
    }
    let (lease, started_at) = (&state.worker.lease, Instant::now());
    let (database, round) = (&*lease.database, state.cursor.behind.map(|_| state.cursor.round));
    let visible_by = started_at + lease.timings().commit_visible;
    let past = &WorkerPast { worker: &state.worker, publication: &state.publication };
    let (mut deliveries, mut is_watched) = (Vec::new(), false);
    for (table, changes) in &by_table {
        for table_role in
            state.registry.table_roles.of_table(*table).filter(|table_role| !table_role.is_empty())
        {
            let batch = Batch { database, changes, round, visible_by, past };
            match table_role.evaluate(executor, &batch, &mut state.outgoing.gaps).await? {
                Some(more) => deliveries.extend(more),
                None => return Ok(None),
            }
            is_watched = true;
        }
    }
    for table in by_table.keys() {
        state.registry.table_roles.of_table(*table).for_each(TableRole::note_refusals_sent);
    }
    if is_watched {
        lease.tenant.usage.counters.observe_time(Timed::ChangesCheck, started_at.elapsed());
    }
    deliveries.sort_by_key(|delivery| delivery.position);
    Ok(Some(deliveries))
}
