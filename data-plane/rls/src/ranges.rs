//! Finds the subscribers that a row may concern, by the range of integers that their filters allow.
//!
//! Ranges are kept by width, in powers of two. Within one width, those that hold a value start just
//! before it.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use crate::column_path::ColumnPath;
use crate::image::Image;
use crate::index::SubscriberId;

pub(crate) type Range = (ColumnPath, RangeInclusive<i64>);

/// By start, each with its end.
type Alike = BTreeMap<(i64, SubscriberId), i64>;

/// By column path, and by the most that an end lies past its start.
#[derive(Default)]
pub(crate) struct Ranges(HashMap<(ColumnPath, u64), Alike>);

impl Ranges {
    pub(crate) fn insert(&mut self, place: SubscriberId, (subject, range): Range) {
        let alike = self.0.entry((subject, reach(&range))).or_default();
        alike.insert((*range.start(), place), *range.end());
    }

    pub(crate) fn remove(&mut self, place: SubscriberId, (subject, range): Range) {
        let key = (subject, reach(&range));
        let Some(alike) = self.0.get_mut(&key) else { return };
        alike.remove(&(*range.start(), place));
        if alike.is_empty() {
            self.0.remove(&key);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.0.values().map(Alike::len).sum()
    }

    /// In order.
    pub(crate) fn find(&self, image: &Image) -> Vec<SubscriberId> {
        self.holding(|subject| subject.value(image)??.parse().ok())
    }

    fn holding(&self, value_of: impl Fn(&ColumnPath) -> Option<i64>) -> Vec<SubscriberId> {
        let mut places = Vec::new();
        for ((subject, reach), alike) in &self.0 {
            let Some(value) = value_of(subject) else { continue };
            let near = (value.saturating_sub_unsigned(*reach), SubscriberId::MIN)
                ..=(value, SubscriberId::MAX);
            let holding = alike.range(near).filter(|&(_, &end)| end >= value);
            places.extend(holding.map(|(&(_, place), _)| place));
        }
        places.sort_unstable();
        places
    }
}

fn reach(range: &RangeInclusive<i64>) -> u64 {
    u64::MAX.unbounded_shr(range.end().abs_diff(*range.start()).leading_zeros())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use belfry_testing::seeded;

    fn integer() -> impl Strategy<Value = i64> {
        prop_oneof![4 => -20..20_i64, 1 => any::<i64>(), 1 => Just(i64::MIN), 1 => Just(i64::MAX)]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_finds_exactly_the_ranges_that_hold_a_value(
            drawn in prop::collection::vec((integer(), integer(), any::<bool>()), 0..30),
            value in integer(),
        ) {
            let (mut ranges, mut expected) = (Ranges::default(), Vec::new());
            for (place, (start, end, is_removed)) in (0..).zip(drawn) {
                let range = || (ColumnPath::of_column(1), start..=end);
                ranges.insert(place, range());
                if is_removed {
                    ranges.remove(place, range());
                } else if (start..=end).contains(&value) {
                    expected.push(place);
                }
            }
            prop_assert_eq!(ranges.holding(|_| Some(value)), expected);
        }
    }
}
