//! A client with one channel of bindings. Beside its own it has one on `harness.marks`, by which it
//! learns that nothing more is on its way.

use serde_json::{Value, json};

use super::{Change, Event};
use crate::connect::Database;
use crate::{Format, Frame, Socket, Tenant, eventually, topic};

pub const CHANNEL: &str = "db";

/// A binding to every change of a table in `public`.
pub fn all_of(table: &str) -> Value {
    json!({"event": "*", "schema": "public", "table": table})
}

pub fn filtered(table: &str, filter: &str) -> Value {
    json!({"event": "*", "schema": "public", "table": table, "filter": filter})
}

pub struct Subscriber {
    pub socket: Socket,
    /// Of its own bindings, in their order.
    pub ids: Vec<u64>,
    /// Of the next join.
    pub payload: Value,
    /// The `system` messages so far that said no policy admits it. They are no events.
    pub warnings: Vec<String>,
    tenant: Tenant,
    database: Database,
}

/// Joining.
impl Subscriber {
    /// It has not joined yet. `claims` are changes to those of a good token.
    pub async fn connect(
        tenant: &Tenant,
        database: &Database,
        format: Format,
        claims: Value,
        bindings: &[Value],
    ) -> Self {
        let marks = json!({"event": "INSERT", "schema": "harness", "table": "marks"});
        let config = json!({"postgres_changes": ([bindings, &[marks]].concat())});
        Self {
            socket: tenant.connect_as(format).await,
            ids: Vec::new(),
            payload: json!({"config": config, "access_token": tenant.token(claims)}),
            warnings: Vec::new(),
            tenant: tenant.clone(),
            database: database.clone(),
        }
    }

    /// Reads no further than the reply. The error is the reason for the refusal.
    pub async fn try_join(&mut self) -> Result<(), String> {
        let mut response = self.socket.ask_to_join(CHANNEL, self.payload.clone()).await?;
        let entries = response["postgres_changes"].as_array_mut().unwrap();
        let take_id = |entry: &mut Value| entry.as_object_mut()?.remove("id")?.as_u64();
        self.ids = entries.iter_mut().map(|entry| take_id(entry).unwrap()).collect();
        assert!(self.ids.iter().all(|id| (1..1 << 31).contains(id)), "{:?}", self.ids);
        self.ids.pop();
        let as_sent = &self.payload["config"]["postgres_changes"];
        assert_eq!(response, json!({"postgres_changes": as_sent}));
        Ok(())
    }

    /// Returns the errors of its bad bindings, once the others are served.
    pub async fn join_with_errors(&mut self) -> Vec<String> {
        self.try_join().await.expect("the join was refused");
        let mut errors = Vec::new();
        loop {
            match self.next().await {
                Event::Failed(error) => errors.push(error),
                Event::Subscribed => return errors,
                other => panic!("{other:?} came before the subscription, after {errors:?}"),
            }
        }
    }

    pub async fn join(&mut self) {
        assert_eq!(self.join_with_errors().await, [""; 0]);
    }

    /// Joins, and returns the rows of its snapshot. The error is what it was sent instead.
    pub async fn try_snapshot(&mut self) -> Result<Vec<Change>, String> {
        self.try_join().await?;
        let mut rows = Vec::new();
        loop {
            match self.next().await {
                Event::Subscribed => {}
                Event::Change(change) if change.data["type"] == "INSERT" => rows.push(change),
                Event::SnapshotComplete => return Ok(rows),
                Event::Failed(text) if rows.is_empty() => return Err(text),
                Event::Interrupted(text) => return Err(text),
                other => panic!("{other:?} came in a snapshot, after {} rows", rows.len()),
            }
        }
    }

    /// Does not wait for the outcome.
    pub async fn renew(&mut self, claims: Value) {
        let token = self.tenant.token(claims);
        self.socket.push(CHANNEL, "access_token", json!({"access_token": token})).await;
        self.payload["access_token"] = token.into();
    }

    pub async fn renew_and_wait(&mut self, claims: Value) {
        self.renew(claims).await;
        assert_eq!(self.next().await, Event::Subscribed);
    }
}

/// Reading.
impl Subscriber {
    /// Passes over marks.
    pub async fn next(&mut self) -> Event {
        loop {
            let event = self.read("an event").await;
            if mark_of(&event).is_none() {
                return event;
            }
        }
    }

    pub async fn next_change(&mut self) -> Change {
        match self.next().await {
            Event::Change(change) => change,
            other => panic!("expected a change, but got {other:?}"),
        }
    }

