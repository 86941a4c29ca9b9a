//! The member lookup.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, BOB, Stage, delete, user};
use serde_json::json;

use super::{start, times_asked, watch};

const IS_MEMBER: &str = "room in (select room from members where who = (select auth.uid()))";

const FUNCTIONS: &str = "
    create function is_member(wanted int) returns boolean language sql stable security definer
      set search_path = '' as $$
      -- Parameters go by name.
      select exists (select 1 from public.members m where m.room = wanted and m.who = auth.uid());
    $$;
    create function has_rank(int, uuid, needed rank default 'owner') returns boolean language sql
      stable as 'select count(*) > 0 from Members where room = $1 and who = $2 and rank = needed';
    create function same_name(room int) returns boolean language sql stable
      return exists (select from members where members.room = same_name.room and who = auth.uid());
    create function my_rooms() returns setof int language sql stable security definer
      begin atomic select room from members where who = auth.uid(); end;
    create function my_room_list() returns int[] language sql stable as $$
      select coalesce(array_agg(room), '{}') from members where who = auth.uid() $$;
    create function my_room() returns bigint language sql stable as $$
      select room from members where who = auth.uid() order by room limit 1 $$;
    create function rank_in(wanted int) returns rank language sql stable as $$
      select rank from members where room = wanted and who = auth.uid() $$;
    create function is_admin() returns boolean language plpgsql stable as $$
      begin return exists (select from admins where id = auth.uid()); end $$;
    create function may_read(wanted int) returns boolean language sql stable as $$
      select is_admin() or is_member(wanted) $$;
    create function in_team(wanted text, ranks text[], me uuid default auth.uid()) returns boolean
      language sql stable as $$
      select exists (select from members where room::text = wanted and who = me and rank::text = any (ranks)) $$;
    create table guarded (id int primary key, is_private boolean default true);
    insert into guarded values (1), (2);
    grant select on guarded to authenticated;
    alter table guarded enable row level security;
    create policy own on guarded using (is_member(id) or not is_private);
    create function is_guarded(wanted int) returns boolean language sql stable security definer
      return exists (select from guarded where id = wanted);
    create function not_banned(wanted int) returns boolean language sql stable as $$
      select (select true from members where room = wanted and who = auth.uid()) isnull $$;
    create function load_room() returns boolean language sql
      return set_config('request.jwt.claim.room', '1', true) = '1';
    create function hidden_name(room int) returns boolean language sql stable as $$
      select exists (select from members where members.room = room and who = auth.uid()) $$;
    create function is_stranger(wanted int) returns boolean language sql stable as $$
      select count(*) = 0 from members where room = wanted and who = auth.uid() $$;
    create function outsider(wanted int) returns boolean language sql stable as $$
      select coalesce((select false from members where room = wanted and who = auth.uid()), true) $$";

cases! {
    mod only_a_rooms_members_are_asked on start();
    in_each_usual_shape,
    a_shape_that_only_looks_usual_reaches_all_who_pass,
    an_alternative_for_admins_or_for_open_rooms_reaches_them,
    in_a_batch_of_many_rooms,
    members_who_come_and_go_with_the_row_get_their_due,
    a_function_that_is_replaced_is_followed,
    a_table_that_comes_to_hide_another_is_followed,
    a_helper_of_the_claims_that_is_replaced_is_followed,
}

