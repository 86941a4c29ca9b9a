//! `doctor` runs the policies, and reports those that raise an error or that it could not run.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, Event, Stage, user};
use serde_json::{Value, json};
use sqlx::Executor;

use super::support::{ADVICE, Expected, FAULT, explain, findings, start, text, verdict};

const FUNCTIONS: &str = "
    create table if not exists visits (id int); grant all on visits to public;
    create or replace function stale(int) returns bool language plpgsql
      as 'begin return exists (select from dropped where id = $1); end';
    create or replace function logged(int) returns bool language plpgsql
      as 'begin insert into visits values ($1); return true; end';
    create or replace function is_positive(text) returns bool language plpgsql
      as 'begin return $1::int > 0; end';
    create or replace function claim(name text) returns text stable language plpgsql as $$ begin
      if auth.jwt() ->> name is null then raise 'a-secret'; end if;
      return auth.jwt() ->> name;
    end $$";

/// Makes the empty table `t`, under a policy for `authenticated`.
async fn under(stage: &Stage, policy: &str) {
    stage
        .run(&format!(
            "drop table if exists t; {FUNCTIONS};
             create table t (id int primary key, owner uuid, body text, is_open bool, members uuid[]);
             grant select on t to authenticated; alter table t enable row level security;
             create policy readers on t to authenticated using ({policy});
             alter publication supabase_realtime add table t"
        ))
        .await;
}

/// The codes of the findings about errors in the policies of `t`.
async fn troubles(stage: &Stage) -> Vec<String> {
    let found = findings(stage).await;
    assert!(!json!(found).to_string().contains("a-secret"), "{found:?}");
    let is_trouble = |finding: &&Value| {
        ["policy_fails", "policy_may_fail", "policy_needs_claim", "unchecked"]
            .contains(&text(&finding["code"]))
    };
    found.iter().filter(is_trouble).map(|finding| text(&finding["code"]).into()).collect()
}

async fn sound_policies_are_not_reported(stage: &Stage) {
    for policy in [
        "owner = auth.uid()",
        "id = (auth.jwt() ->> 'sub')::int",
        "owner = (auth.jwt() -> 'app_metadata' ->> 'team')::uuid or is_open",
        "body::int > 0 and auth.uid() = any(members)",
    ] {
        under(stage, policy).await;
        assert_eq!(troubles(stage).await, [""; 0], "{policy}");
    }
}

async fn errors_that_need_a_row_are_found_on_an_empty_table(stage: &Stage) {
    for (policy, sqlstate, fix) in [
        ("stale(id)", "42P01", "Correct the policy"),
        ("owner = auth.uid() and stale(id)", "42P01", "Correct the policy"),
        ("auth.uid() = any(members) and stale(id)", "42P01", "Correct the policy"),
        ("is_open or stale(id)", "42P01", "Correct the policy"),
        ("is_open and owner = (select auth.uid()) and stale(id)", "42P01", "Correct the policy"),
        ("(select auth.uid()) is not null and stale(id)", "42P01", "Correct the policy"),
        ("logged(id)", "25006", "read-only"),
        ("body = current_setting('app.team')", "42704", "current_setting"),
    ] {
        under(stage, policy).await;
        assert!(
            Expected("policy_fails", sqlstate).found(stage, FAULT).await.contains(fix),
            "{policy}"
        );
    }
    assert_eq!(stage.text("select count(*) from visits").await, "0");
    stage.run("alter policy readers on t using (body = current_setting('app.team', true))").await;
    Expected("policy_fails", "").gone(stage).await;
}

async fn a_stored_row_that_a_policy_cannot_take(stage: &Stage) {
    under(stage, "body::int > 0").await;
    stage.run("insert into t (id, body) values (1, '1'), (2, 'a-secret')").await;
    assert_eq!(troubles(stage).await, ["policy_fails"]);
    let told = explain(stage, &user(ANN), &json!({"table": "t"})).await;
    told.is("depends_on_row", false).step("note", "policies", "22P02");
    assert!(!told.0.to_string().contains("a-secret"), "{}", told.0);

    let mut subscriber = stage.watch(user(ANN), "t").await;
    stage.run("update t set id = 3 where id = 2").await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    stage.run("delete from t where id = 3").await;
    assert_eq!(troubles(stage).await, [""; 0]);

    under(stage, "owner = auth.uid() and is_positive(body)").await;
    stage.run("insert into t values (1, ann(), '1'), (2, null, 'a-secret')").await;
    assert_eq!(troubles(stage).await, [""; 0]);
    stage.run("insert into t values (3, bob(), 'a-secret')").await;
    assert_eq!(troubles(stage).await, ["policy_may_fail"]);

    under(stage, "body::date < now()").await;
    assert_eq!(troubles(stage).await, ["policy_may_fail"]);
}

