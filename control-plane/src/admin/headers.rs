//! The headers of the routes that write a tenant: preconditions, and slots that were left behind.

use axum::http::{HeaderMap, HeaderName, StatusCode, header};
use belfry_shared::http::Failure;

use super::request::Answer;
use crate::leader::LeftSlots;
use crate::tenant::TenantRecord;
use crate::tenant_store::Precondition;

/// Its value is the SQL that drops them. It is a header because a deletion's answer has no body.
pub const DROP_SLOTS_HEADER: &str = "x-drop-slots";

/// On the answer to a call that was sent again, which cannot tell what the first attempt left behind.
pub const REPEATED_HEADER: &str = "x-repeated";

pub(super) fn drop_slots(left: Option<LeftSlots>) -> Option<[(&'static str, String); 1]> {
    left.map(|left| [(DROP_SLOTS_HEADER, left.sql)])
}

pub(super) fn etag(tenant: &TenantRecord) -> [(HeaderName, String); 1] {
    [(header::ETAG, format!("\"{:016x}\"", tenant.revision))]
}

pub(super) fn precondition(headers: &HeaderMap) -> Answer<Precondition> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default().trim());
    let precondition = match (text(header::IF_MATCH), text(header::IF_NONE_MATCH)) {
        (None, None) => Some(Precondition::None),
        (None, Some("*")) => Some(Precondition::Absent),
        (Some("*"), None) => Some(Precondition::Present),
        (Some(tag), None) => revision(tag).map(Precondition::Revision),
        _ => None,
    };
    let cause = "Give either If-Match with * or one ETag of the tenant, or If-None-Match: *";
    precondition.ok_or_else(|| Failure::message(StatusCode::BAD_REQUEST, cause))
}

/// A proxy that compresses answers marks their tags as weak, or appends to them.
fn revision(tag: &str) -> Option<u64> {
    let digits = tag.trim_start_matches("W/").trim_matches('"').split('-').next()?;
    u64::from_str_radix(digits, 16).ok()
}
