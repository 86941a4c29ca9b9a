//! A raw WebSocket client. It reads only when asked, and skips nothing but pings.

use std::collections::HashMap;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::handshake::client::Request;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{Connector, MaybeTlsStream, WebSocketStream, client_async_tls_with_config};

use crate::wait::within;
use crate::{Answer, Format, Frame};

#[derive(Debug)]
pub struct Socket {
    stream: Box<WebSocketStream<MaybeTlsStream<TcpStream>>>,
    format: Format,
    last_ref: u64,
    /// Of the latest join, by channel name.
    pub join_refs: HashMap<String, String>,
}

impl Socket {
    pub(crate) async fn open(
        tcp: TcpStream,
        request: Request,
        tls: Option<Connector>,
    ) -> Result<Self, Answer> {
        let is_v2 = request.uri().query().is_some_and(|query| query.contains("vsn=2."));
        let format = if is_v2 { Format::V2 } else { Format::V1 };
        tcp.set_nodelay(true).unwrap();
        match within("the handshake", client_async_tls_with_config(request, tcp, None, tls)).await {
            Ok((stream, _)) => {
                Ok(Self { stream: stream.into(), format, last_ref: 0, join_refs: HashMap::new() })
            }
            Err(Error::Http(response)) => {
                let (head, body) = response.into_parts();
                let body = String::from_utf8(body.unwrap_or_default()).unwrap();
                Err(Answer { status: head.status.as_u16(), headers: head.headers, body })
            }
            Err(error) => panic!("the handshake broke: {error}"),
        }
    }

    pub(crate) fn new_ref(&mut self) -> String {
        self.last_ref += 1;
        self.last_ref.to_string()
    }

    pub async fn send_raw(&mut self, message: impl Into<Message>) {
        within("the server to read", self.stream.send(message.into())).await.unwrap();
    }

    /// Starts a binary message of `size` bytes, and never finishes it.
    pub async fn send_half_of(&mut self, size: usize) {
        let (head, mask) = ([0x82, 0xff], [0; 4]);
        let bytes = [&head[..], &(size as u64).to_be_bytes(), &mask, &vec![0; size / 2]].concat();
        // The server may hang up meanwhile, which the next read shows.
        let _ = within("the server to read", self.stream.get_mut().write_all(&bytes)).await;
    }

    pub async fn send(&mut self, message: Value) {
        self.send_together(&[message]).await;
    }

    /// In one write, so that the server has the last before it can answer the first.
    pub async fn send_together(&mut self, messages: &[Value]) {
        let sending = async {
            for message in messages {
                self.stream.feed(self.format.outbound(message).to_string().into()).await?;
            }
            self.stream.flush().await
        };
        within("the server to read", sending).await.unwrap();
    }

    /// A ping is answered by the next read or write.
    pub async fn next_or_ping(&mut self) -> Frame {
        self.read("a frame").await
    }

    pub async fn next(&mut self) -> Frame {
        self.next_for("a frame").await
    }

    /// The next frame, which is text, as the server wrote it: parsing is slow, and rounds numbers.
    pub async fn next_text(&mut self, what: &str) -> String {
        let skipping_pings = async {
            loop {
                match self.stream.next().await {
                    Some(Ok(Message::Text(text))) => return text.as_str().into(),
                    Some(Ok(Message::Ping(_))) => {}
                    other => panic!("expected {what}, but got {other:?}"),
                }
            }
        };
        within(what, skipping_pings).await
    }

    /// `frame` has this join ref, ref, topic and event, in the socket's format.
    pub fn is_addressed(&self, frame: &Frame, mut envelope: Value) -> bool {
        envelope.as_array_mut().unwrap().push(frame.payload().clone());
        *frame == Frame::Text(self.format.inbound(&envelope))
    }

    /// The next frame is exactly this message.
    pub async fn expect(&mut self, message: Value) {
        self.expect_frame(Frame::Text(self.format.inbound(&message))).await;
    }

    pub async fn expect_frame(&mut self, expected: Frame) {
        assert_eq!(self.next_for(&format!("{expected:?}")).await, expected);
    }

    /// The payload of the next frame, which has this join ref, ref, topic and event.
    pub async fn payload_of(&mut self, mut envelope: Value) -> Value {
        let frame = self.next_for(&envelope.to_string()).await;
        let payload = frame.payload().clone();
        envelope.as_array_mut().unwrap().push(payload.clone());
        assert_eq!(frame, Frame::Text(self.format.inbound(&envelope)));
        payload
    }

    /// Returns the reason.
    pub async fn expect_close(&mut self, code: u16) -> String {
        match self.next_for(&format!("a close with {code}")).await {
            Frame::Close(found, reason) if found == code => reason,
            other => panic!("expected a close with {code}, but got {other:?}"),
        }
    }

    /// All that comes before the answer to a marker sent now. A heartbeat would not do as the
    /// marker, because its reply overtakes.
    pub async fn drain(&mut self) -> Vec<Frame> {
        let reference = self.new_ref();
        self.send(json!([null, reference, "marker", "marker", {}])).await;
        let refusal = json!({"status": "error", "response": {"reason": "unmatched topic"}});
        let answer = self.format.inbound(&json!([null, reference, "marker", "phx_reply", refusal]));
        let mut frames = Vec::new();
        loop {
            let what =
                format!("the marker, after {} frames up to {:?}", frames.len(), frames.last());
            match self.next_for(&what).await {
                Frame::Text(message) if message == answer => return frames,
                end @ (Frame::Close(..) | Frame::Gone(_)) => panic!("{end:?}, after {frames:?}"),
                frame => frames.push(frame),
            }
        }
    }

    /// The socket is open, and nothing waits on it.
    pub async fn expect_quiet(&mut self) {
        assert_eq!(self.drain().await, []);
    }

    async fn next_for(&mut self, what: &str) -> Frame {
        let skipping_pings = async {
            loop {
                match self.read(what).await {
                    Frame::Ping => {}
                    frame => return frame,
                }
            }
        };
        within(what, skipping_pings).await
    }

    async fn read(&mut self, what: &str) -> Frame {
        match within(what, self.stream.next()).await {
            Some(Ok(Message::Text(text))) => Frame::Text(serde_json::from_str(&text).unwrap()),
            Some(Ok(Message::Binary(bytes))) => Frame::Binary(bytes.into()),
            Some(Ok(Message::Ping(_))) => Frame::Ping,
            Some(Ok(Message::Pong(bytes))) => Frame::Pong(bytes.into()),
            Some(Ok(Message::Close(Some(close)))) => {
                Frame::Close(close.code.into(), close.reason.to_string())
            }
            other => Frame::Gone(format!("{other:?}")),
        }
    }

    /// All bytes until the server hangs up, without answering any of them.
    pub async fn play_dead(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let reading = self.stream.get_mut().read_to_end(&mut bytes);
        within("the server to hang up", reading).await.unwrap();
        bytes
    }
}
