//! `belfry tenant`: the admin API's tenant routes.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use belfry_control_plane::{DROP_SLOTS_HEADER, REPEATED_HEADER, database_setting_names};
use belfry_shared::tenant::{TenantId, TenantSettings};
use reqwest::header::{HeaderName, IF_MATCH, IF_NONE_MATCH};
use reqwest::{Method, Response, StatusCode};
use secrecy::ExposeSecret;
use serde_json::{Map, Value, json};

use super::target::{AdminFlags, Refusal, Target, data_of};
use super::{cell, import, print, print_table, printable, revocation};
use crate::secrets;
use crate::text::without_byte_order_mark;

/// Each field, and what it counts.
const MAIN_LIMITS: [(&str, &str); 6] = [
    ("max_events_per_second", "events a second, counting each message sent and each delivery"),
    ("max_concurrent_users", "connected clients"),
    ("max_joins_per_second", "joins a second"),
    ("max_presence_events_per_second", "presence events a second"),
    ("max_channels_per_client", "channels for each client"),
    ("max_payload_size_in_kb", "KB in a message"),
];

/// The settings that say which database a tenant has.
const PLACE: [&str; 3] = ["db_host", "db_port", "db_name"];

/// The API takes 0 or less as unset, which is seldom what a person means by it.
const CLIENT_LIMITS: [&str; 3] = [
    "max_client_events_per_second",
    "max_client_presence_events_per_window",
    "client_presence_window_ms",
];

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List all tenants
    List,
    /// Show a tenant's settings, and where its clients are
    Show { tenant: TenantId },
    /// Create a tenant. Without a key, it gets a new JWT secret, which is printed once
    Create {
        tenant: TenantId,
        #[command(flatten)]
        fields: FieldFlags,
    },
    /// Change some of a tenant's fields
    Update {
        tenant: TenantId,
        #[command(flatten)]
        fields: FieldFlags,
    },
    /// Delete a tenant, and close its sockets
    Delete { tenant: TenantId },
    /// Close a user's sockets, and refuse the tokens that it was issued until now
    Revoke {
        tenant: TenantId,
        /// The `sub` claim of the user's tokens
        sub: String,
        /// When the revocation ends, such as 2030-01-02T03:04:05Z [default: never]
        #[arg(long, value_name = "TIME")]
        until: Option<String>,
    },
    /// End a user's revocation
    Unrevoke {
        tenant: TenantId,
        /// The `sub` claim of the user's tokens
        sub: String,
    },
    /// List a tenant's revoked users
    Revocations { tenant: TenantId },
    /// Copy tenants from Supabase Realtime's metadata database. Needs its DB_ENC_KEY or DB_ENC_KEY_GCM
    Import(import::Flags),
}

#[derive(clap::Args)]
struct FieldFlags {
    /// A field or a database setting, such as max_concurrent_users=1000 or db_pool=10. May be repeated
    #[arg(long, value_name = "FIELD=VALUE", value_parser = field)]
    set: Vec<(String, Value)>,
    /// A JSON object of fields, or - to read one from standard input
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The secret that signs the tenant's tokens. --file keeps it off the command line
    #[arg(long)]
    secret: Option<secrecy::SecretString>,
}

pub(crate) async fn run(Flags { action, admin }: Flags) -> anyhow::Result<()> {
    let target = admin.target()?;
    let tenant = match action {
        Action::List => {
            return list(target.api(Method::GET, &["tenants"], None).await?, admin.json);
        }
        Action::Import(flags) => return import::run(&flags, &target, admin.json).await,
        Action::Revoke { tenant: id, sub, until } => {
            require(&target, &id).await?;
            return revocation::revoke(&target, &id, &sub, until, admin.json).await;
        }
        Action::Unrevoke { tenant: id, sub } => {
            require(&target, &id).await?;
            return revocation::unrevoke(&target, &id, &sub, admin.json).await;
        }
        Action::Revocations { tenant: id } => {
            require(&target, &id).await?;
            return revocation::list(&target, &id, admin.json).await;
        }
        Action::Show { tenant: id } => {
            let mut tenant = require(&target, &id).await?;
            tenant["placement"] =
                target.api(Method::GET, &["tenants", id.as_str(), "placement"], None).await?;
            tenant
        }
        Action::Create { tenant: id, fields } => {
            let tenant = create(&target, &id, fields.read()?, admin.json).await?;
            show(&tenant, admin.json)?;
            return tell_limits(&id, &tenant, admin.json);
        }
        Action::Update { tenant: id, fields } => {
            let fields = fields.read()?;
            ensure!(!fields.is_empty(), "nothing to change; give --set, --file or --secret");
            let before = require(&target, &id).await?;
            let may_move = may_move_database(&fields);
            let answer = put(&target, &id, fields, IF_MATCH).await;
            if may_move {
                tell_left_slots(&before, &answer);
            }
            data_of(answer?).await?
        }
        Action::Delete { tenant: id } => {
            return delete(&target, &id, admin.json).await;
        }
    };
    show(&tenant, admin.json)
}

