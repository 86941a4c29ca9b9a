//! Private joins that wait for the pool are checked together, and each gets its own verdict.

use belfry_test_support::connect::{Postgres, Project, private};
use belfry_test_support::{Socket, eventually, topic};
use serde_json::json;
use sqlx::{Connection, Executor};

/// A user reads the topic that is named after them. The other topics make the policy misbehave, and
/// it also lets in whoever sees another's stand-in row.
const POLICY: &str = "
    create sequence checked_in_groups;
    create function may_read() returns boolean language plpgsql security definer as $$
    begin
      if current_query() like 'do %' then perform nextval('checked_in_groups'); end if;
      case realtime.topic()
        when 'gate' then perform pg_advisory_xact_lock(1);
        when 'hangs' then perform pg_advisory_xact_lock(2);
        when 'raises' then raise exception 'no';
        when 'meddles' then perform set_config('test.all_may_read', 'yes', true);
        when 'dawdles' then perform pg_sleep(0.1);
        when 'times-out' then raise query_canceled;
        else null;
      end case;
      return coalesce(current_setting('test.all_may_read', true) = 'yes', false)
        or exists (select from realtime.messages where topic <> realtime.topic())
        or realtime.topic() = current_setting('request.jwt.claim.sub');
    end $$;
    create function is_member() returns boolean language plpgsql as 'begin return true; end';
    revoke execute on function is_member from public;
    grant execute on function is_member to authenticated;
    create function may_ask() returns boolean language plpgsql as 'begin return is_member(); end';
    create policy readers on realtime.messages for select using (may_read() and may_ask())";

const IS_HANGING: &str =
    "exists (select from pg_locks where locktype = 'advisory' and not granted)";

const JOINED: &str = "ok";
const REFUSED: &str = "Unauthorized";

/// The topic, the token's `sub` and `role`, and how the join's answer begins.
type Join<'a> = (&'a str, &'a str, &'a str, &'a str);

async fn ask(project: &Project, (name, sub, role, _): Join<'_>) -> Socket {
    let token = project.tenant.token(json!({"role": role, "sub": sub}));
    let payload = json!({"config": private(), "access_token": token});
    let mut socket = project.tenant.connect().await;
    socket.send(json!(["1", "1", topic(name), "phx_join", payload])).await;
    socket.expect_quiet().await;
    socket
}

/// They stand in line in this order. A join of `hangs` is never answered, and is not waited for.
async fn join_as_a_crowd(patience_ms: u64, joins: &[Join<'_>]) {
    join_under(POLICY, patience_ms, joins).await;
}

async fn join_under(policy: &str, patience_ms: u64, joins: &[Join<'_>]) {
    let postgres = Postgres::start().await;
    let project =
        Project::start(postgres.fields(json!({"db_queue_target": patience_ms})), "").await;
    postgres.until("to_regclass('realtime.messages') is not null").await;
    postgres.run(policy).await;
    // On a busy machine a group's statement times out, and each join is then checked alone.
    eventually("joins to be checked together", async || {
        join_behind_gate(&postgres, &project, joins).await;
        let is_called = postgres.text("select is_called from checked_in_groups").await;
        if is_called == "true" { Ok(()) } else { Err("each checked alone") }
    })
    .await;
}

async fn join_behind_gate(postgres: &Postgres, project: &Project, joins: &[Join<'_>]) {
    let mut hook = postgres.connect().await.unwrap();
    hook.execute("select pg_advisory_lock(2)").await.unwrap();
    let mut gate = postgres.connect().await.unwrap();
    gate.execute("select pg_advisory_lock(1)").await.unwrap();
    let _first = ask(project, ("gate", "", "authenticated", REFUSED)).await;
    postgres.until(IS_HANGING).await;
    let mut asked = Vec::new();
    for &join in joins {
        asked.push((ask(project, join).await, join));
    }
    gate.close().await.unwrap();

    let (_hanging, asked): (Vec<_>, _) = asked.into_iter().partition(|(_, join)| join.0 == "hangs");
    for (mut socket, join @ (name, .., expected)) in asked {
        let reply = socket.payload_of(json!(["1", "1", topic(name), "phx_reply"])).await;
        let answer = reply["response"]["reason"].as_str().or(reply["status"].as_str()).unwrap();
        assert!(answer.starts_with(expected), "{join:?} got {reply}");
    }
}

#[tokio::test]
async fn no_verdict_error_setting_row_or_right_passes_from_one_join_to_the_next() {
    let users: Vec<_> = (0..4).map(|user| format!("user '{user}\" $1")).collect();
    let each = users.iter().map(String::as_str).flat_map(|user| {
        [
            ("meddles", user, "authenticated", JOINED),
            ("other", user, "authenticated", REFUSED),
            ("raises", user, "authenticated", REFUSED),
            ("times-out", user, "authenticated", "QueryCanceled"),
            (user, user, "postgres", REFUSED),
            (user, user, "none", REFUSED),
            (user, user, "authenticated", JOINED),
            (user, user, "anon", REFUSED),
        ]
    });
    let slow = [("dawdles", "dawdles", "authenticated", JOINED)];
    join_as_a_crowd(20_000, &slow.into_iter().chain(each).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn no_plan_carries_one_users_claims_to_the_next() {
    let policy = format!(
        "{POLICY};
         create function usuário() returns text language sql immutable
           return current_setting('request.jwt.claim.sub');
         create function frozen_sub() returns text language plpgsql as 'begin return usuário(); end';
         create policy frozen on realtime.messages as restrictive for select
           using (realtime.topic() = 'gate' or frozen_sub() like 'ann%')"
    );
    let users = Vec::from_iter((0..6).flat_map(|it| [format!("ann{it}"), format!("bob{it}")]));
    let joins = users.iter().map(String::as_str).map(|user| {
        (user, user, "authenticated", if user.starts_with("ann") { JOINED } else { REFUSED })
    });
    join_under(&policy, 20_000, &Vec::from_iter(joins)).await;
}

#[tokio::test]
async fn a_topic_that_postgres_refuses_costs_nobody_else_their_join() {
    let users: Vec<_> = (0..10).map(|user| format!("user-{user}")).collect();
    let others = users.iter().map(|user| (user.as_str(), user.as_str(), "authenticated", JOINED));
    let mut joins: Vec<_> = others.collect();
    joins.insert(2, ("a\0b", "someone", "authenticated", REFUSED));
    join_as_a_crowd(20_000, &joins).await;
}

#[tokio::test]
async fn a_policy_that_hangs_keeps_back_no_join_that_came_before() {
    let joins = ["ann", "bob", "eve", "hangs"].map(|user| (user, user, "authenticated", JOINED));
    // They give up before the 5 s after which a statement does.
    join_as_a_crowd(4_900, &joins).await;
}

#[tokio::test]
async fn one_sockets_slow_checks_keep_no_other_user_out() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    postgres
        .run(
            "create policy slow on realtime.messages as restrictive for select
               using (realtime.topic() not like 'slow%' or pg_sleep(0.6) is not null)",
        )
        .await;
    let mut pest = project.tenant.connect().await;
    for number in 0..30 {
        let payload = json!({"config": {"private": true}});
        pest.send(json!(["1", "1", format!("realtime:slow{number}"), "phx_join", payload])).await;
    }
    postgres.until("exists (select from pg_stat_activity where wait_event = 'PgSleep')").await;
    project.tenant.joined("quick", json!({"private": true})).await;
}
