//! Keeps `realtime.subscription` true, for people and tools to read. Delivery never depends on it.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;

use belfry_postgres::{DatabaseError, Entry, with_connection};
use belfry_proto::DatabaseFault as Fault;
use belfry_rls::binding::Binding;
use belfry_rls::filter::Tree;
use parking_lot::Mutex;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Executor, PgConnection};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::lease::{Backoff, Lease, RETRY};

const ROWS_PER_STATEMENT: usize = 250;

/// An adopted table may lack the later ones.
const COLUMNS: &str = "
    select string_agg(attname, ', ') from pg_attribute
    where attrelid = 'realtime.subscription'::regclass and not attisdropped
      and attname in ('subscription_id', 'entity', 'filters', 'claims', 'action_filter', 'selected_columns')";

const DELETE: &str = "
    delete from realtime.subscription using unnest($1::text[]::uuid[], $2::int8[]) as gone (id, entity)
    where subscription_id = gone.id and subscription.entity = gone.entity::oid";

/// A binding, and one of its tables.
type Key = (Uuid, u32);

#[derive(Default)]
pub(super) struct SubscriptionTable {
    state: Mutex<State>,
    has_changed: Notify,
}

#[derive(Default)]
struct State {
    /// Each with its claims.
    rows: HashMap<Key, (Arc<Binding>, Arc<str>)>,
    unwritten: HashSet<Key>,
    undeleted: Vec<Key>,
    /// The table may hold anything, such as an earlier worker's rows.
    is_unknown: bool,
}

impl SubscriptionTable {
    pub(super) fn insert(&self, id: Uuid, table: u32, binding: Arc<Binding>, claims: Arc<str>) {
        self.edit(|state| {
            state.rows.insert((id, table), (binding, claims));
            state.unwritten.insert((id, table));
        });
    }

    pub(super) fn remove(&self, id: Uuid, table: u32) {
        self.edit(|state| {
            state.rows.remove(&(id, table));
            if !state.unwritten.remove(&(id, table)) && !state.is_unknown {
                state.undeleted.push((id, table));
            }
        });
    }

    pub(super) fn rows(&self) -> usize {
        self.state.lock().rows.len()
    }

    pub(super) fn rewrite(&self) {
        self.edit(|state| state.is_unknown = true);
    }

    fn edit(&self, edit: impl FnOnce(&mut State)) {
        edit(&mut self.state.lock());
        self.has_changed.notify_one();
    }

    pub(super) async fn keep_in_sync<T: Entry + Clone>(&self, lease: &Lease<T>) -> Infallible {
        let (mut backoff, mut columns) = (Backoff::default(), String::new());
        loop {
            self.has_changed.notified().await;
            let tried_at = Instant::now();
            let Err(error) = with_connection(&lease.pool, async |connection| {
                self.write_some(connection, &mut columns).await
            })
            .await
            else {
                continue;
            };
            if error.fault != Fault::Policy {
                self.rewrite();
                sleep(backoff.after(tried_at)).await;
            } else if lease.tenant.usage.is_due_to_log("realtime.subscription") {
                // A trigger's own message can quote claims.
                tracing::warn!(tenant = %lease.tenant.id, sqlstate = error.sqlstate, "realtime.subscription refuses a write, and does not list all bindings");
            }
            sleep(RETRY).await;
        }
    }

    async fn write_some(
        &self,
        connection: &mut PgConnection,
        columns: &mut String,
    ) -> Result<(), DatabaseError> {
        if self.begin_rewrite() {
            *columns = sqlx::query_scalar::<_, Option<String>>(COLUMNS)
                .fetch_one(&mut *connection)
                .await?
                .unwrap_or_default();
            // Its commits need not wait for a disk, or for a standby.
            connection
                .execute("set local synchronous_commit = off; delete from realtime.subscription")
                .await?;
        }
        let (gone, rows) = self.take_some();
        if !gone.is_empty() {
            let (ids, tables): (Vec<_>, Vec<_>) =
                gone.into_iter().map(|(id, table)| (id.to_string(), i64::from(table))).unzip();
            sqlx::query(DELETE).bind(ids).bind(tables).execute(&mut *connection).await?;
        }
        let sql = format!(
            "insert into realtime.subscription ({columns}) select {columns} from jsonb_populate_recordset(null::realtime.subscription, $1::jsonb)"
        );
        // Supabase Realtime's trigger refuses some rows, which must not keep the others out.
        let (mut groups, mut outcome) = (vec![&rows[..]], Ok(()));
        while let Some(rows) = groups.pop().filter(|rows| !rows.is_empty()) {
            let query = sqlx::query(AssertSqlSafe(sql.as_str())).bind(json!(rows).to_string());
            match query.execute(&mut *connection).await.map_err(DatabaseError::from) {
                Err(error) if error.fault != Fault::Policy => return Err(error),
                Err(_) if rows.len() > 1 => groups.extend(rows.chunks(1)),
                inserted => outcome = outcome.and(inserted.map(drop)),
            }
        }
        outcome
    }

    fn begin_rewrite(&self) -> bool {
        let state = &mut *self.state.lock();
        if state.is_unknown {
            (state.unwritten, state.undeleted) = (state.rows.keys().copied().collect(), Vec::new());
        }
        std::mem::take(&mut state.is_unknown)
    }

    /// Those to delete, and then those to insert.
    fn take_some(&self) -> (Vec<Key>, Vec<Value>) {
        let state = &mut *self.state.lock();
        let keys: Vec<_> = state.unwritten.extract_if(|_| true).take(ROWS_PER_STATEMENT).collect();
        if !state.unwritten.is_empty() {
            self.has_changed.notify_one();
        }
        let rows = keys.iter().filter_map(|key| {
            state.rows.get(key).map(|(binding, claims)| row(*key, binding, claims))
        });
        (std::mem::take(&mut state.undeleted), rows.collect())
    }
}

/// The table cannot represent `or`, or the operators on collections,
/// so it lists the other conditions.
fn row((id, table): Key, binding: &Binding, claims: &str) -> Value {
    let parts =
        if let Some(Tree::Group { parts, .. }) = &binding.filter { &parts[..] } else { &[] };
    let conditions = parts
        .iter()
        .filter_map(|part| if let Tree::Leaf(condition) = part { Some(condition) } else { None });
    let mut conditions: Vec<_> =
        conditions.filter(|condition| !condition.operator.takes_collection()).collect();
    conditions.sort_by_key(|condition| {
        (&condition.column, condition.operator as usize, &condition.value)
    });
    let filters = conditions.into_iter().map(|condition| {
        json!({"column_name": condition.column, "op": condition.operator.name(), "value": condition.value, "negate": condition.is_negated})
    });
    json!({
        "subscription_id": id,
        "entity": table.to_string(),
        "filters": filters.collect::<Value>(),
        "claims": serde_json::from_str::<Value>(claims).unwrap_or_default(),
        "action_filter": binding.event(),
        "selected_columns": binding.form.select,
    })
}
