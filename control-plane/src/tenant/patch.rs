//! Applies the `tenant` object of an admin request: only the fields given, and all or none.

use belfry_shared::jwt::MAX_JWKS_BYTES;
use belfry_shared::tenant::TenantSettings;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde_json::{Map, Value, json};
use url::Url;

use super::database::{self, Database, SettingsAndPassword};
use super::fields::{self, BLANK, FieldError, INVALID, TOO_LARGE};
use super::record::{OpenTenant, Secrets};
use super::{keys, webhook};

/// Supabase Realtime also stores blank text for a key that is unset.
pub(crate) fn with_nulls_for_unset(mut fields: Map<String, Value>) -> Map<String, Value> {
    for (name, value) in &mut fields {
        if keys::FIELDS.contains(&name.as_str()) && fields::text(value) == Ok(None) {
            *value = Value::Null;
        }
    }
    fields
}

impl OpenTenant {
    /// Null puts a setting back to `defaults`. The error is a 422's `errors`.
    pub(crate) fn patched(
        &self,
        patch: &Map<String, Value>,
        defaults: &TenantSettings,
        now: i64,
    ) -> Result<Self, Value> {
        let mut next = self.clone();
        let mut errors = Map::new();
        for (field, value) in patch {
            let outcome = match field.as_str() {
                "extensions" => next.set_extensions(value, now),
                _ => next.set(field, value, defaults).map_err(|error| json!([error])),
            };
            if let Err(field_errors) = outcome {
                errors.insert(field.clone(), field_errors);
            }
        }
        // After `extensions`, which would replace them.
        if let Some(changes) = patch.get("database_settings")
            && let Err(field_errors) = next.change_database_settings(changes, now)
        {
            errors.insert("database_settings".into(), field_errors.into());
        }
        if let Secrets { jwt_secret: None, jwt_jwks: None, jwt_jwks_url: None, .. } = next.secrets {
            let error = "either jwt_secret or jwt_jwks must be provided";
            errors.entry("jwt_secret").or_insert(json!([error]));
        }
        next.settle_webhook(patch, &mut errors);
        if !errors.is_empty() {
            return Err(errors.into());
        }
        if !next.secrets.has_keys_of(&self.secrets) {
            next.record.keys_generation = rand::random();
        }
        let has_other_suspension = next.record.settings.suspend != self.record.settings.suspend;
        if has_other_suspension
            || next.record.settings.private_only != self.record.settings.private_only
        {
            next.close_sockets();
        }
        if has_other_suspension
            || next.record.database != self.record.database
            || next.database() != self.database()
        {
            next.stop_workers();
        }
        Ok(next)
    }

    /// Sets the fields that are otherwise read-only. The error is a 422's `errors`.
    pub(crate) fn with_origin(mut self, fields: &Map<String, Value>) -> Result<Self, Value> {
        let given = |name| fields.get(name).filter(|value| !value.is_null());
        if let Some(id) = given("id") {
            let uuid = id.as_str().and_then(|id| id.parse().ok());
            self.record.uuid = uuid.ok_or(json!({"id": [INVALID]}))?;
        }
        if let Some(time) = given("inserted_at") {
            let time = time.as_str().and_then(|time| time.parse::<DateTime>().ok());
            let time = time.and_then(|time| Offset::UTC.to_timestamp(time).ok());
            self.record.inserted_at = time.ok_or(json!({"inserted_at": [INVALID]}))?.as_second();
        }
        Ok(self)
    }

