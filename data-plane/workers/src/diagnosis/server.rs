//! The server's side of logical replication: its settings, its senders and its slots.

use std::collections::HashMap;

use belfry_postgres::replication::Replication;
use belfry_postgres::slot::Slot;
use belfry_postgres::{DatabaseError, sqlstate};
use belfry_proto::{SlotMode, SlotReport, WorkerKind};
use serde::Deserialize;
use sqlx::PgConnection;

use super::{Findings, Site, fetch_json, fix, listed};

const MIB: u64 = 1024 * 1024;

/// A slot that is this far behind is worth a word.
const MUCH_WAL: u64 = 64 * MIB;

/// Beyond those that are needed, when a limit is raised.
const SPARE: usize = 8;

#[derive(Deserialize)]
struct Server {
    role: String,
    settings: HashMap<String, Setting>,
    /// Of all databases and all tenants.
    slots: Vec<SlotState>,
    senders: usize,
    /// The names of the readers that are not Belfry's.
    standbys: Vec<String>,
    has_other_sync_standby: bool,
    long_writers: Vec<i32>,
}

#[derive(Deserialize)]
struct Setting {
    value: String,
    /// Then no file can change it.
    is_from_command: bool,
    needs_restart: bool,
}

#[derive(Deserialize)]
struct SlotState {
    name: String,
    is_active: bool,
    is_lost: bool,
    retained_bytes: u64,
    lag_bytes: u64,
}

/// Checks that `workers` can stream. Gives the time zone in which they would.
pub(super) async fn check(
    connection: &mut PgConnection,
    site: Site<'_>,
    workers: &[WorkerKind],
    findings: &mut Findings,
) -> Result<Option<String>, DatabaseError> {
    let long = site.timings.subscribe_wait.as_millis() as i64;
    let query = sqlx::query_scalar(include_str!("sql/server.sql")).bind(long);
    let server: Server = fetch_json(connection, query).await?;
    let names: Vec<_> =
        workers.iter().map(|&kind| Slot::of(kind, site.tenant, site.database).name).collect();
    server.check_settings(site, findings);
    server.check_room(&names, findings);
    server.check_slots(&names, findings);
    if server.senders >= server.number("max_wal_senders") {
        return Ok(None);
    }
    // Only trying tells: hosted services grant replication through roles of their own.
    let publication = &site.database.publication;
    match Replication::connect(site.database, "unread", publication, "belfry doctor").await {
        Ok((_, system)) => return Ok(Some(system.time_zone)),
        Err(error) if error.is(sqlstate::INSUFFICIENT_PRIVILEGE) => findings.fault(
            "replication_privilege",
            format!("{} may not read the WAL, so nothing is streamed.", server.role),
            format!("alter role {} replication;", server.role),
        ),
        Err(error) if error.message.contains("max_wal_senders") => findings.unchecked(
            "A replication connection could not be tried, since another has just taken the last sender.",
            "Check again.",
        ),
        Err(error) => findings.fault(
            "replication_connection",
            format!("SQL works, but a replication connection fails: {}.", error.cause()),
            "Point the tenant's `db_host` and `db_port` at Postgres itself, not at a pooler."
                .to_owned(),
        ),
    }
    Ok(None)
}

impl Server {
    fn value(&self, name: &str) -> &str {
        self.settings.get(name).map_or("", |setting| &setting.value)
    }

    fn number(&self, name: &str) -> usize {
        self.value(name).parse().unwrap_or_default()
    }

    fn set(&self, name: &str, value: &str) -> String {
        let statement = format!("alter system set {name} = {};", fix::literal(value));
        match self.settings.get(name) {
            Some(Setting { is_from_command: true, .. }) => {
                let setting = fix::shell_word(&format!("{name}={value}"));
                format!("Restart Postgres with `-c {setting}` on its command line.")
            }
            Some(Setting { needs_restart: true, .. }) => {
                format!("-- Restart Postgres afterwards.\n{statement}")
            }
            _ => format!("{statement}\nselect pg_reload_conf();"),
        }
    }

