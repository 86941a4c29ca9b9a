//! What the worker has made is dropped under it.

use belfry_test_support::connect::{Listener, MISSED, Postgres, Project, ROOM, until_delivered};
use serde_json::json;

#[tokio::test]
async fn a_publication_made_anew_is_a_gap_and_later_rows_arrive() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let mut listener = Listener::join(&project.tenant).await;
    listener.expect_delivery(&postgres, 1).await;

    // In one transaction, or the worker might make it first.
    postgres
        .run(
            r#"drop publication supabase_realtime_messages_publication;
               select realtime.send('{"n": 2}', 'count', 'room');
               create publication supabase_realtime_messages_publication for table realtime.messages"#,
        )
        .await;
    assert_eq!(listener.0.interrupted(ROOM).await, MISSED);
    until_delivered(&project.tenant, &postgres).await;
}

#[tokio::test]
async fn a_dropped_publication_is_a_gap_and_is_made_again() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let mut listener = Listener::join(&project.tenant).await;

    postgres
        .run(
            r#"drop publication supabase_realtime_messages_publication;
               select realtime.send('{"n": 1}', 'count', 'room')"#,
        )
        .await;
    assert_eq!(listener.0.interrupted(ROOM).await, MISSED);
    until_delivered(&project.tenant, &postgres).await;
}

#[tokio::test]
async fn a_dropped_schema_is_migrated_again_and_channels_recover() {
    let postgres = Postgres::start().await;
    let project = Project::start(postgres.fields(json!({})), "access_check=600000").await;
    postgres.allow_all().await;
    let mut listener = Listener::join(&project.tenant).await;
    listener.expect_delivery(&postgres, 1).await;
    // The policies go with the schema, and a review would end the channel for that.
    project.until_access_round("private_channels").await;

    postgres.run_until_no_deadlock("drop schema realtime cascade").await;
    assert_eq!(listener.0.interrupted(ROOM).await, MISSED);
    postgres.allow_all().await;
    until_delivered(&project.tenant, &postgres).await;
}
