//! Histories that are made up, to show that each checker fails on a bad one.

use std::num::NonZeroU32;
use std::time::Duration;

use belfry_test_support::cluster::{Cut, Manner, Party};
use serde_json::Value;

use super::Checker;
use crate::cast::{Channel, Client, Node, SHOP};
use crate::fault::Fault;
use crate::history::{Ending, Event, History, Id, Origin, Time};
use crate::pace::Pace;

/// Of `SHOP`.
pub(super) const ANN: Client = Client::new(SHOP, "ann", "a");

pub(super) fn socket_on(node: Node) -> Origin {
    Origin::Socket { socket: 0, node }
}

pub(super) fn cut(one: Party, other: Party) -> Fault {
    Fault::Cut(Cut { from: vec![one], to: vec![other], is_one_way: false, manner: Manner::Break })
}

pub(super) fn usual_pace() -> Pace {
    Pace::new(NonZeroU32::MIN)
}

/// It runs at the default timings.
#[derive(Default)]
pub(super) struct Story {
    pub(super) history: History,
    now: Time,
    last_id: Id,
}

impl Story {
    pub(super) fn then(&mut self, event: Event) -> &mut Self {
        self.history.push(self.now, event);
        self
    }

    pub(super) fn wait(&mut self, seconds: u64) -> &mut Self {
        self.now += Duration::from_secs(seconds);
        self.then(Event::Ready(Party::Database))
    }

    /// At the client's home.
    pub(super) fn join(&mut self, client: Client, channel: Channel) -> Id {
        self.last_id += 1;
        let (join, node, user) = (self.last_id, client.home, client.user);
        self.then(Event::Joined { join, client, node, channel, user }).then(Event::Live { join });
        join
    }

    /// For `SHOP`, and accepted.
    pub(super) fn send(&mut self, channel: Channel, origin: Origin) -> Id {
        self.last_id += 1;
        let id = self.last_id;
        self.then(Event::Sent { id, tenant: SHOP, channel, origin }).then(Event::Accepted { id });
        id
    }

    pub(super) fn see(&mut self, join: Id, id: Id) -> &mut Self {
        self.then(Event::Seen { join, id, change: Value::Null })
    }

    pub(super) fn interrupt(&mut self, join: Id, cause: &str) -> &mut Self {
        self.then(Event::Over { join, how: Ending::Interrupted(cause.into()) })
    }

    #[track_caller]
    pub(super) fn passes(&mut self, check: Checker) -> &mut Self {
        assert_eq!(check(&self.history, &usual_pace()), [""; 0]);
        self
    }

    /// The last violation has these words.
    #[track_caller]
    pub(super) fn fails(&mut self, check: Checker, words: &str) -> &mut Self {
        let found = check(&self.history, &usual_pace());
        assert!(found.last().is_some_and(|last| last.contains(words)), "{words:?} in {found:?}");
        self
    }
}
