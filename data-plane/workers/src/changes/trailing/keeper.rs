//! The task that exports trailing snapshots as the WAL moves, and lets go of those that are passed.

use std::convert::Infallible;
use std::time::Duration;

use belfry_postgres::replication::Position;
use belfry_postgres::{DatabaseError, Visibility};
use belfry_rls::TrailingSnapshot;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Renewal;
use super::holder::{Exported, Holder};
use crate::changes::Worker;
use crate::changes::horizon::Horizon;
use crate::lease::{Backoff, moved};

/// After the WAL has moved. The check of that change goes first.
const EXPORT_DELAY: Duration = Duration::from_millis(5);

/// Between two exports while changes flow, and while the WAL moves only for other tables.
const EXPORT_INTERVAL: Duration = Duration::from_millis(25);
const QUIET_EXPORT_INTERVAL: Duration = Duration::from_millis(100);

/// Each is a small file until its transaction ends.
const MAX_EXPORTS: usize = 5000;

/// Even an idle transaction is replaced after this many heartbeats, since
/// `create index concurrently` may be waiting for it.
const IDLE_HEARTBEATS: u32 = 30;

/// After this many without a need for them, the holders are closed.
const UNNEEDED_HEARTBEATS: u32 = 4;

#[derive(Default)]
pub(super) struct Holders {
    /// At most two, and the older first.
    open: Vec<Generation>,
    spare: Option<Holder>,
    last_number: u64,
    has_tried_to_inherit: bool,
}

/// One transaction of a holder.
struct Generation {
    holder: Holder,
    number: u64,
    began_at: Instant,
    /// Of its first snapshot.
    from: Position,
    seen: Visibility,
    wal_inserted: u64,
    /// That snapshot holds back vacuum or the slot, as a new one would not.
    is_behind: bool,
    /// `MAX_EXPORTS` for one that was inherited, and has no snapshot but that.
    exports: usize,
}

impl Worker {
    pub(in crate::changes) async fn keep_trailing(&self) -> Infallible {
        let (trailing, mut backoff) = (&self.trailing, Backoff::default());
        loop {
            let is_asked =
                timeout(self.lease.timings().heartbeat, trailing.renewal_wanted.notified())
                    .await
                    .is_ok();
            self.trim_trail();
            if !(is_asked || self.needs_past() && self.streamed.borrow().is_some()) {
                continue;
            }
            let (tried_at, mut holders) = (Instant::now(), trailing.holders.lock().await);
            let outcome = tokio::select! {
                biased;
                () = self.lease.until_moved_from(|| *trailing.opened.lock()) => Err(moved()),
                outcome = self.hold_while_needed(&mut holders) => outcome,
            };
            trailing.trail.lock().drop_up_to(holders.last_number);
            (holders.open, holders.spare, *trailing.opened.lock()) = Default::default();
            self.lease.replay_buffer.lock().keep_in_slot(None);
            trailing.renewal.send_replace(if outcome.is_ok() {
                Renewal::Idle
            } else {
                Renewal::Failing
            });
            if let Err(cause) = outcome {
                if self.is_flowing() && self.lease.tenant.usage.is_due_to_log("trailing snapshot") {
                    tracing::warn!(tenant = %self.lease.tenant.id, %cause, "cannot keep a trailing snapshot, so deletes may interrupt channels");
                }
                sleep(backoff.after(tried_at)).await;
                trailing.renewal_wanted.notify_one();
            }
        }
    }

    /// After the worker has stopped.
    pub(in crate::changes) async fn leave_past(&self, has_successor: bool) {
        let holders = std::mem::take(&mut *self.trailing.holders.lock().await);
        if has_successor {
            join_all(holders.open.into_iter().map(|generation| generation.holder.linger())).await;
        }
    }

    fn needs_past(&self) -> bool {
        let is_kept = self.trailing.kept_until.lock().is_some_and(|until| Instant::now() < until);
        is_kept || !self.links.lock().is_empty() || self.monitor.has_private_channels()
    }

    async fn hold_while_needed(&self, holders: &mut Holders) -> Result<(), DatabaseError> {
        let (heartbeat, mut needed_at) = (self.lease.timings().heartbeat, Instant::now());
        let (mut last_export, mut is_asked) = ((Position::default(), needed_at), true);
        while needed_at.elapsed() < heartbeat * UNNEEDED_HEARTBEATS {
            let (now, head) = (Instant::now(), self.lease.replay_buffer.lock().head());
            self.end_served(holders).await?;
            if is_asked || head != last_export.0 || holders.need_export(head, heartbeat) {
                last_export = (head, now);
                self.export(holders, head).await?;
                self.trailing.renewal.send_replace(Renewal::Done(now));
                self.end_served(holders).await?;
            }
            is_asked = tokio::select! {
                () = self.trailing.renewal_wanted.notified() => true,
                () = self.until_wal_moves(last_export) => false,
            };
            if is_asked || self.needs_past() {
                needed_at = Instant::now();
            }
        }
        Ok(())
    }

    /// From where the stream stood at the last export, but for a heartbeat at most.
    async fn until_wal_moves(&self, (head, exported_at): (Position, Instant)) {
        let moving = async {
            loop {
                let appended = self.lease.appended.notified();
                if self.lease.replay_buffer.lock().head() != head {
                    return;
                }
                appended.await;
            }
        };
        if timeout(self.lease.timings().heartbeat, moving).await.is_ok() {
            sleep_until((exported_at + EXPORT_INTERVAL).max(Instant::now() + EXPORT_DELAY)).await;
            if self.trailing.trail.lock().changes_from(head).next().is_none() {
                sleep_until(exported_at + QUIET_EXPORT_INTERVAL).await;
            }
        }
    }

