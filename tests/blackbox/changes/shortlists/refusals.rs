//! Refusals that are remembered, under policies that have no lookup.

use belfry_test_support::changes::{BOB, Stage, Subscriber, delete, user};
use belfry_test_support::{cases, eventually};
use serde_json::json;

use super::{times_asked, watch};

cases! {
    mod a_refusal_is_remembered_while_it_holds on start();
    until_the_stream_shows_a_write_to_the_members,
    until_access_is_given_later_in_the_rows_own_transaction,
    until_the_function_is_replaced,
    until_the_members_leave_the_publication,
    and_not_for_whoever_takes_the_subscribers_place,
    and_not_for_a_delete_that_precedes_it,
    but_never_under_a_clock_or_a_table_that_is_not_published,
}

async fn start() -> Stage {
    let stage = super::start().await;
    stage.run("alter publication supabase_realtime add table members").await;
    stage
}

fn function(name: &str, condition: &str) -> String {
    format!(
        "create or replace function {name}(wanted int) returns boolean language plpgsql stable as $$
         begin
           if {condition} then return true; end if;
           return false;
         end $$"
    )
}

const IS_MEMBER: &str = "exists (select from members where room = wanted and who = auth.uid())";

/// Returns Bob, once a row of `room` has passed without his being asked.
async fn refused_bob(stage: &Stage, table: &str, room: u32) -> Subscriber {
    stage.run(&function(&format!("reads_{table}"), IS_MEMBER)).await;
    let (_ann, mut bob) = watch(stage, table, &format!("reads_{table}(room)")).await;
    until_unasked(stage, &mut bob, table, room).await;
    bob
}

async fn until_unasked(stage: &Stage, bob: &mut Subscriber, table: &str, room: u32) {
    eventually("a row that Bob is not asked about", async || {
        let before = times_asked(stage, BOB, table);
        let id = format!("coalesce(min(id), 0) - 1 from {table} where id < 0");
        stage.run(&format!("insert into {table} (room, id) select {room}, {id}")).await;
        bob.expect(&[]).await;
        let after = times_asked(stage, BOB, table);
        if after == before { Ok(()) } else { Err(after) }
    })
    .await;
}

async fn until_the_stream_shows_a_write_to_the_members(stage: &Stage) {
    let mut bob = refused_bob(stage, "joined", 11).await;
    stage.run("insert into members values (11, bob())").await;
    stage.run("insert into joined values (1, 11)").await;
    bob.expect_rows(&[1]).await;
}

async fn until_access_is_given_later_in_the_rows_own_transaction(stage: &Stage) {
    let mut bob = refused_bob(stage, "together", 12).await;
    stage.table("filler", "id int primary key").await;
    stage
        .run(
            "insert into together values (1, 12);
             insert into filler select generate_series(1, 20000);
             insert into members values (12, bob())",
        )
        .await;
    bob.expect_rows(&[1]).await;
}

async fn until_the_function_is_replaced(stage: &Stage) {
    let mut bob = refused_bob(stage, "replaced", 13).await;
    stage
        .run(&function("reads_replaced", "auth.uid() = 'bbbbbbbb-0000-4000-8000-000000000002'"))
        .await;
    stage.run("insert into replaced values (1, 13)").await;
    bob.expect_rows(&[1]).await;
}

async fn until_the_members_leave_the_publication(stage: &Stage) {
    let mut bob = refused_bob(stage, "unpublished", 14).await;
    stage
        .unseen(&[
            "alter publication supabase_realtime drop table members",
            "insert into members values (14, bob())",
            "alter publication supabase_realtime add table members",
            "insert into unpublished values (1, 14)",
        ])
        .await;
    bob.expect_rows(&[1]).await;
}

async fn and_not_for_whoever_takes_the_subscribers_place(stage: &Stage) {
    let carl = "cccccccc-0000-4000-8000-000000000003";
    stage.run(&format!("insert into members values (15, '{carl}')")).await;
    let mut bob = refused_bob(stage, "vacated", 15).await;
    let _bob_again = stage.watch(user(BOB), "vacated").await;
    // Each token is a new subscriber, and one of these has the place that Bob had.
    for id in 1..=3 {
        bob.renew_and_wait(json!({"role": "authenticated", "sub": carl, "n": id})).await;
        stage.run(&format!("insert into vacated values ({id}, 15)")).await;
        bob.expect_rows(&[id]).await;
    }
}

async fn and_not_for_a_delete_that_precedes_it(stage: &Stage) {
    let mut bob = refused_bob(stage, "deleted", 16).await;
    stage.run("insert into members values (16, bob()); insert into deleted values (1, 16)").await;
    bob.expect_rows(&[1]).await;
    let cascade = "delete from members where room = 16; delete from deleted where id = 1";
    stage.unseen(&[cascade, "insert into deleted values (2, 16)"]).await;
    bob.expect(&[delete(json!({"id": 1}))]).await;
}

async fn but_never_under_a_clock_or_a_table_that_is_not_published(stage: &Stage) {
    stage.run("create sequence counter; grant select on counter to authenticated").await;
    stage
        .run(
            "create function is_late(at timestamptz default now()) returns boolean language sql
               return at < '2000-01-01';
             create function finds(wanted int) returns boolean language plpgsql stable as $$
             declare found_room int;
             begin
               select room into strict found_room from members where room = wanted and who = auth.uid();
               return true;
             exception -- not a member
               when no_data_found then return false;
             end $$",
        )
        .await;
    let conditions = [
        "is_late()",
        "finds(wanted)",
        "exists (select from admins where id = auth.uid())",
        "clock_timestamp() < '2000-01-01'",
        "current_date < '2000-01-01'",
        "'now'::timestamptz < '2000-01-01'",
        "(select last_value from counter) > 5",
        "exists (select from pg_roles where rolname = 'nobody')",
        "current_setting('app.open', true) = 'on'",
    ];
    for (number, condition) in conditions.into_iter().enumerate() {
        let table = &format!("unsteady_{number}");
        stage.run(&function(&format!("reads_{table}"), condition)).await;
        let (_ann, mut bob) = watch(stage, table, &format!("reads_{table}(room)")).await;
        for id in 1..=3 {
            stage.run(&format!("insert into {table} values ({id}, 1)")).await;
            bob.expect(&[]).await;
            assert_eq!(times_asked(stage, BOB, table), id, "{condition}");
        }
    }
}
