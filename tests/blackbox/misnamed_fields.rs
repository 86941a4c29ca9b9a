//! A field that was meant as a known one is refused, since ignoring it can leave a protection off.

use belfry_test_support::{Ask, Dev};
use reqwest::Method;
use serde_json::{Value, json};

fn with_settings(changes: Value) -> Value {
    let mut settings = json!({"db_host": "127.0.0.1", "db_port": "1", "db_name": "postgres",
                              "db_user": "app", "db_password": "secret", "region": "eu-west-1"});
    settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({"extensions": [{"type": "postgres_cdc_rls", "settings": settings}]})
}

#[tokio::test]
async fn a_near_miss_or_a_field_at_the_wrong_level_is_refused_by_name() {
    let dev = Dev::start().await;
    let mut beside_settings = with_settings(json!({}));
    beside_settings["extensions"][0]["ssl_verify"] = json!(true);
    for (mut fields, advice) in [
        (json!({"privateOnly": true}), "did you mean private_only?"),
        (json!({"PRIVATE-ONLY": true}), "did you mean private_only?"),
        (json!({"privat_only": true}), "did you mean private_only?"),
        (json!({"suspended": true}), "did you mean suspend?"),
        (json!({"max_event_per_seconds": 1}), "did you mean max_events_per_second?"),
        (json!({"ssl_enforced": true}), "belongs in the settings"),
        (json!({"sslVerify": true}), "did you mean ssl_verify, in the settings"),
        (
            with_settings(json!({"ssl_verfy": true})),
            "ssl_verfy is not a field; did you mean ssl_verify?",
        ),
        (with_settings(json!({"private_only": true})), "private_only belongs in tenant"),
        (beside_settings, "belongs in the settings"),
        (json!({"only_private": true}), "did you mean private_only?"),
        (json!({"private": true}), "did you mean private_only?"),
        (json!({"max_events_per_sec": 1}), "did you mean max_events_per_second?"),
        (json!({"jwks_url": "https://a.test"}), "did you mean jwt_jwks_url?"),
        (json!({"limits": {"private_only": true}}), "private_only belongs in tenant"),
        (with_settings(json!({"verify_ssl": true})), "did you mean ssl_verify?"),
        (with_settings(json!({"ssl_verification": true})), "did you mean ssl_verify?"),
        (with_settings(json!({"sslmode": "verify-full"})), "did you mean ssl_verify?"),
    ] {
        fields["jwt_secret"] = json!("secret");
        let answer = dev.admin.put("shop", fields.clone()).await;
        assert!(answer.assert_status(422).body.contains(advice), "{fields}: {answer:?}");
    }
    let beside_tenant = json!({"tenant": {"jwt_secret": "secret"}, "private_only": true});
    let answer =
        dev.admin.request(Method::PUT, "/api/tenants/shop").json(&beside_tenant).ask().await;
    answer.assert_json(422, json!({"errors": {"private_only": ["belongs in tenant"]}}));
    dev.admin.get("shop").await.assert_status(404);
}

#[tokio::test]
async fn the_other_fields_of_supabase_realtime_are_accepted() {
    let dev = Dev::start().await;
    let mut fields = with_settings(json!({
        "poll_interval_ms": 100, "poll_interval": 100, "poll_max_changes": 100, "ip_version": 4,
        "postgres_changes_pool": 4, "subs_pool_size": 4, "db_user_realtime": "x", "db_pass_realtime": "x",
    }));
    fields["extensions"][0]["tenant_external_id"] = json!("shop");
    fields.as_object_mut().unwrap().extend(
        [
            "postgres_cdc_default",
            "broadcast_adapter",
            "migrations_ran",
            "feature_flags",
            "id",
            "owner",
        ]
        .map(|name| (name.into(), json!("x"))),
    );
    dev.admin.create("shop", fields).await;
}
