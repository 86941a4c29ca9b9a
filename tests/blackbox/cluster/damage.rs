//! One member of three has a damaged file, while admin writes go on.

use belfry_test_support::changes::{Dice, seeds};
use belfry_test_support::cluster::{Damage, Editor, MEMBER_FILES, Plan, lost_tenants};
use rustix::process::Signal;

/// Reads come from the leader, so the member is made that after each of the `rounds`.
async fn survive(rounds: &[Vec<(&str, Damage)>], seed: u64) {
    let mut cluster = Plan::of(3, &[]).variable("BELFRY_SNAPSHOT_EVERY", 10).start().await;
    let (seat, mut dice) = (cluster.follower().await, Dice::new(seed));
    let editor = Editor::start([cluster.admin_at(seat % 3 + 1)]);
    for round in rounds {
        for &(file, damage) in round {
            println!("seed {seed}: {file} is {damage:?}");
            let path = cluster.data_dir(seat).join(file);
            while !path.exists() {
                editor.until_more(1).await;
            }
            cluster.stop_member(seat, dice.pick(&[Signal::KILL, Signal::TERM])).await;
            damage.inflict(&path, dice.number(0..=1000) as u64);
            editor.until_more(2).await;
            let is_replaced = cluster.restart_or_replace(seat, file).await;
            // The log may be damaged where it is unused, and may go back to before the snapshot.
            match (file, damage) {
                ("log.commits", _) => assert!(!is_replaced),
                ("log.redb", Damage::Flipped | Damage::Truncated)
                | ("snapshot", Damage::Missing) => {}
                _ => assert!(is_replaced),
            }
            cluster.until_members_ready().await;
        }
        cluster.make_leader(seat).await;
        assert_eq!(lost_tenants(&cluster.admin(), &editor.acknowledged()).await, [""; 0]);
    }
}

#[tokio::test]
async fn a_member_with_a_damaged_file_refuses_and_is_replaced_or_does_without_it() {
    for seed in seeds(1) {
        let mut dice = Dice::new(seed);
        survive(&[MEMBER_FILES.map(|file| (file, dice.pick(&Damage::ALL))).into()], seed).await;
    }
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn no_damage_to_any_file_of_one_member_loses_a_write() {
    let rounds = MEMBER_FILES.map(|file| Damage::ALL.map(|damage| vec![(file, damage)])).concat();
    for seed in seeds(1) {
        survive(&rounds, seed).await;
    }
}
