//! Waits that end, and say what they were for.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

/// Only a failing test waits this long, so it can be generous to a loaded machine.
pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub async fn within<T>(what: &str, future: impl Future<Output = T>) -> T {
    timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Repeats `attempt` until it succeeds. Its error is what it saw instead.
pub async fn eventually<T, Seen: Debug>(
    what: &str,
    mut attempt: impl AsyncFnMut() -> Result<T, Seen>,
) -> T {
    let deadline = Instant::now() + DEADLINE;
    loop {
        match attempt().await {
            Ok(found) => return found,
            Err(seen) if Instant::now() > deadline => {
                panic!("gave up waiting for {what}; last saw {seen:?}")
            }
            Err(_) => sleep(POLL_INTERVAL).await,
        }
    }
}
