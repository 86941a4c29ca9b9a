//! The fixes for a missing key and for a needless grant, on tables that the obvious SQL does not suit.

use belfry_test_support::cases;
use belfry_test_support::changes::Stage;
use sqlx::Executor;

use super::support::{ADVICE, Expected, FAULT, apply, start};

/// `setup` makes the table `t`. Returns the fix, once it has given the table `key`.
async fn cure_key(stage: &Stage, setup: &str, key: &str) -> String {
    stage
        .run(&format!(
            "drop table if exists t cascade; {setup};
             grant select, insert on t to anon; alter publication supabase_realtime add table only t"
        ))
        .await;
    let (rows, expected) =
        (stage.text("select count(*) from t").await, Expected("primary_key", "public.t "));
    let fix = expected.found(stage, FAULT).await;
    apply(stage, &fix).await;
    expected.gone(stage).await;
    let made = "select pg_get_constraintdef(oid) from pg_constraint where conrelid = 't'::regclass and contype = 'p'";
    assert_eq!(stage.text(made).await, format!("PRIMARY KEY ({key})"), "{fix}");
    assert_eq!(stage.text("select count(*) from t").await, rows);
    fix
}

async fn an_id_that_suits_is_used_with_a_warning(stage: &Stage) {
    let fix =
        cure_key(stage, "create table t (id int, a int); insert into t values (1), (2)", "id")
            .await;
    assert!(fix.contains("an insert fails if it leaves id null"), "{fix}");
    stage.connect().await.unwrap().execute("insert into t (a) values (1)").await.unwrap_err();
}

async fn an_id_that_does_not_suit_is_left_alone(stage: &Stage) {
    for (setup, key) in [
        ("create table t (id int, a int); insert into t values (1), (1)", "row_id"),
        ("create table t (id int, a int, row_id int); insert into t values (null)", "row_row_id"),
        ("create table t (id json, a int)", "row_id"),
        (
            "create table t (a int); create table heir (id text) inherits (t); insert into heir values (1)",
            "row_id",
        ),
    ] {
        cure_key(stage, setup, key).await;
        stage.run("set role anon; insert into t (a) values (1)").await;
    }
}

async fn partitioned_tables(stage: &Stage) {
    let low = "create table low partition of t for values from (0) to (10)";
    for (setup, key) in [
        (format!("create table t (day int) partition by range (day); {low}; insert into t values (1), (1)"), "id, day"),
        (format!("create table t (id int, day int) partition by range (day); {low}; insert into t values (1, 1), (1, 1)"), "row_id, day"),
        (
            format!(
                "create table t (id int, day int, kind int) partition by range (day); {low} partition by list (kind);
                 create table lowest partition of low for values in (1); insert into t values (1, 1, 1)"
            ),
            "id, day, kind",
        ),
        (
            format!("create table t (code int, day int) partition by range (day); {low}; alter table low add primary key (code)"),
            "code, day",
        ),
    ] {
        cure_key(stage, &setup, key).await;
    }
}

async fn partitioned_tables_that_need_more_than_a_statement(stage: &Stage) {
    let expected = Expected("primary_key", "public.t ");
    stage
        .run(
            "drop table t; create table t (day int) partition by list ((day % 2));
             create table rest partition of t default; grant select on t to anon;
             alter publication supabase_realtime add table t",
        )
        .await;
    assert!(expected.found(stage, FAULT).await.contains("partitioned by an expression"));
    stage
        .run(
            "drop table t; create table t (day int) partition by list (day);
             create table rest partition of t default; insert into t values (null);
             grant select on t to anon; alter publication supabase_realtime add table t",
        )
        .await;
    assert!(expected.found(stage, FAULT).await.contains("some rows leave null"));
    stage.run("alter table rest replica identity full; update t set day = 1").await;
    expected.cure(stage, FAULT).await;
    stage.run("drop table t").await;
}

