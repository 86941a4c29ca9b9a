//! Under a team's policy and with no filter, only those who may pass are asked about a row.
//!
//! Each table has a second policy that admits all and writes to Postgres's log who was asked.

mod lookups;
mod refusals;

use belfry_test_support::changes::{ANN, BOB, Stage, Subscriber, user};

/// Ann is in room 1, which is of team 10, and Bob in room 2, of team 20. `admins` is empty.
const SCHEMA: &str = "
    create type rank as enum ('guest', 'owner');
    create table members (room int, who uuid, rank rank default 'owner', primary key (room, who));
    create table rooms (id int primary key, team bigint, is_open boolean default false);
    create table team_members (team int, who text, primary key (team, who));
    create table admins (id uuid primary key);
    insert into members values (1, ann()), (2, bob());
    insert into rooms values (1, 10), (2, 20);
    insert into team_members values (10, ann()), (20, bob());
    grant select on members, rooms, team_members, admins to authenticated;
    create function note_asked(subject text) returns boolean language plpgsql stable as $$
    begin
      raise log 'asked % about %.', auth.uid(), subject;
      return true;
    end $$";

async fn start() -> Stage {
    let stage = Stage::start().await;
    stage.run(SCHEMA).await;
    stage
}

/// Makes a table of `id`, `room` and `owner`, to which Ann and Bob subscribe.
async fn watch(stage: &Stage, table: &str, policy: &str) -> (Subscriber, Subscriber) {
    stage.table(table, "id int primary key, room int, owner uuid").await;
    stage.protect(table, &policy.replace('@', table)).await;
    let noting =
        format!("create policy noting on {table} as restrictive using (note_asked('{table}'))");
    stage.run(&noting).await;
    (stage.watch(user(ANN), table).await, stage.watch(user(BOB), table).await)
}

fn times_asked(stage: &Stage, user: &str, table: &str) -> usize {
    stage.postgres.log().matches(&format!("asked {user} about {table}.")).count()
}
