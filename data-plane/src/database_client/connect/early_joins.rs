//! Public channels that joined before this node had the database's stream.
//!
//! Most get nothing from the database, and need not hear that it was late. So only those are told
//! whose topic has public rows in `realtime.messages`.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use belfry_protocol::{Interruption, Topic};
use tokio::time::{sleep, timeout};

use super::{Connect, StreamState};

/// Attempts to list the topics once the stream runs. After that, every channel is told.
const TRIES: usize = 3;

pub(super) async fn tell_early_public_joins(connect: &Connect) {
    let (interval, mut told) = (connect.tenant.host.timings.database_check, HashSet::new());
    loop {
        let has_started = timeout(interval, connect.has_started_late.notified()).await.is_ok();
        let is_starting = matches!(*connect.stream.borrow(), StreamState::Starting(_));
        if has_started {
            // Those that have rejoined since were early again, and their rows may be gone by now.
            let earlier = std::mem::take(&mut told);
            let topics = list_with_retries(connect).await;
            match topics.map(|topics| &topics | &earlier) {
                Some(topics) => connect.hub.report_gap_on(topics, Interruption::MissedFromDatabase),
                None => connect.hub.report_gap(Interruption::MissedFromDatabase),
            }
        } else if is_starting && connect.early_joins[0].load(Ordering::Relaxed) {
            // A slot can wait for minutes, and a notice must not.
            let news = &list(connect).await.unwrap_or_default() - &told;
            told.extend(news.iter().cloned());
            connect.hub.report_gap_on(news, Interruption::MissedFromDatabase);
        }
    }
}

async fn list_with_retries(connect: &Connect) -> Option<HashSet<Topic>> {
    for _ in 1..TRIES {
        if let Some(topics) = list(connect).await {
            return Some(topics);
        }
        sleep(connect.tenant.host.timings.heartbeat).await;
    }
    list(connect).await
}

/// The worker logs why it cannot.
async fn list(connect: &Connect) -> Option<HashSet<Topic>> {
    let names = connect.public_topics().await.ok()?;
    Some(names.iter().map(|name| Topic::named(name, false)).collect())
}
