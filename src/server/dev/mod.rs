//! `belfry dev`: both planes in one process, with a tenant and a database to try.

mod database;
mod installed;
mod migrations;
mod postgres;
mod rest;
mod seed;
mod statements;
mod supabase;

use std::fs::DirBuilder;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use belfry_shared::http::Listener;
use belfry_shared::jwt;
use belfry_shared::tenant::TenantId;
use secrecy::SecretString;
use serde_json::{Value, json};

use self::database::DbUrl;
use self::postgres::Postgres;
use super::one_process::{CONTROL_PLANE_DIRECTORY, PlaneFlags, Secrets};
use super::{other_services, process};
use crate::dev_files::{DEFAULT_DIRECTORY, DevInfo, DevSecrets};

const TENANT: &str = "dev";
const KEY_LIFE_SECONDS: u64 = 10 * 365 * 24 * 60 * 60;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Where keys and data are kept
    #[arg(long, default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    /// For clients; 0 picks a free one
    #[arg(long, default_value = "4000")]
    port: u16,
    /// For the admin API, always on loopback; 0 picks a free one
    #[arg(long, value_name = "PORT", default_value = "4001")]
    admin_port: u16,
    /// The address for clients; 0.0.0.0 lets other devices in
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    host: IpAddr,
    /// Use this database, in place of a private Postgres
    #[arg(long, value_name = "URL")]
    db_url: Option<String>,
    /// Where initdb and postgres are [default: looked for on PATH and in the usual places]
    #[arg(long, value_name = "DIR")]
    pg_bin: Option<PathBuf>,
    /// Start no Postgres: broadcast and presence only
    #[arg(long)]
    no_postgres: bool,
    /// Apply the .sql files of this folder, such as supabase/migrations, each once
    #[arg(long, value_name = "DIR")]
    migrations: Option<PathBuf>,
    /// Pass /rest/v1 on to the PostgREST at this address
    #[arg(long, value_name = "URL")]
    rest_url: Option<String>,
    #[command(flatten)]
    planes: PlaneFlags,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    let termination = process::termination()?;
    // Not read by clap, whose error would repeat the password.
    let given_url =
        flags.db_url.as_deref().map(DbUrl::parse).transpose().context("--db-url cannot be used")?;
    let migrations = flags.migrations.as_deref().map(migrations::list).transpose()?;
    let rest = flags.rest_url.as_deref().map(rest::proxy).transpose();
    let other_services = rest
        .context("--rest-url cannot be used")?
        .map_or_else(other_services::routes, other_services::routes_with_rest);
    flags.planes.common.set_open_file_limit()?;
    let loopback = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let https = flags.planes.common.https()?;
    let listen = |address, flag| {
        anyhow::Ok(Listener { tcp: process::listen(address, flag)?, https: https.clone() })
    };
    let listener = listen((flags.host, flags.port).into(), "--port")?;
    let admin_listener = listen(loopback(flags.admin_port), "--admin-port")?;

    let secrets = open_directory(&flags.dir)?;
    let mut info = describe(&secrets, url_of(&listener)?, url_of(&admin_listener)?)?;
    let admin_secret = SecretString::from(secrets.api_jwt_secret);
    let plane_secrets = Secrets {
        admin: vec![admin_secret.clone()],
        metrics: Some(admin_secret),
        cluster: secrets.cluster_secret.into(),
        encryption_key: secrets.encryption_key.into(),
        second_encryption_key: None,
    };
    let (control_plane, wiring) =
        flags.planes.start_member(&flags.dir, plane_secrets, Some(admin_listener)).await?;
    // Only now that the control plane has locked the directory.
    let postgres = match &given_url {
        None if !flags.no_postgres => {
            Postgres::start(&flags.dir, flags.pg_bin.as_deref(), &secrets.db_password).await?
        }
        _ => None,
    };
    if let Some(postgres) = &postgres {
        let adding = supabase::add_objects(&postgres.url).await;
        adding.context("cannot give the private Postgres Supabase's schemas")?;
    }
    let db_url = given_url.or(postgres.as_ref().map(|postgres| postgres.url.clone()));
    info.db_url = db_url.as_ref().map(DbUrl::to_string);

    let tenant: TenantId = TENANT.parse()?;
    seed::plant(&control_plane, &tenant, &flags.dir, &secrets.jwt_secret, db_url.as_ref()).await?;

    let mut node =
        flags.planes.start_node(wiring, listener.tcp.local_addr()?, "dev", "local", &tenant);
    node.serve(listener, Some(other_services));
    let serving = async {
        node.ready().await?;
        if let Err(cause) = control_plane.prepare_database(&tenant).await {
            tracing::warn!(%cause, "the database cannot be used yet");
        }
        // Only now, since they may put policies on `realtime.messages`.
        if let Some(migrations) = &migrations {
            migrations::apply(migrations, db_url.as_ref()).await?;
        }
        info.save(&flags.dir)?;
        welcome(&info, &flags);
        Err(control_plane.failed().await.into())
    };
    let outcome = tokio::select! {
        failure = serving => failure,
        () = termination => Ok(()),
    };
    node.stop().await;
    let stopping_postgres = async {
        if let Some(postgres) = postgres {
            postgres.stop().await;
        }
    };
    tokio::join!(control_plane.stop(), stopping_postgres);
    outcome
}

