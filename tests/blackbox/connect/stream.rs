//! What channels are told, and when, of a stream that is slow to start or stands still.

use serde_json::json;
use sqlx::Executor;

use super::support::{Listener, Postgres, Project, ROOM, Relay, private};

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
