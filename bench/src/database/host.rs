//! A Postgres for the tenants of a cluster: that of a `belfry dev` which does nothing else.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use super::psql::Psql;
use super::tools::Tools;
use crate::jwt::random_secret;
use crate::server::Deployment;

/// The tenants' own, so that their connections can be told from the others.
const ROLE: &str = "tenant";

pub(super) struct Host {
    pub(super) psql: Psql,
    port: String,
    password: String,
    _dev: Deployment,
}

impl Host {
    pub(super) fn start(belfry: &Path) -> Result<Self> {
        let (dev, database) = Deployment::with_postgres(belfry)?;
        let (mut psql, password) = (Psql::open(&Tools::find(database.db_url)?)?, random_secret());
        psql.run(&format!("create role {ROLE} login superuser password '{password}'"))?;
        Ok(Self { port: psql.run("show port")?, psql, password, _dev: dev })
    }

    /// The fields of a tenant that uses the database of this name.
    pub(super) fn tenant_fields(&self, database: &str) -> Value {
        let settings = json!({
            "db_host": "127.0.0.1",
            "db_port": self.port,
            "db_name": database,
            "db_user": ROLE,
            "db_password": self.password,
            "region": "us-east-1",
            "ssl_enforced": false,
        });
        json!({"extensions": [{"type": "postgres_cdc_rls", "settings": settings}]})
    }

    pub(super) fn tenants_connections(&mut self) -> Result<usize> {
        let count = format!("select count(*) from pg_stat_activity where usename = '{ROLE}'");
        Ok(self.psql.run(&count)?.parse()?)
    }
}