fn open_directory(directory: &Path) -> anyhow::Result<DevSecrets> {
    if directory.join(DevSecrets::FILE).exists() {
        return DevSecrets::load(directory);
    }
    ensure!(
        !directory.join(CONTROL_PLANE_DIRECTORY).exists(),
        "{} has data but no {}; put that back, or choose another --dir",
        directory.display(),
        DevSecrets::FILE
    );
    if !directory.is_dir() {
        let create = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        // The directory usually lies in a project, and its secrets must not be committed.
        create
            .and_then(|()| std::fs::write(directory.join(".gitignore"), "*\n"))
            .with_context(|| format!("cannot create {} (--dir)", directory.display()))?;
    }
    DevSecrets::create(directory)
}

fn url_of(listener: &Listener) -> anyhow::Result<String> {
    let mut address = listener.tcp.local_addr()?;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    Ok(format!("{}://{address}", if listener.https.is_some() { "https" } else { "http" }))
}

fn describe(secrets: &DevSecrets, url: String, admin_url: String) -> anyhow::Result<DevInfo> {
    let (issued, expires) =
        (secrets.created_at, secrets.created_at.saturating_add(KEY_LIFE_SECONDS));
    let key = |role: &str, secret: &str| {
        let claims: Value = json!({"role": role, "iat": issued, "exp": expires});
        jwt::sign(&claims, &secret.into())
    };
    Ok(DevInfo {
        url,
        admin_url,
        admin_token: key("supabase_admin", &secrets.api_jwt_secret)?,
        tenant: TENANT.into(),
        jwt_secret: secrets.jwt_secret.clone(),
        anon_key: key("anon", &secrets.jwt_secret)?,
        service_role_key: key("service_role", &secrets.jwt_secret)?,
        db_url: None,
    })
}

fn welcome(info: &DevInfo, flags: &Flags) {
    let DevInfo { url, admin_url, admin_token, anon_key, .. } = info;
    let snippet = include_str!("snippet.mjs").replace("{url}", url).replace("{key}", anon_key);
    let file = flags.dir.join(DevInfo::FILE);
    let database = match &info.db_url {
        // It may be a real database, and this output may be kept.
        Some(_) if flags.db_url.is_some() => "the one of --db-url".into(),
        Some(url) => url.clone(),
        None if flags.no_postgres => "none".into(),
        None => format!(
            "none, so only public broadcast and presence work. To get one: {}",
            installed::how_to_install()
        ),
    };
    // A closed standard output is no reason to stop serving.
    let _ = writeln!(
        std::io::stdout(),
        "Belfry is ready.

  URL         {url}
  Anon key    {anon_key}
  Admin API   {admin_url}
  Console     {admin_url}/#token={admin_token}
  Database    {database}
  Other keys  {}

To try it, save the lines below as try.mjs and run:
  npm install @supabase/supabase-js ws && node try.mjs

{snippet}",
        file.display()
    );
}
