//! Why a write has failed.

use std::time::Duration;

use serde_json::Value;
use tonic::Status;

use crate::vault::{MissingKey, Unopenable};

/// For a write to commit, retries included.
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum WriteError {
    #[error("not found")]
    NotFound,
    #[error("invalid tenant: {0}")]
    Invalid(Value),
    /// It cannot be done as things stand, and nothing changed.
    #[error("{0}")]
    Refused(String),
    /// The tenant is not as the request's precondition says.
    #[error("{0}")]
    Stale(&'static str),
    #[error(
        "The control plane has no leader with a quorum; if this was a change, it may or may not have applied"
    )]
    NoQuorum,
    #[error("Node {0} has not confirmed it; try again")]
    Unconfirmed(String),
    #[error("It is stored, but node {0} runs an older release and ignores it until it is upgraded")]
    OlderNode(String),
    #[error(transparent)]
    Unopenable(#[from] Unopenable),
    #[error(transparent)]
    MissingKey(#[from] MissingKey),
}

impl From<WriteError> for Status {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NotFound => Self::not_found(error.to_string()),
            WriteError::NoQuorum | WriteError::Unconfirmed(_) | WriteError::OlderNode(_) => {
                Self::unavailable(error.to_string())
            }
            _ => Self::failed_precondition(error.to_string()),
        }
    }
}
