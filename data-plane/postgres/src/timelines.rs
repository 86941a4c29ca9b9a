//! A server's timeline, and where it left those that it descends from. Each promotion begins one.

pub struct Timelines {
    own: u32,
    /// Each earlier one, with the LSN at which this server's WAL left it.
    forks: Vec<(u32, u64)>,
}

impl Timelines {
    /// `history` is the timeline's history file, whose lines begin like `1\t0/3000148`.
    pub fn read(own: u32, history: &str) -> Self {
        Self { own, forks: history.lines().filter_map(parse_fork).collect() }
    }

    /// This server has all of that timeline's WAL before this LSN, if it has any.
    pub(crate) fn shared_with(&self, timeline: u32) -> u64 {
        if timeline == self.own {
            return u64::MAX;
        }
        self.forks.iter().find(|fork| fork.0 == timeline).map_or(0, |fork| fork.1)
    }
}

fn parse_fork(line: &str) -> Option<(u32, u64)> {
    let mut words = line.split_whitespace();
    let (timeline, (high, low)) = (words.next()?.parse().ok()?, words.next()?.split_once('/')?);
    let half = |text| u32::from_str_radix(text, 16).ok().map(u64::from);
    Some((timeline, half(high)? << 32 | half(low)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ancestors_share_wal() {
        let history = "1\t0/3000148\tno recovery target specified\n\n# 2 0/1\n3\t1A/000000F0\tx\n";
        let timelines = Timelines::read(4, history);
        let shared = [1, 2, 3, 4, 5].map(|timeline| timelines.shared_with(timeline));
        assert_eq!(shared, [0x300_0148, 0, 0x1A_0000_00F0, u64::MAX, 0]);
    }
}
