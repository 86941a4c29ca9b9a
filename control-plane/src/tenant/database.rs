//! A tenant's database settings, which the admin API calls its one extension.

use belfry_proto::{self as proto, SlotMode, TlsMode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::fields::{self, BLANK, FieldError, INVALID, TOO_LARGE};

/// Unknown settings are kept, so their size needs a limit. A CA certificate fits many times over.
const MAX_SETTINGS_BYTES: usize = 64 * 1024;

/// Log entries, snapshots and backups wrap them deeper, and must stay within what the parser reads.
const MAX_SETTINGS_DEPTH: usize = 32;

/// A larger setting counts as this.
const MAX_POOL_SIZE: u64 = 1_000;
const MAX_POOL_WAIT_MS: u64 = 60_000;
const MAX_RECORD_BYTES: u64 = 8 * 1024 * 1024;
const MAX_SNAPSHOT_ROWS: u64 = 1_000_000;

const PASSWORD_AGAIN: &str =
    "db_password must be given again when db_host, db_port, db_user or an ssl_ setting changes";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Database {
    /// Validated, with defaults filled in, and without the password.
    pub(crate) settings: Map<String, Value>,
    pub(crate) inserted_at: i64,
    pub(crate) updated_at: i64,
}

impl Database {
    /// A setting of Supabase Realtime's. It is not kept, since settings are stored in clear.
    pub(crate) const UNUSED_PASSWORD: &str = "db_pass_realtime";
    pub(crate) const EXTENSION_TYPE: &str = "postgres_cdc_rls";

    /// As `HOST:PORT/NAME`.
    pub(crate) fn address(&self) -> String {
        let text = |name| self.settings.get(name).and_then(Value::as_str).unwrap_or_default();
        format!("{}:{}/{}", text("db_host"), text("db_port"), text("db_name"))
    }

    pub(super) fn to_proto(&self, password: String) -> proto::Database {
        let text = |name| self.settings.get(name).and_then(Value::as_str).map(str::to_owned);
        let number = |name| self.settings.get(name).and_then(Value::as_u64);
        let flag = |name| self.settings.get(name).and_then(Value::as_bool);
        let tls = match (
            flag("ssl_enforced"),
            flag("ssl_verify").unwrap_or(text("ssl_ca_cert").is_some()),
        ) {
            (Some(false), _) => TlsMode::Off,
            (_, true) => TlsMode::Verified,
            (_, false) => TlsMode::Unverified,
        };
        let slot_mode = match text("slot_mode").as_deref() {
            Some("durable") => SlotMode::Durable,
            Some("temporary") => SlotMode::Temporary,
            _ => SlotMode::Auto,
        };
        proto::Database {
            host: text("db_host").unwrap_or_default(),
            port: text("db_port").and_then(|port| port.parse().ok()).unwrap_or_default(),
            name: text("db_name").unwrap_or_default(),
            user: text("db_user").unwrap_or_default(),
            password,
            tls: tls.into(),
            ca_certificate: text("ssl_ca_cert").filter(|_| tls == TlsMode::Verified),
            pool_size: number("db_pool").unwrap_or(1).min(MAX_POOL_SIZE) as u32,
            pool_wait_ms: number("db_queue_target").unwrap_or(5_000).min(MAX_POOL_WAIT_MS),
            slot_mode: slot_mode.into(),
            publication: text("publication").unwrap_or_default(),
            max_record_bytes: number("poll_max_record_bytes")
                .map_or(0, |bytes| bytes.min(MAX_RECORD_BYTES)),
            policy_lag_ms: number("policy_lag_ms").unwrap_or(5_000),
            snapshot_max_rows: number("snapshot_max_rows").unwrap_or(10_000).min(MAX_SNAPSHOT_ROWS),
            deletes_respect_policies: flag("deletes_respect_policies").unwrap_or(false),
        }
    }
}

pub(super) type SettingsAndPassword = (Map<String, Value>, String);

/// Reads an `extensions` list. An empty one means a tenant without a database.
pub(super) fn from_extensions(
    extensions: &Value,
    stored: Option<&proto::Database>,
) -> Result<Option<SettingsAndPassword>, Value> {
    let extension = match extensions.as_array().map(Vec::as_slice) {
        _ if extensions.is_null() => return Ok(None),
        Some([]) => return Ok(None),
        Some([extension]) if extension.is_object() => extension,
        Some([_, _, ..]) => return Err(json!(["should have at most 1 item"])),
        _ => return Err(json!([INVALID])),
    };
    let mut errors = Map::new();
    if !matches!(extension["type"].as_str(), Some(Database::EXTENSION_TYPE | "postgres")) {
        let error = if extension["type"].is_null() { BLANK } else { INVALID };
        errors.insert("type".into(), json!([error]));
    }
    match read_settings(&extension["settings"], stored) {
        Ok(settings) if errors.is_empty() => return Ok(Some(settings)),
        Ok(_) => {}
        Err(field_errors) => drop(errors.insert("settings".into(), field_errors.into())),
    }
    Err(json!([errors]))
}

/// Reads all of a database's settings. The password may be left out for the `stored` one.
pub(super) fn read_settings(
    given: &Value,
    stored: Option<&proto::Database>,
) -> Result<SettingsAndPassword, Vec<String>> {
    let mut settings = match given {
        _ if given.to_string().len() > MAX_SETTINGS_BYTES => return Err(vec![TOO_LARGE.into()]),
        _ if depth(given) > MAX_SETTINGS_DEPTH => return Err(vec!["is nested too deeply".into()]),
        Value::Object(settings) => settings.clone(),
        Value::Null => return Err(vec![BLANK.into()]),
        _ => return Err(vec![INVALID.into()]),
    };
    settings.retain(|name, value| !value.is_null() && name != Database::UNUSED_PASSWORD);
    if let Some(size) = settings.remove("postgres_changes_pool") {
        settings.insert("subcriber_pool_size".into(), size);
    }
    for (name, default) in [
        ("publication", json!("supabase_realtime")),
        ("slot_name", json!("supabase_realtime_replication_slot")),
        ("poll_interval_ms", json!(100)),
        ("poll_max_changes", json!(100)),
        ("poll_max_record_bytes", json!(1_048_576)),
    ] {
        settings.entry(name).or_insert(default);
    }

    let lender = stored.filter(|_| !settings.contains_key("db_password"));
    if let Some(stored) = lender {
        settings.insert("db_password".into(), stored.password.as_str().into());
    }

    let mut field_errors = Vec::new();
    for &(name, read) in RULES {
        match read(settings.get(name).unwrap_or(&Value::Null)) {
            Ok(Value::Null) => {}
            Ok(value) => drop(settings.insert(name.into(), value)),
            Err(error) => field_errors.push(format!("{name} {error}")),
        }
    }
    let password = match settings.remove("db_password") {
        Some(Value::String(password)) if field_errors.is_empty() => password,
        _ => return Err(field_errors),
    };
    let database = Database { settings, inserted_at: 0, updated_at: 0 };
    if lender.is_some_and(|stored| !is_same_login(stored, &database.to_proto(String::new()))) {
        return Err(vec![PASSWORD_AGAIN.into()]);
    }
    Ok((database.settings, password))
}

/// Whether a password goes to the same place, as well protected. If not, whoever may edit a tenant
/// could have the stored one sent to a server of theirs.
fn is_same_login(one: &proto::Database, other: &proto::Database) -> bool {
    (&one.host, one.port, &one.user) == (&other.host, other.port, &other.user)
        && (one.tls, &one.ca_certificate) == (other.tls, &other.ca_certificate)
}

fn depth(value: &Value) -> usize {
    let children = value.as_array().into_iter().flatten();
    let children = children.chain(value.as_object().into_iter().flat_map(Map::values));
    children.map(|child| depth(child) + 1).max().unwrap_or(0)
}

/// Checks a setting, and gives the form in which it is stored.
type Rule = fn(&Value) -> Result<Value, FieldError>;

const RULES: &[(&str, Rule)] = &[
    ("db_host", name),
    ("db_port", port),
    ("db_name", name),
    ("db_user", name),
    ("db_password", |value| Ok(fields::text(value)?.ok_or(BLANK)?.into())),
    ("region", name),
    ("publication", name),
    ("slot_name", name),
    ("ssl_enforced", |value| Ok(fields::nullable(value, fields::boolean)?.into())),
    ("ssl_verify", |value| Ok(fields::nullable(value, fields::boolean)?.into())),
    ("ssl_ca_cert", |value| match value.as_str() {
        Some(pem) if pem.contains("-----BEGIN CERTIFICATE-----") => Ok(value.clone()),
        _ if value.is_null() => Ok(Value::Null),
        _ => Err("must be a certificate in PEM"),
    }),
    ("slot_mode", |value| {
        match fields::text(value)?.map(|mode| mode.trim().to_ascii_lowercase()) {
            Some(mode) if !["auto", "durable", "temporary"].contains(&mode.as_str()) => {
                Err("must be auto, durable or temporary")
            }
            mode => Ok(mode.into()),
        }
    }),
    ("poll_max_record_bytes", positive),
    ("snapshot_max_rows", positive),
    ("db_pool", positive),
    ("db_queue_target", positive),
    ("subcriber_pool_size", positive),
];

/// The settings of a tenant's database that are checked.
pub fn setting_names() -> impl Iterator<Item = &'static str> {
    RULES.iter().map(|&(name, _)| name)
}

fn name(value: &Value) -> Result<Value, FieldError> {
    Ok(fields::text(value)?.ok_or(BLANK)?.trim().into())
}

fn port(value: &Value) -> Result<Value, FieldError> {
    if fields::text(value) == Ok(None) {
        return Err(BLANK);
    }
    match fields::integer(value)? {
        port @ 1..=65535 => Ok(port.to_string().into()),
        _ => Err(INVALID),
    }
}

fn positive(value: &Value) -> Result<Value, FieldError> {
    match fields::nullable(value, fields::integer)? {
        Some(..=0) => Err("must be greater than 0"),
        number => Ok(number.into()),
    }
}