    /// All that the commits so far bring it. An interruption is the last.
    pub async fn events(&mut self) -> Vec<Event> {
        let mark = u64::from(rand::random::<u32>());
        Box::pin(self.database.run(&format!("insert into harness.marks values ({mark})"))).await;
        let mut events = Vec::new();
        while !matches!(events.last(), Some(Event::Interrupted(_))) {
            let what = format!("a mark, after {} events up to {:?}", events.len(), events.last());
            let event = self.read(&what).await;
            match mark_of(&event) {
                Some(found) if found == mark => break,
                Some(_) => {}
                None => events.push(event),
            }
        }
        events
    }

    /// All that the commits so far bring it, which is nothing but changes.
    pub async fn changes(&mut self) -> Vec<Change> {
        let change = |event| match event {
            Event::Change(change) => change,
            other => panic!("expected only changes, but got {other:?}"),
        };
        self.events().await.into_iter().map(change).collect()
    }

    /// The commits so far bring it changes with exactly these gists.
    pub async fn expect(&mut self, gists: &[Value]) {
        let found: Vec<_> = self.changes().await.iter().map(Change::gist).collect();
        assert!(found == gists, "expected {:.3000}\n but got {:.3000}", text(gists), text(&found));
    }

    /// The commits so far bring it one change of each of these rows, and nothing else.
    pub async fn expect_rows(&mut self, ids: &[u64]) {
        let changes = self.changes().await;
        let found: Vec<_> = changes.iter().map(|change| &change.data["record"]["id"]).collect();
        assert_eq!(json!(found), json!(ids), "{changes:?}");
    }

    /// The next thing, before any later mark, is word of a gap. Returns its text.
    pub async fn told(&mut self) -> String {
        let events = self.events().await;
        let [Event::Interrupted(text)] = &events[..] else {
            panic!("expected only word of a gap, but got {events:?}")
        };
        let starts = ["Changes were missed: ", "Changes may have been missed: "];
        assert!(starts.iter().any(|start| text.starts_with(start)), "{text}");
        text.clone()
    }

    /// Rejoins as a client would, until all that is committed reaches it.
    pub async fn recover(&mut self) {
        let rejoining = async || {
            self.try_join().await?;
            let mut event = self.next().await;
            while let Event::Failed(_) = event {
                event = self.next().await;
            }
            let events = if event == Event::Subscribed { self.events().await } else { vec![event] };
            match events.last() {
                Some(Event::Interrupted(text)) => Err(text.clone()),
                _ => Ok(()),
            }
        };
        eventually("changes to flow again", rejoining).await;
    }

    async fn read(&mut self, what: &str) -> Event {
        loop {
            if let Some(event) = self.read_frame(what).await {
                return event;
            }
        }
    }

    async fn read_frame(&mut self, what: &str) -> Option<Event> {
        let text = self.socket.next_text(what).await;
        let frame = Frame::Text(serde_json::from_str(&text).unwrap());
        let (payload, topic) = (frame.payload(), topic(CHANNEL));
        if self.socket.is_addressed(&frame, json!([null, null, topic, "postgres_changes"])) {
            let ids = serde_json::from_value(payload["ids"].clone()).unwrap();
            return Some(Event::Change(Change { ids, data: payload["data"].clone(), text }));
        }

        let join_ref = self.socket.join_refs[CHANNEL].clone();
        let is_system = self.socket.is_addressed(&frame, json!([join_ref, null, topic, "system"]));
        assert!(is_system && payload["channel"] == CHANNEL, "expected {what}, but got {frame:?}");
        let fields = ["extension", "status", "message"].map(|key| payload[key].as_str().unwrap());
        Some(match fields {
            ["system", "ok", warning] if warning.starts_with("No policy admits ") => {
                self.warnings.push(warning.into());
                return None;
            }
            ["postgres_changes", "ok", "Subscribed to PostgreSQL"] => Event::Subscribed,
            ["postgres_changes", "ok", "Snapshot complete"] => Event::SnapshotComplete,
            ["postgres_changes", "error", message] => Event::Failed(message.into()),
            ["system", "error", message] => {
                let error = json!([join_ref, join_ref, topic, "phx_error", {"reason": message}]);
                self.socket.expect(error).await;
                Event::Interrupted(message.into())
            }
            _ => panic!("expected {what}, but got {frame:?}"),
        })
    }
}

fn mark_of(event: &Event) -> Option<u64> {
    let Event::Change(Change { data, .. }) = event else { return None };
    data["record"]["id"].as_u64().filter(|_| data["schema"] == "harness")
}

fn text(values: &[Value]) -> String {
    json!(values).to_string()
}
