//! `explain` for a private channel, against real joins.

use belfry_test_support::changes::{ANN, anon, user};
use serde_json::json;

use super::support::{apply, cure_step, explain, start};

const TOPIC: &str = "ann's \\ room\nupstairs";

#[tokio::test]
async fn each_permission_is_granted_by_its_fix_and_joins_agree() {
    let stage = start().await;
    let (tenant, question) = (&stage.project.tenant, json!({"topic": TOPIC}));
    let join = async |claims| {
        let payload = json!({"config": {"private": true}, "access_token": tenant.token(claims)});
        tenant.connect().await.try_join(TOPIC, payload).await
    };
    explain(&stage, &json!({"role": "postgres"}), &question).await.stops("role", "superuser");
    join(anon()).await.unwrap_err();
    cure_step(&stage, &anon(), &question, "read_broadcast", "no select policy is for anon").await;
    join(anon()).await.unwrap();
    let told = explain(&stage, &anon(), &question).await;
    told.is("arrives", true).says("but may not see presence or send broadcasts or track presence");
    explain(&stage, &anon(), &json!({"topic": "other"}))
        .await
        .stops("read_broadcast", "none of these");

    for step in ["read_presence", "write_broadcast", "write_presence"] {
        apply(
            &stage,
            explain(&stage, &anon(), &question).await.passes().step("note", step, "may not"),
        )
        .await;
        explain(&stage, &anon(), &question).await.step("ok", step, "may");
    }
    explain(&stage, &anon(), &question).await.says("This user can join the channel.");
    let other = json!({"topic": "other"});
    apply(&stage, explain(&stage, &anon(), &other).await.stops("read_presence", "may not")).await;
    explain(&stage, &anon(), &other).await.is("presence_only", true).says("no broadcasts");
    stage.run("revoke select on realtime.messages from anon").await;
    join(anon()).await.unwrap_err();
    cure_step(&stage, &anon(), &question, "read_broadcast", "lacks select").await;

    stage.run("create policy users on realtime.messages to authenticated using (auth.uid() is not null)").await;
    explain(&stage, &user(ANN), &question).await.passes().step("ok", "write_presence", "users");
    let told = explain(&stage, &user("not-a-uuid"), &question).await;
    told.stops("read_broadcast", "SQLSTATE 22P02");
    assert!(!told.0.to_string().contains("invalid input"), "{}", told.0);
    join(user("not-a-uuid")).await.unwrap_err();
    assert_eq!(stage.text("select count(*) from realtime.messages").await, "0");
}
