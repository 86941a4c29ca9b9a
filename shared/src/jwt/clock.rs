//! The time that tokens are checked against.

use std::time::{Duration, SystemTime};

/// The wall clock, as time since the Unix epoch.
pub fn unix_now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
