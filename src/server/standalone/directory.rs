//! The data directory of `belfry standalone`: a member's directory, and the key that opens it.

use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use belfry_shared::file::{create_private_directory, write_private};
use secrecy::SecretString;

use crate::secrets;
use crate::server::one_process::CONTROL_PLANE_DIRECTORY;

/// In the form that `BELFRY_ENCRYPTION_KEY_FILE` takes.
const KEY_FILE: &str = "encryption.key";

pub(super) struct Directory<'a> {
    path: &'a Path,
    /// Without it, two first starts could each write a key.
    _lock: File,
}

impl<'a> Directory<'a> {
    pub(super) fn open(path: &'a Path) -> anyhow::Result<Self> {
        let unusable = || format!("cannot use {} (--data-dir)", path.display());
        let created = create_private_directory(path);
        let lock = created.and_then(|()| File::open(path)).with_context(unusable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("{} (--data-dir) is in use by another Belfry process", path.display())
            }
            Err(TryLockError::Error(cause)) => Err(cause).with_context(unusable),
        }
    }

    /// The one that the first start made.
    pub(super) fn encryption_key(&self) -> anyhow::Result<SecretString> {
        let file = self.path.join(KEY_FILE);
        if !file.exists() {
            ensure!(
                !self.path.join(CONTROL_PLANE_DIRECTORY).exists(),
                "{} has data but no {KEY_FILE}; set the BELFRY_ENCRYPTION_KEY that wrote it, or choose another --data-dir",
                self.path.display()
            );
            write_private(&file, &[secrets::generate().as_bytes(), b"\n"])
                .with_context(|| format!("cannot write {} (--data-dir)", file.display()))?;
        }
        secrets::read(&file).with_context(|| format!("cannot read {}", file.display()))
    }
}
