//! A Postgres server on a loopback address of its own, which ends with its test.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::ops::Deref;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::Database;
use crate::cluster::Site;
use crate::{eventually, transcript};

const PASSWORD: &str = "the-database-password";

/// `PASSWORD` hashed once. The usual 4,096 times are slow in a debug build, and tests log in often.
const VERIFIER: &str = "SCRAM-SHA-256$1:c2FsdA==$2dy8vuAyI1khcBXN7z54N0h+6J8sgsvYNMwbIhQadzM=:\
                        W7w6xUu5YjTFtoeTCb+DTmmHeri85qp10xPZqOX1JIs=";

const SETTINGS: [&str; 6] = [
    "unix_socket_directories=",
    "fsync=off",
    "shared_buffers=16MB",
    "log_connections=on",
    "wal_level=logical",
    // Bounded, so that slots are durable unless a tenant says otherwise.
    "max_slot_wal_keep_size=1GB",
];

/// More servers at once would starve each other, and the tests around them.
static TURNS: Semaphore = Semaphore::const_new(4);

/// By programs, an archive of a data directory. Unpacking it costs a tenth of `initdb`.
static FRESH_DATA: Mutex<BTreeMap<PathBuf, Vec<u8>>> = Mutex::new(BTreeMap::new());

/// To be taken before a cluster's turn, never after.
pub async fn take_turn() -> SemaphorePermit<'static> {
    TURNS.acquire().await.unwrap()
}

/// Stands for its database `postgres`, as the superuser.
pub struct Postgres {
    pub address: SocketAddr,
    database: Database,
    programs: PathBuf,
    server: Option<Child>,
    /// User and group, if the tests run as root, which Postgres refuses to.
    owner: Option<(u32, u32)>,
    dir: TempDir,
    _reservation: TcpListener,
    /// A copy shares its original's.
    _turn: Option<SemaphorePermit<'static>>,
}

impl Postgres {
    pub async fn start() -> Self {
        Self::with_settings(&[]).await
    }

    /// It has the roles `anon` and `authenticated`.
    pub async fn with_settings(settings: &[&str]) -> Self {
        Self::of(installed(), settings).await
    }

    /// For tests that need Postgres 17 or later.
    pub async fn newest() -> Self {
        let given = std::env::var_os("BELFRY_TEST_NEWEST_PG_BIN").filter(|given| !given.is_empty());
        let postgres = Self::of(given.map_or_else(installed, PathBuf::from), &[]).await;
        let version = postgres.major_version().await;
        assert!(
            version >= 17,
            "this test needs Postgres 17 or later, not {version}: set BELFRY_TEST_NEWEST_PG_BIN"
        );
        postgres
    }

    async fn of(programs: PathBuf, settings: &[&str]) -> Self {
        let mut postgres = Self::unstarted(programs.clone(), Some(take_turn().await));
        let fresh = FRESH_DATA.lock().entry(programs).or_insert_with(|| postgres.initdb()).clone();
        postgres.restore(&fresh);
        let rules = "host all,replication all 127.0.0.0/8 scram-sha-256\n";
        postgres.write("data/pg_hba.conf", rules);
        postgres.resume(settings).await;
        postgres.run("create role anon; create role authenticated").await;
        postgres
    }

    /// Makes another superuser, and returns the database as that one.
    pub async fn add_superuser(&self, name: &str) -> Database {
        self.run(&format!("create role {name} login superuser password '{VERIFIER}'")).await;
        Database::at(&format!("postgres://{name}:{PASSWORD}@{}/postgres", self.address))
    }

    /// Adds `plain`, which has only the rights that Belfry needs. Returns the settings that log in as it.
    pub async fn add_plain_role(&self) -> Value {
        self.run(
            "create role plain login replication password 'plain' in role anon, authenticated;
             grant create on database postgres to plain",
        )
        .await;
        json!({"db_user": "plain", "db_password": "plain"})
    }

    /// A standby that streams from this server.
    pub async fn standby(&self) -> Self {
        self.copy(&[], &[]).await
    }

    /// One that streams through the slot `standby`. Returns once it has `count` failover slots
    /// that would outlast its promotion, which takes writes here and readers who follow them.
    pub async fn standby_with_slots(&self, count: usize) -> Self {
        let settings = ["sync_replication_slots=on", "hot_standby_feedback=on"];
        let standby = self.copy(&["--create-slot", "--slot=standby"], &settings).await;
        let lasting = "select count(*) from pg_replication_slots where synced and not temporary";
        eventually("the standby to have the slots", async || {
            // Each would happen by itself within half a minute.
            self.run("select pg_log_standby_snapshot()").await;
            standby.run("select pg_reload_conf()").await;
            let found = standby.text(lasting).await;
            if found == count.to_string() { Ok(()) } else { Err(found) }
        })
        .await;
        standby
    }

    async fn copy(&self, flags: &[&str], settings: &[&str]) -> Self {
        let mut standby = Self::unstarted(self.programs.clone(), None);
        let mut copying = standby.command(self.programs.join("pg_basebackup"));
        copying.args(["-D", "data", "-R", "--checkpoint=fast", "--no-sync", "-d", &self.url]);
        copying.args(flags);
        tokio::task::spawn_blocking(move || output_of(&mut copying)).await.unwrap();
        standby.resume(settings).await;
        standby
    }

    pub async fn set(&self, name: &str, value: &str) {
        self.run(&format!("alter system set {name} = '{value}'")).await;
        self.run("select pg_reload_conf()").await;
        self.until(&format!("current_setting('{name}') = '{value}'")).await;
    }

