//! Which transactions a `pg_snapshot` sees.

use std::fmt;

use belfry_proto::DatabaseFault as Fault;

use crate::DatabaseError;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Visibility {
    /// The first transaction that had not ended.
    end: u64,
    /// Before it, in order.
    running: Vec<u64>,
}

impl Visibility {
    /// For a transaction that has committed. The stream's ids have 32 bits, and are taken to be the
    /// nearest to the snapshot's own.
    pub fn sees(&self, xid: u32) -> bool {
        let distance = xid.wrapping_sub(self.end as u32).cast_signed();
        distance < 0
            && self.running.binary_search(&self.end.wrapping_add_signed(distance.into())).is_err()
    }

    /// All before it had ended, and so had their subtransactions, which a snapshot does not list.
    pub fn oldest_running(&self) -> u64 {
        self.running.first().copied().unwrap_or(self.end)
    }

    /// The first transaction that had not ended.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Whether `xid` lies from `start` up to this snapshot's end. One that is so old that it has
    /// wrapped around mostly does not.
    pub fn is_between(&self, start: u64, xid: u32) -> bool {
        let age = u64::from((self.end as u32).wrapping_sub(xid));
        (1..=self.end.saturating_sub(start)).contains(&age)
    }

    /// From `xmin:xmax:xip,xip`.
    pub fn read(text: &str) -> Result<Self, DatabaseError> {
        let numbers = text.split([':', ',']).filter(|part| !part.is_empty()).map(str::parse);
        match numbers.collect::<Result<Vec<_>, _>>().as_deref() {
            Ok([_, end, running @ ..]) => Ok(Self { end: *end, running: running.into() }),
            _ => Err(DatabaseError::new(Fault::Unavailable, format!("{text:?} is no pg_snapshot"))),
        }
    }
}

/// Some of a connection's earlier snapshots, the more the more recent.
#[derive(Default)]
pub struct RecentSnapshots(Vec<Visibility>);

impl RecentSnapshots {
    const MAX: usize = 64;

    pub fn all(&self) -> &[Visibility] {
        &self.0
    }

    pub fn note(&mut self, snapshot: &Visibility) {
        if self.0.last() == Some(snapshot) {
            return;
        } else if self.0.len() == Self::MAX {
            let recent = self.0.split_off(Self::MAX / 2);
            self.0 = self.0.drain(..).step_by(2).chain(recent).collect();
        }
        self.0.push(snapshot.clone());
    }
}

impl fmt::Display for Visibility {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let running: Vec<_> = self.running.iter().map(u64::to_string).collect();
        let first = self.oldest_running();
        write!(formatter, "{first}:{}:{}", self.end, running.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_widened_across_the_wraparound() {
        let text = "4294967290:4294967300:4294967290,4294967299";
        let snapshot = Visibility::read(text).unwrap();
        let seen = [4_294_967_289, 4_294_967_290, u32::MAX, 2, 3, 4].map(|xid| snapshot.sees(xid));
        assert_eq!(seen, [true, false, true, true, false, false]);
        assert_eq!(snapshot.to_string(), text);
    }
}
