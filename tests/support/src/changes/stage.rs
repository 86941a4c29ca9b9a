//! A Postgres that is set up as an app's is, and a Belfry with a tenant on it.

use std::ops::Deref;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use super::{Subscriber, all_of};
use crate::Format;
use crate::connect::{Database, Postgres, Project, Relay};
use crate::process::signal_child;

/// Two users. In SQL they are `ann()` and `bob()`.
pub const ANN: &str = "aaaaaaaa-0000-4000-8000-000000000001";
pub const BOB: &str = "bbbbbbbb-0000-4000-8000-000000000002";

/// Quick to look at a publication, and patient with a loaded machine.
pub const TIMINGS: &str =
    "publication_check=250,gap_spread=100,subscribe_wait=20000,policy_check=20000,quick_check=5000";

/// So that `Stage::unseen` alarms nobody.
const PATIENCE: &str = "node_down=60000,stream_silent=60000";

pub fn anon() -> Value {
    json!({"role": "anon"})
}

pub fn user(id: &str) -> Value {
    json!({"role": "authenticated", "sub": id})
}

/// Gives it `auth`, the marks and a publication. Returns it as a superuser other than Belfry's.
pub async fn furnish(postgres: &Postgres) -> Database {
    let project = include_str!("project.sql");
    postgres
        .run(&format!(
            "{project}
             create function ann() returns uuid language sql immutable return '{ANN}'::uuid;
             create function bob() returns uuid language sql immutable return '{BOB}'::uuid"
        ))
        .await;
    postgres.add_superuser("tester").await
}

/// Makes a published table of `id` and `owner` in a furnished database. Users read their own rows.
pub async fn create_owned_table(database: &Database, name: &str) {
    database
        .run(&format!(
            "create table {name} (id int8 primary key, owner uuid);
             grant select on {name} to authenticated;
             alter table {name} enable row level security;
             create policy own on {name} using (owner = auth.uid());
             alter publication supabase_realtime add table {name}"
        ))
        .await;
}

/// Stands for its database.
pub struct Stage {
    pub project: Project,
    pub postgres: Postgres,
    database: Database,
}

impl Stage {
    pub async fn start() -> Self {
        Self::with(json!({}), "").await
    }

    /// `settings` are changes to those of the tenant's database.
    pub async fn with(settings: Value, timings: &str) -> Self {
        Self::on(Postgres::start().await, settings, timings).await
    }

    pub async fn on(postgres: Postgres, settings: Value, timings: &str) -> Self {
        let database = furnish(&postgres).await;
        let timings = format!("{TIMINGS},{PATIENCE},{timings}");
        let project = Project::start(postgres.fields(settings), &timings).await;
        Self { project, postgres, database }
    }

    /// Belfry connects as a role that is itself under the policies.
    pub async fn unprivileged() -> Self {
        let postgres = Postgres::start().await;
        let settings = postgres.add_plain_role().await;
        Self::on(postgres, settings, "").await
    }

    /// Makes `{prefix}_rooms`, `{prefix}_members` and `{prefix}_messages`. The members of a room may
    /// read its messages, and go with it. Ann is in room 1, and Bob in room 2.
    pub async fn chat(&self, prefix: &str, publishes_members: bool) {
        let (members, room) = (
            format!("{prefix}_members"),
            format!("room int references {prefix}_rooms on delete cascade"),
        );
        self.run(&format!(
            "create table {prefix}_rooms (id int primary key);
             create table {members} (id serial primary key, {room}, member uuid);
             grant select on {members} to authenticated;
             insert into {prefix}_rooms values (1), (2), (3);
             insert into {members} (room, member) values (1, ann()), (2, bob())"
        ))
        .await;
        if publishes_members {
            self.run(&format!("alter publication supabase_realtime add table {members}")).await;
        }
        let messages = format!("{prefix}_messages");
        self.table(&messages, &format!("id int primary key, {room}, body text")).await;
        self.protect(
            &messages,
            &format!("room in (select room from {members} where member = auth.uid())"),
        )
        .await;
    }

    /// Belfry reaches its database through the relay, and private channels are open to all.
    pub async fn relayed(timings: &str) -> (Self, Relay) {
        let postgres = Postgres::start().await;
        let relay = Relay::start(postgres.address).await;
        let stage = Self::on(postgres, json!({"db_port": relay.port}), timings).await;
        stage.allow_all().await;
        (stage, relay)
    }

    /// Makes a published table that both API roles may select from.
    pub async fn table(&self, name: &str, columns: &str) {
        self.run(&format!(
            "create table {name} ({columns});
             grant select on {name} to anon, authenticated;
             alter publication supabase_realtime add table {name}"
        ))
        .await;
    }

    /// Turns row security on, with one policy named `readers`.
    pub async fn protect(&self, table: &str, policy: &str) {
        self.run(&format!(
            "alter table {table} enable row level security;
             create policy readers on {table} for select using ({policy})"
        ))
        .await;
    }

    /// A `table` of `id`, `owner` and `body`, under this policy.
    pub async fn owned_table(&self, name: &str, policy: &str) {
        self.table(name, "id int primary key, owner uuid, body text").await;
        self.protect(name, policy).await;
    }

    /// It has not joined yet.
    pub async fn client(&self, claims: Value, bindings: &[Value]) -> Subscriber {
        let tenant = &self.project.tenant;
        Box::pin(Subscriber::connect(tenant, self, Format::V2, claims, bindings)).await
    }

    pub async fn subscribe(&self, claims: Value, bindings: &[Value]) -> Subscriber {
        let mut subscriber = self.client(claims, bindings).await;
        Box::pin(subscriber.join()).await;
        subscriber
    }

    /// Subscribes to every change of a table.
    pub async fn watch(&self, claims: Value, table: &str) -> Subscriber {
        self.subscribe(claims, &[all_of(table)]).await
    }

    pub async fn ann_and_bob(&self, table: &str) -> (Subscriber, Subscriber) {
        (self.watch(user(ANN), table).await, self.watch(user(BOB), table).await)
    }

    /// The one error that a binding gets.
    pub async fn error_of(&self, claims: Value, binding: Value) -> String {
        let mut client = self.client(claims, std::slice::from_ref(&binding)).await;
        let mut errors = client.join_with_errors().await;
        assert_eq!(errors.len(), 1, "{binding} got {errors:?}");
        errors.remove(0)
    }

    /// Commits each while Belfry is frozen, so that it checks the first only after the last.
    pub async fn unseen(&self, transactions: &[&str]) {
        let belfry = Pid::from_raw(self.project.dev.process.id().cast_signed()).unwrap();
        signal_child(belfry, Signal::STOP);
        for transaction in transactions {
            self.run(transaction).await;
        }
        signal_child(belfry, Signal::CONT);
    }
}

impl Deref for Stage {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.database
    }
}
