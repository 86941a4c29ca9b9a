//! The one client that receives the database's rows.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::rows::{ROOM, Sequence};
use super::{AFTERMATH, STEP_LIMIT};
use crate::server::Endpoint;
use crate::swarm::{Received, Swarm, expect_nothing};
use crate::wire::{Dialect, Join, excerpt, phoenix};

pub(super) struct Subscriber {
    swarm: Swarm,
    sequence: Sequence,
}

impl Subscriber {
    /// Returns once Belfry has migrated the schema and its stream runs.
    pub(super) fn join(endpoint: &Endpoint) -> Result<Self> {
        let mut swarm = Swarm::new(Dialect::PhoenixBinary)?;
        swarm.add(1, endpoint, &Join { room: ROOM, presence: false }, expect_nothing)?;
        let config = json!({"broadcast": {"replication_ready": true}});
        swarm.outgoing(0).extend(phoenix::join_frame("ready", &config, &endpoint.token));

        let (deadline, mut is_ready) = (Instant::now() + STEP_LIMIT, false);
        while !is_ready {
            ensure!(Instant::now() < deadline, "the stream did not start in {STEP_LIMIT:?}");
            swarm.turn(|received| {
                if phoenix::is_ok_notice(received.message) {
                    is_ready = true;
                } else if !phoenix::is_ok_reply(received.message) {
                    return expect_nothing(received);
                }
                Ok(())
            })?;
        }
        Ok(Self { swarm, sequence: Sequence { next: 0 } })
    }

    /// Reads until `total` rows have come since the join, and says when the last one did.
    pub(super) fn receive_until(&mut self, total: usize) -> Result<Instant> {
        let mut last = Instant::now();
        let deadline = last + STEP_LIMIT;
        while self.sequence.next < total {
            ensure!(Instant::now() < deadline, "only {} of {total} rows came", self.sequence.next);
            self.swarm.turn(|Received { message, at, .. }| {
                last = at;
                let payload = phoenix::row_payload(message, ROOM)
                    .with_context(|| format!("unexpected message {}", excerpt(message)))?;
                self.sequence.accept(payload)
            })?;
        }
        Ok(last)
    }

    pub(super) fn expect_no_more(&mut self) -> Result<()> {
        self.swarm.turn_for(AFTERMATH, expect_nothing)
    }
}