    fn check_settings(&self, site: Site<'_>, findings: &mut Findings) {
        let level = self.value("wal_level");
        if level != "logical" {
            let message = format!(
                "wal_level is {level}, so no change and no broadcast from SQL is streamed."
            );
            findings.fault("wal_level", message, self.set("wal_level", "logical"));
        }
        if self.value("synchronous_standby_names").contains('*') {
            findings.add(
                !self.has_other_sync_standby,
                "synchronous_standby",
                format!(
                    "synchronous_standby_names has *, which takes Belfry's reader for a standby. Commits would \
                     wait for it, so it stops. Name the real standbys; those connected now are: {}. With no \
                     name, commits wait for none; otherwise until as many are connected as it asks for.",
                    listed(&self.standbys)
                ),
                self.set("synchronous_standby_names", &self.without_wildcard()),
            );
        }
        let cost =
            "Each time a worker moves or reconnects, channels are told of a gap and must refetch.";
        let bound = self.set("max_slot_wal_keep_size", "1GB");
        match (site.database.slot_mode(), self.value("max_slot_wal_keep_size") == "-1") {
            (SlotMode::Temporary, _) => findings.advice(
                "temporary_slots",
                format!("The tenant's `slot_mode` makes the slots temporary. {cost}"),
                fix::setting("slot_mode", "auto"),
            ),
            (SlotMode::Auto, true) => findings.advice(
                "temporary_slots",
                format!("max_slot_wal_keep_size has no bound, so the slots are temporary. {cost}"),
                bound,
            ),
            (SlotMode::Durable, true) => findings.advice(
                "unbounded_wal",
                "max_slot_wal_keep_size has no bound, so a durable slot that nothing reads can fill the disk.",
                bound,
            ),
            (_, false) => {}
        }
    }

    /// `synchronous_standby_names` with the real standbys for its `*`. Commits wait for as many.
    fn without_wildcard(&self) -> String {
        if self.standbys.is_empty() {
            return String::new();
        }
        let names = self.value("synchronous_standby_names").replace("\"*\"", "*");
        names.replace('*', &self.standbys.join(","))
    }

    /// For the slots `names`, and their readers.
    fn check_room(&self, names: &[String], findings: &mut Findings) {
        let own = || self.slots.iter().filter(|slot| names.contains(&slot.name));
        let reading = own().filter(|slot| slot.is_active).count();
        for (setting, used, needed) in [
            ("max_replication_slots", self.slots.len(), names.len() - own().count()),
            ("max_wal_senders", self.senders, names.len() - reading),
        ] {
            let limit = self.number(setting);
            if used + needed > limit {
                findings.fault(
                    setting,
                    format!(
                        "{setting} is {limit}, with {used} in use, and the tenant needs {needed} more."
                    ),
                    self.set(setting, &(used + needed + SPARE).to_string()),
                );
            }
        }
        if reading < names.len() && !self.long_writers.is_empty() {
            let pids: Vec<_> = self.long_writers.iter().map(i32::to_string).collect();
            findings.advice(
                "open_transaction",
                format!(
                    "A new slot waits for every open write transaction, and these backends have a long one: {}.",
                    listed(&pids)
                ),
                format!(
                    "-- This undoes their work.\n{}",
                    fix::for_each(&pids, |pid| format!("select pg_terminate_backend({pid});"))
                ),
            );
        }
    }

    fn check_slots(&self, names: &[String], findings: &mut Findings) {
        let mut own = Vec::new();
        for &SlotState { ref name, is_active, is_lost, retained_bytes, lag_bytes } in &self.slots {
            let is_own = names.contains(name);
            let drop = format!("select pg_drop_replication_slot({});", fix::literal(name));
            if is_own && is_lost {
                let message = format!(
                    "The slot {name} fell behind by more than max_slot_wal_keep_size, and is lost. The next worker makes it anew."
                );
                findings.advice("slot_lost", message, drop);
            } else if !is_active && retained_bytes >= MUCH_WAL {
                let message = format!(
                    "Nothing reads the slot {name}, which holds {} MiB of WAL. Drop it if its reader is gone for good.",
                    retained_bytes / MIB
                );
                findings.advice("slot_unread", message, drop);
            } else if is_own && lag_bytes >= MUCH_WAL {
                findings.advice(
                    "slot_lag",
                    format!("The reader of the slot {name} is {} MiB behind.", lag_bytes / MIB),
                    "If it does not catch up, look for a slow policy, a slow network or an overloaded node."
                        .to_owned(),
                );
            }
            if is_own {
                let name = name.clone();
                own.push(SlotReport { name, is_active, retained_bytes, lag_bytes });
            }
        }
        findings.slots = Some(own);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_fix_of_a_wildcard_keeps_the_quorum_and_is_one_word_to_a_shell() {
        let name = "synchronous_standby_names";
        let server: Server = serde_json::from_value(json!({
            "settings": {name: {"value": "ANY 2 (*)", "is_from_command": true, "needs_restart": false}},
            "standbys": ["east", "\"ann's\""],
            "role": "belfry", "slots": [], "senders": 2, "has_other_sync_standby": true, "long_writers": [],
        }))
        .unwrap();
        let fix = server.set(name, &server.without_wildcard());
        assert!(
            fix.contains(r#"`-c 'synchronous_standby_names=ANY 2 (east,"ann'\''s")'`"#),
            "{fix}"
        );
    }
}
