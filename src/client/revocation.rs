//! `belfry tenant revoke`, `unrevoke` and `revocations`.

use belfry_shared::tenant::TenantId;
use reqwest::Method;
use serde_json::json;

use super::target::Target;
use super::{cell, print, print_table};

pub(super) async fn revoke(
    target: &Target,
    id: &TenantId,
    sub: &str,
    until: Option<String>,
    as_json: bool,
) -> anyhow::Result<()> {
    // A line's end that came along from a file would make it another user.
    let sub = sub.trim();
    let body = json!({"sub": sub, "until": until});
    target.api(Method::POST, &route(id), Some(body)).await?;
    if as_json { print(json!({"revoked": sub})) } else { print(format_args!("Revoked {sub}")) }
}

pub(super) async fn unrevoke(
    target: &Target,
    id: &TenantId,
    sub: &str,
    as_json: bool,
) -> anyhow::Result<()> {
    let sub = sub.trim();
    target.api(Method::DELETE, &route(id), Some(json!({"sub": sub}))).await?;
    if as_json {
        print(json!({"unrevoked": sub}))
    } else {
        print(format_args!("{sub} is not revoked now"))
    }
}

pub(super) async fn list(target: &Target, id: &TenantId, as_json: bool) -> anyhow::Result<()> {
    let users = target.api(Method::GET, &route(id), None).await?;
    if as_json {
        return print(users);
    }
    let users = users.as_array().into_iter().flatten();
    let rows = users.map(|user| ["sub", "revoked_at", "until"].map(|name| cell(&user[name])));
    print_table(["SUB", "REVOKED AT", "UNTIL"], rows)
}

fn route(id: &TenantId) -> [&str; 3] {
    ["tenants", id.as_str(), "revoke"]
}
