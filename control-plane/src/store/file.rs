//! Reads the files that state their format.

use std::path::Path;

use super::error::StoreError;
use crate::state::{FIRST_FORMAT, FORMAT};

/// Parses a JSON object that has a `format`, which is checked first: a newer one may have any shape.
pub(super) fn parse_versioned<T: serde::de::DeserializeOwned>(
    json: &[u8],
    path: &Path,
) -> Result<T, StoreError> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format: u32,
    }
    let damaged = |error| StoreError::damaged(path, error);
    match serde_json::from_slice::<Versioned>(json).map_err(damaged)?.format {
        ..FIRST_FORMAT => Err(StoreError::damaged(path, "no release has written its format")),
        FIRST_FORMAT..=FORMAT => serde_json::from_slice(json).map_err(damaged),
        found => Err(StoreError::Newer { path: path.to_owned(), found }),
    }
}

pub(super) fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>, StoreError> {
    match std::fs::read(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(StoreError::io(path)),
    }
}
