//! Fuzz targets for the parsers that Belfry has of its own. Each panics if a property fails.
//!
//! `data-plane/fuzz/run` drives them with libFuzzer.

mod filters;
mod frames;
mod messages;
mod postgres;
mod trees;

pub struct Target {
    pub name: &'static str,
    pub check: fn(&[u8]),
    /// Well-formed inputs to start from.
    pub seeds: &'static [&'static [u8]],
}

pub const TARGETS: [Target; 6] = [
    frames::FRAMES,
    messages::MESSAGES,
    filters::FILTERS,
    trees::TREES,
    postgres::PGOUTPUT,
    postgres::VALUES,
];

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use belfry_testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_properties_hold_for_seeds_with_a_few_bytes_changed(
            edits in prop::collection::vec(any::<(Index, u8)>(), 0..3),
        ) {
            for target in TARGETS {
                for seed in target.seeds {
                    let mut input = seed.to_vec();
                    edits.iter().for_each(|(at, byte)| *at.get_mut(&mut input) = *byte);
                    (target.check)(&input);
                }
            }
        }
    }
}
