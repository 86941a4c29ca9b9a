//! The private Postgres of `belfry dev`, and the flags that stand in for it.

use std::path::Path;
use std::process::Command;

use belfry_test_support::connect::{Database, Postgres, take_turn, until_delivered};
use belfry_test_support::{Dev, belfry, eventually, run};
use rustix::process::Signal;
use serde_json::json;
use tempfile::TempDir;

fn command(dir: &Path) -> Command {
    let mut command = belfry(&["dev", "--port", "0", "--admin-port", "0"]);
    command.arg("--dir").arg(dir);
    command.envs(std::env::vars_os().filter(|(name, _)| name == "BELFRY_PG_BIN" || name == "PATH"));
    command
}

async fn start(dir: TempDir, flags: &[&str]) -> (Dev, Database) {
    let dev = Dev::launch(command(dir.path()).args(flags), dir).await;
    let database = Database::at(dev.info["db_url"].as_str().expect("no Postgres was found"));
    (dev, database)
}

async fn postgres_ends_with_dev_and_comes_back_the_same(signal: Signal) {
    let _turn = take_turn().await;
    let (dev, before) = start(TempDir::new().unwrap(), &[]).await;
    before.allow_all().await;
    before.run("create table notes as select 'kept' as note").await;
    until_delivered(&dev.tenant, &before).await;

    let dir = dev.stop(signal).await;
    // Postgres removes this file as the last thing that it does.
    let is_running = || dir.path().join("postgres/data/postmaster.pid").exists();
    assert!(signal == Signal::KILL || before.connect().await.is_err());
    eventually("Postgres to end", async || if is_running() { Err("it running") } else { Ok(()) })
        .await;

    let (dev, after) = start(dir, &[]).await;
    assert_eq!(after.url, before.url);
    assert_eq!(after.text("select note from notes").await, "kept");
    until_delivered(&dev.tenant, &after).await;
    dev.stop(Signal::TERM).await;
}

#[tokio::test]
async fn after_sigterm_postgres_is_gone_and_comes_back_the_same() {
    postgres_ends_with_dev_and_comes_back_the_same(Signal::TERM).await;
}

#[tokio::test]
async fn after_a_kill_postgres_is_gone_and_comes_back_the_same() {
    postgres_ends_with_dev_and_comes_back_the_same(Signal::KILL).await;
}

#[tokio::test]
async fn db_url_stands_in_for_the_private_postgres() {
    let postgres = Postgres::start().await;
    let (dev, _) = start(TempDir::new().unwrap(), &["--db-url", &postgres.url]).await;
    assert_eq!(dev.info["db_url"], json!(postgres.url));
    assert!(!dev.dir.path().join("postgres").exists());
    postgres.allow_all().await;
    until_delivered(&dev.tenant, &postgres).await;
}

#[tokio::test]
async fn a_bad_db_url_or_pg_bin_is_named() {
    let dir = TempDir::new().unwrap();
    let refused = async |flags: [&str; 2]| {
        run(command(dir.path()).args(["--log-level", "error"]).args(flags)).await
    };
    let outcome = refused(["--db-url", "mysql://localhost/shop"]).await;
    outcome.assert_complains_of(&["--db-url", "postgres://USER"]);
    let outcome = refused(["--pg-bin", dir.path().to_str().unwrap()]).await;
    outcome.assert_complains_of(&["--pg-bin", "initdb"]);
}
