//! Which server a client command talks to: the one its flags name, or else `belfry dev`.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::printable;
use crate::dev_files::{DEFAULT_DIRECTORY, DevInfo};

/// For a connection, or a handshake.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);

/// For an answer. Adding a member and restoring a backup take the longest.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);

/// While an answer is awaited, the server is asked this often whether it still runs.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_TIMEOUT: Duration = Duration::from_secs(6);

#[derive(clap::Args)]
pub(super) struct ClientFlags {
    /// The directory of `belfry dev`, for what --url and --key leave out
    #[arg(long, default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    /// The tenant's URL, as its clients have it
    #[arg(long, value_parser = http_url)]
    url: Option<Url>,
    /// A token of the tenant, such as its anon key
    #[arg(long)]
    key: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub(super) struct AdminFlags {
    /// The directory of `belfry dev`, for what --admin-url and --admin-token leave out
    #[arg(long, global = true, default_value = DEFAULT_DIRECTORY)]
    dir: PathBuf,
    /// Any member's admin listener
    #[arg(long, global = true, value_name = "URL", value_parser = http_url)]
    admin_url: Option<Url>,
    /// As `belfry token --admin` mints one
    #[arg(long, global = true, value_name = "TOKEN")]
    admin_token: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(super) json: bool,
}

impl AdminFlags {
    pub(super) fn target(&self) -> anyhow::Result<Target> {
        let dev = |info: DevInfo| (info.admin_url, info.admin_token);
        let (url, token) = (self.admin_url.as_ref(), self.admin_token.as_deref());
        Target::new(url, token, "--admin-url and --admin-token", || {
            DevInfo::load(&self.dir).map(dev)
        })
    }
}

pub(super) struct Target {
    url: Url,
    pub(super) token: String,
    /// Made once, as that reads the system's certificates.
    client: OnceLock<Client>,
}

impl ClientFlags {
    pub(super) fn target(&self) -> anyhow::Result<Target> {
        let dev = |info: DevInfo| (info.url, info.anon_key);
        Target::new(self.url.as_ref(), self.key.as_deref(), "--url and --key", || {
            DevInfo::load(&self.dir).map(dev)
        })
    }
}

impl Target {
    fn new(
        url: Option<&Url>,
        token: Option<&str>,
        flags: &str,
        dev: impl FnOnce() -> anyhow::Result<(String, String)>,
    ) -> anyhow::Result<Self> {
        if let (Some(url), Some(token)) = (url, token) {
            return Ok(Self {
                url: url.clone(),
                token: token.trim().into(),
                client: OnceLock::new(),
            });
        }
        let (dev_url, dev_token) =
            dev().map_err(|error| anyhow!("{error:#}; run `belfry dev`, or give {flags}"))?;
        let url = url.cloned().map_or_else(|| http_url(&dev_url), Ok)?;
        Ok(Self {
            url,
            token: token.map_or(dev_token, |token| token.trim().into()),
            client: OnceLock::new(),
        })
    }

    /// Each segment is percent-encoded.
    pub(super) fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    pub(super) fn unreachable(&self, error: impl Into<anyhow::Error>) -> anyhow::Error {
        // The outer causes repeat the URL, whose query may hold the token.
        anyhow!("cannot reach {}: {}", self.url, error.into().root_cause())
    }

    /// Sends a request with the token. An answer that is no success is an error, in its own words.
    pub(super) async fn call(
        &self,
        request: impl FnOnce(&Client) -> RequestBuilder,
    ) -> anyhow::Result<Response> {
        let request =
            request(self.client()?).bearer_auth(&self.token).header("apikey", &self.token);
        let response = tokio::select! {
            response = request.send() => response.map_err(|error| self.unreachable(error))?,
            () = self.until_frozen(self.client()?) => {
                bail!("{} does not answer; if this was a change, it may or may not have applied", self.url)
            }
        };
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        Err(refusal(status, &response.bytes().await.unwrap_or_default()))
    }

    /// A frozen process still takes connections. Any answer or refusal shows that it is not frozen.
    async fn until_frozen(&self, client: &Client) {
        loop {
            sleep(CHECK_INTERVAL).await;
            let check = client.get(self.url(&["healthcheck"])).send();
            if timeout(CHECK_TIMEOUT, check).await.is_err() {
                return;
            }
        }
    }

    fn client(&self) -> anyhow::Result<&Client> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let mut client = Client::builder().connect_timeout(TIMEOUT).read_timeout(ANSWER_TIMEOUT);
        if self.url.scheme() == "http" {
            // Neither the system's certificates nor its proxy have a part in a local call.
            client = client.no_proxy().tls_certs_only([]);
        }
        let client = client.build()?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Calls a route under `/api` and returns the answer's `data`, which is null if it has none.
    pub(super) async fn api(
        &self,
        method: Method,
        route: &[&str],
        body: Option<Value>,
    ) -> anyhow::Result<Value> {
        let url = self.url(&[&["api"], route].concat());
        let response = self
            .call(|http| body.iter().fold(http.request(method, url), RequestBuilder::json))
            .await?;
        data_of(response).await
    }
}

pub(super) async fn data_of(response: Response) -> anyhow::Result<Value> {
    let body = response.bytes().await?;
    if body.is_empty() {
        return Ok(Value::Null);
    }
    let mut answer: Value = serde_json::from_slice(&body)
        .context("the answer is not JSON; is this Belfry's admin URL?")?;
    Ok(answer.get_mut("data").map(Value::take).unwrap_or_default())
}

/// An answer that is no success.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {status}{}", reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default())]
pub(super) struct Refusal {
    pub(super) status: StatusCode,
    reason: Option<String>,
}

pub(super) fn refusal(status: StatusCode, body: &[u8]) -> anyhow::Error {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let errors = body.get("errors").map(Value::to_string);
    let reason = body["error"].as_str().or(body["message"].as_str()).or(errors.as_deref());
    let is_denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    let reason = reason
        .filter(|&reason| reason != "Unauthorized" || status != StatusCode::UNAUTHORIZED)
        .or(is_denied.then_some("it does not accept the token"));
    Refusal { status, reason: reason.map(printable) }.into()
}

fn http_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text).context("it must start with http:// or https://")?;
    if !matches!(url.scheme(), "http" | "https") {
        bail!("it must start with http:// or https://");
    }
    Ok(url)
}
