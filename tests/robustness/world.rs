//! One run's processes, and the doing and undoing of faults to them.

use belfry_test_support::cluster::{Cluster, Disk, Everywhere, Party, Plan};
use belfry_test_support::connect::{Database, Postgres, Relay};
use belfry_test_support::{eventually, topic};
use reqwest::Method;
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::json;
use sqlx::{AssertSqlSafe, Executor};

use crate::cast::{NODES, OWNERS, SEATS, TENANTS, Tenant, Variant};
use crate::fault::Fault;
use crate::history::Recorder;
use crate::load::{StalledReader, Targets};
use crate::pace::{PATIENCE, Pace};

/// Room for a member's last words in its log, and for no write to its store.
const FULL_DISK_BYTES: u64 = 8 * 1024;

pub(crate) struct World {
    pub(crate) cluster: Cluster,
    /// The primary.
    pub(crate) postgres: Postgres,
    old_primaries: Vec<Postgres>,
    /// The apps' own way to the primary, which only a failover cuts.
    relay: Relay,
    app_url: String,
    stalled_readers: Vec<(Fault, StalledReader)>,
}

impl World {
    pub(crate) async fn start(variant: Variant, pace: &Pace) -> Self {
        let postgres = Postgres::start().await;
        let plan = Plan::of(SEATS.len() as u16, &NODES)
            .variable("BELFRY_TIMINGS", &pace.variable)
            .variable("BELFRY_PEER_CONNECTIONS", if variant.has_two_lanes { 2 } else { 1 })
            // So that a member that was away often needs a snapshot.
            .variable("BELFRY_SNAPSHOT_EVERY", 20);
        let mut cluster = plan.with_proxies().with_disks().start().await;
        let proxy = cluster.site.proxy(Party::Database);
        cluster.network.add_proxy(Party::Database, proxy, postgres.address).await;
        let relay = Relay::start(postgres.address).await;
        let relayed = format!("{}:{}", postgres.address.ip(), relay.port);
        let app_url = postgres.url.replace(&postgres.address.to_string(), &relayed);
        let (old_primaries, stalled_readers) = Default::default();
        Self { cluster, postgres, old_primaries, relay, app_url, stalled_readers }
    }

    pub(crate) async fn add_tenants(&self, variant: Variant) -> Targets {
        let mut tenants = Vec::new();
        for tenant in TENANTS {
            tenants.push(self.add_tenant(tenant, variant).await);
        }
        let admins = SEATS.map(|seat| self.cluster.admin_at(seat)).into();
        Targets { site: self.cluster.site, tenants, admins }
    }

    async fn add_tenant(&self, id: Tenant, variant: Variant) -> (Everywhere, Database) {
        self.postgres.run(&format!("create database {id}")).await;
        let database = Database::at(&format!("{}{id}", self.app_url.trim_end_matches("postgres")));
        let proxy = self.cluster.site.proxy(Party::Database);
        let mut fields = self.postgres.fields(json!({
            "db_host": proxy.ip(), "db_port": proxy.port(), "db_name": id,
            "slot_mode": if variant.is_temporary(id) { "temporary" } else { "durable" },
            "publication": "supabase_realtime",
        }));
        fields["max_client_presence_events_per_window"] = json!(1_000_000);
        let tenant = self.cluster.add_tenant(id, fields).await;

        eventually("the migration", async || {
            // This runs it again, if the node that had the job lost its session.
            let health = self.cluster.read(&format!("/api/tenants/{id}/health")).await;
            let found = database.text("to_regclass('realtime.messages')").await;
            if found.is_empty() { Err(health) } else { Ok(()) }
        })
        .await;
        let policy = match variant.has_team_policy {
            true => {
                "exists (select from teams where team = owner and member = auth.jwt() ->> 'sub')"
            }
            false => "owner = auth.jwt() ->> 'sub'",
        };
        let identity = if variant.has_full_identity { "full" } else { "default" };
        let schema = include_str!("schema.sql");
        database
            .run(&format!(
                "{schema}
                 create policy own on notes for select to authenticated using ({policy});
                 alter table notes replica identity {identity}"
            ))
            .await;
        database.run(include_str!("access.sql")).await;
        start_workers(&tenant).await;
        (tenant, database)
    }

