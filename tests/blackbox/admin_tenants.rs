//! Creating, reading, updating and deleting tenants.

use belfry_test_support::{Ask, Dev};
use reqwest::Method;
use serde_json::{Value, json};

#[track_caller]
fn assert_includes(found: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(found.get(key), Some(value), "{key} of {found}");
    }
}

fn database(kind: &str, mut settings: Value) -> Value {
    for (key, value) in [("db_host", "127.0.0.1"), ("db_name", "shop"), ("db_user", "belfry")] {
        settings[key] = json!(value);
    }
    settings["db_password"] = json!("password");
    settings["region"] = json!("local");
    json!([{"type": kind, "settings": settings}])
}

#[tokio::test]
async fn a_tenant_is_created_with_defaults_read_listed_and_deleted() {
    let dev = Dev::start().await;
    let not_found = json!({"message": "not found"});
    dev.admin.get("shop").await.assert_json(404, not_found.clone());

    let fields = json!({"jwt_secret": "s", "external_id": "other", "name": "Other", "unknown": 1});
    let created = dev.admin.put("shop", fields).await;
    assert_eq!(created.assert_status(201).header("location"), Some("/api/tenants/shop"));
    let shop = created.json()["data"].clone();
    let defaults = json!({
        "external_id": "shop", "name": "shop", "extensions": [],
        "max_concurrent_users": 200, "max_channels_per_client": 100, "max_events_per_second": 100,
        "max_joins_per_second": 100, "max_bytes_per_second": 100_000,
        "max_presence_events_per_second": 1000, "max_payload_size_in_kb": 3000,
        "max_client_events_per_second": null, "max_client_presence_events_per_window": null, "client_presence_window_ms": null,
        "private_only": false, "presence_enabled": false,
    });
    assert_includes(&shop, defaults);
    let shape =
        |key: &str| shop[key].as_str().unwrap().replace(|c: char| c.is_ascii_hexdigit(), "0");
    assert_eq!(shape("id"), "00000000-0000-0000-0000-000000000000");
    assert_eq!(shape("inserted_at"), "0000-00-00T00:00:00");

    dev.admin.get("shop").await.assert_json(200, json!({"data": shop}));
    dev.admin.delete("dev").await;
    let list = dev.admin.request(Method::GET, "/api/tenants").ask().await;
    list.assert_json(200, json!({"data": [shop]}));

    dev.admin.delete("shop").await;
    dev.admin.delete("shop").await;
    dev.admin.get("shop").await.assert_json(404, not_found);
}

#[tokio::test]
async fn put_patch_and_post_each_create_and_then_change_only_what_is_given() {
    let dev = Dev::start().await;
    for (method, path, id) in [
        (Method::PUT, "/api/tenants/a", "a"),
        (Method::PATCH, "/api/tenants/b", "b"),
        (Method::POST, "/api/tenants", "c"),
    ] {
        let write = async |mut fields: Value| {
            fields["external_id"] = json!(id);
            dev.admin.request(method.clone(), path).json(&json!({"tenant": fields})).ask().await
        };
        let created = write(json!({"jwt_secret": "s", "max_joins_per_second": 7})).await;
        let mut expected = created.assert_status(201).json();
        expected["data"]["max_concurrent_users"] = json!(9);
        expected["data"]["private_only"] = json!(true);
        let updated = write(json!({"max_concurrent_users": "9", "private_only": "true"})).await;
        updated.assert_json(200, expected);
    }
}

#[tokio::test]
async fn database_settings_get_their_defaults_and_are_replaced_whole() {
    let dev = Dev::start().await;
    let extensions = database("postgres", json!({"db_port": "1", "own": "kept"}));
    dev.add_tenant("shop", json!({"extensions": extensions})).await;
    let shown = async || dev.admin.get("shop").await.json()["data"]["extensions"].clone();

    let extension = &shown().await[0];
    assert_eq!(extension["type"], "postgres_cdc_rls");
    assert_eq!(extension["settings"].get("db_password"), None);
    let settings = json!({
        "db_host": "127.0.0.1", "db_port": "1", "db_name": "shop", "db_user": "belfry",
        "publication": "supabase_realtime", "slot_name": "supabase_realtime_replication_slot",
        "poll_interval_ms": 100, "poll_max_changes": 100, "poll_max_record_bytes": 1_048_576,
        "own": "kept",
    });
    assert_includes(&extension["settings"], settings);

    let extensions = database("postgres_cdc_rls", json!({"db_port": 1}));
    dev.admin.update("shop", json!({"extensions": extensions})).await;
    assert_eq!(shown().await[0]["settings"].get("own"), None);
    dev.admin.update("shop", json!({"extensions": []})).await;
    assert_eq!(shown().await, json!([]));
}

#[tokio::test]
async fn faults_are_listed_by_field_and_nothing_is_stored() {
    let dev = Dev::start().await;
    let post = || dev.admin.request(Method::POST, "/api/tenants");
    post().json(&json!({"external_id": "shop"})).ask().await.assert_status(400);
    post().header("content-type", "application/json").body("{").ask().await.assert_status(400);

    let settings = json!({"db_port": "1", "db_name": "n", "db_user": "u", "db_password": "p"});
    let faulty = json!({"jwt_secret": "s", "max_concurrent_users": "many",
                        "extensions": [{"type": "postgres_cdc_rls", "settings": settings}]});
    let errors = json!({
        "external_id": ["can't be blank"], "max_concurrent_users": ["is invalid"],
        "extensions": [{"settings": ["db_host can't be blank", "region can't be blank"]}],
    });
    post().json(&json!({"tenant": faulty})).ask().await.assert_json(422, json!({"errors": errors}));

    let keyless =
        json!({"errors": {"jwt_secret": ["either jwt_secret or jwt_jwks must be provided"]}});
    dev.admin.put("shop", json!({})).await.assert_json(422, keyless.clone());
    dev.admin.get("shop").await.assert_status(404);

    let before = dev.admin.get("dev").await.json();
    dev.admin.put("dev", json!({"jwt_secret": null})).await.assert_json(422, keyless);
    for (id, field, value) in [
        ("no.host.label", "external_id", json!(null)),
        ("dev", "max_events_per_second", json!(-1)),
        ("dev", "suspend", json!("maybe")),
    ] {
        let answer =
            dev.admin.put(id, json!({"jwt_secret": "s", "private_only": true, field: value})).await;
        let errors = answer.assert_status(422).json()["errors"].as_object().unwrap().clone();
        assert_eq!(Vec::from_iter(errors.keys()), [field]);
    }
    dev.admin.get("dev").await.assert_json(200, before);
}