fn show(tenant: &Value, as_json: bool) -> anyhow::Result<()> {
    if as_json {
        return print(tenant);
    }
    let fields = tenant.as_object().into_iter().flatten();
    print_table(["FIELD", "VALUE"], fields.map(|(name, value)| [name.clone(), cell(value)]))
}

/// An app that was built on `belfry dev` has never met a limit.
fn tell_limits(id: &TenantId, tenant: &Value, as_json: bool) -> anyhow::Result<()> {
    let mut text = format!("Tenant {id} has these limits, and is refused what goes over them:\n");
    for (field, unit) in MAIN_LIMITS {
        text += &format!("  {} {unit} ({field})\n", cell(&tenant[field]));
    }
    text += &format!("To raise one: belfry tenant update {id} --set max_events_per_second=N");
    if as_json {
        // Standard output stays JSON, and the tenant exists whether or not anybody reads this.
        let _ = writeln!(std::io::stderr(), "{text}");
        return Ok(());
    }
    print(format_args!("\n{text}"))
}

fn list(tenants: Value, as_json: bool) -> anyhow::Result<()> {
    if as_json {
        return print(tenants);
    }
    let columns =
        ["external_id", "name", "max_concurrent_users", "max_events_per_second", "suspend"];
    let rows = tenants
        .as_array()
        .into_iter()
        .flatten()
        .map(|tenant| columns.map(|name| cell(&tenant[name])));
    print_table(["ID", "NAME", "MAX USERS", "MAX EVENTS/S", "SUSPENDED"], rows)
}

async fn create(
    target: &Target,
    id: &TenantId,
    mut fields: Map<String, Value>,
    as_json: bool,
) -> anyhow::Result<Value> {
    ensure!(
        find(target, id).await?.is_none(),
        "tenant {id} exists; `belfry tenant update` changes it"
    );
    let is_given = |key| fields.get(key).is_some_and(|value| !value.is_null());
    let has_key = ["jwt_secret", "jwt_jwks", "jwt_jwks_url"].into_iter().any(is_given);
    let made = (!has_key).then(|| json!(secrets::generate()));
    fields.extend(made.clone().map(|secret| ("jwt_secret".into(), secret)));
    let created = async { data_of(put(target, id, fields, IF_NONE_MATCH).await?).await }.await;
    match (created, made) {
        (Ok(mut tenant), Some(secret)) => {
            tenant["jwt_secret"] = secret;
            Ok(tenant)
        }
        (Err(error), Some(secret)) if may_have_applied(&error) => {
            show(&json!({"external_id": id, "jwt_secret": secret}), as_json)?;
            Err(error.context(format!(
                "if `belfry tenant show {id}` finds the tenant, keep the secret that was printed"
            )))
        }
        (created, _) => created,
    }
}

fn may_have_applied(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_none_or(|refusal: &Refusal| refusal.status.is_server_error())
}

fn may_move_database(fields: &Map<String, Value>) -> bool {
    let settings = fields.get("database_settings").unwrap_or(&Value::Null);
    fields.contains_key("extensions") || PLACE.iter().any(|name| settings.get(name).is_some())
}

async fn delete(target: &Target, id: &TenantId, as_json: bool) -> anyhow::Result<()> {
    let before = require(target, id).await?;
    let url = target.url(&["api", "tenants", id.as_str()]);
    let answer = target.call(|http| http.delete(url)).await;
    tell_left_slots(&before, &answer);
    match (as_json, drop_slots_sql(&answer?)) {
        (false, _) => print(format_args!("Deleted {id}")),
        (true, None) => print(json!({"deleted": id})),
        (true, Some(sql)) => print(json!({"deleted": id, "drop_slots": sql})),
    }
}

fn drop_slots_sql(answer: &Response) -> Option<&str> {
    answer.headers().get(DROP_SLOTS_HEADER)?.to_str().ok()
}

