use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::testing::{StoreBuilder, Suite, blank_ent, log_id};
use openraft::{RaftLogReader, RaftSnapshotBuilder, StorageError, Vote};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;
use tokio::sync::watch;

use super::directory::Store;
use super::error::StoreError;
use super::log::LogStore;
use super::machine::StateMachine;
use crate::raft::{MemberInfo, RaftId, Types};
use crate::vault::KeyFingerprint;

const CASES: usize = 60;

fn key() -> [KeyFingerprint; 1] {
    [KeyFingerprint("key".into())]
}

struct Fresh;

impl StoreBuilder<Types, LogStore, StateMachine, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, LogStore, StateMachine), StorageError<RaftId>> {
        let directory = TempDir::new().unwrap();
        let mut store = Store::open(directory.path(), 1, &key()).unwrap();
        // The suite purges entries that no snapshot has.
        store.log.snapshot_end = watch::channel(Some(log_id(u64::MAX, 0, 0))).1;
        Ok((directory, store.log, store.machine))
    }
}

#[test]
fn the_store_passes_openrafts_suite() {
    Suite::test_all(Fresh).unwrap();
}

/// A directory with a vote, a snapshot, and a log that continues it.
async fn used_directory() -> TempDir {
    let (directory, mut log, mut machine) = Fresh.build().await.unwrap();
    let entries = || (1..=200).map(|index| blank_ent::<Types>(1, 1, index));
    log.save_vote(&Vote::new(1, 1)).await.unwrap();
    log.blocking_append(entries()).await.unwrap();
    machine.apply(entries().take(100)).await.unwrap();
    machine.build_snapshot().await.unwrap();
    log.purge(log_id(1, 1, 100)).await.unwrap();
    directory
}

fn refusal(directory: &TempDir, member_id: u64, key: &[KeyFingerprint]) -> String {
    Store::open(directory.path(), member_id, key).err().expect("a refusal").to_string()
}

fn rewrite(directory: &TempDir, name: &str, from: &[u8], to: &[u8]) {
    let path = directory.path().join(name);
    let mut bytes = std::fs::read(&path).unwrap();
    let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(from)).collect();
    assert!(!places.is_empty());
    for at in places {
        bytes[at..at + to.len()].copy_from_slice(to);
    }
    std::fs::write(path, bytes).unwrap();
}

#[tokio::test]
async fn everything_survives_reopening() {
    let directory = used_directory().await;
    let mut store = Store::open(directory.path(), 1, &key()).unwrap();
    assert_eq!(store.log.read_vote().await.unwrap(), Some(Vote::new(1, 1)));
    assert_eq!(store.log.get_log_state().await.unwrap().last_log_id, Some(log_id(1, 1, 200)));
    assert_eq!(store.machine.replica().last_applied(), Some(log_id(1, 1, 100)));
    assert!(refusal(&directory, 1, &key()).contains("in use by another Belfry process"));
}

#[tokio::test]
async fn another_members_or_a_newer_directory_is_refused() {
    let directory = used_directory().await;
    assert!(refusal(&directory, 2, &key()).ends_with("belongs to member 1, but --id is 2"));
    let other_key = [KeyFingerprint("other".into())];
    assert!(refusal(&directory, 1, &other_key).starts_with("BELFRY_ENCRYPTION_KEY is not the key"));
    rewrite(&directory, "member.json", b"\"format\": 1", b"\"format\": 3");
    assert!(refusal(&directory, 1, &key()).contains("has format 3, from a newer Belfry"));
}

#[tokio::test]
async fn damage_to_any_file_is_refused() {
    let damages: [&dyn Fn(&TempDir); 6] = [
        &|directory| std::fs::remove_file(directory.path().join("member.json")).unwrap(),
        &|directory| std::fs::remove_file(directory.path().join("log.redb")).unwrap(),
        &|directory| std::fs::remove_file(directory.path().join("snapshot")).unwrap(),
        &|directory| std::fs::write(directory.path().join("log.redb"), "").unwrap(),
        &|directory| rewrite(directory, "snapshot", b"\"index\":100", b"\"index\":101"),
        &|directory| rewrite(directory, "log.redb", b"\"index\":200", b"\"index\":209"),
    ];
    for (case, damage) in damages.iter().enumerate() {
        let directory = used_directory().await;
        damage(&directory);
        let refusal = refusal(&directory, 1, &key());
        assert!(refusal.contains("is damaged"), "case {case}: {refusal}");
    }
}

