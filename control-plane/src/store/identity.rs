//! `member.json`: who this member is.

use std::path::Path;

use belfry_shared::file::write_private;
use serde::{Deserialize, Serialize};

use super::{FORMAT, StoreError, parse_versioned, read_if_present};
use crate::raft::RaftId;
use crate::vault::KeyFingerprint;

pub(super) const FILE_NAME: &str = "member.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    format: u32,
    pub(crate) seat: u64,
    pub(crate) raft_id: RaftId,
    /// Of the cluster that it formed, or is joining.
    pub(crate) cluster_id: Option<u64>,
    /// It has been a voter. If it is none now, it was removed and must not take its seat back.
    pub(crate) was_seated: bool,
    pub(crate) key_fingerprint: KeyFingerprint,
}

impl Identity {
    pub(super) fn new(seat: u64, key_fingerprint: KeyFingerprint) -> Self {
        Self {
            format: FORMAT,
            seat,
            raft_id: rand::random(),
            cluster_id: None,
            was_seated: false,
            key_fingerprint,
        }
    }

    /// Refuses an identity that was made for another seat, or with another key.
    pub(super) fn load(
        directory: &Path,
        seat: u64,
        key: &KeyFingerprint,
    ) -> Result<Option<Self>, StoreError> {
        let path = directory.join(FILE_NAME);
        let Some(json) = read_if_present(&path)? else { return Ok(None) };
        let identity: Self = parse_versioned(&json, &path)?;
        let path = directory.to_owned();
        if identity.key_fingerprint != *key {
            Err(StoreError::WrongKey(path))
        } else if identity.seat != seat {
            Err(StoreError::WrongSeat { path, found: identity.seat, given: seat })
        } else {
            Ok(Some(identity))
        }
    }

    pub(crate) fn save(&self, directory: &Path) -> Result<(), StoreError> {
        let path = directory.join(FILE_NAME);
        let json = serde_json::to_vec_pretty(self).expect("an identity is plain data");
        write_private(&path, &[&json, b"\n"]).map_err(StoreError::io(&path))
    }
}
