//! Writes files that hold secrets or state.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

/// Replaces `path` with `parts`, readable by its owner alone. After a crash the file is the old
/// one or the new one, never a mix.
pub fn write_private(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    for part in parts {
        file.write_all(part)?;
    }
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(directory)?.sync_all()
}
