//! What the routes share: reading a request, finding its tenant, and turning errors into answers.

use std::sync::Arc;

use axum::body::Body;
use axum::http::StatusCode;
use belfry_shared::http::{Failure, read_body};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::consensus::{WRITE_TIMEOUT, WriteError};
use crate::member::Member;
use crate::tenant::TenantRecord;

pub(super) type Answer<T> = Result<T, Failure>;

pub(super) async fn read_json(member: &Member, body: Body) -> Answer<Value> {
    let body = read_body(body, &member.settings.timings).await?;
    // Some editors start a file with a byte-order mark.
    let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
    serde_json::from_slice(json).map_err(Failure::bad_json)
}

/// The 422 for one field.
pub(super) fn invalid(field: &str, error: &str) -> Failure {
    Failure::invalid(json!({field: [error]}))
}

pub(super) async fn find_tenant(member: &Member, id: &str) -> Answer<Arc<TenantRecord>> {
    confirm_leadership(member).await?;
    member.consensus.replica.tenant(&id.to_ascii_lowercase()).ok_or_else(Failure::not_found)
}

/// Makes sure that no other leader has taken writes that this one's reads would miss.
pub(super) async fn confirm_leadership(member: &Member) -> Result<(), WriteError> {
    let confirmed = timeout(WRITE_TIMEOUT, member.consensus.raft.ensure_linearizable()).await;
    confirmed.ok().and_then(Result::ok).map(drop).ok_or(WriteError::NoQuorum)
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::NotFound => Self::not_found(),
            WriteError::Invalid(errors) => Self::invalid(errors),
            WriteError::Refused(_) => Self::message(StatusCode::CONFLICT, error),
            WriteError::Stale(_) => Self::message(StatusCode::PRECONDITION_FAILED, error),
            WriteError::NoQuorum | WriteError::Unconfirmed(_) | WriteError::OlderNode(_) => {
                Self::message(StatusCode::SERVICE_UNAVAILABLE, error)
            }
            WriteError::Unopenable(_) | WriteError::MissingKey(_) => {
                Self::message(StatusCode::INTERNAL_SERVER_ERROR, error)
            }
        }
    }
}
