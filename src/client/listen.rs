//! `belfry listen`: joins a channel and prints what arrives, a line each.
//!
//! It exits with the reason when the channel or the socket ends, so a gap never goes unnoticed.

use std::io::Write;
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::{SinkExt, StreamExt};
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::{Instant, interval_at, timeout};
use tokio_tungstenite::tungstenite::{self, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

use super::target::{ClientFlags, TIMEOUT, Target, refusal};
use super::{print, printable};
use crate::error::MissingFlag;

const HEARTBEAT: Duration = Duration::from_secs(25);
const JOIN_REF: &str = "join";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The channel's name
    topic: String,
    /// Also watch this table's changes
    #[arg(long, value_name = "SCHEMA.TABLE")]
    table: Option<String>,
    /// Only the table's rows that pass, such as id=eq.1
    #[arg(long)]
    filter: Option<String>,
    /// Join the private channel of that name
    #[arg(long)]
    private: bool,
    /// Exit after this many lines
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// Print a JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    tenant: ClientFlags,
}

#[derive(Serialize)]
struct Arrival {
    r#type: &'static str,
    event: String,
    /// As it was sent, with every digit.
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_hex: Option<String>,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    anyhow::ensure!(
        flags.filter.is_none() || flags.table.is_some(),
        MissingFlag("--filter needs --table")
    );
    let mut socket = connect(&flags.tenant.target()?).await?;
    socket.send(join(&flags)).await?;
    let mut heartbeats = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    let (mut has_heard, mut lines) = (false, 0);
    while flags.count.is_none_or(|count| lines < count.get()) {
        let message = tokio::select! {
            message = socket.next() => message.context("the server hung up")??,
            _ = heartbeats.tick() => {
                anyhow::ensure!(std::mem::take(&mut has_heard), "the server does not answer");
                socket.send(Message::text(r#"[null,"beat","phoenix","heartbeat",{}]"#)).await?;
                continue;
            }
        };
        has_heard = true;
        let arrival = match message {
            Message::Text(text) => read_text(&text, &flags.topic)?,
            Message::Binary(frame) => {
                Some(read_binary(&frame).context("the server sent a bad frame")?)
            }
            Message::Close(close) => {
                bail!(
                    "the server closed the socket: {}",
                    printable(&close.unwrap_or_else(no_reason).reason)
                )
            }
            _ => None,
        };
        if let Some(arrival) = arrival {
            arrival.print(flags.json)?;
            lines += 1;
        }
    }
    Ok(socket.close(None).await?)
}

fn no_reason() -> tungstenite::protocol::CloseFrame {
    tungstenite::protocol::CloseFrame { code: 1005.into(), reason: "no reason given".into() }
}

async fn connect(target: &Target) -> anyhow::Result<WebSocketStream<MaybeTlsStream<TcpStream>>> {
    let mut url = target.url(&["realtime", "v1", "websocket"]);
    url.query_pairs_mut().append_pair("apikey", &target.token).append_pair("vsn", "2.0.0");
    let connecting = tokio_tungstenite::connect_async(url.as_str().replacen("http", "ws", 1));
    match timeout(TIMEOUT, connecting).await.map_err(|error| target.unreachable(error))? {
        Ok((socket, _)) => Ok(socket),
        Err(tungstenite::Error::Http(answer)) => {
            Err(refusal(answer.status(), answer.body().as_deref().unwrap_or_default()))
        }
        Err(error) => Err(target.unreachable(error)),
    }
}

fn join(flags: &Flags) -> Message {
    let binding = flags.table.as_deref().map(|table| {
        let (schema, table) = table.split_once('.').unwrap_or(("public", table));
        let mut binding = json!({"event": "*", "schema": schema, "table": table});
        if let Some(filter) = &flags.filter {
            binding["filter"] = json!(filter);
        }
        binding
    });
    let config = json!({"private": flags.private, "presence": {"enabled": true},
                        "postgres_changes": Vec::from_iter(binding)});
    let topic = format!("realtime:{}", flags.topic);
    Message::text(json!([JOIN_REF, JOIN_REF, topic, "phx_join", {"config": config}]).to_string())
}

fn read_text(text: &str, topic: &str) -> anyhow::Result<Option<Arrival>> {
    let (_, reference, _, event, raw): (IgnoredAny, Value, IgnoredAny, String, Box<RawValue>) =
        serde_json::from_str(text).context("the server sent a bad frame")?;
    let payload: Value = serde_json::from_str(raw.get()).unwrap_or_default();
    let words = |value: &Value| printable(value.as_str().unwrap_or_default());
    let member = |name: &str| {
        let mut members: std::collections::HashMap<String, Box<RawValue>> =
            serde_json::from_str(raw.get()).ok()?;
        members.remove(name)
    };
    let (r#type, event, payload) = match event.as_str() {
        "phx_reply" if reference == JOIN_REF && payload["status"] == "ok" => {
            let _ = writeln!(std::io::stderr(), "Listening on {}", printable(topic));
            return Ok(None);
        }
        "phx_reply" if reference == JOIN_REF => {
            bail!("the join was refused: {}", words(&payload["response"]["reason"]))
        }
        "system" if payload["status"] == "error" => {
            return Err(anyhow!(words(&payload["message"])));
        }
        "phx_error" | "phx_close" => bail!("the server ended the channel"),
        "broadcast" => {
            ("broadcast", payload["event"].as_str().unwrap_or_default(), member("payload"))
        }
        "presence_state" if payload == json!({}) => return Ok(None),
        "presence_state" => ("presence", "state", None),
        "presence_diff" => ("presence", "diff", None),
        "postgres_changes" => {
            ("change", payload["data"]["type"].as_str().unwrap_or_default(), member("data"))
        }
        _ => return Ok(None),
    };
    Ok(Some(Arrival {
        r#type,
        event: event.into(),
        payload: payload.or(Some(raw)),
        payload_hex: None,
    }))
}

fn read_binary(frame: &[u8]) -> Option<Arrival> {
    let (&[_, topic, event, meta, encoding], rest) = frame.split_first_chunk()?;
    let (event, rest) = rest.get(topic.into()..)?.split_at_checked(event.into())?;
    let payload = rest.get(meta.into()..)?;
    let is_json = encoding != 0;
    Some(Arrival {
        r#type: "broadcast",
        event: String::from_utf8_lossy(event).into(),
        payload: if is_json { Some(serde_json::from_slice(payload).ok()?) } else { None },
        payload_hex: (!is_json).then(|| hex::encode(payload)),
    })
}

impl Arrival {
    fn print(&self, as_json: bool) -> anyhow::Result<()> {
        // In JSON, a raw line break or tab can only be layout.
        let one_line = |json: &RawValue| json.get().replace(['\n', '\r', '\t'], " ");
        if as_json {
            return print(one_line(&to_raw_value(self)?));
        }
        let bytes = || format!("bytes {}", self.payload_hex.as_deref().unwrap_or_default());
        let payload = printable(&self.payload.as_deref().map_or_else(bytes, one_line));
        let time = jiff::Timestamp::now().strftime("%T%.3fZ");
        print(format_args!("{time}  {:<9}  {:<12}  {payload}", self.r#type, printable(&self.event)))
    }
}
