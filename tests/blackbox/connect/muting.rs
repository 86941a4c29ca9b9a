//! Clients that survive no refusal and no long wait: their joins are answered, and served later.

use belfry_test_support::changes::{Bystander, Stage, all_of};
use belfry_test_support::connect::{Gate, Postgres, Project, ROOM, private};
use belfry_test_support::{Frame, Socket, note};
use serde_json::{Value, json};

const DART: &str = "supabase-flutter/2.16.1";

/// Makes every check of a token with the claim `slow` wait at the gate that is returned.
async fn hold_slow_tokens(postgres: &Postgres) -> Gate {
    let mut gate = Gate::new(postgres).await;
    postgres
        .run(
            "create function admits() returns boolean language plpgsql as $$ begin
               if current_setting('request.jwt.claims')::jsonb ? 'slow' then
                 perform gate();
               end if;
               return not current_setting('request.jwt.claims')::jsonb ? 'banned';
             end $$;
             create policy gated on realtime.messages as restrictive using (admits())",
        )
        .await;
    gate.shut().await;
    gate
}

fn join_with(token: &str) -> Value {
    let config =
        json!({"private": true, "presence": {"enabled": true}, "broadcast": {"ack": true}});
    json!({"config": config, "access_token": token})
}

/// Returns the status of the notice.
async fn join_muted(socket: &mut Socket, token: &str) -> Value {
    socket.ask_to_join(ROOM, join_with(token)).await.unwrap();
    let notice = socket.next().await.payload().clone();
    assert!(notice["message"].as_str().unwrap().contains("muted"), "{notice}");
    notice["status"].clone()
}

#[tokio::test]
async fn a_muted_channel_gets_nothing_and_sends_nothing_until_it_is_checked() {
    let postgres = Postgres::start().await;
    let project = Project::start(postgres.fields(json!({"db_pool": 4})), "").await;
    postgres.allow_all().await;
    let (tenant, mut gate) = (&project.tenant, hold_slow_tokens(&postgres).await);
    let mut member =
        tenant.joined(ROOM, json!({"private": true, "broadcast": {"ack": true}})).await;
    let [slow, banned] =
        [json!({"slow": 1}), json!({"slow": 1, "banned": 1})].map(|claims| tenant.token(claims));
    let (mut dart, mut intruder) =
        (tenant.connect_named(DART).await, tenant.connect_named("").await);
    assert_eq!(join_muted(&mut dart, &slow).await, "error");
    assert_eq!(join_muted(&mut intruder, &banned).await, "ok");

    let track = json!({"event": "track", "payload": {}});
    for (event, payload) in [("broadcast", note("unchecked")), ("presence", track.clone())] {
        intruder.push(ROOM, event, payload).await;
        assert_eq!(intruder.next().await.payload()["status"], "error");
    }
    member.expect_quiet().await;
    member.call_ok(ROOM, "broadcast", note("secret")).await;
    member.call_ok(ROOM, "presence", track).await;
    dart.expect_quiet().await;
    intruder.expect_quiet().await;

    gate.open().await;
    assert!(intruder.ended(ROOM).await.contains("You do not have permissions"));
    assert!(dart.interrupted(ROOM).await.contains("muted"));
    // Its check is slow once more, and that of a moment ago stands in.
    gate.shut().await;
    dart.ask_to_join(ROOM, join_with(&slow)).await.unwrap();
    assert_eq!(dart.next().await.payload().as_object().unwrap().len(), 1, "its presence state");
}

#[tokio::test]
async fn a_client_that_does_not_rejoin_is_closed_once_it_can_be_served() {
    let mut postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let tenant = &project.tenant;
    postgres.stop().await;
    let mut sockets = Vec::new();
    for name in ["supabase-kt/3.7.0", "supabase-csharp/1.6.0", "supabase-swift/2.55.1"] {
        let mut socket = tenant.connect_named(name).await;
        let status = join_muted(&mut socket, &tenant.key).await;
        assert_eq!(status == "error", name.contains("swift"));
        sockets.push(socket);
    }
    sockets[0].push(ROOM, "broadcast", note("unchecked")).await;
    sockets[0].expect_quiet().await;
    let refusal = tenant.connect().await.try_join(ROOM, json!({"config": private()})).await;
    assert!(refusal.unwrap_err().starts_with("UnableToConnectToProject"));

    postgres.resume(&[]).await;
    assert_eq!(sockets[0].next().await.payload()["status"], "ok");
    for socket in &mut sockets[1..] {
        socket.interrupted(ROOM).await;
    }
    for socket in &mut sockets {
        assert_eq!(socket.expect_close(1012).await, "A channel was interrupted");
    }
}

#[tokio::test]
async fn dart_is_warned_during_an_outage_and_rejoins_only_when_it_can_fetch() {
    let mut stage = Stage::with(json!({}), "stream_silent=2000,quick_join=20000").await;
    stage.table("notes", "id int primary key").await;
    let _bystander = Bystander::join(&stage.project.tenant).await;
    let mut dart = stage.project.tenant.connect_named(DART).await;
    let config = json!({"postgres_changes": [all_of("notes")], "broadcast": {"self": true}});
    dart.ask_to_join(ROOM, json!({"config": config})).await.unwrap();
    assert_eq!(dart.next().await.payload()["message"], "Subscribed to PostgreSQL");

    stage.postgres.stop().await;
    assert_eq!(dart.next().await.payload()["status"], "error");
    dart.push(ROOM, "broadcast", note("still here")).await;
    assert_eq!(dart.next().await.payload(), &note("still here"));
    stage.postgres.resume(&[]).await;
    assert!(dart.interrupted(ROOM).await.contains("may have been missed"));
}

#[tokio::test]
async fn a_join_that_waits_is_answered_before_its_socket_closes() {
    let postgres = Postgres::start().await;
    let mut project = Project::start(postgres.fields(json!({})), "quick_join=20000").await;
    postgres.allow_all().await;
    let _gate = hold_slow_tokens(&postgres).await;
    let mut dart = project.tenant.connect_named(DART).await;
    let payload = join_with(&project.tenant.token(json!({"slow": 1})));
    dart.send(json!(["1", "1", "realtime:room", "phx_join", payload])).await;
    postgres.until("exists (select from pg_locks where not granted)").await;

    project.dev.process.signal(rustix::process::Signal::TERM);
    assert_eq!(dart.next().await.payload()["status"], "ok");
    assert!(matches!(dart.next().await, Frame::Close(1012, _)));
}
