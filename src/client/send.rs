//! `belfry send`: one broadcast, over HTTP.

use anyhow::Context;
use reqwest::header::CONTENT_TYPE;
use serde_json::json;
use serde_json::value::RawValue;

use super::target::{ClientFlags, TIMEOUT};
use super::{print, printable};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The channel's name
    topic: String,
    /// The broadcast's event
    event: String,
    /// The payload
    #[arg(value_name = "JSON", default_value = "{}", allow_negative_numbers = true)]
    payload: String,
    /// Send to the private channel of that name
    #[arg(long)]
    private: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tenant: ClientFlags,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    let Flags { topic, event, payload, .. } = &flags;
    serde_json::from_str::<&RawValue>(payload).context("the payload is not JSON")?;
    let target = flags.tenant.target()?;
    let mut url = target.url(&["realtime", "v1", "api", "broadcast", topic, "events", event]);
    url.set_query(flags.private.then_some("private=true"));
    target
        .call(|http| {
            http.post(url)
                .timeout(TIMEOUT)
                .header(CONTENT_TYPE, "application/json")
                .body(payload.clone())
        })
        .await?;
    if flags.json {
        print(json!({"sent": true, "topic": topic, "event": event}))
    } else {
        print(format_args!("Sent {} to {}", printable(event), printable(topic)))
    }
}
