//! The two files of a `belfry dev` directory that are Belfry's own and not the control plane's.

use std::path::Path;

use anyhow::{Context, ensure};
use belfry_shared::file::write_private;
use belfry_shared::jwt::unix_now;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::secrets::generate;
use crate::text::without_byte_order_mark;

pub(crate) const DEFAULT_DIRECTORY: &str = ".belfry";

/// Of the directory. A release opens every older one.
const FORMAT: u32 = 1;

/// `dev.json`: how to reach the server. It is written at every start, for people and scripts.
#[derive(Serialize, Deserialize)]
pub(crate) struct DevInfo {
    pub(crate) url: String,
    pub(crate) admin_url: String,
    pub(crate) admin_token: String,
    pub(crate) tenant: String,
    pub(crate) jwt_secret: String,
    pub(crate) anon_key: String,
    pub(crate) service_role_key: String,
    pub(crate) db_url: Option<String>,
}

/// `secrets.json`: made once. The keys in `dev.json` derive from it, and so stay the same.
#[derive(Serialize, Deserialize)]
pub(crate) struct DevSecrets {
    format: u32,
    /// Seconds since the Unix epoch.
    pub(crate) created_at: u64,
    pub(crate) jwt_secret: String,
    pub(crate) api_jwt_secret: String,
    pub(crate) cluster_secret: String,
    pub(crate) encryption_key: String,
    pub(crate) db_password: String,
}

impl DevInfo {
    pub(crate) const FILE: &str = "dev.json";

    pub(crate) fn load(directory: &Path) -> anyhow::Result<Self> {
        load(&directory.join(Self::FILE))
    }

    pub(crate) fn save(&self, directory: &Path) -> anyhow::Result<()> {
        save(&directory.join(Self::FILE), self)
    }
}

impl DevSecrets {
    pub(crate) const FILE: &str = "secrets.json";

    pub(crate) fn load(directory: &Path) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let path = directory.join(Self::FILE);
        let Versioned { format } = load(&path)?;
        ensure!(
            format <= FORMAT,
            "{} has format {format}, from a newer Belfry; this one reads up to format {FORMAT}",
            path.display()
        );
        load(&path)
    }

    pub(crate) fn create(directory: &Path) -> anyhow::Result<Self> {
        let secrets = Self {
            format: FORMAT,
            created_at: unix_now().as_secs(),
            jwt_secret: generate(),
            api_jwt_secret: generate(),
            cluster_secret: generate(),
            encryption_key: generate(),
            db_password: generate(),
        };
        save(&directory.join(Self::FILE), &secrets)?;
        Ok(secrets)
    }
}

fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let read = || {
        anyhow::Ok(serde_json::from_str(without_byte_order_mark(&std::fs::read_to_string(path)?))?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn save(path: &Path, contents: &impl Serialize) -> anyhow::Result<()> {
    write_private(path, &[&serde_json::to_vec_pretty(contents)?, b"\n"])
        .with_context(|| format!("cannot write {}", path.display()))
}
