//! `belfry tenant import`, from tables shaped like Supabase Realtime's.

use std::process::Command;

use aws_lc_rs::aead::{AES_256_GCM, Aad, RandomizedNonceKey};
use aws_lc_rs::cipher::{AES_128, PaddedBlockEncryptingKey, UnboundCipherKey};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use belfry_test_support::connect::{Postgres, until_delivered};
use belfry_test_support::{Ask, Dev, Tenant, run};
use reqwest::Method;
use serde_json::{Value, json};

const ECB_KEY: &str = "supabaserealtime";
const GCM_KEY: &str = "0123456789abcdef0123456789abcdef";
const SECRET: &str = "hush-the-secret-that-signs-the-tenants-tokens";

/// As an early release left them.
const TABLES: &str = "
    create table tenants (
        id uuid primary key default gen_random_uuid(), external_id varchar(255) unique,
        name varchar(255), jwt_secret text, max_concurrent_users int not null default 200,
        inserted_at timestamp(0) not null default '2023-04-05 06:07:08', postgres_cdc_default text);
    create table extensions (
        tenant_external_id varchar(255), type varchar(255) default 'postgres_cdc_rls',
        settings jsonb, updated_at timestamp(0) default now())";

const LATER_COLUMNS: &str = "
    alter table tenants add jwt_jwks jsonb, add max_events_per_second int default 100,
        add max_payload_size_in_kb int, add suspend boolean, add private_only boolean default false,
        add migrations_ran int default 60, add feature_flags jsonb default '{}'";

fn ecb(clear: &str) -> String {
    let key = UnboundCipherKey::new(&AES_128, ECB_KEY.as_bytes()).unwrap();
    let mut bytes = clear.as_bytes().to_vec();
    PaddedBlockEncryptingKey::ecb_pkcs7(key).unwrap().encrypt(&mut bytes).unwrap();
    STANDARD.encode(bytes)
}

fn gcm(clear: &str) -> String {
    let key = RandomizedNonceKey::new(&AES_256_GCM, GCM_KEY.as_bytes()).unwrap();
    let mut bytes = clear.as_bytes().to_vec();
    let (nonce, tag) = key.seal_in_place_separate_tag(Aad::empty(), &mut bytes).unwrap();
    format!("g1:{}", STANDARD.encode([nonce.as_ref(), tag.as_ref(), &bytes[..]].concat()))
}

/// Settings that lead to `postgres`, in both ciphers.
fn stored_settings(postgres: &Postgres) -> Value {
    let mut settings = postgres.fields(json!({"db_pool": 2}))["extensions"][0]["settings"].take();
    settings["db_port"] = json!(postgres.address.port().to_string());
    let names = ["db_host", "db_port", "db_name", "db_user", "db_password"];
    for (name, encrypt) in names.into_iter().zip([ecb, gcm].into_iter().cycle()) {
        settings[name] = encrypt(settings[name].as_str().unwrap()).into();
    }
    settings
}

struct Move {
    dev: Dev,
    postgres: Postgres,
}

impl Move {
    /// Runs `sql` with `schema` as the search path, after `TABLES`.
    async fn start(schema: &str, sql: impl FnOnce(&Postgres) -> String) -> Self {
        let postgres = Postgres::start().await;
        let enter = format!("create schema if not exists {schema}; set search_path to {schema}");
        postgres.run(&format!("{enter}; {TABLES}; {}", sql(&postgres))).await;
        Self { dev: Dev::start().await, postgres }
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.dev.client(&["tenant", "import"]);
        command.args(flags).env("BELFRY_DB_URL", &self.postgres.url);
        command.envs([("DB_ENC_KEY", ECB_KEY), ("DB_ENC_KEY_GCM", GCM_KEY)]);
        command
    }

    async fn tenant(&self, id: &str) -> Value {
        self.dev.admin.get(id).await.assert_status(200).json()["data"].take()
    }

    /// Other than `dev`.
    async fn count(&self) -> usize {
        let list = self.dev.admin.request(Method::GET, "/api/tenants").ask().await.json();
        list["data"].as_array().unwrap().len() - 1
    }
}

fn with_shop(postgres: &Postgres) -> String {
    format!(
        "{LATER_COLUMNS};
         insert into tenants (external_id, name, jwt_secret, max_concurrent_users, private_only)
         values ('shop', 'The Shöp', '{}', 5000, true);
         insert into extensions (tenant_external_id, type, settings)
         values ('shop', 'postgres_cdc_rls', '{}'), ('shop', 'another', '{{}}')",
        gcm(SECRET),
        stored_settings(postgres)
    )
}

#[tokio::test]
async fn an_imported_tenant_is_the_same_and_its_clients_and_database_work() {
    let it = Move::start("_realtime", with_shop).await;
    let rehearsal = run(&mut it.command(&["--dry-run"])).await.success();
    assert!(rehearsal.contains("1 created") && rehearsal.contains("nothing has changed"));
    assert_eq!(it.count().await, 0);

    let outcome = run(&mut it.command(&[])).await;
    assert_eq!(outcome.stderr, "1 of 1 tenants\n");
    assert!(outcome.success().ends_with("\n1 created, 0 replaced, 0 kept, 0 failed\n"));
    let shop = it.tenant("shop").await;
    let expected = json!({
        "id": it.postgres.text("select id from _realtime.tenants").await, "name": "The Shöp",
        "inserted_at": "2023-04-05T06:07:08", "max_concurrent_users": 5000, "private_only": true,
        "max_payload_size_in_kb": 3000, "suspend": false,
    });
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&shop[name], value, "{name}");
    }
    assert_eq!(shop["extensions"][0]["settings"]["db_pool"], 2);

    it.dev.admin.request(Method::GET, "/api/tenants/shop/health").ask().await.assert_status(200);
    it.postgres.allow_all().await;
    until_delivered(&Tenant::new("shop", SECRET, it.dev.tenant.address), &it.postgres).await;
}