    fn set(
        &mut self,
        field: &str,
        value: &Value,
        defaults: &TenantSettings,
    ) -> Result<(), FieldError> {
        let settings = &mut self.record.settings;
        macro_rules! set_setting {
            ($($name:ident: $read:expr,)*) => {
                match field {
                    $(stringify!($name) => {
                        settings.$name = fields::nullable(value, $read)?.unwrap_or(defaults.$name);
                    })*
                    _ => {}
                }
            };
        }
        set_setting! {
            max_concurrent_users: fields::count,
            max_channels_per_client: fields::count,
            max_events_per_second: fields::count,
            max_joins_per_second: fields::count,
            max_bytes_per_second: fields::count,
            max_presence_events_per_second: fields::count,
            max_payload_size_in_kb: fields::count,
            max_client_events_per_second: positive_or_unset,
            max_client_presence_events_per_window: positive_or_unset,
            client_presence_window_ms: positive_or_unset,
            max_resume_seconds: seconds,
            webhook_grace_seconds: seconds,
            max_replay_messages: replay_messages,
            max_resume_size_in_kb: |value| fields::count(value).map(Some),
            private_only: fields::boolean,
            presence_enabled: fields::boolean,
            suspend: fields::boolean,
        }
        let secrets = &mut self.secrets;
        match field {
            "name" => {
                self.record.name = fields::text(value)?.unwrap_or(self.record.id.to_string());
            }
            "jwt_secret" => {
                secrets.jwt_secret = fields::text(not_blank(value, &secrets.jwt_secret)?)?
            }
            "jwt_secret_next" => {
                secrets.jwt_secret_next = fields::text(not_blank(value, &secrets.jwt_secret_next)?)?
            }
            "jwt_jwks" => secrets.jwt_jwks = fields::nullable(value, key_set)?,
            "jwt_jwks_url" => {
                secrets.jwt_jwks_url = web_address(not_blank(value, &secrets.jwt_jwks_url)?)?
            }
            "webhook_url" => {
                let url = web_address(not_blank(value, &secrets.webhook_url)?)?;
                self.set_webhook_url(url);
            }
            "webhook_secret" => secrets.webhook_key = webhook::key(value)?,
            _ => {}
        }
        Ok(())
    }

    fn set_extensions(&mut self, extensions: &Value, now: i64) -> Result<(), Value> {
        self.set_database(database::from_extensions(extensions, self.database().as_ref())?, now);
        Ok(())
    }

    /// Changes only the settings that are named. Null puts one back to its default.
    fn change_database_settings(&mut self, changes: &Value, now: i64) -> Result<(), Vec<String>> {
        let changes = changes.as_object().ok_or_else(|| vec![INVALID.to_owned()])?;
        if changes.is_empty() {
            return Ok(());
        }
        let mut settings = self.record.database.clone().map(|it| it.settings).unwrap_or_default();
        settings.extend(changes.clone());
        let database = database::read_settings(&settings.into(), self.database().as_ref())?;
        self.set_database(Some(database), now);
        Ok(())
    }

    fn set_database(&mut self, database: Option<SettingsAndPassword>, now: i64) {
        let (settings, password) = database.unzip();
        let known = self.record.database.as_ref();
        if known.map(|known| &known.settings) != settings.as_ref()
            || self.secrets.db_password != password
        {
            let inserted_at = known.map_or(now, |known| known.inserted_at);
            self.record.database =
                settings.map(|settings| Database { settings, inserted_at, updated_at: now });
            self.secrets.db_password = password;
        }
    }
}

fn positive_or_unset(value: &Value) -> Result<Option<u64>, FieldError> {
    Ok(u64::try_from(fields::integer(value)?).ok().filter(|&number| number > 0))
}

/// Only null removes what is stored. Blank text is a slip, or a variable that was not set.
fn not_blank<'a>(value: &'a Value, stored: &Option<String>) -> Result<&'a Value, FieldError> {
    match value.as_str() {
        Some("") if stored.is_none() => Ok(value),
        Some(text) if text.trim().is_empty() => Err(BLANK),
        _ => Ok(value),
    }
}

fn replay_messages(value: &Value) -> Result<Option<u64>, FieldError> {
    match fields::count(value)? {
        count @ 1..=TenantSettings::MAX_REPLAY_MESSAGES => Ok(Some(count)),
        _ => Err("must be from 1 to 10000"),
    }
}

fn seconds(value: &Value) -> Result<Option<u64>, FieldError> {
    match fields::count(value)? {
        seconds @ ..=TenantSettings::MAX_SECONDS => Ok(Some(seconds)),
        _ => Err("must be less than or equal to 3600"),
    }
}

fn key_set(value: &Value) -> Result<Value, FieldError> {
    if !value["keys"].is_array() {
        return Err(INVALID);
    }
    (value.to_string().len() <= MAX_JWKS_BYTES).then(|| value.clone()).ok_or(TOO_LARGE)
}

fn web_address(value: &Value) -> Result<Option<String>, FieldError> {
    let Some(text) = fields::text(value)? else { return Ok(None) };
    let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    Ok(Some(url.ok_or("must be an http:// or https:// URL")?.into()))
}
