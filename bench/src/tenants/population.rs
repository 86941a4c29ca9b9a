//! Fills a control plane with tenants through its admin API, and checks that it has kept them.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::cluster::{Admin, Cluster};
use crate::jwt::random_secret;

const WRITERS: usize = 16;
const PROGRESS_EVERY: usize = 10_000;
const FILL_LIMIT: Duration = Duration::from_secs(3600);

/// Twenty characters, like a Supabase project's. They are scattered, as sorted keys would flatter
/// a tree; multiplying by an odd number keeps them distinct.
pub(super) fn id_of(index: usize) -> String {
    format!("proj{:016x}", (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Returns the writes a second.
pub(super) fn create(cluster: &Cluster, tenants: usize, database: SocketAddr) -> Result<f64> {
    let leader = cluster.admin(1)?.leader()?;
    let admins: Vec<_> = (0..WRITERS).map(|_| cluster.admin(leader)).collect::<Result<_>>()?;
    let (next, start) = (AtomicUsize::new(0), Instant::now());
    let rate = |written: usize| written as f64 / start.elapsed().as_secs_f64();
    let write = |mut admin: Admin| loop {
        let index = next.fetch_add(1, Ordering::Relaxed);
        if index >= tenants {
            return Ok(());
        }
        ensure!(start.elapsed() < FILL_LIMIT, "only {index} tenants were made in {FILL_LIMIT:?}");
        // One failure stops the other writers too.
        admin
            .create_tenant(&id_of(index), &fields(database))
            .inspect_err(|_| next.store(tenants, Ordering::Relaxed))?;
        let written = index + 1;
        if written.is_multiple_of(PROGRESS_EVERY) || written == tenants {
            eprintln!("tenants: {written} of {tenants} created, {:.0} a second", rate(written));
        }
    };
    thread::scope(|scope| {
        let writers: Vec<_> = admins.into_iter().map(|it| scope.spawn(|| write(it))).collect();
        writers
            .into_iter()
            .try_for_each(|it| it.join().map_err(|_| anyhow!("a writer panicked"))?)
    })?;
    Ok(rate(tenants))
}

pub(super) fn expect_all(cluster: &Cluster, tenants: usize) -> Result<()> {
    let listed = cluster.admin(1)?.tenant_ids()?;
    ensure!(listed.len() == tenants, "{} tenants are listed, of {tenants}", listed.len());
    let listed: HashSet<_> = listed.into_iter().collect();
    for id in (0..tenants).map(id_of) {
        ensure!(listed.contains(&id), "tenant {id} was lost");
    }
    Ok(())
}

fn fields(database: SocketAddr) -> Value {
    let settings = json!({
        "db_host": database.ip(),
        "db_port": database.port().to_string(),
        "db_name": "postgres",
        "db_user": "supabase_admin",
        "db_password": random_secret(),
        "region": "us-east-1",
    });
    json!({
        "jwt_secret": random_secret(),
        "extensions": [{"type": "postgres_cdc_rls", "settings": settings}],
    })
}
