//! A database's URL, and the tenant settings that it stands for.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde_json::{Map, Value, json};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, PgConnection};
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct DbUrl(Url);

impl DbUrl {
    pub(super) fn parse(text: &str) -> anyhow::Result<Self> {
        let shape = "it must look like postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded";
        let url = Url::parse(text.trim()).context(shape)?;
        ensure!(matches!(url.scheme(), "postgres" | "postgresql") && url.has_host(), shape);
        let url = Self(url);
        url.to_settings()?;
        Ok(url)
    }

    pub(super) async fn connect(&self) -> anyhow::Result<PgConnection> {
        let options = PgConnectOptions::from_url(&self.0)?
            .options([("client_min_messages", "warning")])
            .disable_statement_logging();
        let connecting = timeout(CONNECT_TIMEOUT, options.connect()).await;
        Ok(connecting.context("the database does not answer")??)
    }

    /// How a tenant connects to it.
    pub(super) fn to_settings(&self) -> anyhow::Result<Map<String, Value>> {
        let decode = |text: &str| {
            Some(percent_decode_str(text).decode_utf8_lossy().into_owned())
                .filter(|text| !text.is_empty())
        };
        let option = |name| {
            self.0.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
        };
        let host = self.0.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
        let (uses_tls, verifies) =
            match option("sslmode").map(|mode| mode.to_ascii_lowercase()).as_deref() {
                None | Some("prefer" | "allow") => (!is_local, false),
                Some("disable") => (false, false),
                Some("require") => (true, false),
                Some("verify-ca" | "verify-full") => (true, true),
                Some(other) => {
                    bail!("its sslmode {other:?} is none of disable, require and verify-full")
                }
            };
        let read = |path: String| {
            std::fs::read_to_string(&path)
                .with_context(|| format!("cannot read its sslrootcert {path}"))
        };
        let user = decode(self.0.username()).unwrap_or("postgres".into());
        let settings = json!({
            "db_host": host,
            "db_port": self.0.port().unwrap_or(5432).to_string(),
            "db_name": decode(self.0.path().trim_start_matches('/')).unwrap_or(user.clone()),
            "db_user": user,
            // The setting cannot be blank, and a server that asks for no password never sees it.
            "db_password": self.0.password().and_then(decode).or(option("password")).unwrap_or("none".into()),
            "ssl_enforced": uses_tls,
            "ssl_verify": verifies,
            "ssl_ca_cert": option("sslrootcert").filter(|path| path != "system").map(read).transpose()?,
        });
        Ok(serde_json::from_value(settings)?)
    }
}

impl fmt::Display for DbUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
