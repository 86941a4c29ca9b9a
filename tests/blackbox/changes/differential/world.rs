//! One seed's database and subscribers, played in rounds. Subscribers, policies and grants change
//! only before a round's writes are committed, because the check takes those as of its own time.
//! Memberships may also change once among the writes.

use belfry_test_support::changes::{Dice, Subscriber, anon};
use belfry_test_support::connect::Database;
use belfry_test_support::{Format, Tenant};
use futures_util::future::join_all;

use super::binding::Binding;
use super::columns::{EXTRA, USERS};
use super::due::{Change, Move};
use super::identity::draw_claims;
use super::oracle::{Grants, Oracle, Version};
use super::policies::Rules;
use super::setting::{Servers, Setting};
use super::table::{ROWS, ReplicaIdentity, Table};
use super::watcher::Watcher;
use super::writes::{Rows, Write};

const WATCHERS: usize = 8;

/// Changes to what a policy means that leave the policy itself alone.
const UPHEAVALS: &[&str] = &[
    "grant staff to editor",
    "revoke staff from editor",
    "alter role service_role bypassrls",
    "alter role service_role nobypassrls",
    "revoke usage on schema \"app-v2\" from public; grant usage on schema \"app-v2\" to authenticated, unprivileged",
    "grant usage on schema \"app-v2\" to public",
];

/// Bodies of `my_team()`.
const TEAMS: &[&str] = &[
    "current_setting('request.jwt.claims', true)::jsonb ->> 'team'",
    "lower(auth.jwt() ->> 'team')",
    "'blue'",
];

pub(super) struct World {
    pub(super) setting: Setting,
    pub(super) tables: Vec<Table>,
    pub(super) grants: Grants,
    pub(super) watchers: Vec<Watcher>,
    pub(super) oracle: Oracle,
    pub(super) dice: Dice,
    /// Of the last round.
    pub(super) moved: Move,
    rows: Vec<Rows>,
    pub(super) tenant: Tenant,
    pub(super) database: Database,
}

impl World {
    pub(super) async fn create(servers: &Servers, name: &str, seed: u64) -> Self {
        let mut dice = Dice::new(seed);
        let setting = servers.draw_setting(&mut dice).await;
        let (tenant, database) = servers.add(name, &setting).await;
        let mut oracle = Oracle(database.connect().await.unwrap());
        let zone = setting.time_zone;
        oracle
            .run(&format!(
                "set search_path = public, extensions, addons, acl; set timezone = '{zone}'"
            ))
            .await;

        let schema = dice.pick(&["public", "app-v2"]);
        let draw = |name| Table::draw(&mut dice, schema, name, &setting);
        let mut tables = Vec::from(["docs", "My Notes"].map(draw));
        // Postgres 18 refuses to update such a table otherwise.
        let publishes_generated = setting.version >= 18
            && tables.iter().any(|it| it.has_generated() && it.identity == ReplicaIdentity::Full);
        if publishes_generated {
            oracle
                .run("alter publication supabase_realtime set (publish_generated_columns = stored)")
                .await;
        }
        for table in &mut tables {
            table.rules = Rules::draw(&mut dice, table);
            oracle.run(&format!("{};\n{}", table.definition(), table.rules.sql)).await;
        }
        Self {
            grants: oracle.grants(&tables).await,
            rows: vec![Rows::default(); tables.len()],
            watchers: Vec::new(),
            setting,
            tables,
            oracle,
            dice,
            moved: Move::default(),
            tenant,
            database,
        }
    }

    /// Its tables as they are now, for a failure's report.
    pub(super) fn describe(&self, role: &str) -> String {
        let tables = self.tables.iter().zip(&self.grants[role]).map(|(table, access)| {
            format!("\n{};\n{};\n-- {access:?}\n", table.definition(), table.rules.sql)
        });
        format!("{:?}\n{}", self.setting, tables.collect::<String>())
    }

    /// Returns the changes that it committed, in order.
    pub(super) async fn play_round(&mut self) -> Vec<Change> {
        self.gather_watchers().await;
        let mut round = Round { is_calm: self.dice.percent(40), ..Round::default() };
        self.change_rules(&mut round).await;
        self.renew_trailing_snapshot().await;
        self.moved = Move::default();
        let moves_at = self.dice.number(0..=9);
        for transaction in 0..self.dice.number(3..=6) {
            if transaction == moves_at {
                self.move_members(&mut round).await;
            }
            self.transact(&mut round).await;
            let lucky = self.dice.number(0..=4 * WATCHERS);
            if let Some(watcher) = self.watchers.get_mut(lucky)
                && watcher.suits(&self.grants[watcher.role()])
            {
                watcher.refresh_token(&mut self.dice).await;
            }
        }
        round.changes
    }

