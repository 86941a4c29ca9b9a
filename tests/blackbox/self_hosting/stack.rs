//! `belfry standalone` as Supabase's compose file runs it, but on loopback.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;

use belfry_test_support::cluster::Site;
use belfry_test_support::connect::Postgres;
use belfry_test_support::{Admin, Process, Tenant, belfry, now, sign};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

pub(super) const JWT_SECRET: &str = "the-jwt-secret-of-the-whole-stack-at-least-32-long";
pub(super) const SEEDED: &str = "realtime-dev";

/// What the compose file sets, but for where things are.
const COMPOSE: [(&str, &str); 16] = [
    ("DB_USER", "supabase_admin"),
    ("DB_PASSWORD", "the-admin's p@ssword"),
    ("DB_NAME", "postgres"),
    ("DB_AFTER_CONNECT_QUERY", "SET search_path TO _realtime"),
    ("DB_ENC_KEY", "supabaserealtime"),
    ("API_JWT_SECRET", JWT_SECRET),
    ("API_JWT_JWKS", r#"{"keys":[]}"#),
    ("METRICS_JWT_SECRET", JWT_SECRET),
    ("SECRET_KEY_BASE", "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"),
    ("ERL_AFLAGS", "-proto_dist inet_tcp"),
    ("DNS_NODES", "''"),
    ("RLIMIT_NOFILE", "1000"),
    ("APP_NAME", "realtime"),
    ("SEED_SELF_HOST", "true"),
    ("RUN_JANITOR", "true"),
    ("DISABLE_HEALTHCHECK_LOGGING", "true"),
];

/// What outlasts a server: its directory, and its database's address.
pub(super) struct Stack {
    pub(super) dir: TempDir,
    database: SocketAddr,
    _reservation: Option<TcpListener>,
}

impl Stack {
    /// Nothing listens at its database's address.
    pub(super) fn without_database() -> Self {
        let (site, reservation) = Site::reserve();
        let dir = TempDir::new().unwrap();
        Self { dir, database: site.database(), _reservation: Some(reservation) }
    }

    pub(super) async fn on(postgres: &Postgres) -> Self {
        postgres
            .run("create role supabase_admin superuser login password 'the-admin''s p@ssword'")
            .await;
        Self { dir: TempDir::new().unwrap(), database: postgres.address, _reservation: None }
    }

    pub(super) fn command(&self) -> Command {
        let mut command = belfry(&["standalone"]);
        self.set_up(&mut command, self.dir.path());
        command
    }

    pub(super) fn set_up(&self, command: &mut Command, data_dir: &Path) {
        command.envs(COMPOSE).envs([("PORT", "0"), ("BELFRY_HOST", "127.0.0.1")]);
        command.env("DB_HOST", self.database.ip().to_string());
        command.env("DB_PORT", self.database.port().to_string());
        command.env("BELFRY_DATA_DIR", data_dir);
    }

    pub(super) async fn start(&self) -> Standalone {
        Standalone::launch(&mut self.command()).await
    }
}

pub(super) struct Standalone {
    pub(super) process: Process,
    /// With the stack's `service_role` key.
    pub(super) admin: Admin,
    /// With the anon key, under the name by which the gateway calls.
    pub(super) tenant: Tenant,
}

impl Standalone {
    pub(super) async fn launch(command: &mut Command) -> Self {
        let mut process = Process::spawn(command);
        let address = |process: &Process| {
            let log = process.log();
            let line = log.lines().find(|line| line.contains("Belfry is ready"))?;
            line.split_once("address=")?.1.split_once(' ')?.0.parse::<SocketAddr>().ok()
        };
        let port = process.until("its address", address).await.port();
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        let admin = Admin { url: format!("http://{address}"), token: key("service_role") };
        let host = format!("{SEEDED}.supabase-realtime:{port}");
        let tenant = Tenant { address, host, secret: JWT_SECRET.into(), key: key("anon") };
        Self { process, admin, tenant }
    }

    pub(super) async fn seeded(&self) -> Value {
        self.admin.get(SEEDED).await.assert_status(200).json()["data"].take()
    }

    pub(super) async fn stop(mut self) {
        self.process.signal(Signal::TERM);
        self.process.outcome().await.success();
    }
}

pub(super) fn key(role: &str) -> String {
    sign(&json!({"role": role, "iss": "supabase-demo", "exp": now() + 3600}), JWT_SECRET)
}
