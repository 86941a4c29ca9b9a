//! The tenant that the variables describe. A start changes only what a variable names, so whatever
//! else was set through the admin API holds.

use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, anyhow};
use belfry_control_plane::ControlPlane;
use belfry_shared::tenant::TenantId;
use clap::ArgAction;
use clap::builder::BoolishValueParser;
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Map, Value, json};

use crate::secrets;
use crate::server::flags::MemberFlags;
use crate::server::one_process::lifted_limits;
use crate::text::read_pem;

pub(super) const REGION: &str = "us-east-1";

/// The variable behind each field that the control plane may refuse.
const VARIABLES: [(&str, &str); 14] = [
    ("jwt_jwks_url", "API_JWT_JWKS_URL"),
    ("jwt_jwks", "API_JWT_JWKS"),
    ("jwt_secret", "API_JWT_SECRET"),
    ("db_host", "DB_HOST"),
    ("db_name", "DB_NAME"),
    ("db_user", "DB_USER"),
    ("db_password", "DB_PASSWORD"),
    ("ssl_ca_cert", "DB_SSL_CA_CERT"),
    ("max_concurrent_users", "TENANT_MAX_CONCURRENT_USERS"),
    ("max_channels_per_client", "TENANT_MAX_CHANNELS_PER_CLIENT"),
    ("max_events_per_second", "TENANT_MAX_EVENTS_PER_SECOND"),
    ("max_joins_per_second", "TENANT_MAX_JOINS_PER_SECOND"),
    ("max_bytes_per_second", "TENANT_MAX_BYTES_PER_SECOND"),
    ("extensions", "its database"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "The seeded tenant")]
pub(super) struct SeedFlags {
    /// Whether to create the tenant, or update it from the flags that are given
    #[arg(long, value_name = "BOOL", default_value = "true", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    seed_self_host: bool,
    /// Its id. It also serves every host that names no tenant
    #[arg(long, value_name = "ID", default_value = "realtime-dev")]
    self_host_tenant_name: TenantId,
    /// Its database's host [default: 127.0.0.1]
    #[arg(long, value_name = "HOST")]
    db_host: Option<String>,
    /// Its database's port [default: 5432]
    #[arg(long, value_name = "PORT")]
    db_port: Option<NonZeroU16>,
    /// Its database's name [default: postgres]
    #[arg(long, value_name = "NAME")]
    db_name: Option<String>,
    /// The role to connect as, with DB_PASSWORD [default: supabase_admin]
    #[arg(long, value_name = "ROLE")]
    db_user: Option<String>,
    /// Whether to connect with TLS [default: false]
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new())]
    db_ssl: Option<bool>,
    /// With --db-ssl, the authority that must have signed the database's certificate, in PEM
    #[arg(long, value_name = "FILE")]
    db_ssl_ca_cert: Option<PathBuf>,
}

/// What the variables name. Has no `Debug`, to stay out of logs.
pub(super) struct Seed {
    pub(super) tenant: TenantId,
    fields: Map<String, Value>,
    database: Map<String, Value>,
}

impl SeedFlags {
    pub(super) fn tenant(&self) -> &TenantId {
        &self.self_host_tenant_name
    }

    pub(super) fn read(
        &self,
        jwt_secret: &SecretString,
        member: &MemberFlags,
    ) -> anyhow::Result<Option<Seed>> {
        if !self.seed_self_host {
            return Ok(None);
        }
        let secret = |name| {
            anyhow::Ok(secrets::optional(name)?.map(|secret| secret.expose_secret().to_owned()))
        };
        let jwks = secret("API_JWT_JWKS")?.map(|json| serde_json::from_str::<Value>(&json));
        let mut fields = named(json!({
            "jwt_secret": jwt_secret.expose_secret(),
            "jwt_jwks": jwks.transpose().context("API_JWT_JWKS is not JSON")?,
            "jwt_jwks_url": secret("API_JWT_JWKS_URL")?,
        }));
        fields.extend(named(member.given_limits()));
        let authority = self.db_ssl_ca_cert.as_ref().filter(|_| self.db_ssl == Some(true));
        let database = named(json!({
            "db_host": self.db_host,
            "db_port": self.db_port,
            "db_name": self.db_name,
            "db_user": self.db_user,
            "db_password": secret("DB_PASSWORD")?,
            "ssl_enforced": self.db_ssl,
            "ssl_ca_cert": authority.map(|path| read_pem(path, "DB_SSL_CA_CERT")).transpose()?,
        }));
        Ok(Some(Seed { tenant: self.tenant().clone(), fields, database }))
    }
}

impl Seed {
    pub(super) async fn plant(&self, member: &ControlPlane) -> anyhow::Result<()> {
        let mut database = member.database_settings(&self.tenant).await?.unwrap_or_else(|| {
            named(json!({
                "db_host": "127.0.0.1",
                "db_port": 5432,
                "db_name": "postgres",
                "db_user": "supabase_admin",
                "db_password": "postgres",
                "region": REGION,
                "ssl_enforced": false,
            }))
        });
        database.extend(self.database.clone());
        let (mut fields, mut initial_fields) = (self.fields.clone(), lifted_limits());
        let extensions = json!([{"type": "postgres_cdc_rls", "settings": database}]);
        let with_database =
            if self.database.is_empty() { &mut initial_fields } else { &mut fields };
        with_database.insert("extensions".into(), extensions);
        member.seed_tenant(&self.tenant, fields, initial_fields).await.map_err(|error| {
            let rename = |text: String, (field, variable)| text.replace(field, variable);
            anyhow!(VARIABLES.into_iter().fold(error.to_string(), rename))
        })
    }
}

/// The members of `object` that are not null.
fn named(object: Value) -> Map<String, Value> {
    let Value::Object(mut members) = object else { return Map::new() };
    members.retain(|_, value| !value.is_null());
    members
}
