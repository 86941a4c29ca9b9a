//! Who uses up a rate, without I/O.
//!
//! While a tenant is over a limit, the limit is split max-min fairly: a sender that uses less than
//! an equal part keeps all of it, and the others share what is left. Only those are refused.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::rates::TICKS_PER_WINDOW;

/// Senders that are told apart in one window. Any more count as one.
const MAX_SENDERS: usize = 200_000;

/// Longer than another node takes to stop a sender of its own.
const TICKS_TO_PERSIST: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sender {
    /// A user, an API key that is used over HTTP, or a topic that is fed from elsewhere.
    Named(u64),
    /// A socket without a user. Anyone can open more, so all of them together have one share.
    Anonymous(u64),
}

/// No socket has this number.
const CLOSED: Sender = Sender::Anonymous(0);

impl Sender {
    pub fn named(name: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        Self::Named(hasher.finish())
    }
}

#[derive(Default)]
pub(crate) struct Shares {
    senders: HashMap<Sender, Counts>,
    /// What each sender used in each tick of the window.
    ticks: VecDeque<Vec<(Sender, u64)>>,
    /// `None` while the tenant is under its limit.
    quotas: Option<Quotas>,
    /// Anonymous sockets that have closed. They count as [`CLOSED`], or a client that keeps
    /// reconnecting would shrink the quota of every socket that stays.
    closed: HashSet<Sender>,
    /// The newest of those, until they were found to persist. Any later socket may be their next.
    last_trusted: u64,
}

#[derive(Default)]
struct Counts {
    in_window: u64,
    this_tick: u64,
    /// In a row, on which it was over its quota and went on as fast.
    ticks_over: u32,
}

/// What one sender may have used in the window.
#[derive(Clone, Copy)]
struct Quotas {
    named: f64,
    anonymous: f64,
}

impl Quotas {
    fn of(self, sender: Sender) -> f64 {
        match sender {
            Sender::Named(_) => self.named,
            Sender::Anonymous(_) => self.anonymous,
        }
    }
}

impl Shares {
    pub(crate) fn add(&mut self, mut sender: Sender, amount: u64) {
        let is_too_many = self.senders.len() >= MAX_SENDERS && !self.senders.contains_key(&sender);
        if is_too_many || self.closed.contains(&sender) {
            sender = CLOSED;
        }
        let counts = self.senders.entry(sender).or_default();
        counts.in_window += amount;
        counts.this_tick += amount;
    }

    pub(crate) fn close(&mut self, socket: u64) {
        let Some(counts) = self.senders.remove(&Sender::Anonymous(socket)) else { return };
        if !self.persists(CLOSED) {
            self.last_trusted = self.last_trusted.max(socket);
        }
        self.closed.insert(Sender::Anonymous(socket));
        let all = self.senders.entry(CLOSED).or_default();
        all.in_window += counts.in_window;
        all.this_tick += counts.this_tick;
    }

    pub(crate) fn is_over(&self, sender: Sender) -> bool {
        let is_new = matches!(sender, Sender::Anonymous(socket) if socket > self.last_trusted);
        self.has_used_quota(sender) || is_new && self.persists(CLOSED)
    }

    fn has_used_quota(&self, sender: Sender) -> bool {
        let used = self.senders.get(&sender).map_or(0, |counts| counts.in_window);
        // A quota of less than one is none, or each new socket would get its first for free.
        self.quotas.is_some_and(|quotas| used as f64 >= quotas.of(sender).floor())
    }

    /// It is over its quota, and has not slowed down for several ticks.
    pub(crate) fn persists(&self, sender: Sender) -> bool {
        self.senders.get(&sender).is_some_and(|counts| counts.ticks_over >= TICKS_TO_PERSIST)
            && self.has_used_quota(sender)
    }

    /// There are so many senders that not even a new user has a quota.
    pub(crate) fn is_exhausted(&self) -> bool {
        self.quotas.is_some_and(|quotas| quotas.named < 1.0)
    }

    /// Within the window, as of the last tick.
    pub(crate) fn used_by(&self, sender: Sender) -> u64 {
        self.senders.get(&sender).map_or(0, |counts| counts.in_window - counts.this_tick)
    }