    /// A join does that, so that nobody's access is in doubt but in a move.
    async fn renew_trailing_snapshot(&self) {
        Subscriber::connect(&self.tenant, &self.database, Format::V2, anon(), &[])
            .await
            .join()
            .await;
    }

    /// Either a user changes rooms, after some inserts of the same transaction, or a room goes as in a cascade, with its members first.
    async fn move_members(&mut self, round: &mut Round) {
        let (user, room) = (self.dice.pick(USERS), self.dice.number(0..=3));
        let before = self.glimpse().await;
        let is_cascade = self.dice.percent(50);
        let whose =
            if is_cascade { format!("room = {room}") } else { format!("member = '{user}'") };
        self.oracle.run("begin").await;
        let mut inserts = Vec::new();
        for number in (0..self.tables.len()).filter(|_| !is_cascade) {
            for row in self.rows[number].vacant().into_iter().take(2) {
                let write =
                    self.rows[number].draw_write(&mut self.dice, &self.tables[number], row, &[]);
                self.oracle.run(&write.sql).await;
                inserts.push((number, write));
            }
        }
        self.oracle
            .run(&format!(
                "delete from members where {whose}; delete from own_memberships where {whose}"
            ))
            .await;
        if !is_cascade {
            let add = |table| format!("insert into {table} values ('{user}', {room});");
            self.oracle.run(&["members", "own_memberships"].map(add).concat()).await;
        }
        for (number, row, version) in
            before.iter().filter(|it| is_cascade && it.2.row["room"] == room)
        {
            let write = self.rows[*number].delete(&self.tables[*number], *row);
            self.oracle.run(&write.sql).await;
            self.record(round, *number, write, Some(version.clone())).await;
        }
        round.has_moved = true;
        for (number, write) in inserts {
            self.record(round, number, write, None).await;
        }
        self.oracle.run("commit").await;

        let is_moved = |&at: &usize| is_cascade || self.watchers[at].claims["sub"] == user;
        let watchers = (0..self.watchers.len()).filter(is_moved).collect();
        let glimpses = before.into_iter().chain(self.glimpse().await);
        self.moved =
            Move { watchers, glimpses: glimpses.map(|(table, _, it)| (table, it)).collect() };
    }

    /// Every row, with its table and its number.
    async fn glimpse(&mut self) -> Vec<(usize, usize, Version)> {
        let mut glimpses = Vec::new();
        for number in 0..self.tables.len() {
            for row in self.rows[number].held() {
                glimpses.push((number, row, self.version(number, Some(row)).await.unwrap()));
            }
        }
        glimpses
    }

    async fn gather_watchers(&mut self) {
        let Self { dice, grants, tables, watchers, .. } = self;
        watchers.retain(|watcher| dice.percent(75) && watcher.suits(&grants[watcher.role()]));
        join_all(watchers.iter_mut().map(Watcher::rejoin_if_told)).await;
        for watcher in dice.some(20, watchers.iter_mut()) {
            watcher.change_token(dice, grants).await;
        }
        let mut joins = Vec::new();
        for _ in watchers.len()..WATCHERS {
            // Some share their claims, and so one answer.
            let twin = watchers.first().filter(|_| dice.percent(15));
            let claims = twin.map_or_else(|| draw_claims(dice), |twin| twin.claims.clone());
            let access = &grants[claims["role"].as_str().unwrap()];
            let bindings = (0..dice.number(1..=3)).map(|_| Binding::draw(dice, tables, access));
            joins.push(Watcher::join(&self.tenant, &self.database, claims, bindings.collect()));
        }
        watchers.extend(join_all(joins).await);
    }

    async fn change_rules(&mut self, round: &mut Round) {
        let dice = &mut self.dice;
        let mut sql = vec!["begin; delete from members; delete from own_memberships".to_owned()];
        for (user, room) in dice.some(45, USERS.iter().flat_map(|it| (0..4).map(move |n| (it, n))))
        {
            let table = dice.pick(&["members", "members", "own_memberships"]);
            sql.push(format!("insert into {table} values ('{user}', {room})"));
        }
        sql.push(
            "insert into own_memberships select member, room from members where room = 1".into(),
        );
        sql.extend(dice.some(12, UPHEAVALS).into_iter().map(|it| it.to_string()));
        sql.push(format!(
            "create or replace function my_team() returns text language sql stable as $$ select {} $$",
            dice.pick(TEAMS)
        ));
        self.oracle.run(&sql.join(";\n")).await;

        let mut early = Vec::new();
        for number in self.dice.some(65, 0..self.tables.len()) {
            let (table, rows) = (&mut self.tables[number], &mut self.rows[number]);
            let mut sql = table.rules.removal(table);
            if self.dice.percent(40) {
                // This row is in the WAL with other columns than the table has at its check.
                if let Some(&row) = rows.vacant().first() {
                    let write = rows.draw_write(&mut self.dice, table, row, &[]);
                    sql += &format!("{};", write.sql);
                    early.push((number, write, table.extra.is_none()));
                }
                sql += &format!("{};", table.alter_extra());
            }
            table.rules = Rules::draw(&mut self.dice, table);
            self.oracle.run(&(sql + &table.rules.sql)).await;
        }
        self.grants = self.oracle.grants(&self.tables).await;
        for (number, write, lacks_extra) in early {
            self.record(round, number, write, None).await;
            let change = round.changes.last_mut().unwrap();
            change.predates_extra = true;
            change.lacking.extend(lacks_extra.then_some(EXTRA));
        }
        self.oracle.run("commit").await;
    }