fn tell_left_slots(before: &Value, answer: &anyhow::Result<Response>) {
    let Some(database) = before["extensions"].get(0) else { return };
    let is_in_doubt = match answer {
        Ok(answer) => answer.headers().contains_key(REPEATED_HEADER),
        Err(error) => may_have_applied(error),
    };
    let fate = match answer.as_ref().ok().and_then(drop_slots_sql) {
        Some(sql) => format!(
            "remain, and hold WAL. If it has left that server, run this there:\n  {}",
            printable(sql)
        ),
        None if is_in_doubt => "may remain, and hold WAL, since the call was interrupted. \
                                Look for them in pg_replication_slots there."
            .into(),
        None => return,
    };
    let [host, port, name] = PLACE.map(|name| cell(&database["settings"][name]));
    // The change is made whether or not anybody reads this.
    let _ = writeln!(
        std::io::stderr(),
        "Any replication slots that it had in {host}:{port}/{name} {fate}"
    );
}

async fn find(target: &Target, id: &TenantId) -> anyhow::Result<Option<Value>> {
    match target.api(Method::GET, &["tenants", id.as_str()], None).await {
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|refusal: &Refusal| refusal.status == StatusCode::NOT_FOUND) =>
        {
            Ok(None)
        }
        found => found.map(Some),
    }
}

/// A port that is for clients alone gives the same 404.
async fn require(target: &Target, id: &TenantId) -> anyhow::Result<Value> {
    let found = find(target, id).await?;
    found.with_context(|| {
        format!("there is no tenant {id}, or the URL is not that of an admin port")
    })
}

/// The API's one write both creates and updates. `precondition` says which is meant.
async fn put(
    target: &Target,
    id: &TenantId,
    fields: Map<String, Value>,
    precondition: HeaderName,
) -> anyhow::Result<Response> {
    let (url, body) = (
        target.url(&["api", "tenants", id.as_str()]),
        json!({"tenant": fields, "keep_name": true}),
    );
    target.call(|http| http.put(url).header(precondition, "*").json(&body)).await
}

impl FieldFlags {
    fn read(self) -> anyhow::Result<Map<String, Value>> {
        let file = self.file.as_deref().map(|path| {
            read_fields(path).with_context(|| format!("cannot read {}", path.display()))
        });
        let mut fields = file.transpose()?.unwrap_or_default();
        for (name, value) in self.set {
            if is_database_setting(&name) {
                let settings = fields.entry("database_settings").or_insert(json!({}));
                let settings = settings.as_object_mut();
                settings.context("database_settings is not a JSON object")?.insert(name, value);
            } else {
                fields.insert(name, value);
            }
        }
        fields.extend(
            self.secret.map(|secret| ("jwt_secret".into(), secret.expose_secret().trim().into())),
        );
        for name in CLIENT_LIMITS {
            let number = fields
                .get(name)
                .and_then(|value| value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()));
            ensure!(
                number.is_none_or(|number| number > 0.0),
                "{name} must be greater than 0; null resets it"
            );
        }
        Ok(fields)
    }
}

/// Takes the fields bare, or inside `tenant` as the API does.
fn read_fields(path: &Path) -> anyhow::Result<Map<String, Value>> {
    let text = if path == "-" {
        std::io::read_to_string(std::io::stdin())
    } else {
        std::fs::read_to_string(path)
    }?;
    let mut fields: Map<String, Value> = serde_json::from_str(without_byte_order_mark(&text))?;
    Ok(fields.remove("tenant").map(serde_json::from_value).transpose()?.unwrap_or(fields))
}

/// The API ignores a field that resembles none of its own, which would hide a typing mistake.
fn field(text: &str) -> anyhow::Result<(String, Value)> {
    let (name, value) = text.split_once('=').context("it must be FIELD=VALUE")?;
    let typed = name.trim();
    let name = typed.to_ascii_lowercase().replace('-', "_");
    let value = match name.as_str() {
        "name" | "db_password" => value.into(),
        "webhook_url" | "webhook_secret" if value.trim() == "null" => Value::Null,
        "webhook_url" | "webhook_secret" => value.trim().into(),
        "jwt_secret" | "jwt_secret_next" if value.trim() == "null" => Value::Null,
        "jwt_secret" | "jwt_secret_next" => value.trim().into(),
        "jwt_jwks_url" if value.trim() != "null" => value.into(),
        "jwt_jwks" | "jwt_jwks_url" | "extensions" => {
            serde_json::from_str(value).map_err(|error| anyhow!("{name} is not JSON: {error}"))?
        }
        _ if !TenantSettings::NAMES.contains(&name.as_str()) && !is_database_setting(&name) => {
            let settings = database_setting_names().collect::<Vec<_>>().join(", ");
            bail!(
                "a tenant has no field {typed}; `belfry tenant show` lists its fields, and its database has {settings}"
            )
        }
        _ if value.trim() == "null" => Value::Null,
        _ => value.into(),
    };
    Ok((name, value))
}

fn is_database_setting(name: &str) -> bool {
    database_setting_names().any(|setting| setting == name)
}