    pub(crate) async fn begin(&mut self, fault: &Fault, targets: &Targets) {
        match *fault {
            Fault::Kill(Party::Database) => self.postgres.end(Signal::QUIT).await,
            Fault::Stop(Party::Database) => self.postgres.stop().await,
            Fault::Kill(party) => self.cluster.stop(party, Signal::KILL).await,
            Fault::Stop(party) => self.cluster.process(party).signal(Signal::TERM),
            Fault::Freeze(party) => self.cluster.process(party).signal(Signal::STOP),
            Fault::Drain(node) => order(targets, &format!("/api/nodes/{node}/drain")).await,
            Fault::Wipe(seat) => {
                self.cluster.stop_member(seat, Signal::KILL).await;
                self.cluster.alter_disk(seat, Disk::wipe).await;
            }
            Fault::PowerCut { ref seats, seed } => self.cluster.cut_power(seats, seed).await,
            Fault::Damage { seat, file, damage, seed } => {
                self.cluster.stop_member(seat, Signal::KILL).await;
                let path = self.cluster.data_dir(seat).join(file);
                self.cluster.alter_disk(seat, move |_| damage.inflict(&path, seed)).await;
            }
            Fault::FullDisk(seat) => {
                let id = self.cluster.process(Party::Member(seat)).id().cast_signed();
                let limit =
                    Rlimit { current: Some(FULL_DISK_BYTES), maximum: Some(FULL_DISK_BYTES) };
                prlimit(Pid::from_raw(id), Resource::Fsize, limit).unwrap();
            }
            Fault::Cut(ref cut) => self.cluster.network.cut(cut.clone()),
            Fault::DropSlot { tenant, worker } => self.drop_slot(tenant, worker).await,
            Fault::Failover { keeps_old_primary } => self.fail_over(keeps_old_primary).await,
            Fault::Migrate(tenant) => {
                let steps = [
                    "alter table notes add extra int default 0",
                    "alter table notes alter extra type bigint",
                    "alter publication supabase_realtime set (publish = 'update')",
                    "alter publication supabase_realtime set (publish = 'insert, update, delete')",
                ];
                migrate(targets.database(tenant), &steps).await;
            }
            Fault::MoveWorkers(tenant) => {
                order(targets, &format!("/api/tenants/{tenant}/shutdown")).await
            }
            Fault::StalledReader { tenant, node } => {
                let reader = StalledReader::flood(&targets.tenant(tenant).at(node)).await;
                self.stalled_readers.push((fault.clone(), reader));
            }
        }
    }

    pub(crate) async fn end(&mut self, fault: &Fault, targets: &Targets, recorder: &Recorder) {
        match *fault {
            Fault::Kill(party) => self.start_again(party).await,
            Fault::Stop(Party::Database) => self.start_again(Party::Database).await,
            Fault::Stop(party) => {
                let status = self.cluster.until_ended(party).await.status;
                assert!(status.success(), "SIGTERM ended {party:?} with {status}");
                self.start_again(party).await;
            }
            Fault::Freeze(party) => self.cluster.process(party).signal(Signal::CONT),
            Fault::Drain(node) => {
                self.cluster.stop_node(node, Signal::TERM).await;
                self.start_again(Party::Node(node)).await;
            }
            Fault::Wipe(_) | Fault::PowerCut { .. } => {
                for member in fault.subjects() {
                    self.start_again(member).await;
                }
            }
            Fault::Damage { seat, file, .. } => {
                _ = self.cluster.restart_or_replace(seat, file).await
            }
            Fault::FullDisk(seat) => {
                // It exits at its first write, but may have had nothing to write.
                let party = Party::Member(seat);
                self.cluster.process(party).kill();
                let code = self.cluster.until_ended(party).await.status.code();
                assert!(code.is_none_or(|code| code == 1), "a full disk ended it with {code:?}");
                self.start_again(party).await;
            }
            Fault::Cut(ref cut) => self.cluster.network.mend(cut),
            Fault::Migrate(tenant) => {
                migrate(targets.database(tenant), &["alter table notes drop extra"]).await
            }
            // The old primary stays, so that a worker which stays with it never recovers.
            Fault::Failover { .. } | Fault::DropSlot { .. } | Fault::MoveWorkers(_) => {}
            Fault::StalledReader { .. } => {
                let place = self.stalled_readers.iter().position(|(it, _)| it == fault).unwrap();
                recorder.record(self.stalled_readers.remove(place).1.resume().await);
            }
        }
    }