    /// Makes it a server that has been promoted.
    pub async fn begin_timeline(&mut self) {
        self.stop().await;
        self.write("data/standby.signal", "");
        self.resume(&[]).await;
        self.run("select pg_promote()").await;
        self.until("pg_walfile_name(pg_current_wal_lsn()) > '00000002'").await;
    }

    /// Of a standby, once it has all that `primary` has.
    pub async fn promote(&self, primary: &Self) {
        let end = primary.text("select pg_current_wal_flush_lsn()::text").await;
        self.until(&format!("pg_last_wal_replay_lsn() >= '{end}'")).await;
        self.run("select pg_promote()").await;
    }

    /// Its files, while it is stopped.
    pub fn archive(&self) -> Vec<u8> {
        output_of(self.command("tar").args(["-cf-", "data"]))
    }

    pub fn restore(&self, archive: &[u8]) {
        let _ = fs::remove_dir_all(self.dir.path().join("data"));
        let mut unpacking = self.command("tar").arg("-xf-").stdin(Stdio::piped()).spawn().unwrap();
        unpacking.stdin.take().unwrap().write_all(archive).unwrap();
        assert!(unpacking.wait().unwrap().success());
    }

    fn unstarted(programs: PathBuf, _turn: Option<SemaphorePermit<'static>>) -> Self {
        let (site, _reservation) = Site::reserve();
        let (address, dir, owner) = (site.database(), TempDir::new().unwrap(), owner());
        let database = Database::at(&format!("postgres://postgres:{PASSWORD}@{address}/postgres"));
        chown(&dir, owner.map(|ids| ids.0), owner.map(|ids| ids.1)).unwrap();
        Self { address, database, programs, server: None, owner, dir, _reservation, _turn }
    }

    pub async fn stop(&mut self) {
        self.end(Signal::INT).await;
    }

    /// `INT` is a clean stop. `QUIT` is a crash, from which the next start recovers.
    pub async fn end(&mut self, signal: Signal) {
        let server = self.server.as_mut().unwrap();
        kill_process(Pid::from_child(server), signal).unwrap();
        eventually("Postgres to end", async || server.try_wait().unwrap().ok_or("it running"))
            .await;
        self.server = None;
    }

    /// With these settings in place of the last start's.
    pub async fn resume(&mut self, settings: &[&str]) {
        let log = File::options().create(true).append(true).open(self.dir.path().join("log"));
        let mut command = self.command(self.programs.join("postgres"));
        command.args([
            "-h",
            &self.address.ip().to_string(),
            "-p",
            &self.address.port().to_string(),
        ]);
        command.args(SETTINGS.iter().chain(settings).flat_map(|setting| ["-c", setting]));
        self.server = Some(command.stderr(log.unwrap()).spawn().unwrap());
        self.until("true").await;
    }

    pub async fn restart(&mut self, settings: &[&str]) {
        self.stop().await;
        self.resume(settings).await;
    }

    /// A file for the server's eyes only. Its data is under `data`.
    pub fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(&path, self.owner.map(|ids| ids.0), self.owner.map(|ids| ids.1)).unwrap();
        path
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    /// A tenant's fields that lead here, but for `changes` to its database's settings.
    pub fn fields(&self, changes: Value) -> Value {
        let mut settings = json!({
            "db_host": self.address.ip(), "db_port": self.address.port(), "db_name": "postgres",
            "db_user": "postgres", "db_password": PASSWORD, "ssl_enforced": false,
            "region": "eu-west-1",
        });
        settings.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        json!({"extensions": [{"type": "postgres_cdc_rls", "settings": settings}],
               "max_events_per_second": 1_000_000})
    }

    pub(crate) fn postmortem(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().filter(|line| !line.contains(" connection ")).collect();
        format!("--- the log of Postgres ---\n{}", lines.join("\n"))
    }

    fn initdb(&self) -> Vec<u8> {
        let mut initdb = self.command(self.programs.join("initdb"));
        initdb.args(["--username=postgres", "--auth=reject", "--encoding=UTF8", "--no-sync"]);
        output_of(initdb.arg("--pwfile").arg(self.write("password", VERIFIER)));
        self.archive()
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("LC_ALL", "C").env("PGDATA", self.dir.path().join("data"));
        command.current_dir(&self.dir).stdin(Stdio::null());
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        command
    }
}

impl Deref for Postgres {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.database
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            // Unlike a kill, this takes its backends and its shared memory along.
            let _ = kill_process(Pid::from_child(server), Signal::QUIT);
            let _ = server.wait();
        }
        if std::thread::panicking() {
            transcript::add(&self.postmortem());
        }
    }
}

fn output_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn installed() -> PathBuf {
    if let Some(given) = std::env::var_os("BELFRY_PG_BIN") {
        return given.into();
    }
    let on_path: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap()).collect();
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest = versions.map(|version| version.path().join("bin")).max();
    // A link on the path may stand there without the other programs.
    let mut initdb = on_path.into_iter().chain(newest).map(|bin| bin.join("initdb").canonicalize());
    let found = initdb.find_map(Result::ok);
    found.expect("these tests need Postgres: install it, or set BELFRY_PG_BIN").with_file_name("")
}

fn owner() -> Option<(u32, u32)> {
    let id = |flag| {
        let output = Command::new("id").args([flag, "nobody"]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
    };
    geteuid().is_root().then(|| (id("-u"), id("-g")))
}
