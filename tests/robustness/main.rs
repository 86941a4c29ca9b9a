//! Belfry's promises under faults: a real cluster and Postgres, clients that record all they do and
//! see, faults drawn from a seed, and checkers that judge the record.
//!
//! `docs/testing.md` says how to run many seeds. A seed fixes the faults and the tenants'
//! settings. It cannot fix how the processes interleave, so a failure may need several tries.

#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used)]

mod board;
mod cast;
mod checks;
mod fault;
mod history;
mod load;
mod pace;
mod run;
mod schedule;
mod sdk;
mod strain;
mod world;

use std::str::FromStr;
use std::sync::Mutex;
use std::thread;

use checks::Tally;
use pace::Pace;

#[test]
fn seeds() {
    let range: String = setting("BELFRY_SEEDS", "1-3");
    let (first, last) = range.split_once('-').unwrap_or((&range, &range));
    let [first, last] = [first, last]
        .map(|seed| seed.trim().parse::<u64>().expect("BELFRY_SEEDS must be like 7 or 1-100"));
    assert!(first <= last, "BELFRY_SEEDS names no seed");
    let pace = Pace::new(setting("BELFRY_SEEDS_SPEED", "4"));

    let (seeds, failed) = (Mutex::new(first..=last), Mutex::new(Vec::new()));
    let total = Mutex::new(Tally::default());
    let next_seed = || seeds.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..setting::<usize>("BELFRY_SEEDS_AT_ONCE", "1").max(1) {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    match run::run(seed, &pace) {
                        Some(tally) => total.lock().unwrap().add(tally),
                        None => failed.lock().unwrap().push(seed),
                    }
                }
            });
        }
    });
    println!("In the seeds that passed: {}", total.into_inner().unwrap());
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

fn setting<T: FromStr>(name: &str, default: &str) -> T {
    let text = std::env::var(name).unwrap_or_else(|_| default.into());
    text.trim().parse().unwrap_or_else(|_| panic!("{name} must be like {default}, not {text:?}"))
}
