//! Reads the tenant's publication from the slot into the journal, for as long as there is one.

use std::convert::Infallible;
use std::sync::Arc;

use belfry_proto::DatabaseFault as Fault;
use tokio::time::{Instant, sleep};

use super::Worker;
use super::publication::Version;
use crate::changes::check::Change;
use crate::postgres::schema::PublicationVersion;
use crate::postgres::slot::Slot;
use crate::postgres::{self, Trouble, quote_identifier};
use crate::worker::{Backoff, Status};

const CANNOT_STREAM: &str = "cannot stream Postgres Changes";
const STREAMING_AGAIN: &str = "streaming Postgres Changes again";

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Wanted {
    pub(super) publication: Option<Version>,
    /// Commits would wait for the reader, and the reader for them to become visible.
    pub(super) would_be_standby: bool,
}

#[derive(Clone, PartialEq)]
pub(super) struct Streamed {
    pub(super) publication: Version,
    pub(super) time_zone: String,
    /// When it began, if other nodes may have positions in it from an earlier worker.
    pub(super) resumed_at: Option<Instant>,
}

impl Worker {
    pub(super) async fn keep_streaming(&self) -> Infallible {
        let (mut wanted, mut backoff) = (self.wanted.subscribe(), Backoff::default());
        let (mut last_publication, mut is_slot_spoiled) = (None, false);
        loop {
            let now_wanted = *wanted.borrow_and_update();
            if let Some(Wanted { publication, .. }) = now_wanted {
                // A slot never gets past WAL from when its publication was missing.
                let publication = publication.map(|version| version.id);
                let before = last_publication.replace(publication);
                is_slot_spoiled |=
                    publication.is_none() || before.is_some_and(|before| before != publication);
            }
            let attempt = async {
                let started_at = Instant::now();
                let Some(wanted) = now_wanted else { return std::future::pending().await };
                let Err(trouble) = self.stream(wanted, &mut is_slot_spoiled).await;
                is_slot_spoiled |= Slot::is_spoiled_by(&trouble);
                self.streamed.send_replace(None);
                Status::Failing(trouble).announce(
                    &self.stream_status,
                    &self.term.tenant.id,
                    CANNOT_STREAM,
                );
                if (wanted.publication.is_none() || wanted.would_be_standby) && !is_slot_spoiled {
                    std::future::pending::<()>().await;
                }
                sleep(backoff.after(started_at)).await;
            };
            tokio::select! {
                () = attempt => {}
                _ = wanted.changed() => drop(self.streamed.send_replace(None)),
            }
        }
    }

    async fn stream(
        &self,
        wanted: Wanted,
        is_slot_spoiled: &mut bool,
    ) -> Result<Infallible, Trouble> {
        if *is_slot_spoiled {
            self.term.drop_slot(&self.term.slot).await?;
            *is_slot_spoiled = false;
        }
        let name = quote_identifier(&self.term.database.publication);
        let Some(publication) = wanted.publication else {
            let cause =
                format!("there is no publication {name}; create it, and add the tables to it");
            return Err(Trouble::new(Fault::Unavailable, cause));
        };
        if wanted.would_be_standby {
            let cause = "synchronous_standby_names takes Belfry's reader for a standby; name the real ones instead of *";
            return Err(Trouble::new(Fault::Unavailable, cause));
        }
        let version =
            PublicationVersion { id: publication.id.to_string(), revision: publication.revision };
        let connection = postgres::connect(&postgres::options(&self.term.database)).await?;
        let stream = self.term.open_stream(connection, &name, &version).await?;
        let (time_zone, resumed_at) =
            (stream.system.time_zone.clone(), stream.is_resumed.then(Instant::now));
        let streamed = Streamed { publication, time_zone, resumed_at };
        let report = |status: Status| {
            let is_working = status == Status::Working;
            self.streamed.send_replace(is_working.then(|| streamed.clone()));
            let what = if is_working { STREAMING_AGAIN } else { CANNOT_STREAM };
            status.announce(&self.stream_status, &self.term.tenant.id, what);
        };
        let convert = |position, commit, row| Some(Arc::new(Change { position, commit, row }));
        self.term.pump(stream, convert, report).await
    }
}