    pub(in crate::changes) fn trim_trail(&self) {
        let replay_buffer = self.lease.replay_buffer.lock();
        let (floor, mut trail) = (replay_buffer.floor(), self.trailing.trail.lock());
        trail.follow(replay_buffer.restarts(), floor);
        drop(replay_buffer);
        trail.trim(floor);
    }

    /// Exports a snapshot, in a new transaction if a holder is free for that.
    async fn export(&self, holders: &mut Holders, head: Position) -> Result<(), DatabaseError> {
        if !holders.has_tried_to_inherit && self.streamed.borrow().is_some() {
            holders.has_tried_to_inherit = true;
            self.inherit(holders).await?;
        }
        let heartbeat = self.lease.timings().heartbeat;
        let is_spent =
            |it: &Generation| it.began_at.elapsed() >= heartbeat || it.exports >= MAX_EXPORTS;
        if holders.open.len() < 2 && holders.open.iter().all(is_spent) {
            let mut holder = self.spare_holder(holders).await?;
            let first = holder.begin(&self.lease.slot.name, head).await?;
            let from = self.trailing.trail.lock().first_unseen(&first.seen, head);
            if from != head {
                holder.advertise(&self.lease.slot.name, &first.name, from).await?;
            }
            self.add_to_trail(holders.push(holder, &first, from), first, from);
        } else if let Some(newest) = holders.open.last_mut().filter(|it| it.exports < MAX_EXPORTS) {
            let exported = newest.holder.export().await?;
            let from = self.trailing.trail.lock().first_unseen(&exported.seen, head);
            self.add_to_trail(newest, exported, from);
        }
        Ok(())
    }

    /// Ends the transactions that no change needs any more, or that are too old.
    async fn end_served(&self, holders: &mut Holders) -> Result<(), DatabaseError> {
        let (max_age, trail) = (self.lease.timings().snapshot_age, &self.trailing.trail);
        self.trim_trail();
        while let Some(oldest) = holders.open.first()
            && (!trail.lock().has_any_of(oldest.number) || oldest.began_at.elapsed() >= max_age)
        {
            let Generation { mut holder, number, .. } = holders.open.remove(0);
            trail.lock().drop_up_to(number);
            holder.end().await?;
            holders.spare = Some(holder);
        }
        self.lease.replay_buffer.lock().keep_in_slot(holders.open.first().map(|it| it.from));
        Ok(())
    }

    async fn inherit(&self, holders: &mut Holders) -> Result<(), DatabaseError> {
        let is_resumed = self.streamed.borrow().as_ref().is_some_and(|it| it.resumed_at.is_some());
        if !is_resumed || !holders.open.is_empty() {
            return Ok(());
        }
        let (slot, start) = (&self.lease.slot.name, self.trailing.trail.lock().start());
        let mut holder = self.spare_holder(holders).await?;
        let inherited = holder.inherit(slot, start).await?;
        holder.end_others(slot).await?;
        match inherited {
            Some(from) => {
                let first = holder.export().await?;
                holder.advertise(slot, &first.name, from).await?;
                let generation = holders.push(holder, &first, from);
                self.add_to_trail(generation, first, from);
                generation.exports = MAX_EXPORTS;
            }
            None => holders.spare = Some(holder),
        }
        Ok(())
    }

    fn add_to_trail(&self, generation: &mut Generation, exported: Exported, from: Position) {
        let Exported { name, seen, wal_inserted, wal_flushed } = exported;
        generation.exports += 1;
        generation.is_behind |= (from, &seen) != (generation.from, &generation.seen);
        let mut trail = self.trailing.trail.lock();
        trail.note_flushed(wal_flushed);
        trail.add(
            TrailingSnapshot { name, seen, from },
            Horizon::new(wal_inserted),
            generation.number,
        );
    }

    async fn spare_holder(&self, holders: &mut Holders) -> Result<Holder, DatabaseError> {
        if let Some(holder) = holders.spare.take() {
            return Ok(holder);
        }
        let holder = Holder::open(&self.lease.database, self.lease.timings().snapshot_age).await?;
        self.trailing.opened.lock().get_or_insert(holder.opened);
        Ok(holder)
    }
}

impl Holders {
    /// Though the stream still stands at `head`.
    fn need_export(&self, head: Position, heartbeat: Duration) -> bool {
        match &self.open[..] {
            [] => true,
            [only] if only.is_behind => only.began_at.elapsed() >= heartbeat,
            [only] => only.began_at.elapsed() >= heartbeat * IDLE_HEARTBEATS,
            // It would learn how much of the WAL is flushed, and so how far the stream must come.
            [.., newer] => newer.exports == 1 && head.lsn < newer.wal_inserted,
        }
    }

    fn push(&mut self, holder: Holder, first: &Exported, from: Position) -> &mut Generation {
        self.last_number += 1;
        self.open.push(Generation {
            holder,
            number: self.last_number,
            began_at: Instant::now(),
            from,
            seen: first.seen.clone(),
            wal_inserted: first.wal_inserted,
            is_behind: false,
            exports: 0,
        });
        let last = self.open.len() - 1;
        &mut self.open[last]
    }
}