/// Under each, a row of room 1 is for Ann alone.
async fn in_each_usual_shape(stage: &Stage) {
    stage.run(FUNCTIONS).await;
    let shapes = [
        IS_MEMBER,
        "exists (select from members m where m.room = @.room and m.who = auth.uid() and rank in ('owner'))",
        "auth.uid() in (select who from members where members.room = @.room)",
        "room = any (array(select room from members where who = auth.uid()))",
        "room = (select max(room) from members where who = auth.uid())",
        "exists (select from rooms r join team_members t using (team)
                 where r.id = room and t.who = auth.jwt() ->> 'sub')",
        "room in (select id from rooms where team in (select team from team_members where who = auth.uid()::text))",
        "room in (select room from members where who = auth.uid()
                  union select r.id from rooms r, team_members t where t.team = r.team and t.who = auth.uid()::text)",
        "is_member(room) = true",
        "has_rank(room, (select auth.uid()))",
        "same_name(room)",
        "room in (select my_rooms())",
        "room = any (my_room_list())",
        "room = (select my_room())",
        "rank_in(room) in ('guest', 'owner')",
        "rank_in(room) is not null and now() > '2000-01-01'",
        "may_read(room) or owner = auth.uid() or auth.jwt() ->> 'plan' = 'pro'",
        "owner = auth.uid() or room = 7 or auth.jwt() #>> '{app,plan}' = 'pro'",
        "in_team(room::text, array['owner'])",
        "exists (select from guarded g where g.id = room)",
    ];
    for (number, shape) in shapes.into_iter().enumerate() {
        let table = &format!("shape_{number}");
        let (mut ann, mut bob) = watch(stage, table, shape).await;
        stage.run(&format!("insert into {table} values (1, 1, ann())")).await;
        ann.expect_rows(&[1]).await;
        stage.run(&format!("delete from {table}")).await;
        ann.expect(&[delete(json!({"id": 1}))]).await;
        bob.expect(&[]).await;
        assert!(times_asked(stage, ANN, table) > 0, "{shape}");
        assert_eq!(times_asked(stage, BOB, table), 0, "{shape}");
    }
}

/// Under each, a row of room 1 is for Bob, who is not in it.
async fn a_shape_that_only_looks_usual_reaches_all_who_pass(stage: &Stage) {
    stage.run("create view mine as select room - 1 as room, auth.uid() as who from members").await;
    stage.run("grant select on mine to authenticated").await;
    let shapes = [
        "room not in (select room from members where who = auth.uid())",
        "exists (select count(*) from members m where m.room = @.room and who = auth.uid())",
        "exists (select from members m where m.room = @.room and who = auth.uid() having true)",
        "exists (select from rooms r left join members m on m.room = r.id and m.who = auth.uid() where r.id = @.room)",
        "exists (select from members m right join rooms r on m.room = r.id and m.who = auth.uid() where r.id = @.room)",
        "exists (with members as (select 1 as room, bob() as who) select from members m where m.room = @.room and who = auth.uid())",
        "exists (select from rooms m (team, room) where m.team = @.room) and auth.uid() = bob()",
        "room in (select room - 1 from members where who = auth.uid())",
        "room in (select room from mine where who = auth.uid())",
        "room = all (select room from members where who = auth.uid() and false)",
        "is_member(room) = false",
        "is_member(room + 1)",
        "hidden_name(room)",
        "is_stranger(room)",
        "outsider(room)",
        "not_banned(room)",
        "is_guarded(room)",
        "case when load_room() then room::text = current_setting('request.jwt.claim.room', true) else false end",
        "rank_in(room) is null",
    ];
    for (number, shape) in shapes.into_iter().enumerate() {
        let table = &format!("unusual_{number}");
        let (_ann, mut bob) = watch(stage, table, shape).await;
        stage.run(&format!("insert into {table} values (1, 1, ann())")).await;
        assert_eq!(bob.changes().await.len(), 1, "{shape}");
    }
}

async fn an_alternative_for_admins_or_for_open_rooms_reaches_them(stage: &Stage) {
    let policy = "may_read(room) or auth.jwt() ->> 'plan' = 'pro'
                  or exists (select from rooms where id = room and is_open)";
    let (_ann, mut bob) = watch(stage, "shared", policy).await;
    let mut pro = stage.watch(json!({"role": "authenticated", "plan": "pro"}), "shared").await;
    stage
        .run("insert into rooms values (3, 30, true); insert into shared values (1, 1), (2, 3)")
        .await;
    bob.expect_rows(&[2]).await;
    stage.run("insert into admins values (bob()); insert into shared values (3, 1)").await;
    bob.expect_rows(&[3]).await;
    pro.expect_rows(&[1, 2, 3]).await;
    stage.run("delete from admins").await;
}

async fn in_a_batch_of_many_rooms(stage: &Stage) {
    let (mut ann, mut bob) = watch(stage, "batched", IS_MEMBER).await;
    stage
        .run("insert into batched select n, 30 - n from generate_series(1, 29) n where n <> 28")
        .await;
    ann.expect_rows(&[29]).await;
    bob.expect(&[]).await;
    assert_eq!(times_asked(stage, BOB, "batched"), 0);
}

