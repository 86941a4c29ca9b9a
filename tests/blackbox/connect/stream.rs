//! What channels are told, and when, of a stream that is slow to start or stands still.

use belfry_test_support::connect::{Listener, Postgres, Project, ROOM, Relay, private};
use belfry_test_support::topic;
use serde_json::json;
use sqlx::Executor;

#[tokio::test]
async fn a_private_join_waits_for_a_stream_that_is_slow_to_start() {
    let postgres = Postgres::start().await;
    let timings = "heartbeat=200,peer_unheard=300,private_stream_wait=20000";
    let project = Project::start(postgres.fields(json!({})), timings).await;
    postgres.allow_all().await;

    // A new slot waits for this transaction.
    let mut writer = postgres.connect().await.unwrap();
    writer.execute("begin; select txid_current()").await.unwrap();
    let dawdling = async {
        postgres.until("exists (select from pg_replication_slots)").await;
        writer.execute("select pg_sleep(1); commit").await.unwrap();
    };
    let (mut socket, ()) = tokio::join!(project.tenant.joined(ROOM, private()), dawdling);

    postgres.send(1).await;
    assert!(format!("{:?}", socket.next().await).contains("count"));
    socket.expect_quiet().await;
}

#[tokio::test]
async fn the_wait_for_a_notice_counts_from_the_last_word_of_postgres() {
    let postgres = Postgres::start().await;
    let relay = Relay::start(postgres.address).await;
    // The worker would reconnect, and bring the row, before both waits had run out in turn.
    let timings = "heartbeat=200,replication_silent=12000,stream_silent=3000";
    let project = Project::start(postgres.fields(json!({"db_port": relay.port})), timings).await;
    postgres.allow_all().await;
    let mut listener = Listener::join(&project.tenant).await;

    relay.freeze_readers();
    postgres.send(1).await;
    let message = listener.0.interrupted(ROOM).await;
    assert_eq!(message, "Messages may have been missed: the database's stream has stopped");
}

#[tokio::test]
async fn a_channel_that_was_warned_of_a_stopped_stream_is_interrupted_once_it_runs() {
    let postgres = Postgres::start().await;
    let fields = postgres.fields(postgres.add_plain_role().await);
    let project = Project::start(fields, "heartbeat=200,stream_silent=2000").await;
    postgres.allow_all().await;
    let mut listener = Listener::join(&project.tenant).await;

    postgres.run("alter role plain noreplication").await;
    postgres.run("select pg_terminate_backend(active_pid) from pg_replication_slots").await;
    let stopped = listener.0.interrupted(ROOM).await;
    let mut socket = project.tenant.joined(ROOM, private()).await;
    assert_eq!(socket.next().await.payload()["message"], stopped);

    postgres.run("alter role plain replication").await;
    assert!(socket.interrupted(ROOM).await.contains("began to flow only after"));
}

#[tokio::test]
async fn a_stream_starts_again_while_a_crowd_of_joins_fills_the_pool() {
    let postgres = Postgres::start().await;
    let fields = postgres.fields(json!({"db_queue_target": 60_000}));
    let project = Project::start(fields, "stream_silent=60000").await;
    postgres.allow_all().await;
    let mut listener = Listener::join(&project.tenant).await;
    let slow =
        "create policy slow on realtime.messages as restrictive using (pg_sleep(4) is not null)";
    postgres.run(slow).await;

    let mut crowd = project.tenant.connect().await;
    for number in 0..20 {
        let path = topic(&format!("crowd-{number}"));
        crowd.send(json!(["1", "1", path, "phx_join", {"config": private()}])).await;
    }
    postgres.until("exists (select from pg_stat_activity where wait_event = 'PgSleep')").await;
    postgres.run("select pg_terminate_backend(active_pid, 10000) from pg_replication_slots").await;
    listener.expect_delivery(&postgres, 1).await;
}