    async fn start_again(&mut self, party: Party) {
        match party {
            Party::Member(seat) => self.cluster.spawn_member(seat).await,
            Party::Node(node) => self.cluster.spawn(party, self.cluster.node_command(node)).await,
            Party::Database => self.postgres.resume(&[]).await,
        }
    }

    /// The apps stop writing first, so that no commit which they were answered is lost.
    async fn fail_over(&mut self, keeps_old_primary: bool) {
        let standby = self.postgres.standby().await;
        self.relay.set_cut(true);
        standby.promote(&self.postgres).await;
        let mut old = std::mem::replace(&mut self.postgres, standby);
        if !keeps_old_primary {
            old.end(Signal::QUIT).await;
        }
        self.old_primaries.push(old);
        self.cluster.network.lead(Party::Database, self.postgres.address);
        self.relay.lead_to(self.postgres.address);
        self.relay.set_cut(false);
    }

    /// Its reader must go first, and may be back before the slot is dropped.
    async fn drop_slot(&self, tenant: Tenant, worker: &str) {
        let slot =
            format!("pg_replication_slots where slot_name like 'belfry_{worker}_{tenant}_%'");
        self.postgres
            .until(&format!(
                "(select count(pg_terminate_backend(active_pid)) from {slot}) = 0
                 and (select count(pg_drop_replication_slot(slot_name)) from {slot}) >= 0"
            ))
            .await;
    }
}

/// The writers' transactions wait for each other, so a step must not wait long among them.
async fn migrate(database: &Database, steps: &[&str]) {
    let mut connection = database.connect().await.unwrap();
    connection.execute("set lock_timeout = '100ms'").await.unwrap();
    for &step in steps {
        eventually(step, async || connection.execute(AssertSqlSafe(step)).await).await;
    }
}

/// Beforehand, since making slots under all clients' first joins takes more than a run's share of
/// the machine. Workers start under load whenever a fault moves them.
async fn start_workers(tenant: &Everywhere) {
    let tenant = tenant.at(NODES[0]);
    let token = tenant.token(json!({"role": "authenticated", "sub": OWNERS[0]}));
    let config = json!({
        "broadcast": {"replication_ready": true},
        "postgres_changes": [{"event": "*", "schema": "public", "table": "notes"}],
    });
    let payload = json!({"config": config, "access_token": token});
    eventually("the workers to start", async || {
        let mut socket = tenant.connect().await;
        socket.send(json!(["1", "1", topic("first"), "phx_join", payload])).await;
        // The reply, and a message for each of the two streams.
        for _ in 0..3 {
            let frame = socket.next().await;
            if frame.payload()["status"] != "ok" {
                return Err(frame);
            }
        }
        Ok(())
    })
    .await;
}

/// Tries each member briefly. With the control plane down, the order is simply not given.
async fn order(targets: &Targets, path: &str) {
    for admin in &targets.admins {
        let answer = admin.request(Method::POST, path).timeout(PATIENCE / 10).send().await;
        match answer.map(|answer| answer.status().as_u16()) {
            // A conflict is a node that is down already.
            Ok(200..300 | 409) => return,
            Ok(500..) | Err(_) => {}
            Ok(status) => panic!("{path} was answered with {status}, so its fault does nothing"),
        }
    }
}
