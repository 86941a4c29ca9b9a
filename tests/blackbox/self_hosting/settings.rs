//! Settings as people type them, and the one line that names a bad one.

use std::net::TcpListener;

use belfry_test_support::run;
use serde_json::json;

use super::stack::{JWT_SECRET, Stack, Standalone};

#[tokio::test]
async fn a_bad_variable_is_refused_by_its_name() {
    let stack = Stack::without_database();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken_port = taken.local_addr().unwrap().port().to_string();
    for (name, value) in [
        ("API_JWT_SECRET", ""),
        ("API_JWT_SECRET_FILE", "as-well"),
        ("API_JWT_JWKS", "{hush"),
        ("API_JWT_JWKS", r#"["hush"]"#),
        ("API_JWT_JWKS_URL", "hush"),
        ("BELFRY_CLUSTER_SECRET", "hush"),
        ("BELFRY_ENCRYPTION_KEY", "hush"),
        ("BELFRY_HOST", "every where"),
        ("BELFRY_MEMORY_BUDGET_MB", "1GB"),
        ("BELFRY_PORT", "tcp://127.0.0.1:4000"),
        ("CLIENT_PRESENCE_MAX_CALLS", "-1"),
        ("DB_NAME", &"n".repeat(5000)),
        ("DB_PORT", "0"),
        ("DB_PORT", "postgres\r"),
        ("DB_SSL", "maybe"),
        ("JWT_CLAIM_VALIDATORS", "iss=shop"),
        ("LOG_LEVEL", "loud"),
        ("PORT", "70000"),
        ("PORT", &taken_port),
        ("REGION", "the moon"),
        ("RLIMIT_NOFILE", "3"),
        ("RUN_JANITOR", "daily"),
        ("SEED_SELF_HOST", "perhaps"),
        ("SELF_HOST_TENANT_NAME", "realtime.dev"),
        ("TENANT_MAX_CONCURRENT_USERS", "1,000"),
        ("TENANT_MAX_EVENTS_PER_SECOND", "18446744073709551615"),
    ] {
        let outcome = run(stack.command().env("LOG_LEVEL", "error").env(name, value)).await;
        outcome.assert_complains_of(&[name]);
        assert!(!outcome.stderr.contains("hush"), "{outcome:?}");
    }
    let outcome =
        run(stack.command().envs([("DB_SSL", "true"), ("DB_SSL_CA_CERT", "no.pem")])).await;
    outcome.assert_complains_of(&["DB_SSL_CA_CERT", "no.pem"]);
    let outcome = run(stack.command().env("BELFRY_DATA_DIR", "stdout/data")).await;
    outcome.assert_complains_of(&["--data-dir"]);

    let outcome = run(stack.command().env("PORT", "0").args(["--port", "many"])).await;
    assert!(outcome.stderr.starts_with("belfry: invalid value 'many' for '--port"), "{outcome:?}");
}

#[tokio::test]
async fn values_are_read_as_people_and_windows_save_them() {
    let stack = Stack::without_database();
    let file = stack.dir.path().join("secret");
    std::fs::write(&file, format!("\u{feff}{JWT_SECRET}\r\n")).unwrap();
    let mut command = stack.command();
    command.env("API_JWT_SECRET_FILE", file).envs([
        ("API_JWT_SECRET", ""),
        ("API_JWT_JWKS", ""),
        ("DB_NAME", "shop\r"),
        ("DB_SSL", "TRUE\r"),
        ("LOG_LEVEL", "Info"),
        ("SEED_SELF_HOST", "1"),
        ("SELF_HOST_TENANT_NAME", " Shop "),
        ("TENANT_MAX_CONCURRENT_USERS", ""),
        ("TENANT_MAX_JOINS_PER_SECOND", "7\r"),
    ]);
    let server = Standalone::launch(&mut command).await;
    server.tenant.joined("room", json!({})).await;
    let shop = server.admin.get("shop").await.json()["data"].take();
    assert_eq!([&shop["max_concurrent_users"], &shop["max_joins_per_second"]], [1_000_000_000, 7]);
    let settings = &shop["extensions"][0]["settings"];
    assert_eq!((&settings["db_name"], &settings["ssl_enforced"]), (&json!("shop"), &json!(true)));
}