async fn a_token_that_lacks_a_claim(stage: &Stage) {
    under(stage, "body = claim('team')").await;
    assert_eq!(troubles(stage).await, ["policy_may_fail"]);
    let question = json!({"table": "t"});
    let told = explain(stage, &user(ANN), &question).await;
    told.stops("policies", "this token's claims");
    let in_team = json!({"role": "authenticated", "team": "red"});
    explain(stage, &in_team, &question).await.is("depends_on_row", false).says("0 rows");

    stage.run("insert into t (id, body) values (1, 'red')").await;
    assert_eq!(troubles(stage).await, ["policy_may_fail"]);

    under(stage, "body = claim('sub')").await;
    assert_eq!(troubles(stage).await, ["policy_needs_claim"]);
    // The anon key has no `sub`.
    stage.run("grant select on t to anon; alter policy readers on t to public").await;
    let advice = Expected("policy_may_fail", "public.t for anon fail");
    assert!(advice.found(stage, ADVICE).await.starts_with("Make the policies false"));
    stage.run("alter policy readers on t using (body = auth.jwt() ->> 'sub')").await;
    assert_eq!(troubles(stage).await, [""; 0]);
}

async fn what_only_a_made_up_row_causes_is_no_fault(stage: &Stage) {
    stage
        .run(
            "create table parents (id int); grant select on parents to public;
             create function has_parent(int) returns bool language plpgsql
               as 'declare it int; begin select id into strict it from parents where id = $1; return true; end';
             create function can_read(text) returns bool language plpgsql
               as $$ begin execute format('select from %I', $1); return true; end $$",
        )
        .await;
    for policy in ["has_parent(id)", "can_read(body)"] {
        under(stage, policy).await;
        assert_eq!(troubles(stage).await, ["policy_may_fail"], "{policy}");
    }
    stage.run("insert into t (id, body) values (1, 'parents')").await;
    assert_eq!(troubles(stage).await, ["policy_may_fail"]);
    explain(stage, &user(ANN), &json!({"table": "t"})).await.is("depends_on_row", true);
    stage.run("insert into t (id, body) values (2, 'dropped')").await;
    assert_eq!(troubles(stage).await, ["policy_fails"]);
}

async fn a_term_that_only_a_member_reaches(stage: &Stage) {
    stage
        .run(
            "create table crew (team int, person uuid);
             create function is_member(int) returns bool language plpgsql security definer
               as 'begin return exists (select from public.crew where team = $1 and person = auth.uid()); end'",
        )
        .await;
    under(stage, "is_member(id) and stale(id)").await;
    let not_reached = Expected("policy_not_reached", "public.t");
    not_reached.found(stage, ADVICE).await;
    assert_eq!(verdict(stage).await, "ready");
    stage.run("insert into crew values (7, ann()); insert into t values (7)").await;
    Expected("policy_fails", "42P01").found(stage, FAULT).await;
    assert!(!json!(findings(stage).await).to_string().contains(ANN));
    stage.run("alter policy readers on t using (is_member(id))").await;
    not_reached.gone(stage).await;
}

async fn a_helper_that_is_withheld_from_anon(stage: &Stage) {
    under(stage, "is_member(id)").await;
    stage
        .run(
            "revoke execute on function is_member from public; grant execute on function is_member to authenticated;
             grant select on t to anon; alter policy readers on t to public; create policy open on t using (is_open)",
        )
        .await;
    Expected("policy_denies_anon", "public.t for anon").cure(stage, ADVICE).await;
    let narrowed = "select string_agg(policyname, ' ') from pg_policies where tablename = 't' and roles = '{authenticated}'";
    assert_eq!(stage.text(narrowed).await, "readers");
}

async fn what_could_not_be_tried_is_not_called_sound(stage: &Stage) {
    under(stage, "pg_sleep(60) is null and id > 0").await;
    Expected("unchecked", "runs out of time").found(stage, ADVICE).await;

    under(stage, "tableoid <> 0").await;
    assert_eq!(verdict(stage).await, "incomplete");
    stage.run("insert into t values (1)").await;
    assert_eq!(verdict(stage).await, "ready");

    under(stage, "id in (select id from visits)").await;
    let mut holder = stage.connect().await.unwrap();
    holder.execute("begin; lock table visits").await.unwrap();
    assert_eq!(verdict(stage).await, "incomplete");
}

cases! {
    mod policies_that_raise on start();
    sound_policies_are_not_reported,
    errors_that_need_a_row_are_found_on_an_empty_table,
    a_stored_row_that_a_policy_cannot_take,
    a_token_that_lacks_a_claim,
    what_only_a_made_up_row_causes_is_no_fault,
    a_term_that_only_a_member_reaches,
    a_helper_that_is_withheld_from_anon,
    what_could_not_be_tried_is_not_called_sound,
}
