//! The waits that tests can shorten, in one place.

use std::str::FromStr;
use std::time::Duration;

macro_rules! timings {
    ($($(#[$doc:meta])* $name:ident = $millis:expr,)*) => {
        /// Parses from `name=milliseconds` pairs, separated by commas, over the defaults.
        #[derive(Clone, Debug, PartialEq)]
        pub struct Timings {
            $($(#[$doc])* pub $name: Duration,)*
        }

        impl Default for Timings {
            fn default() -> Self {
                Self { $($name: Duration::from_millis($millis),)* }
            }
        }

        impl Timings {
            fn by_name(&mut self, name: &str) -> Option<&mut Duration> {
                match name {
                    $(stringify!($name) => Some(&mut self.$name),)*
                    _ => None,
                }
            }
        }
    };
}

timings! {
    /// For a new connection to send its first request.
    first_request = 10_000,
    /// Between looks at the files of `--https-cert` and `--https-key`.
    certificate_check = 5_000,
    /// Between requests on one connection. Above the 60 s after which most proxies let go.
    keep_alive = 75_000,
    /// For a request's body to arrive.
    request_body = 30_000,

    /// Silence after which a socket is pinged. Hidden browser tabs heartbeat rarely, but pong.
    ping_after = 25_000,
    /// Silence after which a socket is closed.
    silence = 60_000,
    /// How long a socket may stay without a channel.
    no_channel = 600_000,
    /// For a closed socket to read what is left, and the reason.
    linger = 15_000,
    /// For a join to be answered. Clients give up at 10 s.
    join = 8_000,
    /// The same for a client that is not known to wait so long. Dart gives a rejoin 2 s.
    quick_join = 1_000,
    /// For an interrupted channel to rejoin, before its socket is closed to make it.
    rejoin = 15_000,
    /// Between checks of a channel's token.
    token_recheck = 300_000,
    /// For a tenant's `jwt_jwks_url` to answer. A token that names a new key waits as long.
    jwks_fetch = 4_000,
    /// After a fetch of those keys, before a token may cause another.
    jwks_rest = 10_000,
    /// Between fetches that no token causes.
    jwks_refresh = 300_000,

    /// How long a full outbox may drain nothing.
    stalled_reader = 2_000,
    /// How long one reader may keep others waiting, in any `waiting_window`.
    reader_waiting = 2_000,
    /// How long a tenant's readers may wait in all, in any `waiting_window`.
    tenant_waiting = 5_000,
    /// The span over which waiting is added up.
    waiting_window = 10_000,
    /// A publisher that has waited this long for a topic counts as a reader kept waiting: its
    /// heartbeats are not read meanwhile, and clients give up on those after 20 s.
    publisher_pause = 10_000,
    /// How long an HTTP broadcast waits for room. It outlasts one stalled reader.
    http_credit = 3_000,

    /// Between computations of a tenant's rates, each the mean of the last twelve.
    rate_tick = 5_000,
    /// How long a node remembers that a tenant does not exist.
    unknown_tenant = 5_000,
    /// How long a node keeps a tenant that nobody uses.
    idle_tenant = 600_000,
    /// For the control plane to answer a node.
    control_call = 3_000,
    /// How long an admin write waits for nodes to confirm that it has taken effect.
    receipt = 1_000,
    /// Between a node's heartbeats, to the leader and on each lane to its peers.
    heartbeat = 1_000,
    /// Silence after which the leader declares a node down.
    node_down = 5_000,
    /// How long a node that is down stays listed.
    node_forgotten = 3_600_000,
    /// For an admin request to find a leader. It outlasts an election.
    leader_wait = 5_000,

    /// How long a tenant's first join, or first broadcast, waits for peers to hear of it.
    peer_wait = 2_000,
    /// How long a node stays a tenant's route after its last client has left.
    route_cooldown = 10_000,
    /// How long a feed stays open after its last broadcast.
    feed_idle = 30_000,
    /// Without an acknowledgement, after which a feed sends again.
    feed_resend = 1_000,
    /// Without an acknowledgement, after which a feed drops its receiver.
    feed_drop = 5_000,
    /// Silence after which nothing waits for a peer.
    peer_unheard = 3_000,
    /// Silence after which a peer's open feeds are gaps, and its presence entries go.
    peer_silent = 10_000,
    /// Silence after which a peer that the control plane does not list as up is forgotten.
    peer_forgotten = 30_000,
    /// Between checks that a peer has all of a tenant's presence.
    presence_sync = 5_000,
    /// The most that a tenant's gap notices are spread over.
    gap_spread = 3_000,
    /// The most that a draining node spreads the closing of its sockets over.
    drain = 14_000,

    /// For each step of fetching a resumable channel from another node.
    resume_step = 2_000,
    /// For a stopping node to hand its resumable channels to another.
    hand_over = 3_000,

    /// Between a node's looks at what to report for a tenant's webhooks.
    occupancy_report = 250,
    /// How long a new notifier waits for the nodes' reports, and for what the last one knew.
    notifier_start = 2_000,
    /// For a webhook's receiver to answer.
    webhook_call = 15_000,
    /// After a webhook has failed. It doubles each time, up to 64 times this.
    webhook_retry = 1_000,

    /// For a call to a tenant's database, finding its worker included. It fits within `join`.
    database_call = 7_000,
    /// Between a worker's looks at its schema, publication and slot.
    database_check = 5_000,
    /// For a node that the leader asks to connect and migrate.
    migration = 30_000,
    /// How long an admin request waits for a job on a tenant's database.
    database_job = 4_000,
    /// How long a public join waits for the stream of `realtime.messages` to start.
    public_stream_wait = 1_000,
    /// The same for a private join.
    private_stream_wait = 5_000,
    /// For that stream to start, for a channel that asked to be told.
    replication_ready = 60_000,
    /// Silence after which a worker gives up its replication connection. Postgres pings every 5 s.
    replication_silent = 10_000,
    /// Without word of the stream, after which channels that count on it are interrupted.
    stream_silent = 15_000,
    /// How long a join's reply waits for its Postgres Changes to flow, unless it asks for longer.
    subscribe_wait = 5_000,
    /// Between the Changes worker's looks at the publication.
    publication_check = 4_000,
    /// For a commit that the stream has brought to become visible.
    commit_visible = 10_000,
    /// For one statement that checks changes against a policy or a filter.
    policy_check = 3_000,
    /// For the same where others wait behind it. Subscriptions that need longer move to the slow lane.
    quick_check = 200,
    /// How long a subscription stays in the slow lane before it is tried among the others again.
    slow_lane = 120_000,
    /// How long a check that ran out of time is not tried again. It doubles each time, up to 12 times this.
    policy_backoff = 5_000,
    /// The longest that a trailing snapshot is kept, and so holds back vacuum.
    snapshot_age = 120_000,
    /// Between looks at what policies rest on, and between two rounds of asking them again.
    access_check = 2_000,
    /// Without clients or calls, after which a worker stops.
    worker_idle = 600_000,
    /// Between the leader's looks for workers outside their region.
    rebalance = 30_000,
    /// Between the leader's rounds of the databases that have no worker.
    janitor = 14_400_000,

    /// For requests to finish, and closed sockets to go, when a process stops.
    last_words = 1_500,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TimingsError {
    #[error("no timing is named {0:?}")]
    Unknown(String),
    #[error("{0:?} is not name=milliseconds, with 1 to 4294967295 milliseconds")]
    Unreadable(String),
}

impl FromStr for Timings {
    type Err = TimingsError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut timings = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let unreadable = || TimingsError::Unreadable(pair.to_owned());
            let (name, millis) = pair.split_once('=').ok_or_else(unreadable)?;
            let millis: std::num::NonZeroU32 = millis.trim().parse().map_err(|_| unreadable())?;
            let name = name.trim().to_ascii_lowercase();
            let timing = timings.by_name(&name).ok_or(TimingsError::Unknown(name))?;
            *timing = Duration::from_millis(millis.get().into());
        }
        Ok(timings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_timings_replace_their_defaults() {
        let expected = Timings {
            ping_after: Duration::from_millis(50),
            silence: Duration::from_millis(200),
            ..Timings::default()
        };
        assert_eq!("ping_after=50, Silence = 200,".parse(), Ok(expected));
    }

    #[test]
    fn mistakes_are_named() {
        assert_eq!("nap=5".parse::<Timings>(), Err(TimingsError::Unknown("nap".into())));
        for text in ["silence", "silence=0", "silence=5s"] {
            assert_eq!(text.parse::<Timings>(), Err(TimingsError::Unreadable(text.into())));
        }
    }
}
