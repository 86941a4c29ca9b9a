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
    assert_eq!(troubles(stage).await, ["policy_fails"]);

    under(stage, "body::date < now()").await;
    assert_eq!(troubles(stage).await, ["policy_may_fail"]);
}

async fn a_token_that_lacks_a_claim(stage: &Stage) {
    under(stage, "body = claim('team')").await;
    assert_eq!(troubles(stage).await, ["policy_fails"]);
    let question = json!({"table": "t"});
    let told = explain(stage, &user(ANN), &question).await;
    told.stops("policies", "this token's claims");
    let in_team = json!({"role": "authenticated", "team": "red"});
    explain(stage, &in_team, &question).await.is("depends_on_row", false).says("0 rows");

    under(stage, "body = claim('sub')").await;
    assert_eq!(troubles(stage).await, ["policy_needs_claim"]);
    // The anon key has no `sub`.
    stage.run("grant select on t to anon; alter policy readers on t to public").await;
    let fault = Expected("policy_fails", "public.t for anon fail");
    assert!(fault.found(stage, FAULT).await.starts_with("Make the policies false"));
    stage.run("alter policy readers on t using (body = auth.jwt() ->> 'sub')").await;
    assert_eq!(troubles(stage).await, [""; 0]);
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
    what_could_not_be_tried_is_not_called_sound,
}
