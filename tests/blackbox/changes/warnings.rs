//! A binding that the policies will show nothing is told so, and stays joined.

use belfry_test_support::cases;
use belfry_test_support::changes::{ANN, Stage, anon, user};
use serde_json::json;

cases! {
    mod a_binding_that_no_policy_admits_is_warned on Stage::start();
    a_role_without_a_policy_is_warned_once_and_served_once_it_has_one,
    the_public_key_is_warned_under_a_policy_that_needs_a_user,
    nobody_is_warned_who_may_get_a_row,
    a_user_who_signs_out_is_warned,
}

async fn a_role_without_a_policy_is_warned_once_and_served_once_it_has_one(stage: &Stage) {
    stage.owned_table("private", "true").await;
    stage.run("alter policy readers on private to authenticated").await;
    let bindings = ["INSERT", "DELETE"].map(|event| json!({"event": event, "table": "private"}));
    let mut visitor = stage.subscribe(anon(), &bindings).await;
    assert_eq!(
        visitor.warnings,
        ["No policy admits the role \"anon\" to public.private, so its changes will not arrive. \
          If a user is signed in, give the socket their token with realtime.setAuth()"]
    );
    assert!(stage.project.dev.process.log().contains("no policy admits a subscriber"));

    let by_pattern = stage.watch(anon(), "priv%").await.warnings;
    assert!(by_pattern[0].contains(" to any table of the binding,"), "{by_pattern:?}");

    stage.run("alter policy readers on private to public; insert into private values (1)").await;
    visitor.expect_rows(&[1]).await;
}

async fn the_public_key_is_warned_under_a_policy_that_needs_a_user(stage: &Stage) {
    stage.owned_table("owned", "owner = auth.uid()").await;
    stage.owned_table("signed_in", "auth.uid() is not null").await;
    stage.chat("chat", false).await;
    for table in ["owned", "signed_in", "chat_messages"] {
        let warnings = stage.watch(anon(), table).await.warnings;
        let start = format!("No policy admits the role \"anon\" without a user to public.{table},");
        assert!(matches!(&warnings[..], [it] if it.starts_with(&start)), "{table}: {warnings:?}");
        assert_eq!(stage.watch(user(ANN), table).await.warnings, [""; 0]);
    }
}

async fn nobody_is_warned_who_may_get_a_row(stage: &Stage) {
    stage.table("unprotected", "id int primary key").await;
    stage.owned_table("partly_open", "owner = auth.uid() or body = 'open'").await;
    stage.owned_table("opaque", "length(body) > 3 or owner = auth.uid()").await;
    for table in ["unprotected", "partly_open", "opaque", "*"] {
        assert_eq!(stage.watch(anon(), table).await.warnings, [""; 0], "{table}");
    }
}

async fn a_user_who_signs_out_is_warned(stage: &Stage) {
    stage.owned_table("personal", "owner = auth.uid()").await;
    let mut ann = stage.watch(user(ANN), "personal").await;
    ann.renew_and_wait(anon()).await;
    assert_eq!(ann.warnings.len(), 1);
}
