//! Fuzzes the target that `FUZZ_TARGET` names, after putting its seeds in `FUZZ_CORPUS`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use belfry_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").expect("start this with fuzz/run");
    TARGETS.iter().find(|target| target.name == name).expect("there is no such target")
});

fn plant_seeds() {
    let corpus = env::var("FUZZ_CORPUS").expect("start this with fuzz/run");
    for (number, seed) in TARGET.seeds.iter().enumerate() {
        let path = Path::new(&corpus).join(format!("seed-{number}"));
        fs::write(path, seed).expect("cannot write to the corpus");
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| (TARGET.check)(input));
