//! The private Postgres of `belfry dev`, and the flags that stand in for it.

use std::path::Path;
use std::process::Command;

use belfry_test_support::connect::{Database, Postgres, take_turn, until_delivered};
use belfry_test_support::{Ask, Dev, belfry, eventually, run};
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
    let edits = json!({"db_pool": 3, "region": "mine", "db_host": "localhost", "db_password": before.url.split([':', '@']).nth(2)});
    dev.admin.update("dev", json!({"database_settings": edits})).await;
    let edited = dev.admin.get("dev").await.json();
    until_delivered(&dev.tenant, &before).await;

    let dir = dev.stop(signal).await;
    // Postgres removes this file as the last thing that it does.
    let is_running = || dir.path().join("postgres/data/postmaster.pid").exists();
    assert!(signal == Signal::KILL || before.connect().await.is_err());
    eventually("Postgres to end", async || if is_running() { Err("it running") } else { Ok(()) })
        .await;

    let (dev, after) = start(dir, &[]).await;
    assert_eq!(after.url, before.url);
    dev.admin.get("dev").await.assert_json(200, edited);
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

/// What the first migration of a usual app does.
const FIRST_MIGRATION: &str = r#"
    begin;
    create extension if not exists "uuid-ossp" with schema extensions;
    create extension if not exists "pg_graphql" with schema "graphql";
    create table profiles (id uuid primary key references auth.users, name text, code uuid
        default uuid_generate_v4(), salt text default extensions.gen_salt('bf'));
    create function add_profile() returns trigger language plpgsql as $$ begin
        insert into public.profiles values (new.id, new.raw_user_meta_data ->> 'name'); return new;
    end $$;
    create trigger add_profile after insert on auth.users for each row execute function add_profile();
    grant execute on function add_profile to supabase_auth_admin;
    create policy own on profiles using (name = auth.email());
    create policy open on realtime.messages using (true);
    insert into storage.buckets (id, name) values ('avatars', 'avatars');
    create policy own on storage.objects using ((storage.foldername(name))[1] = auth.uid()::text);
    alter publication supabase_realtime add table profiles;
    alter default privileges in schema public revoke all on functions from anon;
    select pg_catalog.set_config('search_path', '', false);
    commit;
"#;

#[tokio::test]
async fn migrations_apply_in_order_and_once_and_one_that_fails_is_named_and_undone() {
    let _turn = take_turn().await;
    let (dir, folder) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let flags = ["--migrations", folder.path().to_str().unwrap()];
    let write = |name: &str, sql: &str| std::fs::write(folder.path().join(name), sql).unwrap();
    let sign_up = "insert into auth.users (id, raw_user_meta_data)
                   values (gen_random_uuid(), '{\"name\": \"ann\"}');";
    write("1_first.sql", &format!("\u{feff}{}", FIRST_MIGRATION.replace('\n', "\r\n")));
    write("1_same_version.sql", "create table notes (id int primary key)");
    write("README.md", "no SQL");

    for (rest, failure) in [
        ("commit;\nselect 'é',\n  nothing;", "2_last.sql:5: column \"nothing\" does not exist"),
        ("-- twice\ninsert into notes\nvalues (1), (1);", "2_last.sql:4: duplicate key"),
    ] {
        write("2_last.sql", &format!("{sign_up}\r\n{rest}"));
        let outcome = run(command(dir.path()).args(flags).args(["--log-level", "error"])).await;
        outcome.assert_complains_of(&[failure]);
    }
    write("2_last.sql", sign_up);
    let (dev, database) = start(dir, &flags).await;
    assert_eq!(database.text("select string_agg(name, ',') from profiles").await, "ann");
    let history = "select string_agg(version, ' ' order by version) from supabase_migrations.schema_migrations";
    assert_eq!(database.text(history).await, "1 1_same_version 2");
    let granted = "select count(*) from pg_default_acl
                   where defaclobjtype = 'f' and defaclacl::text like '%anon%'";
    assert_eq!(database.text(granted).await, "0", "a later start has undone a migration");
    until_delivered(&dev.tenant, &database).await;
    let dir = dev.stop(Signal::TERM).await;

    std::fs::rename(folder.path().join("2_last.sql"), folder.path().join("2_users.sql")).unwrap();
    let outcome = run(command(dir.path()).args(flags).args(["--log-level", "error"])).await;
    outcome.assert_complains_of(&["2_users.sql", "applied as 2_last.sql"]);
}

#[tokio::test]
async fn a_database_from_before_gets_supabases_objects_and_keeps_its_own() {
    let _turn = take_turn().await;
    let (dev, database) = start(TempDir::new().unwrap(), &[]).await;
    database
        .run(
            "alter database postgres reset all; drop schema extensions, storage cascade;
             drop table auth.identities, auth.users; drop function auth.email; drop role authenticator;
             create table auth.users as select 'mine' as id; create extension pgcrypto schema public",
        )
        .await;
    let (dev, database) = start(dev.stop(Signal::TERM).await, &[]).await;
    database
        .run("select auth.email(), uuid_generate_v4(), gen_salt('bf'), 'authenticator'::regrole")
        .await;
    assert_eq!(database.text("select id from auth.users").await, "mine");
    dev.stop(Signal::TERM).await;
}

#[tokio::test]
async fn migrations_need_a_folder_and_a_database() {
    let dir = TempDir::new().unwrap();
    for (folder, word) in [(dir.path().join("typo"), "typo"), (dir.path().into(), "--db-url")] {
        let mut dev = Dev::command(dir.path());
        let outcome = run(dev.args(["--log-level", "error", "--migrations"]).arg(folder)).await;
        outcome.assert_complains_of(&["--migrations", word]);
    }
}

#[tokio::test]
async fn a_start_without_postgres_keeps_the_tenants_database_settings_for_the_next() {
    let postgres = Postgres::start().await;
    let flags = ["--db-url", &postgres.url];
    let (dev, _) = start(TempDir::new().unwrap(), &flags).await;
    dev.admin
        .update("dev", json!({"database_settings": {"db_pool": 3, "publication": "mine"}}))
        .await;
    let extensions =
        async |dev: &Dev| dev.admin.get("dev").await.json()["data"]["extensions"].take();
    let edited = extensions(&dev).await;

    let dir = dev.stop(Signal::KILL).await;
    let dev = Dev::launch(command(dir.path()).arg("--no-postgres"), dir).await;
    assert_eq!(extensions(&dev).await, json!([]));
    let (dev, _) = start(dev.stop(Signal::KILL).await, &flags).await;
    assert_eq!(extensions(&dev).await[0]["settings"], edited[0]["settings"]);
}

#[tokio::test]
async fn a_team_policy_on_its_auth_functions_has_a_member_lookup() {
    let _turn = take_turn().await;
    let (dev, database) = start(TempDir::new().unwrap(), &[]).await;
    database
        .run(
            "create table members (room int, who uuid);
             create table notes (id int primary key, room int);
             alter table notes enable row level security;
             create policy team on notes using (room in (select room from members where who = auth.uid()));
             alter publication supabase_realtime add table notes",
        )
        .await;
    let diagnosis = dev.admin.request(reqwest::Method::GET, "/api/tenants/dev/doctor").ask().await;
    assert!(diagnosis.json().to_string().contains("members_index"), "{diagnosis:?}");
}
