//! The one source of chance, so that a seed draws the same again.

use std::ops::{Range, RangeInclusive};

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

/// Those that `BELFRY_TEST_SEEDS` names, or else the first `count`.
pub fn seeds(count: u64) -> Range<u64> {
    let Ok(text) = std::env::var("BELFRY_TEST_SEEDS") else { return 0..count };
    let number = |text: &str| text.trim().parse().expect("BELFRY_TEST_SEEDS is like 7 or 100..500");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

pub struct Dice(StdRng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub fn percent(&mut self, chance: u32) -> bool {
        self.0.random_ratio(chance, 100)
    }

    pub fn number(&mut self, range: RangeInclusive<usize>) -> usize {
        self.0.random_range(range)
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    /// Keeps each choice with this chance.
    pub fn some<T>(&mut self, chance: u32, choices: impl IntoIterator<Item = T>) -> Vec<T> {
        choices.into_iter().filter(|_| self.percent(chance)).collect()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        items.shuffle(&mut self.0);
    }
}
