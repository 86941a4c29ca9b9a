//! Belfry needs no superuser and no extension.

use belfry_test_support::connect::{Listener, Postgres, Project, ROOM, private, until_delivered};
use serde_json::json;

async fn as_owner(postgres: &Postgres, attribute: &str, timings: &str) -> Project {
    postgres
        .run(&format!(
            "create role keeper login {attribute} password 'keeper' in role anon, authenticated;
             alter database postgres owner to keeper"
        ))
        .await;
    let fields = postgres.fields(json!({"db_user": "keeper", "db_password": "keeper"}));
    Project::start(fields, timings).await
}

#[tokio::test]
async fn the_databases_owner_with_replication_is_enough() {
    let postgres = Postgres::start().await;
    let project = as_owner(&postgres, "replication", "").await;
    let refusal = project.tenant.connect().await.refused_join(ROOM, private()).await;
    assert!(refusal.starts_with("Unauthorized: "), "{refusal}");

    postgres.allow_all().await;
    let mut listener = Listener::join(&project.tenant).await;
    listener.expect_delivery(&postgres, 1).await;
    let mut speaker = project.tenant.joined(ROOM, private()).await;
    speaker.say(ROOM, "hello").await;
    listener.0.hear(ROOM, "hello").await;
    assert_eq!(postgres.text("select string_agg(extname, ',') from pg_extension").await, "plpgsql");
}

#[tokio::test]
async fn a_role_without_replication_is_told_so_and_streams_once_it_has_it() {
    let postgres = Postgres::start().await;
    let mut project = as_owner(&postgres, "noreplication", "").await;
    postgres.allow_all().await;
    let _client = project.tenant.joined(ROOM, private()).await;
    project.until_logged(&["cannot stream", "db_user needs REPLICATION"]).await;

    postgres.run("alter role keeper replication").await;
    until_delivered(&project.tenant, &postgres).await;
}
