//! What earlier releases stored opens whole. `tests/fixtures` has it.

use std::path::{Path, PathBuf};
use std::process::Command;

use belfry_test_support::changes::{Subscriber, all_of, anon, furnish};
use belfry_test_support::cluster::{Cluster, Plan};
use belfry_test_support::connect::{Listener, Postgres, ROOM};
use belfry_test_support::{Dev, Format, Tenant, claims, run, sign_with};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/1dfd97d").join(name)
}

fn unpack(name: &str, into: &Path) {
    std::fs::create_dir_all(into).unwrap();
    let mut tar = Command::new("tar");
    assert!(tar.arg("-xzf").arg(fixture(name)).arg("-C").arg(into).status().unwrap().success());
}

/// Every field that the old release showed is unchanged, and the secrets still open.
async fn expect_the_tenants(cluster: &mut Cluster) {
    let shown: Value =
        serde_json::from_slice(&std::fs::read(fixture("tenants.json")).unwrap()).unwrap();
    let (before, now) = (shown["data"].as_array().unwrap(), cluster.read("/api/tenants").await);
    assert_eq!(now.as_array().unwrap().len(), before.len());
    for (index, tenant) in before.iter().enumerate() {
        for (field, value) in tenant.as_object().unwrap() {
            assert_eq!(&now[index][field], value, "{field}");
        }
    }

    cluster.start_nodes(&["a"]).await;
    let address = cluster.site.clients("a");
    Tenant::new("plain", "short", address).joined("room", json!({})).await;
    let mut strict = Tenant::new("strict", "the-secret-of-strict", address).connect().await;
    assert!(strict.refused_join("room", json!({})).await.starts_with("PrivateOnly"));
    let key = aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, b"the-key-of-keyed");
    let token = sign_with(&json!({"alg": "HS256", "kid": "k"}), &claims(), |text| {
        aws_lc_rs::hmac::sign(&key, text).as_ref().to_vec()
    });
    Tenant::new("keyed", "", address).with_key(&token).joined("room", json!({})).await;

    // It has a misspelled setting, which must not keep it from being sent back.
    let mut stored = cluster.admin().get("stored").await.json()["data"].take();
    stored["extensions"][0]["settings"]["db_password"] = json!("the-password");
    cluster.admin().update("stored", stored).await;
}

#[tokio::test]
async fn a_members_directory_opens_whole_and_takes_the_new_format() {
    let mut cluster = Plan::of(1, &[]).start().await;
    cluster.stop_member(1, Signal::TERM).await;
    std::fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    unpack("member.tar.gz", &cluster.data_dir(1));
    cluster.start_members(&[1]).await;
    expect_the_tenants(&mut cluster).await;

    cluster.admin().delete("plain").await;
    let identity = std::fs::read(cluster.data_dir(1).join("member.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&identity).unwrap()["format"], 2);
    cluster.stop_member(1, Signal::KILL).await;
    cluster.start_members(&[1]).await;
    assert_eq!(cluster.read("/api/tenants").await.as_array().unwrap().len(), 3);
}

#[tokio::test]
async fn a_changed_raft_id_is_named_though_the_first_format_has_no_checksum() {
    let mut cluster = Plan::of(1, &[]).start().await;
    cluster.stop_member(1, Signal::TERM).await;
    std::fs::remove_dir_all(cluster.data_dir(1)).unwrap();
    unpack("member.tar.gz", &cluster.data_dir(1));
    let path = cluster.data_dir(1).join("member.json");
    let mut identity: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    identity["raft_id"] = json!(identity["raft_id"].as_u64().unwrap() ^ 1);
    std::fs::write(&path, identity.to_string()).unwrap();
    let outcome = run(&mut cluster.member_command(1)).await;
    assert!(!outcome.status.success() && outcome.stderr.contains("raft_id"), "{outcome:?}");
}

#[tokio::test]
async fn a_backup_restores_whole() {
    let mut cluster = Plan::of(1, &[]).start().await;
    run(cluster.client(&["cluster", "restore"]).arg(fixture("tenants.backup"))).await.success();
    expect_the_tenants(&mut cluster).await;
}

#[tokio::test]
async fn a_dev_directory_keeps_its_keys_and_tenants() {
    let dir = TempDir::new().unwrap();
    unpack("dev.tar.gz", dir.path());
    let before: Value =
        serde_json::from_slice(&std::fs::read(dir.path().join("dev.json")).unwrap()).unwrap();
    let dev = Dev::launch(&mut Dev::command(dir.path()), dir).await;
    for key in ["jwt_secret", "anon_key", "service_role_key", "admin_token"] {
        assert_eq!(dev.info[key], before[key], "{key}");
    }
    dev.admin.get("second").await.assert_status(200);
    Tenant::new("second", "the-secret-of-second", dev.tenant.address)
        .joined("room", json!({}))
        .await;
}

#[tokio::test]
async fn a_tenants_schema_serves_every_feature_and_keeps_its_version() {
    let postgres = Postgres::start().await;
    let database = furnish(&postgres).await;
    database.run(&std::fs::read_to_string(fixture("schema.sql")).unwrap()).await;
    database
        .run(
            "create table notes (id int primary key); grant select on notes to anon;
             alter table notes enable row level security; create policy odd on notes using (id % 2 = 1);
             alter publication supabase_realtime add table notes",
        )
        .await;
    // The stored message's day has passed.
    let dev =
        Dev::with_flags(&["--run-janitor", "false", "--timings", "subscribe_wait=20000"]).await;
    let shop = dev.add_tenant("shop", postgres.fields(json!({}))).await;

    let mut replaying = shop.connect().await;
    replaying.join(ROOM, json!({"private": true, "broadcast": {"replay": {"since": 0}}})).await;
    assert_eq!(replaying.next().await.payload()["payload"]["n"], 1);
    Listener::join(&shop).await.expect_delivery(&database, 2).await;
    let mut reader =
        Subscriber::connect(&shop, &database, Format::V2, anon(), &[all_of("notes")]).await;
    reader.join().await;
    database.run("insert into notes values (1), (2), (3)").await;
    reader.expect_rows(&[1, 3]).await;
    assert_eq!(database.text("select max(version) from realtime.belfry_migrations").await, "2");
}