    async fn transact(&mut self, round: &mut Round) {
        self.oracle.run("begin").await;
        for _ in 0..self.dice.pick(&[1, 1, 2, 4, 8]) {
            let number = self.dice.number(0..=self.tables.len() - 1);
            let is_free = |row: &usize| !round.is_calm || !round.touched.contains(&(number, *row));
            let free: Vec<_> = (0..ROWS).filter(is_free).collect();
            if free.is_empty() {
                continue;
            }
            let (row, table) = (self.dice.pick(&free), &self.tables[number]);
            let path = table.path();
            if self.dice.percent(8) {
                let undone =
                    self.rows[number].clone().draw_write(&mut self.dice, table, row, &free);
                self.oracle.run(&format!("savepoint s; {}; rollback to s", undone.sql)).await;
            }
            let write = self.rows[number].draw_write(&mut self.dice, table, row, &free);
            let old = self.version(number, write.old).await;
            let savepoint = if self.dice.percent(15) { "savepoint s;" } else { "" };
            let is_swapped = self.dice.percent(12);
            let sql =
                if is_swapped { under_swapped_names(&path, &write.sql) } else { write.sql.clone() };
            self.oracle.run(&format!("{savepoint}{sql}")).await;
            self.record(round, number, write, old).await;
        }
        self.oracle.run("commit").await;
    }

    /// Of a write that has just been made.
    async fn record(
        &mut self,
        round: &mut Round,
        table: usize,
        write: Write,
        old: Option<Version>,
    ) {
        let new = self.version(table, write.new).await;
        round.touched.extend(write.old.iter().chain(&write.new).map(|row| (table, *row)));
        let mut is_old_recent = false;
        for earlier in round.changes.iter_mut().filter(|it| it.table == table) {
            let rev = |version: &Option<Version>| version.as_ref().map(|it| it.row["rev"].clone());
            if old.is_some() && rev(&earlier.new) == rev(&old) {
                (earlier.is_superseded, is_old_recent) = (true, true);
            }
        }

        let change = |old, new| Change {
            table,
            sql: write.sql.clone(),
            old,
            new,
            lacking: self.tables[table].unpublished.clone(),
            keeps_large_body: false,
            is_old_recent,
            precedes_move: !round.has_moved,
            predates_extra: false,
            is_superseded: false,
        };
        if old.as_ref().zip(new.as_ref()).is_some_and(|(old, new)| old.partition != new.partition) {
            round.changes.extend([change(old, None), change(None, new)]);
            return;
        }
        let keeps_large_body =
            write.keeps_large_body && self.tables[table].identity != ReplicaIdentity::Full;
        round.changes.push(Change { keeps_large_body, ..change(old, new) });
    }

    async fn version(&mut self, number: usize, row: Option<usize>) -> Option<Version> {
        let table = (number, &self.tables[number]);
        Some(self.oracle.version(table, row?, &self.watchers, &self.grants).await)
    }
}

/// The same write, which the WAL then has with each of two columns under the other's name.
fn under_swapped_names(table: &str, sql: &str) -> String {
    let steps = [("team", "swapped"), ("\"Odd Name\"", "team"), ("swapped", "\"Odd Name\"")];
    let swap =
        steps.map(|(from, to)| format!("alter table {table} rename {from} to {to};")).concat();
    // A key in a JSON value keeps its name.
    let sql = (sql.replace("\"team\":", "\u{1}").replace("\"team\"", "\u{2}"))
        .replace("\"Odd Name\"", "\"team\"")
        .replace('\u{2}', "\"Odd Name\"")
        .replace('\u{1}', "\"team\":");
    format!("{swap}{sql};{swap}")
}

#[derive(Default)]
struct Round {
    /// No row is written twice, so no version is gone before its check.
    is_calm: bool,
    has_moved: bool,
    /// Tables and rows, by their numbers.
    touched: Vec<(usize, usize)>,
    changes: Vec<Change>,
}
