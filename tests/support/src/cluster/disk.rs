//! A member's disk, which loses what was not synced when its power is cut.
//!
//! `disk.c` records the member's own calls to sync, so the binary has no code for this.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::TempDir;

/// It is written whole or not at all.
const SECTOR: usize = 512;

static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();

pub struct Disk {
    pub(super) data: PathBuf,
    pub(super) records: PathBuf,
}

impl Disk {
    /// The process is to have its syncs recorded.
    pub(super) fn attach(&self, command: &mut Command) {
        fs::create_dir_all(&self.records).unwrap();
        let library = self.records.with_file_name("disk.so");
        if !library.exists() {
            fs::write(&library, LIBRARY.get_or_init(compile)).unwrap();
        }
        command.env("LD_PRELOAD", library).env("DISK_RECORDS", &self.records);
    }

    pub fn wipe(&self) {
        for directory in [&self.data, &self.records].into_iter().filter(|it| it.exists()) {
            fs::remove_dir_all(directory).unwrap();
        }
    }

    /// Once the member is dead. An even seed loses all that was not synced, and an odd one keeps
    /// each such sector, length and name by chance.
    pub fn lose_power(&self, seed: u64) {
        let has_records = fs::read_dir(&self.records).is_ok_and(|mut it| it.next().is_some());
        assert!(
            has_records || !self.data.join("member.json").exists(),
            "no sync was recorded: that needs `Plan::with_disks` and a binary that is linked dynamically"
        );
        let mut rng = StdRng::seed_from_u64(seed);
        let mut is_kept = || seed % 2 == 1 && rng.random();
        let above = self.synced_names(self.data.parent().unwrap());
        let is_there = self.data.exists() && (above.contains_key(&name(&self.data)) || is_kept());
        let files = is_there.then(|| self.surviving_files(&mut is_kept));
        self.wipe();
        if let Some(files) = files {
            self.put_on_disk(files);
        }
    }

    fn surviving_files(&self, is_kept: &mut impl FnMut() -> bool) -> BTreeMap<String, Vec<u8>> {
        let paths = fs::read_dir(&self.data).unwrap().map(|entry| entry.unwrap().path());
        let present: BTreeMap<_, _> = paths.map(|path| (name(&path), inode(&path))).collect();
        let synced = self.synced_names(&self.data);
        let mut files = BTreeMap::new();
        for name in present.keys().chain(synced.keys()).collect::<BTreeSet<_>>() {
            let (inode, path) = match is_kept() {
                true => (present.get(name), self.data.join(name)),
                false => (synced.get(name), self.link(synced.get(name).copied().unwrap_or(0))),
            };
            if let Some(&inode) = inode {
                let before = fs::read(self.record(inode)).unwrap_or_default();
                files.insert(name.clone(), mix(before, &fs::read(path).unwrap(), is_kept));
            }
        }
        files
    }

    /// As files that have been synced.
    fn put_on_disk(&self, files: BTreeMap<String, Vec<u8>>) {
        fs::create_dir(&self.data).unwrap();
        fs::create_dir(&self.records).unwrap();
        let line = |path: &Path| format!("{} {}\n", inode(path), name(path));
        let mut lines = String::new();
        for (name, bytes) in files {
            let path = self.data.join(name);
            fs::write(&path, &bytes).unwrap();
            fs::write(self.record(inode(&path)), bytes).unwrap();
            fs::hard_link(&path, self.link(inode(&path))).unwrap();
            lines += &line(&path);
        }
        fs::write(self.record(inode(&self.data)), lines).unwrap();
        fs::write(self.record(inode(self.data.parent().unwrap())), line(&self.data)).unwrap();
    }

    /// With their inodes.
    fn synced_names(&self, directory: &Path) -> BTreeMap<String, u64> {
        let lines = fs::read_to_string(self.record(inode(directory))).unwrap_or_default();
        let entries = lines.lines().map(|line| line.split_once(' ').unwrap());
        entries.map(|(inode, name)| (name.into(), inode.parse().unwrap())).collect()
    }

    fn record(&self, inode: u64) -> PathBuf {
        self.records.join(inode.to_string())
    }

    fn link(&self, inode: u64) -> PathBuf {
        self.record(inode).with_extension("link")
    }
}

fn mix(mut synced: Vec<u8>, written: &[u8], is_kept: &mut impl FnMut() -> bool) -> Vec<u8> {
    if is_kept() {
        synced.resize(written.len(), 0);
    }
    for (old, new) in synced.chunks_mut(SECTOR).zip(written.chunks(SECTOR)) {
        if old != new && is_kept() {
            let length = old.len().min(new.len());
            old[..length].copy_from_slice(&new[..length]);
        }
    }
    synced
}

fn name(path: &Path) -> String {
    path.file_name().unwrap().to_str().unwrap().into()
}

fn inode(path: &Path) -> u64 {
    fs::metadata(path).unwrap().ino()
}

/// With the compiler that Rust links with.
fn compile() -> Vec<u8> {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("disk.c"), include_str!("disk.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-pthread", "-o", "disk.so", "disk.c"]).current_dir(&dir);
    let output = compiler.output().expect("these tests need cc");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::read(dir.path().join("disk.so")).unwrap()
}