    pub(crate) fn handle_tick(&mut self) {
        if self.ticks.len() == TICKS_PER_WINDOW {
            for (sender, amount) in self.ticks.pop_front().unwrap_or_default() {
                let sender = if self.closed.contains(&sender) { CLOSED } else { sender };
                self.senders.entry(sender).and_modify(|counts| counts.in_window -= amount);
            }
        }
        let mut used = Vec::new();
        for (&sender, counts) in &mut self.senders {
            let quota = self.quotas.map_or(f64::INFINITY, |quotas| quotas.of(sender));
            let amount = std::mem::take(&mut counts.this_tick);
            if (counts.in_window as f64) < quota {
                counts.ticks_over = 0;
            } else if amount as f64 >= quota / TICKS_PER_WINDOW as f64 {
                counts.ticks_over += 1;
            }
            if amount > 0 {
                used.push((sender, amount));
            }
        }
        self.ticks.push_back(used);
        if !self.closed.is_empty() {
            let in_window = self.ticks.iter().flatten().map(|&(sender, _)| sender);
            self.closed = in_window.filter(|sender| self.closed.contains(sender)).collect();
        }
        self.senders.retain(|_, counts| counts.in_window > 0);
        self.senders.shrink_to(2 * self.senders.len());
    }

    pub(crate) fn lift(&mut self) {
        self.quotas = None;
    }

    /// Splits `allowance` between the senders here and the other nodes,
    /// which have used `elsewhere`.
    pub(crate) fn split(&mut self, allowance: f64, elsewhere: impl Iterator<Item = f64>) {
        let (mut named, mut anonymous) = (Vec::from_iter(elsewhere), Vec::new());
        for (sender, counts) in &self.senders {
            match sender {
                Sender::Named(_) => named.push(counts.in_window as f64),
                Sender::Anonymous(_) => anonymous.push(counts.in_window as f64),
            }
        }
        named.push(anonymous.iter().sum());
        let named = fair_share(allowance, named);
        self.quotas = Some(Quotas { named, anonymous: fair_share(named, anonymous) });
    }
}

/// The most that one may have if `allowance` is split max-min fairly between these uses.
fn fair_share(mut allowance: f64, mut uses: Vec<f64>) -> f64 {
    uses.sort_unstable_by(f64::total_cmp);
    for (index, &used) in uses.iter().enumerate() {
        let equal_part = allowance / (uses.len() - index) as f64;
        if used >= equal_part || index + 1 == uses.len() {
            return equal_part;
        }
        allowance -= used;
    }
    allowance
}

#[cfg(test)]
mod tests {
    use super::Sender::{Anonymous, Named};
    use super::*;

    #[test]
    fn a_client_that_keeps_reconnecting_costs_a_socket_that_stays_nothing() {
        let (mut shares, mut socket) = (Shares::default(), 1);
        for _ in 0..2 * TICKS_PER_WINDOW {
            shares.add(Anonymous(1), 5);
            for _ in 0..60 {
                socket += 1;
                shares.add(Anonymous(socket), 30);
                shares.close(socket);
            }
            shares.handle_tick();
            shares.split(6000.0, std::iter::empty());
            assert!(!shares.is_over(Anonymous(1)));
        }
        assert!(shares.is_over(Anonymous(socket + 1)));
        (0..=TICKS_PER_WINDOW).for_each(|_| shares.handle_tick());
        assert!(shares.senders.is_empty() && shares.closed.is_empty());
    }

    fn split(allowance: f64, uses: &[(Sender, u64)]) -> Shares {
        let mut shares = Shares::default();
        uses.iter().for_each(|&(sender, amount)| shares.add(sender, amount));
        shares.split(allowance, std::iter::empty());
        shares
    }

    #[test]
    fn only_those_above_a_fair_share_are_over() {
        let uses = [(Named(1), 8000), (Named(2), 3100), (Named(3), 50), (Anonymous(1), 20)];
        let shares = split(6000.0, &uses);
        assert_eq!(uses.map(|(sender, _)| shares.is_over(sender)), [true, true, false, false]);
        assert!(!shares.is_over(Named(4)) && !shares.is_over(Anonymous(2)));
    }

    #[test]
    fn a_crowd_of_anonymous_sockets_takes_nothing_from_a_user() {
        let mut uses: Vec<_> = (0..9000).map(|socket| (Anonymous(socket), 1)).collect();
        uses.push((Named(1), 500));
        let shares = split(6000.0, &uses);
        assert!(shares.is_over(Anonymous(9001)));
        assert!(!shares.is_over(Named(1)) && !shares.is_exhausted());
    }

    #[test]
    fn a_sender_is_forgotten_after_a_window() {
        let mut shares = split(10.0, &[(Named(1), 100)]);
        (0..TICKS_PER_WINDOW).for_each(|_| shares.handle_tick());
        assert!(shares.is_over(Named(1)) && !shares.persists(Named(1)));
        shares.handle_tick();
        assert!(!shares.is_over(Named(1)) && shares.senders.is_empty());
    }

    #[test]
    fn a_sender_that_goes_on_persists() {
        let mut shares = split(120.0, &[(Named(1), 200)]);
        for _ in 0..TICKS_TO_PERSIST {
            assert!(!shares.persists(Named(1)));
            shares.add(Named(1), 10);
            shares.handle_tick();
        }
        assert!(shares.persists(Named(1)));
    }
}
