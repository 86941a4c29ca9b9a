//! `log.commits`: how many commits the log has had, kept outside it.
//!
//! One flipped bit makes redb open at its last commit but one, without a word. This count shows
//! that. It is written after each commit and never synced, so it may lag, and is never ahead.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

pub(super) struct CommitCount(File);

impl CommitCount {
    /// Zero if the file is missing or damaged, since the log is whole without it.
    pub(super) fn read(path: &Path) -> u64 {
        let bytes = std::fs::read(path).unwrap_or_default();
        let count = bytes.first_chunk().copied().map_or(0, u64::from_be_bytes);
        if bytes == encode(count) { count } else { 0 }
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(path).map(Self)
    }

    pub(super) fn write(&self, count: u64) -> io::Result<()> {
        self.0.write_all_at(&encode(count), 0)
    }
}

/// The count, and its complement as a check.
fn encode(count: u64) -> Vec<u8> {
    [count.to_be_bytes(), (!count).to_be_bytes()].concat()
}
