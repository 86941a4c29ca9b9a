//! The tenant `dev`. A start changes its database's settings only if it brings another database
//! than the start before, so whatever was set through the admin API holds.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Context;
use belfry_control_plane::ControlPlane;
use belfry_shared::file::write_private;
use belfry_shared::tenant::TenantId;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::database::DbUrl;
use crate::dev_files::DevInfo;
use crate::server::one_process::lifted_limits;

const FILE: &str = "database.json";

type Settings = Map<String, Value>;

/// What a start leaves for the next, in `FILE`.
#[derive(Default, Deserialize, Serialize)]
struct Start {
    /// How to connect to the database that it brought.
    brought: Option<Settings>,
    /// The tenant's other database settings, while starts bring no database to hold them.
    set_aside: Option<Settings>,
}

pub(super) async fn plant(
    control_plane: &ControlPlane,
    tenant: &TenantId,
    directory: &Path,
    jwt_secret: &str,
    db_url: Option<&DbUrl>,
) -> anyhow::Result<()> {
    let path = directory.join(FILE);
    let brought = db_url.map(DbUrl::to_settings).transpose()?;
    let last = match control_plane.has_tenant(tenant).await? {
        true => last_start(directory).with_context(|| format!("cannot read {}", path.display()))?,
        false => Start::default(),
    };
    let stored = control_plane.database_settings(tenant).await?;
    let (settings, start) = follow(stored, last, brought);
    if start
        .brought
        .as_ref()
        .is_some_and(|brought| !settings.as_ref().is_some_and(|it| is_same_place(it, brought)))
    {
        tracing::warn!(%tenant, "the tenant was edited, and does not use the database of this start; delete it to start over");
    }

    let extensions: Value = settings
        .iter()
        .map(|settings| json!({"type": "postgres_cdc_rls", "settings": settings}))
        .collect();
    let fields = Map::from_iter([
        ("jwt_secret".into(), jwt_secret.into()),
        ("extensions".into(), extensions),
    ]);
    control_plane.seed_tenant(tenant, fields, lifted_limits()).await?;
    write_private(&path, &[&serde_json::to_vec_pretty(&start)?, b"\n"])
        .with_context(|| format!("cannot write {}", path.display()))
}

fn last_start(directory: &Path) -> anyhow::Result<Start> {
    match std::fs::read(directory.join(FILE)) {
        // An older directory says it only in dev.json, which a start that fails leaves as it was.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let url = DevInfo::load(directory).ok().and_then(|info| info.db_url);
            let brought = url.and_then(|url| DbUrl::parse(&url).ok()?.to_settings().ok());
            Ok(Start { brought, set_aside: None })
        }
        read => Ok(serde_json::from_slice(&read?)?),
    }
}

/// The tenant's database settings from now on, and what to leave for the next start.
fn follow(
    stored: Option<Settings>,
    last: Start,
    brought: Option<Settings>,
) -> (Option<Settings>, Start) {
    if brought.is_some() {
        let settings = merge(stored.or(last.set_aside), last.brought.as_ref(), brought.as_ref());
        return (settings, Start { brought, set_aside: None });
    }
    let settings = merge(stored.clone(), last.brought.as_ref(), None);
    let set_aside = match (stored, last.brought) {
        (Some(mut removed), Some(login)) if settings.is_none() => {
            removed.retain(|name, _| !login.contains_key(name));
            Some(removed)
        }
        _ => last.set_aside,
    };
    (settings, Start { brought, set_aside })
}

fn merge(
    stored: Option<Settings>,
    last: Option<&Settings>,
    brought: Option<&Settings>,
) -> Option<Settings> {
    if last == brought {
        return stored;
    }
    let uses_last =
        stored.as_ref().zip(last).is_some_and(|(stored, last)| is_same_place(stored, last));
    let Some(brought) = brought else { return stored.filter(|_| !uses_last) };
    // The private Postgres takes another port if its own is in use.
    let has_only_moved = last.is_some_and(|last| {
        brought.iter().all(|(name, value)| name == "db_port" || last.get(name) == Some(value))
    });
    if has_only_moved && !uses_last {
        return stored;
    }
    let mut settings =
        stored.unwrap_or_else(|| Map::from_iter([("region".into(), "local".into())]));
    settings.extend(
        brought.clone().into_iter().filter(|(name, _)| !has_only_moved || name == "db_port"),
    );
    Some(settings)
}

fn is_same_place(one: &Settings, other: &Settings) -> bool {
    place(one) == place(other)
}

/// The host and the port. All names for loopback are one host.
fn place(settings: &Settings) -> (String, Option<&Value>) {
    let host = settings.get("db_host").and_then(Value::as_str).unwrap_or_default();
    let is_loopback = host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let host = if is_loopback { "localhost" } else { host };
    (host.to_ascii_lowercase(), settings.get("db_port"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(url: &str) -> Settings {
        DbUrl::parse(url).unwrap().to_settings().unwrap()
    }

    fn edited(url: &str) -> Option<Settings> {
        let mut settings = at(url);
        settings.insert("db_pool".into(), 7.into());
        Some(settings)
    }

    #[test]
    fn settings_outlast_starts_without_a_database() {
        let url = "postgres://u:p@127.0.0.1:1/d";
        let mut state = (edited(url), Start { brought: Some(at(url)), set_aside: None });
        for _ in 0..2 {
            state = follow(state.0, state.1, None);
            assert_eq!(state.0, None);
            assert_eq!(json!(state.1.set_aside), json!({"db_pool": 7}));
        }
        assert_eq!(follow(state.0, state.1, Some(at(url))).0, edited(url));
    }

    #[test]
    fn a_tenant_follows_a_moved_port_under_any_name_for_loopback() {
        let url = |host, port| format!("postgres://u:p@{host}:{port}/d");
        let [last, moved] = [1, 2].map(|port| at(&url("127.0.0.1", port)));
        for host in ["localhost", "LocalHost", "[::1]"] {
            let settings = merge(edited(&url(host, 1)), Some(&last), Some(&moved));
            assert_eq!(settings, edited(&url(host, 2)));
            assert!(is_same_place(&settings.unwrap(), &moved));
        }
    }

    #[test]
    fn a_start_changes_only_what_it_brings_anew() {
        let [private, moved] = ["postgres://u:p@localhost:1/d", "postgres://u:p@localhost:2/d"];
        let (own, given) = ("postgres://me:q@own:3/d", "postgres://it:r@given:4/d");
        for (stored, brought, expected) in [
            (edited(own), Some(private), edited(own)),
            (None, Some(private), None),
            (
                edited("postgres://me:q@localhost:1/d"),
                Some(moved),
                edited("postgres://me:q@localhost:2/d"),
            ),
            (edited(own), Some(moved), edited(own)),
            (edited(own), Some(given), edited(given)),
            (edited(private), None, None),
            (edited(own), None, edited(own)),
        ] {
            assert_eq!(merge(stored, Some(&at(private)), brought.map(at).as_ref()), expected);
        }
    }
}
