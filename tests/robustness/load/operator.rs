//! An operator, who edits tenants and looks at the cluster through any member.

use belfry_test_support::cluster::Party;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Load, TICK, is_ready};
use crate::cast::{NODES, SEATS, TENANTS, Tenant, WORKERS};
use crate::history::Event;
use crate::pace::PATIENCE;

/// It is stored and not enforced, so any number does no harm.
const FIELD: &str = "max_bytes_per_second";

/// Writes and reads by turns. Each tenant has one such editor.
pub(super) async fn edit(load: &Load, tenant: Tenant, mut rng: StdRng) {
    let (path, is_spare) = (format!("/api/tenants/{tenant}"), !TENANTS.contains(&tenant));
    loop {
        let value = (!is_spare || rng.random_bool(0.7)).then(|| load.recorder.new_id());
        let request = match value {
            Some(value) => {
                let mut fields = json!({FIELD: value});
                if is_spare {
                    fields["jwt_secret"] = json!("the-secret-of-a-tenant-that-has-no-clients");
                }
                any_member(load, &mut rng, Method::PUT, &path).json(&json!({"tenant": fields}))
            }
            None => any_member(load, &mut rng, Method::DELETE, &path),
        };
        let answer = request.send().await;
        // A write that found nobody listening has not happened, and never will.
        if !answer.as_ref().is_err_and(reqwest::Error::is_connect) {
            let is_answered = answer.is_ok_and(|answer| answer.status().is_success());
            load.recorder.record(Event::Edited { tenant, value, is_answered });
        }
        // Until a read is answered, since the next write would cover up a loss.
        let data = loop {
            sleep(4 * TICK).await;
            if let Some(data) = read(any_member(load, &mut rng, Method::GET, &path)).await {
                break data;
            }
        };
        load.recorder.record(Event::Read { tenant, value: data[FIELD].as_i64() });
        sleep(4 * TICK).await;
    }
}

pub(super) async fn watch_workers(load: &Load, tenant: Tenant, mut rng: StdRng) {
    let path = format!("/api/tenants/{tenant}/placement");
    loop {
        sleep(7 * TICK).await;
        let placement = read(any_member(load, &mut rng, Method::GET, &path)).await;
        for &worker in WORKERS {
            let Some(placed) = placement.as_ref().map(|placement| &placement[worker]) else {
                break;
            };
            let node = NODES.into_iter().find(|&node| placed["node"] == node);
            if let Some((node, epoch)) = node.zip(placed["epoch"].as_u64()) {
                load.recorder.record(Event::Placed { tenant, worker, node, epoch });
            }
        }
        if load.is_calm.get() {
            let _ = record_readers(load, tenant).await;
        }
    }
}

async fn record_readers(load: &Load, tenant: Tenant) -> sqlx::Result<()> {
    let readers: Vec<(String, String)> = sqlx::query_as(
        "select slot_name::text, application_name
         from pg_replication_slots join pg_stat_replication on pid = active_pid
         where database = current_database()",
    )
    .fetch_all(&mut load.targets.database(tenant).connect().await?)
    .await?;
    for &worker in WORKERS {
        let own = readers.iter().filter(|(slot, _)| slot.starts_with(&format!("belfry_{worker}_")));
        let epochs =
            own.map(|(_, name)| name.strip_prefix("belfry epoch ").unwrap().parse().unwrap());
        load.recorder.record(Event::Reading { tenant, worker, epochs: epochs.collect() });
    }
    Ok(())
}

pub(super) async fn watch_readiness(load: &Load) {
    let site = load.targets.site;
    let members = SEATS.map(|seat| (Party::Member(seat), site.admin(seat)));
    let nodes = NODES.map(|node| (Party::Node(node), site.clients(node)));
    loop {
        for &(party, address) in members.iter().chain(&nodes) {
            if load.is_calm.get() && is_ready(address).await {
                load.recorder.record(Event::Ready(party));
            }
        }
        sleep(7 * TICK).await;
    }
}

fn any_member(load: &Load, rng: &mut StdRng, method: Method, path: &str) -> RequestBuilder {
    // Soon given up, so that one frozen member does not keep the operator from the others.
    load.targets.admins.choose(rng).unwrap().request(method, path).timeout(PATIENCE / 5)
}

/// The `data` of an answer, which is null for a tenant that does not exist.
async fn read(request: RequestBuilder) -> Option<Value> {
    let answer = request.send().await.ok()?;
    match answer.status().as_u16() {
        200 => Some(answer.json::<Value>().await.ok()?["data"].take()),
        404 => Some(Value::Null),
        _ => None,
    }
}
