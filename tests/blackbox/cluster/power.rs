//! Members lose power, and with it whatever they had not synced.

use std::path::PathBuf;

use belfry_test_support::changes::{Dice, seeds};
use belfry_test_support::cluster::{Cluster, Editor, Party, Plan, lost_tenants};
use belfry_test_support::{eventually, get};
use rustix::process::Signal;

const ALL: [u16; 3] = [1, 2, 3];

/// A first start, a few writes, a snapshot and a purge take fewer.
const SYNCS: u64 = 60;

async fn prepare(members: u16) -> Cluster {
    Plan::of(members, &[]).variable("BELFRY_SNAPSHOT_EVERY", 5).with_disks().prepare().await
}

/// Starts a member whose power fails during its `nth` sync, and returns once it has.
async fn run_until_sync(cluster: &mut Cluster, seat: u16, nth: u64, seed: u64) {
    let mut command = cluster.member_command(seat);
    command.env("DISK_FAILS_AT", nth.to_string());
    cluster.launch(Party::Member(seat), command);
    let outcome = cluster.until_ended(Party::Member(seat)).await;
    assert_eq!(outcome.status.code(), None, "before sync {nth}, seed {seed}: {outcome:?}");
    cluster.disk(seat).lose_power(seed);
}

fn unfinished_files(cluster: &Cluster) -> Vec<PathBuf> {
    // The directory itself may be lost.
    let entries = std::fs::read_dir(cluster.data_dir(1)).into_iter().flatten().map(Result::unwrap);
    let unfinished = entries.filter(|it| it.file_name().to_string_lossy().starts_with(".tmp"));
    unfinished.map(|it| it.path()).collect()
}

/// The error is what keeps the lone member from having all of `acknowledged`.
async fn start_again(cluster: &mut Cluster, acknowledged: &[String]) -> Result<(), String> {
    let (member, url) = (Party::Member(1), format!("http://{}/readyz", cluster.site.admin(1)));
    // Not every loss of power leaves one.
    if cluster.data_dir(1).join("member.json").exists() {
        std::fs::write(cluster.data_dir(1).join(".tmpAbC123"), "half").unwrap();
    }
    let mut unfinished = unfinished_files(cluster);
    cluster.launch(member, cluster.member_command(1));
    eventually("the member to be ready or to end", async || {
        let is_ready = get(&url).send().await.is_ok_and(|answer| answer.status() == 200);
        (is_ready || cluster.process(member).has_ended()).then_some(()).ok_or("neither")
    })
    .await;
    if cluster.process(member).has_ended() {
        return Err(cluster.until_ended(member).await.stderr);
    }
    let lost = lost_tenants(&cluster.admin(), acknowledged).await;
    cluster.stop_member(1, Signal::KILL).await;
    unfinished.retain(|file| file.exists());
    assert!(unfinished.is_empty(), "{unfinished:?} are left");
    if lost.is_empty() { Ok(()) } else { Err(format!("{lost:?} are lost")) }
}

async fn fail_at_each(syncs: impl Iterator<Item = u64>, seed: u64) {
    let (mut cluster, mut written) = (prepare(1).await, 0);
    for nth in syncs {
        cluster.disk(1).wipe();
        let editor = Editor::start([cluster.admin_at(1)]);
        run_until_sync(&mut cluster, 1, nth, seed * 1001 + nth).await;
        let acknowledged = editor.stop().await;
        assert_eq!(
            start_again(&mut cluster, &acknowledged).await,
            Ok(()),
            "sync {nth}, seed {seed}"
        );
        written = acknowledged.len();
    }
    assert!(written > 2, "the last run ended before its first snapshot");
}

#[tokio::test]
async fn a_lone_member_keeps_its_writes_when_the_power_fails_during_a_sync() {
    for seed in seeds(1) {
        fail_at_each((4..=SYNCS).step_by(7), seed).await;
    }
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn a_lone_member_keeps_its_writes_during_whichever_sync_the_power_fails() {
    for seed in seeds(4) {
        fail_at_each(1..=SYNCS, seed).await;
    }
}

#[tokio::test]
async fn a_sync_that_is_taken_out_is_caught() {
    let mut cluster = prepare(1).await;
    for kind in ["data", "file", "directory"] {
        cluster.disk(1).wipe();
        let mut command = cluster.member_command(1);
        command.env("DISK_IGNORES", kind);
        cluster.spawn(Party::Member(1), command).await;
        let editor = Editor::start([cluster.admin()]);
        editor.until_more(2).await;
        cluster.cut_power(&[1], 0).await;
        let outcome = start_again(&mut cluster, &editor.stop().await).await;
        assert!(outcome.is_err(), "nothing is lost without the syncs of a {kind}");
    }
}

#[tokio::test]
async fn no_acknowledged_write_is_lost_with_the_power_of_one_member_or_of_all() {
    for seed in seeds(1) {
        println!("seed {seed}");
        let (mut cluster, mut dice) = (prepare(3).await, Dice::new(seed));
        cluster.start_members(&ALL).await;
        let editor = Editor::start(ALL.map(|seat| cluster.admin_at(seat)));
        for are_all_cut in [false, true] {
            editor.until_more(dice.number(1..=20)).await;
            let one = dice.pick(&[cluster.leader().await, cluster.follower().await]);
            let seats = if are_all_cut { &ALL[..] } else { &[one] };
            cluster.cut_power(seats, dice.number(0..=1000) as u64).await;
            if !are_all_cut {
                editor.until_more(dice.number(1..=20)).await;
            }
            cluster.start_members(seats).await;
        }
        editor.until_more(1).await;
        assert_eq!(lost_tenants(&cluster.admin(), &editor.stop().await).await, [""; 0]);
    }
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn a_member_starts_again_during_whichever_sync_of_catching_up_the_power_fails() {
    for seed in seeds(2) {
        let mut cluster = prepare(3).await;
        cluster.start_members(&ALL).await;
        let seat = cluster.follower().await;
        cluster.cut_power(&[seat], seed).await;
        let editor = Editor::start([cluster.admin()]);
        for nth in 1..=SYNCS / 3 {
            // It falls so far behind that it is sent a snapshot.
            editor.until_more(15).await;
            run_until_sync(&mut cluster, seat, nth, seed * 1001 + nth).await;
        }
        let acknowledged = editor.stop().await;
        cluster.start_members(&[seat]).await;
        cluster.make_leader(seat).await;
        assert_eq!(lost_tenants(&cluster.admin(), &acknowledged).await, [""; 0]);
    }
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn a_cluster_forms_during_whichever_sync_of_its_founder_the_power_fails() {
    for nth in 1..=SYNCS {
        println!("sync {nth}");
        let mut cluster = prepare(3).await;
        cluster.spawn_member(2).await;
        cluster.spawn_member(3).await;
        let editor = Editor::start([cluster.admin()]);
        run_until_sync(&mut cluster, 1, nth, nth).await;
        cluster.cut_power(&[2, 3], nth).await;
        cluster.start_members(&ALL).await;
        editor.until_more(1).await;
        assert_eq!(lost_tenants(&cluster.admin(), &editor.stop().await).await, [""; 0]);
    }
}
