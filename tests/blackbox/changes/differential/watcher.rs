//! A subscriber with drawn claims and bindings.

use belfry_test_support::changes::Dice;
use belfry_test_support::changes::{Event, Subscriber};
use belfry_test_support::connect::Database;
use belfry_test_support::{Format, Tenant};
use serde_json::{Value, json};

use super::binding::Binding;
use super::identity::draw_claims;
use super::oracle::{Access, Grants};
use super::table::Table;

const NO_KEY: &str = "Error 401: Unauthorized";

pub(super) struct Watcher {
    pub(super) claims: Value,
    pub(super) bindings: Vec<Binding>,
    subscriber: Subscriber,
    is_interrupted: bool,
    /// A new token has not been answered yet.
    is_refreshing: bool,
}

/// What a channel got in a round.
pub(super) struct Heard {
    /// By binding, in the form of a `Due`.
    pub(super) events: Vec<Vec<Value>>,
    pub(super) telling: Option<String>,
}

impl Watcher {
    pub(super) async fn join(
        tenant: &Tenant,
        database: &Database,
        claims: Value,
        bindings: Vec<Binding>,
    ) -> Self {
        let entries: Vec<_> = bindings.iter().map(|binding| binding.entry.clone()).collect();
        let mut subscriber =
            Subscriber::connect(tenant, database, Format::V2, claims.clone(), &entries).await;
        let errors = subscriber.join_with_errors().await;
        assert!(errors.is_empty(), "{claims} with {} got {errors:#?}", json!(entries));
        Self { claims, bindings, subscriber, is_interrupted: false, is_refreshing: false }
    }

    pub(super) async fn rejoin_if_told(&mut self) {
        if std::mem::take(&mut self.is_interrupted) {
            // A token that was sent to the dropped channel is refused. Nothing else follows a gap.
            for frame in self.subscriber.socket.drain().await {
                assert_eq!(frame.payload()["response"]["reason"], "unmatched topic", "{frame:?}");
            }
            self.subscriber.join().await;
        }
    }

    pub(super) fn role(&self) -> &str {
        self.claims["role"].as_str().unwrap()
    }

    pub(super) fn watches(&self, table: usize) -> bool {
        self.bindings.iter().any(|binding| binding.covers(table))
    }

    /// Whether a role with this `access` to each table may have all of its bindings.
    pub(super) fn suits(&self, access: &[Access]) -> bool {
        self.bindings.iter().all(|binding| binding.is_allowed(access))
    }

    /// Becomes somebody else, on the same channel.
    pub(super) async fn change_token(&mut self, dice: &mut Dice, grants: &Grants) {
        let claims = draw_claims(dice);
        if claims != self.claims && self.suits(&grants[claims["role"].as_str().unwrap()]) {
            self.claims = claims;
            self.subscriber.renew(self.claims.clone()).await;
            assert_eq!(self.subscriber.next().await, Event::Subscribed);
        }
    }

    /// Stays who it is, and does not wait.
    pub(super) async fn refresh_token(&mut self, dice: &mut Dice) {
        let mut claims = self.claims.clone();
        claims["iat"] = json!(dice.number(1..=1_000_000_000));
        if !std::mem::replace(&mut self.is_refreshing, true) {
            self.subscriber.renew(claims).await;
        }
    }

    /// All that the commits so far bring it.
    pub(super) async fn listen(&mut self, tables: &[Table], access: &[Access]) -> Heard {
        let mut heard = Heard { events: vec![Vec::new(); self.bindings.len()], telling: None };
        let mut events = self.subscriber.events().await;
        let is_answer = |it: &Event| matches!(it, Event::Subscribed | Event::Interrupted(_));
        if std::mem::take(&mut self.is_refreshing) && !events.iter().any(is_answer) {
            events.push(self.subscriber.next().await);
        }
        for event in events {
            let change = match event {
                Event::Change(change) => change,
                Event::Interrupted(text) => {
                    (heard.telling, self.is_interrupted) = (Some(text), true);
                    continue;
                }
                Event::Subscribed => continue,
                // A move between the lanes checks its bindings against the grants of that moment.
                Event::Failed(text) if !self.suits(access) => {
                    heard.telling = Some(text);
                    continue;
                }
                other => panic!("{} was sent {other:?}", self.claims),
            };
            let data = &change.data;
            let form = json!({
                "schema": data["schema"], "table": data["table"], "type": data["type"],
                "columns": change.column_names(), "errors": data["errors"],
                "record": data["record"], "old_record": data["old_record"],
            });
            if !is_fair_refusal(&form, tables, access) {
                let own = heard.events.iter_mut().zip(&self.subscriber.ids);
                own.filter(|it| change.ids.contains(it.1)).for_each(|it| it.0.push(form.clone()));
            }
        }
        heard
    }
}

/// A role that cannot select the key is sent an error now and then, which holds nothing of a row.
fn is_fair_refusal(form: &Value, tables: &[Table], access: &[Access]) -> bool {
    let is_empty = |record: &Value| record.as_object().is_none_or(|it| it.is_empty());
    form["errors"] == json!([NO_KEY])
        && form["columns"] == json!([])
        && is_empty(&form["record"])
        && is_empty(&form["old_record"])
        && tables.iter().zip(access).any(|it| form["table"] == it.0.name && !it.1.has_key(it.0))
}
