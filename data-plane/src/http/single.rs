//! `POST /api/broadcast/:topic/events/:event`: one broadcast, whose payload is the body, untouched.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use belfry_shared::http::{Failure, read_body};
use serde_json::json;

use super::{OVER_RATE, OVERSIZED, gate, publish, query_value, too_many};
use crate::protocol::{Broadcast, Encoding, MAX_NAME_BYTES, Topic};
use crate::tenant::{Directory, Rate};

pub(super) async fn broadcast(
    State(directory): State<Arc<Directory>>,
    Path((name, event)): Path<(String, String)>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Response {
    let Some(encoding) = encoding(&headers) else {
        let refusal = "Unsupported Media Type. Use application/json or application/octet-stream";
        return Failure::error(StatusCode::UNSUPPORTED_MEDIA_TYPE, refusal).into_response();
    };
    // Read from the query alone: a key in the body is the user's data.
    let is_true =
        |name| query_value(&uri, name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    let is_private = is_true("private");
    let wants_persist = is_true("persist") || query_value(&uri, "persist[ttl]").is_some();

    gate::guarded(&directory, &headers, |tenant| async move {
        let body = read_body(body, &tenant.node.settings.timings).await?;
        if tenant.is_oversized(body.len()) {
            return Err(Failure::invalid(json!({"payload": [OVERSIZED]})));
        } else if name.len() > MAX_NAME_BYTES {
            return Err(Failure::invalid(json!({"topic": ["is too long"]})));
        } else if event.len() > MAX_NAME_BYTES {
            return Err(Failure::invalid(json!({"event": ["is too long"]})));
        } else if wants_persist && !is_private {
            return Err(Failure::invalid(
                json!({"persist": ["can only be used on private channels"]}),
            ));
        }
        let payload = if encoding == Encoding::Json && body.is_empty() { b"{}" } else { &*body };
        let broadcast = Broadcast::framed(&event, encoding, payload)
            .map_err(|_| Failure::bad_json("it must be one value, at most 256 deep, in UTF-8"))?;
        if tenant.usage.is_tripped(Rate::Events) {
            return Err(too_many(OVER_RATE));
        }
        publish(&tenant, vec![(Topic::named(&name, is_private), broadcast)]).await
    })
    .await
}

fn encoding(headers: &HeaderMap) -> Option<Encoding> {
    let Some(content_type) = headers.get(header::CONTENT_TYPE) else { return Some(Encoding::Json) };
    match content_type.to_str().ok()?.split(';').next()?.trim().to_ascii_lowercase().as_str() {
        "application/json" => Some(Encoding::Json),
        "application/octet-stream" => Some(Encoding::Bytes),
        _ => None,
    }
}
