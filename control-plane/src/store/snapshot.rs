//! The snapshot file: one line of JSON that describes the state, then the state as JSON.

use std::path::Path;

use aws_lc_rs::digest;
use belfry_shared::file::write_private;
use openraft::SnapshotMeta;
use serde::{Deserialize, Serialize};

use super::error::StoreError;
use super::file::{parse_versioned, read_if_present};
use crate::raft::{MemberInfo, RaftId};

pub(super) type Meta = SnapshotMeta<RaftId, MemberInfo>;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    meta: Meta,
    sha256: String,
}

pub(super) fn write(path: &Path, format: u32, meta: &Meta, state: &[u8]) -> Result<(), StoreError> {
    let header = Header { format, meta: meta.clone(), sha256: checksum(meta, state) };
    let header = serde_json::to_vec(&header).expect("a header is plain data");
    write_private(path, &[&header, b"\n", state]).map_err(StoreError::io(path))
}

pub(super) fn read(path: &Path) -> Result<Option<(Meta, Vec<u8>)>, StoreError> {
    let Some(mut bytes) = read_if_present(path)? else { return Ok(None) };
    let header_end = bytes.iter().position(|&byte| byte == b'\n').map_or(bytes.len(), |at| at + 1);
    let header: Header = parse_versioned(&bytes[..header_end], path)?;
    bytes.drain(..header_end);
    if header.sha256 != checksum(&header.meta, &bytes) {
        return Err(StoreError::damaged(path, "its checksum does not match"));
    }
    Ok(Some((header.meta, bytes)))
}

fn checksum(meta: &Meta, state: &[u8]) -> String {
    let mut sha256 = digest::Context::new(&digest::SHA256);
    sha256.update(&serde_json::to_vec(meta).expect("a snapshot's meta is plain data"));
    sha256.update(state);
    hex::encode(sha256.finish())
}