async fn members_who_come_and_go_with_the_row_get_their_due(stage: &Stage) {
    let (mut ann, mut bob) = watch(stage, "moving", "is_member(room)").await;
    stage.run("insert into moving values (1, 5); insert into members values (5, bob())").await;
    bob.expect_rows(&[1]).await;
    stage.run("delete from members where room = 5; delete from moving").await;
    bob.expect(&[delete(json!({"id": 1}))]).await;
    ann.expect(&[]).await;
    assert_eq!(times_asked(stage, ANN, "moving"), 0);
}

async fn a_function_that_is_replaced_is_followed(stage: &Stage) {
    let define = |column: &str| {
        format!(
            "create or replace function inner_check(wanted int) returns boolean language sql stable as $$
               select exists (select from swapped where {column} = wanted and who = auth.uid()) $$"
        )
    };
    stage
        .run(&format!(
            "create table swapped (one int, other int, who uuid);
             insert into swapped values (1, 2, ann()), (2, 1, bob());
             {};
             create function outer_check(wanted int) returns boolean language sql stable security definer
               as 'select inner_check(wanted)'",
            define("one")
        ))
        .await;
    let (mut ann, mut bob) = watch(stage, "redefined", "outer_check(room)").await;
    stage.run("insert into redefined values (1, 1)").await;
    ann.expect_rows(&[1]).await;
    stage.run(&format!("{}; insert into redefined values (2, 1)", define("other"))).await;
    bob.expect_rows(&[2]).await;
    ann.expect(&[]).await;
}

async fn a_table_that_comes_to_hide_another_is_followed(stage: &Stage) {
    stage
        .run(
            "create schema first;
             create function by_path(wanted int) returns boolean language sql stable security definer
               set search_path = first, public
               as 'select wanted in (select room from members where who = auth.uid())'",
        )
        .await;
    let (mut ann, _bob) = watch(stage, "pathed", "by_path(room)").await;
    stage.run("insert into pathed values (1, 1)").await;
    ann.expect_rows(&[1]).await;
    stage.run("create table first.members as select 9 as room, ann() as who").await;
    stage.run("insert into pathed values (2, 9)").await;
    ann.expect_rows(&[2]).await;
}

async fn a_helper_of_the_claims_that_is_replaced_is_followed(stage: &Stage) {
    let define = |prefix: &str| {
        format!(
            "create or replace function reivindicação(name text) returns text language sql stable
               as $$ select auth.jwt() ->> '{prefix}' $$"
        )
    };
    stage.run(&define("old")).await;
    let function = "create function claimed_room() returns int language sql stable
                      as $$ select reivindicação('room')::int $$";
    stage.run(function).await;
    let (claims, mut watchers) = (json!({"role": "anon", "old": 1, "new": 2}), Vec::new());
    for (table, rest) in
        [("by_owner", ""), ("by_lookup", "or room = 7"), ("by_refusal", "+ room - room")]
    {
        stage.table(table, "id int primary key, room int").await;
        stage.protect(table, &format!("room = claimed_room() {rest}")).await;
        watchers.push((table, stage.watch(claims.clone(), table).await));
    }
    for (room, claim) in [(1, "old"), (2, "new")] {
        stage.run(&define(claim)).await;
        for (table, watcher) in &mut watchers {
            stage.run(&format!("insert into {table} values ({room}1, 1), ({room}2, 2)")).await;
            watcher.expect_rows(&[room * 11]).await;
        }
    }
}

#[tokio::test]
async fn members_that_the_connection_cannot_see_get_their_rows() {
    let stage = Stage::unprivileged().await;
    stage.chat("chat", false).await;
    let mut ann = stage.watch(user(ANN), "chat_messages").await;
    stage.run("insert into chat_messages values (1, 1)").await;
    ann.expect_rows(&[1]).await;

    stage.protect("chat_members", "member = auth.uid()").await;
    stage.run("insert into chat_messages values (2, 1)").await;
    ann.expect_rows(&[2]).await;
}
