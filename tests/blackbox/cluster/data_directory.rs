//! A member's files, and its refusal to start from ones that it cannot trust.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use belfry_test_support::cluster::{OTHER_SECRET, Plan};
use belfry_test_support::run;
use rustix::process::Signal;
use serde_json::{Value, json};

fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

async fn expect_refusal(command: &mut Command, dir: &Path, words: &[&str]) {
    let before = contents(dir);
    run(command).await.assert_complains_of(words);
    assert!(contents(dir) == before, "the start that complained of {words:?} changed a file");
}

/// What becomes of a file's bytes. `None` removes it.
type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;

fn halved(bytes: Vec<u8>) -> Option<Vec<u8>> {
    Some(bytes[..bytes.len() / 2].into())
}

fn with_a_flipped_bit(mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    *bytes.iter_mut().nth_back(20).unwrap() ^= 1;
    Some(bytes)
}

fn from_the_future(bytes: Vec<u8>) -> Option<Vec<u8>> {
    let mut identity: Value = serde_json::from_slice(&bytes).unwrap();
    identity["format"] = json!(999);
    Some(identity.to_string().into())
}

#[tokio::test]
async fn a_damaged_or_newer_directory_or_a_wrong_key_is_named_and_changes_nothing() {
    let mut cluster = Plan::of(1, &[]).variable("BELFRY_SNAPSHOT_EVERY", 10).start().await;
    for number in 0..25 {
        cluster.add_tenant(&format!("shop-{number}"), json!({})).await;
    }
    let tenants = cluster.read("/api/tenants").await;
    cluster.stop_member(1, Signal::TERM).await;
    let dir = cluster.data_dir(1);

    let cases: [(&str, Damage, &[&str]); 8] = [
        ("member.json", from_the_future, &["member.json", "newer"]),
        ("member.json", halved, &["member.json", "damaged"]),
        ("member.json", |_| None, &["member.json", "missing"]),
        ("snapshot", with_a_flipped_bit, &["snapshot", "damaged"]),
        ("snapshot", |_| None, &["snapshot", "missing"]),
        ("log.redb", halved, &["log.redb", "damaged"]),
        ("log.redb", |_| Some(Vec::new()), &["log.redb", "damaged"]),
        ("log.redb", |_| None, &["log.redb"]),
    ];
    for (name, damage, words) in cases {
        let path = dir.join(name);
        let intact = fs::read(&path).unwrap();
        match damage(intact.clone()) {
            Some(bytes) => fs::write(&path, bytes).unwrap(),
            None => fs::remove_file(&path).unwrap(),
        }
        expect_refusal(&mut cluster.member_command(1), &dir, words).await;
        fs::write(&path, intact).unwrap();
    }
    let mut command = cluster.member_command(1);
    command.env("BELFRY_ENCRYPTION_KEY", OTHER_SECRET);
    expect_refusal(&mut command, &dir, &["BELFRY_ENCRYPTION_KEY"]).await;

    cluster.start_members(&[1]).await;
    assert_eq!(cluster.read("/api/tenants").await, tenants);
}

#[tokio::test]
async fn a_directory_serves_one_member_and_holds_no_secret_in_the_clear() {
    let mut cluster = Plan::of(1, &[]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let dir = cluster.data_dir(1);
    let mut intruder = cluster.command(&["control-plane", "--id", "2"]);
    intruder.args(["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]);
    intruder.arg("--data-dir").arg(&dir);
    run(&mut intruder).await.assert_complains_of(&["in use"]);
    cluster.stop_member(1, Signal::TERM).await;
    expect_refusal(&mut intruder, &dir, &["member 1", "--id"]).await;

    let all = contents(&dir).into_values().collect::<Vec<_>>().concat();
    let text = String::from_utf8_lossy(&all);
    assert!(text.contains("\"shop\"") && !text.contains(&shop.secret));
}
