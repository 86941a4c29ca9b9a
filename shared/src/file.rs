//! Writes files that hold secrets or state.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

/// Of a file that is yet to take its place.
const UNFINISHED: &str = ".tmp";

/// Makes a directory for its owner alone, and any that are missing above it. They outlast a loss
/// of power.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|it| !it.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    path.ancestors().skip(1).take(missing).try_for_each(|above| File::open(above)?.sync_all())
}

/// Replaces `path` with `parts`, readable by its owner alone. After a crash the file is the old
/// one or the new one, never a mix.
pub fn write_private(path: &Path, parts: &[&[u8]]) -> io::Result<()> {
    replace(path, |mut file| parts.iter().try_for_each(|part| file.write_all(part)))
}

/// The same, with whatever `fill` writes to an empty file.
pub fn replace(path: &Path, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let file = tempfile::NamedTempFile::with_prefix_in(UNFINISHED, directory)?;
    fill(file.as_file())?;
    file.as_file().sync_all()?;
    file.persist(&path)?;
    File::open(directory)?.sync_all()
}

/// Removes what a crash during [`replace`] has left, in a directory that nobody else writes to.
pub fn remove_unfinished(directory: &Path) -> io::Result<()> {
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_name().to_string_lossy().starts_with(UNFINISHED) && entry.path().is_file() {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
