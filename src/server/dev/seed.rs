//! The tenant `dev`. A start changes its database's settings only if it brings another database
//! than the start before, so whatever was set through the admin API holds.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context;
use belfry_control_plane::ControlPlane;
use belfry_shared::file::write_private;
use belfry_shared::tenant::TenantId;
use serde_json::{Map, Value, json};

use super::database::DbUrl;
use crate::dev_files::DevInfo;
use crate::server::one_process::lifted_limits;

/// How to connect to the database that the last start brought, or null.
const FILE: &str = "database.json";

type Settings = Map<String, Value>;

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
        true => {
            last_brought(directory).with_context(|| format!("cannot read {}", path.display()))?
        }
        false => None,
    };
    let stored = control_plane.database_settings(tenant).await?;
    let settings = merge(stored, last.as_ref(), brought.as_ref());
    if brought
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
    write_private(&path, &[&serde_json::to_vec_pretty(&brought)?, b"\n"])
        .with_context(|| format!("cannot write {}", path.display()))
}

fn last_brought(directory: &Path) -> anyhow::Result<Option<Settings>> {
    match std::fs::read(directory.join(FILE)) {
        // An older directory says it only in dev.json, which a start that fails leaves as it was.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let url = DevInfo::load(directory).ok().and_then(|info| info.db_url);
            Ok(url.and_then(|url| DbUrl::parse(&url).ok()?.to_settings().ok()))
        }
        read => Ok(serde_json::from_slice(&read?)?),
    }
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
    ["db_host", "db_port"].iter().all(|name| one.get(*name) == other.get(*name))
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
