//! Flags, the variables behind them, and the one line that a mistake gets.

use std::net::TcpListener;

use belfry_test_support::{Dev, belfry, run};
use serde_json::json;
use tempfile::TempDir;

/// The port is taken for as long as the listener lives.
fn taken_port() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    (listener, port)
}

#[tokio::test]
async fn a_taken_port_is_named_with_its_flag() {
    let (_listener, port) = taken_port();
    for (taken, free) in [("--port", "--admin-port"), ("--admin-port", "--port")] {
        let outcome = run(&mut belfry(&["dev", taken, &port, free, "0"])).await;
        outcome.assert_complains_of(&[&port, taken]);
    }
}

#[tokio::test]
async fn a_bad_flag_is_named() {
    for (args, words) in [
        (&["dev", "--prot", "1"][..], &["--prot"][..]),
        (&["dev", "--port", "70000"], &["--port", "70000"]),
        (&["dev", "--port"], &["--port"]),
        (&["dev", "--log-level", "loud"], &["--log-level", "loud"]),
        (&["dev", "--timings", "nap=1"], &["--timings", "nap"]),
        (&["dev", "--jwt-claim-validators", "[]"], &["--jwt-claim-validators"]),
        (&["listen"], &["TOPIC"]),
        (&["serve"], &["serve"]),
    ] {
        run(&mut belfry(args)).await.assert_complains_of(words);
    }
    run(belfry(&["dev"]).env("BELFRY_PORT", "many")).await.assert_complains_of(&["many"]);
}

#[tokio::test]
async fn a_flag_beats_its_variable_which_beats_the_inherited_one() {
    // The complaint tells which port was tried.
    let [(_a, flag), (_b, own), (_c, inherited)] = [(); 3].map(|()| taken_port());
    let mut command = belfry(&["dev", "--admin-port", "0"]);
    run(command.env("PORT", &inherited)).await.assert_complains_of(&[&inherited]);
    run(command.env("BELFRY_PORT", "")).await.assert_complains_of(&[&inherited]);
    run(command.env("BELFRY_PORT", &own)).await.assert_complains_of(&[&own]);
    run(command.args(["--port", &flag])).await.assert_complains_of(&[&flag]);
}

#[tokio::test]
async fn variables_alone_set_a_server_up_even_from_a_windows_env_file() {
    for ending in ["", "\r"] {
        let dir = TempDir::new().unwrap();
        let variables = [
            ("BELFRY_DIR", dir.path().to_str().unwrap()),
            ("PORT", "0"),
            ("BELFRY_ADMIN_PORT", "0"),
            ("LOG_LEVEL", "warning"),
            ("TENANT_MAX_CONCURRENT_USERS", "7"),
            ("BELFRY_TENANT_MAX_JOINS_PER_SECOND", "8"),
            ("CLIENT_PRESENCE_MAX_CALLS", "1"),
        ];
        let mut command = belfry(&["dev"]);
        command.envs(variables.map(|(name, value)| (name, format!("{value}{ending}"))));
        let dev = Dev::launch(&mut command, dir).await;

        let mut ann = dev.add_tenant("shop", json!({})).await.joined("room", json!({})).await;
        let shop = &dev.admin.get("shop").await.json()["data"];
        assert_eq!([&shop["max_concurrent_users"], &shop["max_joins_per_second"]], [7, 8]);
        ann.call_ok("room", "presence", json!({"event": "untrack"})).await;
        ann.push("room", "presence", json!({"event": "untrack"})).await;
        assert_eq!(ann.interrupted("room").await, "Client presence rate limit exceeded");
    }
}

#[tokio::test]
async fn variables_that_go_together_may_end_in_different_ways() {
    let mut node =
        belfry(&["data-plane", "--name", "a", "--region", "r", "--control-plane", "127.0.0.1:1"]);
    node.env("BELFRY_CLUSTER_SECRET", "s".repeat(32));
    node.envs([("BELFRY_LISTEN", "127.0.0.1:0"), ("BELFRY_PEER_LISTEN", "127.0.0.1:0")]);
    node.envs([
        ("BELFRY_TLS_CERT", "a.pem\r"),
        ("BELFRY_TLS_KEY", "b.pem\r"),
        ("BELFRY_TLS_CA", "c.pem"),
    ]);
    run(&mut node).await.assert_complains_of(&["cannot read a.pem"]);

    let mut listen = belfry(&["listen", "room", "--filter", "id=eq.1"]);
    let outcome = run(&mut listen).await;
    outcome.assert_complains_of(&["--filter needs --table"]);
    assert_eq!(outcome.status.code(), Some(2));
    run(listen.env("BELFRY_TABLE", "public.todos\r")).await.assert_complains_of(&["belfry dev"]);
}

#[tokio::test]
async fn a_servers_help_names_its_secrets() {
    for (server, secret) in [
        ("standalone", "API_JWT_SECRET"),
        ("control-plane", "BELFRY_ENCRYPTION_KEY"),
        ("data-plane", "BELFRY_CLUSTER_SECRET"),
    ] {
        assert!(run(&mut belfry(&[server, "--help"])).await.success().contains(secret), "{server}");
    }
}

#[tokio::test]
async fn a_field_that_is_refused_is_named_without_its_value() {
    let set = r#"extensions=[{"settings": {"db_password": "a-secret"}]"#;
    let outcome = run(&mut belfry(&["tenant", "create", "shop", "--set", set])).await;
    outcome.assert_complains_of(&["--set", "extensions is not JSON"]);
    assert!(!outcome.stderr.contains("a-secret"), "{outcome:?}");
}
