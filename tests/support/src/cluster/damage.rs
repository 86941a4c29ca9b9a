//! What can happen to a member's file.

use std::fs;
use std::path::Path;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

pub const MEMBER_FILES: [&str; 4] = ["member.json", "log.redb", "log.commits", "snapshot"];

const FLIPPED_BITS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    Truncated,
    Flipped,
    Missing,
}

impl Damage {
    pub const ALL: [Self; 3] = [Self::Truncated, Self::Flipped, Self::Missing];

    /// A member may have no snapshot yet, and its count of commits may be empty.
    pub fn inflict(self, path: &Path, seed: u64) {
        let mut rng = StdRng::seed_from_u64(seed);
        let Some(mut bytes) = fs::read(path).ok().filter(|bytes| !bytes.is_empty()) else { return };
        match self {
            Self::Missing => return fs::remove_file(path).unwrap(),
            // By two bytes or more, since JSON is whole without its newline.
            Self::Truncated => bytes.truncate(rng.random_range(0..=bytes.len().saturating_sub(2))),
            Self::Flipped => {
                // Most of the log is zeros that nothing reads.
                let used: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at] != 0).collect();
                for &at in used.choose_multiple(&mut rng, FLIPPED_BITS) {
                    bytes[at] ^= 1 << rng.random_range(0..8);
                }
            }
        }
        fs::write(path, bytes).unwrap();
    }
}
