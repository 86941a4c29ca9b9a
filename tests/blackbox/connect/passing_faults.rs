//! Only a real refusal is final. A fault that can pass says "try again".

use belfry_test_support::connect::{Postgres, Project, ROOM, private};
use belfry_test_support::{Ask, eventually};
use serde_json::json;

#[tokio::test]
async fn a_new_token_that_cannot_be_checked_interrupts_its_channel() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    postgres
        .run(
            "create function trip() returns boolean language plpgsql as $$
             declare code text := current_setting('request.jwt.claims')::jsonb ->> 'code';
             begin
               if code is not null then raise 'tripped' using errcode = code; end if;
               return true;
             end $$;
             create policy tripwire on realtime.messages as restrictive using (trip())",
        )
        .await;
    let mut socket = project.tenant.connect().await;
    for code in ["40P01", "40001", "XX000", "58030", "55006", "53200", "42883", "42P01"] {
        eventually("a join", async || socket.try_join(ROOM, json!({"config": private()})).await)
            .await;
        let token = project.tenant.token(json!({"code": code}));
        socket.push(ROOM, "access_token", json!({"access_token": token})).await;
        assert!(!socket.interrupted(ROOM).await.contains("permission"), "{code}");
    }
}

#[tokio::test]
async fn a_private_broadcast_over_http_is_to_be_retried_while_the_database_is_down() {
    let mut postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let single = || project.tenant.post("/api/broadcast/room/events/e?private=true");
    let message = json!({"topic": ROOM, "event": "e", "payload": {}, "private": true});
    let batch = || project.tenant.post("/api/broadcast").json(&json!({"messages": [message]}));
    single().ask().await.assert_status(202);

    postgres.stop().await;
    for request in [single(), batch()] {
        assert_eq!(request.ask().await.assert_status(503).header("retry-after"), Some("1"));
    }
    let metrics = project.dev.metrics().await;
    assert_eq!(metrics.value("belfry_http_broadcasts_unavailable_total", &[]), Some(2.0));
}
