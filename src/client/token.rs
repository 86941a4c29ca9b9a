//! `belfry token`: mints a JWT.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use belfry_shared::jwt::{self, unix_now};
use secrecy::SecretString;
use serde_json::json;

use super::print;
use crate::dev_files::{DEFAULT_DIRECTORY, DevInfo, DevSecrets};
use crate::secrets;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The role claim [default: authenticated with --sub, else anon]
    #[arg(long)]
    role: Option<String>,
    /// The user's id
    #[arg(long, value_name = "ID")]
    sub: Option<String>,
    /// Mint a token for the admin API
    #[arg(long, conflicts_with = "role")]
    admin: bool,
    /// How long the token lasts
    #[arg(long, value_name = "SECONDS", default_value = "86400")]
    expires_in: NonZeroU32,
    /// The directory of `belfry dev`, whose secret signs. Without this flag, BELFRY_JWT_SECRET signs
    /// if it is set, or API_JWT_SECRET with --admin [default: .belfry]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(flags: &Flags) -> anyhow::Result<()> {
    let role = match (&flags.role, &flags.sub) {
        _ if flags.admin => "supabase_admin",
        (Some(role), _) => role,
        (None, Some(_)) => "authenticated",
        (None, None) => "anon",
    };
    let now = unix_now().as_secs();
    let mut claims =
        json!({"role": role, "iat": now, "exp": now + u64::from(flags.expires_in.get())});
    if let Some(sub) = &flags.sub {
        claims["sub"] = json!(sub);
    }
    let token = jwt::sign(&claims, &secret(flags)?)?;
    if flags.json { print(json!({"token": token, "claims": claims})) } else { print(token) }
}

fn secret(flags: &Flags) -> anyhow::Result<SecretString> {
    let variable = if flags.admin { "API_JWT_SECRET" } else { "BELFRY_JWT_SECRET" };
    if flags.dir.is_none()
        && let Some(secret) = secrets::optional(variable)?
    {
        return Ok(secret);
    }
    let directory = flags.dir.as_deref().unwrap_or(Path::new(DEFAULT_DIRECTORY));
    let secret = if flags.admin {
        DevSecrets::load(directory).map(|secrets| secrets.api_jwt_secret)
    } else {
        DevInfo::load(directory).map(|info| info.jwt_secret)
    };
    secret
        .map(Into::into)
        .map_err(|error| anyhow!("{error:#}; run `belfry dev`, or set {variable}"))
}