#[tokio::test]
async fn entries_are_purged_only_once_their_snapshot_is_on_disk() {
    let directory = used_directory().await;
    let Store { mut log, mut machine, .. } = Store::open(directory.path(), 1, &key()).unwrap();
    machine.apply([blank_ent::<Types>(1, 1, 150)]).await.unwrap();
    let (mut reader, through) = (log.clone(), log_id(1, 1, 150));
    let saving = async {
        // Writes take turns, so a purge that had not waited would be over.
        reader.save_vote(&Vote::new(2, 1)).await.unwrap();
        let purged = reader.get_log_state().await.unwrap().last_purged_log_id;
        assert_eq!(purged, Some(log_id(1, 1, 100)));
        machine.build_snapshot().await.unwrap();
    };
    tokio::join!(log.purge(through), saving).0.unwrap();
    drop(machine);
    assert!(log.purge(log_id(1, 1, 200)).await.is_err());
}

/// All that Raft can learn from a directory.
async fn contents(directory: &TempDir) -> Result<String, StoreError> {
    let Store { mut log, machine, identity, .. } = Store::open(directory.path(), 1, &key())?;
    let (vote, state) = (log.read_vote().await.unwrap(), log.get_log_state().await.unwrap());
    let entries = log.try_get_log_entries(..).await.unwrap();
    let (identity, applied) = (identity.read().clone(), machine.replica().last_applied());
    Ok(format!("{identity:?} {vote:?} {state:?} {applied:?} {entries:?}"))
}

fn copy_of(directory: &TempDir) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in std::fs::read_dir(directory).unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

#[tokio::test]
async fn a_flipped_bit_or_a_lost_end_is_refused_or_changes_nothing() {
    let stopped = used_directory().await;
    let mut store = Store::open(stopped.path(), 1, &key()).unwrap();
    store.log.save_vote(&Vote::new(2, 1)).await.unwrap();
    let crashed = copy_of(&stopped);
    drop(store);
    let (intact, mut refusals) = (contents(&copy_of(&stopped)).await.unwrap(), 0);
    let mut rng = StdRng::seed_from_u64(1);
    for case in 0..CASES {
        let directory = copy_of([&stopped, &crashed][case % 2]);
        let names = ["member.json", "snapshot", "log.commits", "log.redb", "log.redb", "log.redb"];
        let path = directory.path().join(names.choose(&mut rng).unwrap());
        let mut bytes = std::fs::read(&path).unwrap();
        // Most of the log is unused, and its header decides most.
        let reach = if rng.random() { 320 } else { bytes.len() };
        let used: Vec<_> = (0..bytes.len().min(reach)).filter(|&at| bytes[at] != 0).collect();
        let at = *used.choose(&mut rng).unwrap();
        if rng.random_bool(0.2) {
            bytes.truncate(at);
        } else {
            bytes[at] ^= 1 << rng.random_range(0..8);
        }
        std::fs::write(&path, bytes).unwrap();
        match contents(&directory).await {
            Ok(found) => assert!(found == intact, "case {case}: {path:?} opened wrong, at {at}"),
            Err(StoreError::Damaged { .. } | StoreError::Newer { .. }) => refusals += 1,
            Err(other) => panic!("case {case}: {other}"),
        }
    }
    assert!((CASES / 4..CASES).contains(&refusals), "{refusals} refusals");
}

#[test]
fn members_are_stored_under_the_names_that_every_release_reads() {
    let directory = TempDir::new().unwrap();
    Store::open(directory.path(), 7, &key()).unwrap();
    let file = std::fs::read(directory.path().join("member.json")).unwrap();
    let identity: serde_json::Value = serde_json::from_slice(&file).unwrap();
    assert_eq!((&identity["seat"], &identity["was_seated"]), (&7.into(), &false.into()));

    let member = MemberInfo { id: 7, address: "a:1".into() };
    assert_eq!(serde_json::to_string(&member).unwrap(), r#"{"number":7,"address":"a:1"}"#);
}
