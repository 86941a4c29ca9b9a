//! Belfry, as one process or a cluster, with the tenant `SHOP` on a test's Postgres.

use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::Postgres;
use crate::cluster::{Cluster, Everywhere, Plan};
use crate::{Ask, Dev, Tenant, eventually};

pub const SHOP: &str = "shop";

/// Quick to look at a database, and patient with a loaded machine.
const TIMINGS: &str = "database_check=250,database_job=20000,database_call=20000,join=25000";

pub struct Project {
    pub dev: Dev,
    pub tenant: Tenant,
}

impl Project {
    /// Its private channels are open to all.
    pub async fn open(postgres: &Postgres) -> Self {
        let project = Self::start(postgres.fields(json!({})), "").await;
        postgres.allow_all().await;
        project
    }

    /// Until the first of this kind has ended.
    pub async fn until_access_round(&self, kind: &str) {
        eventually("an access round", async || {
            self.dev.metrics().await.value("belfry_access_round_milliseconds", &[kind]).ok_or(())
        })
        .await;
    }

    pub async fn start(fields: Value, timings: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = Dev::command(dir.path());
        command.args(["--timings", &format!("{TIMINGS},{timings}")]);
        let dev = Dev::launch(command.env("BELFRY_FAILPOINTS", dir.path()), dir).await;
        Self { tenant: dev.add_tenant(SHOP, fields).await, dev }
    }

    pub async fn read(&self, route: &str) -> Value {
        let request = self.dev.admin.request(Method::GET, &format!("/api/tenants/{SHOP}/{route}"));
        request.ask().await.assert_status(200).json()["data"].take()
    }

    /// The task panics when it next comes to the failpoint of this name.
    pub fn arm(&self, failpoint: &str) {
        std::fs::write(self.dev.dir.path().join(failpoint), "").unwrap();
    }

    /// One line names the tenant, and has all of `words`.
    pub async fn until_logged(&mut self, words: &[&str]) {
        let fits = |line: &str| line.contains(SHOP) && words.iter().all(|word| line.contains(word));
        let what = format!("{words:?} in the log");
        self.dev.process.until(&what, |it| it.log().lines().any(fits).then_some(())).await;
    }
}

pub async fn start_cluster(nodes: &'static [&'static str], timings: &str) -> Cluster {
    Plan::of(1, nodes).variable("BELFRY_TIMINGS", format!("{TIMINGS},{timings}")).start().await
}

/// Its home is the region of the nodes from `c` on, and its private channels are open to all.
pub async fn add_shop(cluster: &Cluster, postgres: &Postgres, changes: Value) -> Everywhere {
    let tenant = cluster.add_tenant(SHOP, postgres.fields(changes)).await;
    postgres.allow_all().await;
    tenant
}

/// Returns the node and the epoch of a worker that is later than `epoch`, and reads its slot.
pub async fn until_worker(cluster: &Cluster, postgres: &Postgres, epoch: u64) -> (String, u64) {
    let (node, epoch) = eventually("a new worker", async || {
        let worker = cluster.placement(SHOP).await["connect"].take();
        let found = worker["node"].as_str().map(String::from).zip(worker["epoch"].as_u64());
        found.filter(|found| found.1 > epoch).ok_or(worker)
    })
    .await;
    let reader = format!("application_name = 'belfry epoch {epoch}' and state = 'streaming'");
    postgres.until(&format!("exists (select from pg_stat_replication where {reader})")).await;
    (node, epoch)
}