async fn partitions_with_keys_of_their_own(stage: &Stage) {
    stage
        .run(
            "create table t (code int, day int) partition by list (day);
             create table one partition of t (primary key (code)) for values in (1);
             create table two partition of t (primary key (code)) for values in (2);
             create table pointer (code int references two); grant select on t to anon;
             alter publication supabase_realtime add table t",
        )
        .await;
    let expected = Expected("primary_key", "public.t ");
    let fix = expected.found(stage, FAULT).await;
    assert!(fix.contains("depends on that of public.two") && !fix.ends_with(';'), "{fix}");
    stage.run("drop table pointer").await;
    let fix = expected.found(stage, FAULT).await;
    assert!(
        fix.contains("keys of public.one and public.two go") && fix.contains("\nbegin;\n"),
        "{fix}"
    );
    expected.cure(stage, FAULT).await;
    stage.run("drop table t").await;
}

/// Makes the table `g`, whose policy is for `authenticated` alone.
async fn granted(stage: &Stage, grants: &str) {
    stage
        .run(&format!(
            "drop table if exists g; create table g (id int primary key, secret text);
             alter table g enable row level security; create policy users on g to authenticated using (true);
             alter publication supabase_realtime add table g; {grants}"
        ))
        .await;
}

async fn a_revoke_reaches_the_grant_and_spares_the_admitted(stage: &Stage) {
    stage.run("create role readers; grant readers to anon, authenticated").await;
    let rights = "select concat_ws(' ', has_any_column_privilege('anon', 'g', 'select'),
        has_column_privilege('authenticated', 'g', 'id', 'select'), has_column_privilege('authenticated', 'g', 'secret', 'select'))";
    for (grants, left) in [
        ("grant select on g to public", "f t t"),
        ("grant select (id) on g to public", "f t f"),
        ("grant select on g to readers; grant select (id) on g to anon", "f t t"),
    ] {
        granted(stage, grants).await;
        Expected("role_not_admitted", "anon").cure(stage, ADVICE).await;
        assert_eq!(stage.text(rights).await, left, "{grants}");
    }

    granted(stage, "grant select on g to authenticated; grant pg_read_all_data to anon").await;
    let expected = Expected("role_not_admitted", "anon");
    assert!(expected.found(stage, ADVICE).await.contains("end the membership"));
    stage.run("revoke pg_read_all_data from anon").await;
    expected.gone(stage).await;
}

async fn a_grant_that_another_policy_needs_is_kept(stage: &Stage) {
    granted(stage, "grant select on g to anon, authenticated").await;
    let expected = Expected("role_not_admitted", "anon");
    assert!(expected.found(stage, ADVICE).await.contains("view that reads the table as anon"));
    stage.run("create table posts (team int); create policy teams on posts using (team in (select id from g))").await;
    let fix = expected.found(stage, ADVICE).await;
    assert!(fix.contains("public.posts") && !fix.contains("revoke"), "{fix}");
    stage.run("drop table posts").await;
}

async fn a_role_with_some_columns_gets_only_the_key(stage: &Stage) {
    granted(stage, "alter table g add name text; grant select (name) on g to authenticated").await;
    Expected("grants", "public.g").cure(stage, FAULT).await;
    let secret = "select has_column_privilege('authenticated', 'g', 'secret', 'select')::text";
    assert_eq!(stage.text(secret).await, "false");
}

async fn a_new_policy_takes_a_free_name(stage: &Stage) {
    granted(
        stage,
        r#"grant select on g to anon; create policy "anon reads" on g for insert with check (true)"#,
    )
    .await;
    Expected("no_policy", "public.g").cure(stage, FAULT).await;
}

cases! {
    mod fixes_that_suit_the_table on start();
    an_id_that_suits_is_used_with_a_warning,
    an_id_that_does_not_suit_is_left_alone,
    partitioned_tables,
    partitioned_tables_that_need_more_than_a_statement,
    partitions_with_keys_of_their_own,
    a_revoke_reaches_the_grant_and_spares_the_admitted,
    a_grant_that_another_policy_needs_is_kept,
    a_role_with_some_columns_gets_only_the_key,
    a_new_policy_takes_a_free_name,
}

#[tokio::test]
async fn rows_that_belfry_cannot_see_get_a_key_that_suits_any() {
    let stage = Stage::unprivileged().await;
    let setup = "create table t (id int); insert into t values (1), (1);
                 alter table t enable row level security; create policy unseen on t using (false)";
    cure_key(&stage, setup, "row_id").await;
}
