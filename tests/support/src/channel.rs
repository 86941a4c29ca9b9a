//! What a client does on a socket's channels, which go by their names.

use serde_json::{Value, json};

use crate::{BYTES, Frame, Socket, kind_3, kind_4, numbered};

pub fn topic(name: &str) -> String {
    format!("realtime:{name}")
}

/// A broadcast's payload, for tests that only need to tell one from another.
pub fn note(text: &str) -> Value {
    json!({"type": "broadcast", "event": "note", "payload": {"text": text}})
}

impl Socket {
    /// Returns the reply's response, or the reason for the refusal.
    pub async fn ask_to_join(&mut self, name: &str, payload: Value) -> Result<Value, String> {
        let join_ref = self.new_ref();
        self.send(json!([join_ref, join_ref, topic(name), "phx_join", payload])).await;
        let reply = self.payload_of(json!([join_ref, join_ref, topic(name), "phx_reply"])).await;
        if let Some(reason) = reply["response"]["reason"].as_str() {
            assert_eq!(reply, json!({"status": "error", "response": {"reason": reason}}));
            return Err(reason.into());
        }
        assert_eq!(reply, json!({"status": "ok", "response": reply["response"]}));
        self.join_refs.insert(name.into(), join_ref);
        Ok(reply["response"].clone())
    }

    /// For a channel without bindings. The error is the reason for the refusal.
    pub async fn try_join(&mut self, name: &str, payload: Value) -> Result<(), String> {
        assert_eq!(self.ask_to_join(name, payload).await?, json!({"postgres_changes": []}));
        Ok(())
    }

    pub async fn join(&mut self, name: &str, config: Value) {
        self.try_join(name, json!({"config": config})).await.expect("the join was refused");
    }

    pub async fn refused_join(&mut self, name: &str, config: Value) -> String {
        self.try_join(name, json!({"config": config})).await.expect_err("the join was accepted")
    }

    pub async fn leave(&mut self, name: &str) {
        self.call_ok(name, "phx_leave", json!({})).await;
        self.expect_last(name, "phx_close", json!({})).await;
    }

    /// Returns the push's ref.
    pub async fn push(&mut self, name: &str, event: &str, payload: Value) -> String {
        let reference = self.new_ref();
        self.send(json!([self.join_refs[name], reference, topic(name), event, payload])).await;
        reference
    }

    /// Broadcasts the event `blob` in a binary frame. Returns the push's ref.
    pub async fn push_binary(&mut self, name: &str, encoding: u8, payload: &[u8]) -> String {
        let reference = self.new_ref();
        let fields = [&self.join_refs[name], &reference, &topic(name), "blob", ""];
        self.send_raw(kind_3(fields, encoding, payload)).await;
        reference
    }

    pub async fn reply_to(&mut self, name: &str, reference: &str) -> Value {
        self.payload_of(json!([self.join_refs[name], reference, topic(name), "phx_reply"])).await
    }

    /// Pushes, and returns the reply, which must be the next frame.
    pub async fn call(&mut self, name: &str, event: &str, payload: Value) -> Value {
        let reference = self.push(name, event, payload).await;
        self.reply_to(name, &reference).await
    }

    pub async fn call_ok(&mut self, name: &str, event: &str, payload: Value) {
        assert_eq!(self.call(name, event, payload).await, json!({"status": "ok", "response": {}}));
    }

    pub async fn say(&mut self, name: &str, text: &str) -> String {
        self.push(name, "broadcast", note(text)).await
    }

    pub async fn hear(&mut self, name: &str, text: &str) {
        self.expect(json!([null, null, topic(name), "broadcast", note(text)])).await;
    }

    pub async fn hear_numbered(&mut self, name: &str, number: usize, size: usize) {
        self.expect_frame(kind_4(&topic(name), "blob", BYTES, &numbered(number, size))).await;
    }

    /// Reads the broadcasts numbered from 0 on. Returns how many there were, and what came next.
    pub async fn skip_numbered(&mut self) -> (usize, Frame) {
        let mut count = 0;
        loop {
            match self.next().await {
                frame if frame.number() == Some(count) => count += 1,
                frame => return (count, frame),
            }
        }
    }

    pub async fn track(&mut self, name: &str, meta: Value) {
        let payload = json!({"type": "presence", "event": "track", "payload": meta});
        self.call_ok(name, "presence", payload).await;
    }

    pub async fn presence_state(&mut self, name: &str) -> Value {
        self.payload_of(json!([self.join_refs[name], null, topic(name), "presence_state"])).await
    }

    pub async fn presence_diff(&mut self, name: &str) -> Value {
        self.payload_of(json!([null, null, topic(name), "presence_diff"])).await
    }

    /// The channel is ended for good. Returns why.
    pub async fn ended(&mut self, name: &str) -> String {
        let message = self.system_error(name).await;
        self.expect_last(name, "phx_close", json!({})).await;
        message
    }

    /// The channel is dropped in the way that makes clients rejoin. Returns why.
    pub async fn interrupted(&mut self, name: &str) -> String {
        let message = self.system_error(name).await;
        self.expect_last(name, "phx_error", json!({"reason": message})).await;
        message
    }

    /// An operator's change closes the socket, whose one channel is told first.
    pub async fn expect_disconnect(&mut self, name: &str) {
        let notice = json!({"extension": "system", "status": "ok", "channel": name,
                            "message": "Server requested disconnect"});
        self.expect(json!([null, null, topic(name), "system", notice])).await;
        self.expect_close(1012).await;
    }

    async fn system_error(&mut self, name: &str) -> String {
        let found =
            self.payload_of(json!([self.join_refs[name], null, topic(name), "system"])).await;
        let message = found["message"].as_str().unwrap_or_default();
        let expected =
            json!({"extension": "system", "status": "error", "channel": name, "message": message});
        assert_eq!(found, expected);
        message.into()
    }

    async fn expect_last(&mut self, name: &str, event: &str, payload: Value) {
        let join_ref = &self.join_refs[name];
        self.expect(json!([join_ref, join_ref, topic(name), event, payload])).await;
    }
}
