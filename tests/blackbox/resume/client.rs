//! A client that follows the manual's wire format for resuming.

use belfry_test_support::{Format, Frame, Socket, Tenant, topic};
use serde_json::{Value, json};

pub(super) struct Resumer {
    pub(super) name: String,
    pub(super) config: Value,
    pub(super) claims: Value,
    /// The `resume` of its next join.
    pub(super) place: Value,
    pub(super) socket: Option<Socket>,
}

impl Resumer {
    pub(super) async fn start(tenant: &Tenant, name: &str, claims: Value, config: Value) -> Self {
        let mut client =
            Self { name: name.into(), config, claims, place: json!(true), socket: None };
        assert_eq!(client.rejoin(tenant).await, "started");
        client
    }

    /// Another client that has the same id and cursor.
    pub(super) fn copy(&self) -> Self {
        let Self { name, config, claims, place, .. } = self;
        let (config, claims, place) = (config.clone(), claims.clone(), place.clone());
        Self { name: name.clone(), config, claims, place, socket: None }
    }

    /// Drops its socket, with all that it has not read.
    pub(super) fn cut(&mut self) {
        self.socket = None;
    }

    pub(super) fn socket(&mut self) -> &mut Socket {
        self.socket.as_mut().unwrap()
    }

    /// Sends a join on a socket of its own, and drops that without waiting for the reply.
    pub(super) async fn abandon_join(&self, tenant: &Tenant) {
        let tenant = tenant.with_key(&tenant.token(self.claims.clone()));
        let join = json!(["1", "1", topic(&self.name), "phx_join", self.join_payload()]);
        tenant.connect().await.send(join).await;
    }

    /// On a new socket. Returns the outcome, or for a reset or a refusal the reason.
    pub(super) async fn rejoin(&mut self, tenant: &Tenant) -> String {
        let tenant = tenant.with_key(&tenant.token(self.claims.clone()));
        self.socket = Some(tenant.connect_as(Format::V1).await);
        self.join_again().await
    }

    /// The same on the socket that it has.
    pub(super) async fn join_again(&mut self) -> String {
        let (name, payload) = (self.name.clone(), self.join_payload());
        let resume = match self.socket().ask_to_join(&name, payload).await {
            Ok(mut response) => response["resume"].take(),
            Err(reason) => return reason,
        };
        self.place = json!({"id": resume["id"], "cursor": resume["cursor"]});
        assert_eq!(resume["reason"].is_string(), resume["outcome"] == "reset");
        resume["reason"].as_str().or(resume["outcome"].as_str()).unwrap().into()
    }

    /// The payload of the next message but `Subscribed to PostgreSQL`.
    pub(super) async fn next_payload(&mut self) -> Value {
        loop {
            let frame = self.socket().next().await;
            if let Some(payload) = self.take_in(&frame) {
                return payload;
            }
        }
    }

    /// A broadcast as its number, a change as its type and id, and anything else as its words.
    pub(super) async fn next(&mut self) -> Value {
        gist(&self.next_payload().await)
    }

    pub(super) async fn expect(&mut self, gists: Value) {
        for gist in gists.as_array().unwrap() {
            assert_eq!(self.next().await, *gist, "of {gists}");
        }
    }

    /// The payloads of all that the node has for it now.
    pub(super) async fn drain(&mut self) -> Vec<Value> {
        let frames = self.socket().drain().await;
        frames.iter().filter_map(|frame| self.take_in(frame)).collect()
    }

    pub(super) async fn expect_quiet(&mut self) {
        assert_eq!(self.drain().await, [Value::Null; 0]);
    }

    fn join_payload(&self) -> Value {
        let mut config = self.config.clone();
        config["broadcast"]["resume"] = self.place.clone();
        json!({"config": config})
    }

    fn take_in(&mut self, frame: &Frame) -> Option<Value> {
        assert!(matches!(frame, Frame::Text(_)), "{frame:?}");
        let payload = frame.payload();
        if let Some(cursor) = payload["cursor"].as_str().or(payload["meta"]["cursor"].as_str()) {
            self.place["cursor"] = cursor.into();
        }
        (payload["message"] != "Subscribed to PostgreSQL").then(|| payload.clone())
    }
}

pub(super) fn gist(payload: &Value) -> Value {
    let data = &payload["data"];
    if payload["type"] == "broadcast" {
        payload["payload"]["n"].clone()
    } else if data.is_object() {
        json!([data["type"], data["record"].get("id").unwrap_or(&data["old_record"]["id"])])
    } else {
        payload.get("message").unwrap_or(payload).clone()
    }
}