#[tokio::test]
async fn a_tenant_that_exists_is_kept_unless_it_is_to_be_overwritten() {
    let it = Move::start("public", with_shop).await;
    it.dev.add_tenant("shop", json!({"max_concurrent_users": 7})).await;
    for (flags, outcome, users) in [
        (&[][..], "kept", 7),
        (&["--overwrite", "--dry-run"], "replaced", 7),
        (&["--overwrite"], "replaced", 5000),
    ] {
        let ran = run(it.command(flags).arg("--json")).await;
        assert_eq!(ran.stderr, "");
        let report: Value = serde_json::from_str(&ran.success()).unwrap();
        assert_eq!(report["tenants"], json!([{"external_id": "shop", "outcome": outcome}]));
        assert_eq!(report[outcome], 1);
        assert_eq!(it.tenant("shop").await["max_concurrent_users"], users);
    }
}

#[tokio::test]
async fn an_old_installation_of_several_pages_comes_whole_from_any_schema() {
    let rows = |_: &Postgres| {
        format!(
            "insert into tenants (external_id, jwt_secret)
             select (array['t-', 'T_', 't'])[n % 3 + 1] || n, '{}' from generate_series(1, 520) n",
            ecb(SECRET)
        )
    };
    let it = Move::start(r#""Old ""One""#, rows).await;
    run(&mut it.command(&[])).await.assert_complains_of(&["--schema"]);
    run(it.command(&["--schema", r#"Old "One"#]).env_remove("DB_ENC_KEY_GCM")).await.success();
    assert_eq!(it.count().await, 520);
    assert_eq!(it.tenant("t_1").await["max_events_per_second"], 100);
    Tenant::new("t-3", SECRET, it.dev.tenant.address).joined("room", json!({})).await;
}

#[tokio::test]
async fn each_bad_tenant_is_named_with_its_fault_and_the_rest_are_imported() {
    let rows = |postgres: &Postgres| {
        let mut settings = stored_settings(postgres);
        settings["db_port"] = ecb("hush").into();
        format!(
            r#"{LATER_COLUMNS};
            insert into tenants (external_id, jwt_secret, jwt_jwks, max_concurrent_users) values
                ('a.b', '{0}', null, 1), ('clear', 'hush!', null, 1), ('good', '{0}', null, 1),
                ('keyless', null, null, 1), ('keyset', null, '{{"keys": []}}', 1),
                ('negative', '{0}', null, -1), ('port', '{0}', null, 1),
                ('TWIN', '{0}', null, 1), ('twin', '{0}', null, 1);
            insert into extensions (tenant_external_id, settings) values ('port', '{settings}')"#,
            ecb(SECRET)
        )
    };
    let it = Move::start("_realtime", rows).await;
    for (flags, count) in [(&["--dry-run"][..], 0), (&[], 3)] {
        let outcome = run(&mut it.command(flags)).await;
        assert_eq!(outcome.status.code(), Some(1));
        assert!(outcome.stderr.ends_with("6 of 9 tenants cannot be imported\n"), "{outcome:?}");
        for (id, fault) in [
            ("a.b", "external_id must be a host label"),
            ("clear", "jwt_secret is not in an encrypted form"),
            ("keyless", "either jwt_secret or jwt_jwks"),
            ("negative", "max_concurrent_users"),
            ("port", "db_port"),
            ("twin", "letter case"),
        ] {
            let names_it = |line: &str| line.starts_with(id) && line.contains(fault);
            assert!(outcome.stdout.lines().any(names_it), "{id} in {outcome:?}");
        }
        assert!(!outcome.stdout.contains("hush"), "{outcome:?}");
        assert_eq!(it.count().await, count);
    }
}

#[tokio::test]
async fn a_wrong_key_url_or_token_is_named_and_imports_nothing() {
    let it = Move::start("_realtime", with_shop).await;
    for (name, value, fault) in [
        ("DB_ENC_KEY", "0123456789abcdef", "db_host was not encrypted with this DB_ENC_KEY"),
        ("DB_ENC_KEY_GCM", &"k".repeat(32), "not encrypted with this DB_ENC_KEY_GCM"),
        ("DB_ENC_KEY_GCM", "", "needs DB_ENC_KEY_GCM"),
    ] {
        let outcome = run(it.command(&[]).env(name, value)).await;
        assert!(!outcome.status.success() && outcome.stdout.contains(fault), "{outcome:?}");
    }
    let wrong_password = it.postgres.url.replace("the-database-password", "hush");
    for (name, value, words) in [
        ("DB_ENC_KEY", "hush", ["DB_ENC_KEY", "16 bytes"]),
        ("BELFRY_DB_URL", "hush", ["--db-url", "postgres://USER"]),
        ("BELFRY_DB_URL", &wrong_password, ["--db-url", "password authentication failed"]),
        ("BELFRY_ADMIN_TOKEN", "hush", ["after 0 of 1", "403"]),
    ] {
        let outcome = run(it.command(&[]).env(name, value)).await;
        outcome.assert_complains_of(&words);
        assert!(!outcome.stderr.contains("hush"), "{outcome:?}");
    }
    assert_eq!(it.count().await, 0);
}
