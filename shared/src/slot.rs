//! The names of a tenant's replication slots.

use aws_lc_rs::digest::{SHA256, digest};

/// `worker` is `connect` or `changes`. Names are shared by all of a server's databases, and take
/// fewer characters than a tenant's id.
pub fn slot_name(worker: &str, tenant: &str, database: &str) -> String {
    let hash = digest(&SHA256, format!("{tenant}/{database}").as_bytes());
    let readable: String = tenant.replace('-', "_").chars().take(32).collect();
    format!("belfry_{worker}_{readable}_{}", hex::encode(&hash.as_ref()[..6]))
}
