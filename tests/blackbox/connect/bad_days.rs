//! A database that fails refuses private joins, tells the operator the fix, spares public channels,
//! and is used again as soon as it works.

use belfry_test_support::connect::{Listener, Postgres, Project, ROOM, private, until_delivered};
use belfry_test_support::eventually;
use serde_json::json;

pub(super) const UNAVAILABLE: &str =
    "UnableToConnectToProject: Realtime was unable to connect to the project database";

/// So that a channel soon learns that the stream does not start.
const IMPATIENT: &str = "replication_ready=1000";

pub(super) async fn expect_refusal(project: &mut Project, reason: &str, words: &[&str]) {
    assert_eq!(project.tenant.connect().await.refused_join(ROOM, private()).await, reason);
    expect_fault(project, words).await;
}

async fn expect_no_stream(project: &mut Project, words: &[&str]) {
    // Policies can still be asked.
    let _client = project.tenant.joined(ROOM, private()).await;
    let message = Listener::try_join(&project.tenant).await.err().unwrap();
    assert_eq!(message, "Replication connection was not established in time");
    expect_fault(project, words).await;
}

/// The log and `health` have all of `words`, and a public channel works.
async fn expect_fault(project: &mut Project, words: &[&str]) {
    let mut public = project.tenant.joined("lobby", json!({"broadcast": {"self": true}})).await;
    public.say("lobby", "still here").await;
    public.hear("lobby", "still here").await;

    project.until_logged(words).await;
    eventually("health to name the fault", async || {
        let health = project.read("health").await;
        let error = health["error"].as_str().unwrap_or_default();
        if words.iter().all(|word| error.contains(word)) { Ok(()) } else { Err(health) }
    })
    .await;
}

#[tokio::test]
async fn a_database_that_is_down_from_the_start() {
    let mut postgres = Postgres::start().await;
    postgres.stop().await;
    let mut project = Project::start(postgres.fields(json!({})), "").await;
    expect_refusal(&mut project, UNAVAILABLE, &["check that it runs", "db_port"]).await;
    assert_eq!(project.read("health").await["healthy"], false);

    postgres.resume(&[]).await;
    postgres.allow_all().await;
    until_delivered(&project.tenant, &postgres).await;
}

#[tokio::test]
async fn a_database_that_restarts_costs_a_joined_channel_nothing() {
    let mut postgres = Postgres::start().await;
    let mut project = Project::start(postgres.fields(json!({})), "stream_silent=60000").await;
    postgres.allow_all().await;
    let mut listener = Listener::join(&project.tenant).await;
    listener.expect_delivery(&postgres, 1).await;

    postgres.stop().await;
    expect_refusal(&mut project, UNAVAILABLE, &["check that it runs"]).await;
    postgres.resume(&[]).await;
    listener.expect_delivery(&postgres, 2).await;
    project.until_logged(&["the database works again"]).await;
}

#[tokio::test]
async fn a_wrong_password() {
    let postgres = Postgres::start().await;
    postgres.run("create role keeper login superuser password 'the-old-one'").await;
    let fields = postgres.fields(json!({"db_user": "keeper", "db_password": "the-new-one"}));
    let mut project = Project::start(fields, "").await;
    expect_refusal(&mut project, UNAVAILABLE, &["check db_user and db_password"]).await;
    assert!(!project.dev.process.log().contains("the-new-one"));

    let neighbour = project.dev.add_tenant("neighbour", postgres.fields(json!({}))).await;
    postgres.allow_all().await;
    Listener::join(&neighbour).await.expect_delivery(&postgres, 1).await;

    postgres.run("alter role keeper password 'the-new-one'").await;
    until_delivered(&project.tenant, &postgres).await;
}

#[tokio::test]
async fn out_of_connections() {
    let postgres = Postgres::start().await;
    postgres
        .run(
            "create role keeper login replication password 'keeper' connection limit 0 in role anon;
             alter database postgres owner to keeper",
        )
        .await;
    let fields = postgres.fields(json!({"db_user": "keeper", "db_password": "keeper"}));
    let mut project = Project::start(fields, "").await;
    let reason =
        "DatabaseLackOfConnections: Database can't accept more connections, Realtime won't connect";
    expect_refusal(&mut project, reason, &["raise max_connections"]).await;

    postgres.run("alter role keeper connection limit -1").await;
    postgres.allow_all().await;
    until_delivered(&project.tenant, &postgres).await;
}

#[tokio::test]
async fn out_of_slots() {
    let postgres = Postgres::with_settings(&["max_replication_slots=1"]).await;
    postgres.run("select pg_create_physical_replication_slot('another')").await;
    let mut project = Project::start(postgres.fields(json!({})), IMPATIENT).await;
    postgres.allow_all().await;
    expect_no_stream(&mut project, &["raise max_replication_slots"]).await;

    postgres.run("select pg_drop_replication_slot('another')").await;
    until_delivered(&project.tenant, &postgres).await;
}

#[tokio::test]
async fn a_wal_level_below_logical() {
    let mut postgres = Postgres::with_settings(&["wal_level=replica"]).await;
    let mut project = Project::start(postgres.fields(json!({})), IMPATIENT).await;
    postgres.allow_all().await;
    expect_no_stream(&mut project, &["wal_level is replica", "set it to logical"]).await;

    postgres.restart(&[]).await;
    until_delivered(&project.tenant, &postgres).await;
}
