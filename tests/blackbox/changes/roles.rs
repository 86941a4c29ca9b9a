//! Which roles a token may name, and whom row security binds.

use belfry_test_support::changes::{ANN, CHANNEL, Event, Stage, all_of, user};
use belfry_test_support::connect::{Listener, Postgres};
use belfry_test_support::{cases, topic};
use serde_json::json;

use super::bindings::INVALID;
use super::versions::OWNER;

cases! {
    mod roles_get_what_a_select_would_give_them on Stage::start();
    owners_heirs_and_those_who_bypass,
    a_token_that_names_no_ordinary_role_gets_an_error,
    a_role_that_becomes_a_superuser_gets_nothing_more,
    a_role_that_is_dropped_ends_only_its_subscribers,
}

#[tokio::test]
async fn the_databases_owner_with_replication_is_enough_for_all_three_features() {
    let postgres = Postgres::start().await;
    postgres
        .run(
            "create role keeper login replication password 'keeper' in role anon, authenticated;
             alter database postgres owner to keeper",
        )
        .await;
    let stage =
        Stage::on(postgres, json!({"db_user": "keeper", "db_password": "keeper"}), "").await;
    stage.owned_table("notes", OWNER).await;
    let (mut ann, mut bob) = stage.ann_and_bob("notes").await;
    stage.run("insert into notes values (1, ann()), (2, bob())").await;
    ann.expect_rows(&[1]).await;
    bob.expect_rows(&[2]).await;

    stage.allow_all().await;
    let tenant = &stage.project.tenant;
    Listener::join(tenant).await.expect_delivery(&stage, 1).await;
    let mut present = tenant.joined("hall", json!({"private": true})).await;
    present.track("hall", json!({"here": true})).await;

    // It is no superuser, but it is Belfry's own.
    refusal_of(&stage, "keeper", "notes").await;
    assert_eq!(stage.text("select string_agg(extname, ',') from pg_extension").await, "plpgsql");
}

async fn owners_heirs_and_those_who_bypass(stage: &Stage) {
    stage.table("deeds", "id int primary key").await;
    stage.protect("deeds", "id % 10 = 1").await;
    stage
        .run(
            "create role lord; create role heir in role lord;
             create role ward noinherit in role lord; create role envoy bypassrls;
             create role guild; create role master in role guild;
             create role novice noinherit in role guild;
             alter table deeds owner to lord; grant select on deeds to public;
             create policy of_guild on deeds to guild using (id % 10 = 2)",
        )
        .await;
    // The last digits of what each sees, without and with `force row level security`.
    let roles: [(_, [&[u64]; 2]); 6] = [
        ("lord", [&[1, 2, 3], &[1]]),
        ("heir", [&[1, 2, 3], &[1]]),
        ("ward", [&[1], &[1]]),
        ("envoy", [&[1, 2, 3], &[1, 2, 3]]),
        ("master", [&[1, 2], &[1, 2]]),
        ("novice", [&[1], &[1]]),
    ];
    let mut subscribers = Vec::new();
    for (role, _) in roles {
        subscribers.push(stage.watch(json!({"role": role}), "deeds").await);
    }

    for (round, force) in ["no force", "force"].into_iter().enumerate() {
        stage.run(&format!("alter table deeds {force} row level security")).await;
        stage.run(&format!("insert into deeds select {round} * 10 + generate_series(1, 3)")).await;
        for ((role, seen), subscriber) in roles.iter().zip(&mut subscribers) {
            let changes = subscriber.changes().await;
            let ids = changes.iter().map(|change| change.data["record"]["id"].as_u64().unwrap());
            assert_eq!(Vec::from_iter(ids.map(|id| id % 10)), seen[round], "{role}, {force}");
        }
    }
}

/// A token with this role is told why not, and is sent no change.
async fn refusal_of(stage: &Stage, role: &str, table: &str) -> String {
    let tenant = &stage.project.tenant;
    let payload = json!({"config": {"postgres_changes": [all_of(table)]},
                         "access_token": tenant.token(json!({"role": role, "sub": ANN}))});
    let mut socket = tenant.connect().await;
    socket.ask_to_join(CHANNEL, payload).await.unwrap();
    let system = json!([socket.join_refs[CHANNEL], null, topic(CHANNEL), "system"]);
    let error = socket.payload_of(system).await;
    assert_eq!([&error["extension"], &error["status"]], ["postgres_changes", "error"], "{role}");

    let mut witness = stage.watch(user(ANN), table).await;
    stage.run(&format!("insert into {table} select count(*) + 1, ann() from {table}")).await;
    witness.next_change().await;
    socket.expect_quiet().await;
    error["message"].as_str().unwrap().into()
}

async fn a_token_that_names_no_ordinary_role_gets_an_error(stage: &Stage) {
    stage.owned_table("guarded", OWNER).await;
    // 10 is the oid of `postgres`, and `tester` another superuser.
    for role in ["postgres", "POSTGRES", "10", "tester", "none", "AUTHENTICATED", "\"anon\"", "-"] {
        refusal_of(stage, role, "guarded").await;
    }
    let mut nobody = stage.client(json!({"role": null}), &[all_of("guarded")]).await;
    assert!(nobody.try_join().await.unwrap_err().starts_with("InvalidJWTToken: "));
    let error = refusal_of(stage, "ghost", "guarded").await;
    let cause = "ERROR 42704 (undefined_object) role \"ghost\" does not exist";
    assert!(error.starts_with(INVALID) && error.ends_with(cause), "{error}");
}

/// After `ddl` on `role` its subscriber is told, and others go on.
async fn expect_the_role_to_end(stage: &Stage, role: &str, ddl: &str) {
    let table = format!("of_{role}");
    stage.owned_table(&table, OWNER).await;
    stage.run(&format!("create role {role} in role authenticated")).await;
    let mut ended = stage.watch(json!({"role": role, "sub": ANN}), &table).await;
    let mut ann = stage.watch(user(ANN), &table).await;

    stage.run(&format!("{ddl}; insert into {table} values (1, bob()), (2, ann())")).await;
    ann.expect_rows(&[2]).await;
    let event = ended.next().await;
    assert!(matches!(event, Event::Interrupted(_) | Event::Failed(_)), "{event:?}");
}

async fn a_role_that_becomes_a_superuser_gets_nothing_more(stage: &Stage) {
    expect_the_role_to_end(stage, "riser", "alter role riser superuser").await;
}

async fn a_role_that_is_dropped_ends_only_its_subscribers(stage: &Stage) {
    expect_the_role_to_end(stage, "leaver", "drop role leaver").await;
}
