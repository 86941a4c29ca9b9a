//! The routes that clients call, both bare and under the paths of Supabase's gateway.

mod batch;
mod gate;
mod private;
mod single;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get, post};
use belfry_shared::http::{Failure, MAX_BODY_BYTES, read_body_while};
use belfry_shared::step_span;
use belfry_shared::trace::TraceParent;
use tokio::time::timeout;
use tower_http::cors::{AllowHeaders, Any, CorsLayer};
use tracing::Instrument;

use crate::budget::Charge;
use crate::hub::{Parcel, Source};
use crate::protocol::wire::Message;
use crate::protocol::{Broadcast, Topic};
use crate::socket::handshake;
use crate::tenant::{Directory, Sender, Tenant};

/// The longest that Chromium keeps a preflight's answer.
const PREFLIGHT_LIFE: Duration = Duration::from_secs(7200);

const OVERSIZED: &str = "Payload size exceeds tenant limit";
const OVER_RATE: &str = "You have exceeded your rate limit";

pub(crate) fn router(directory: Arc<Directory>) -> Router {
    let cors = CorsLayer::new()
        .allow_origin(Any)
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(gate::RATE_HEADERS)
        .max_age(PREFLIGHT_LIFE);
    // The layer answers preflights, but only those that are routed to it.
    let preflight = || async {};
    // Each path in full, since nesting would rebuild every request's URI.
    let with_api = |router: Router<_>, prefix: &str| {
        let single = format!("{prefix}/api/broadcast/{{topic}}/events/{{event}}");
        router
            .route(&format!("{prefix}/api/ping"), get(gate::ping).options(preflight))
            .route(&format!("{prefix}/api/broadcast"), post(batch::broadcast).options(preflight))
            .route(&single, post(single::broadcast).options(preflight))
    };
    ["", "/realtime/v1"]
        .into_iter()
        .fold(Router::new(), with_api)
        .layer(cors)
        .route("/socket/websocket", any(handshake))
        .route("/realtime/v1/websocket", any(handshake))
        .with_state(directory)
}

pub(crate) fn host(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::HOST)?.to_str().ok()
}

/// The refusal of a host whose tenant cannot be had. Clients match on its body, so the tenant that
/// was looked up goes into a header.
pub(crate) fn without_tenant(
    directory: &Directory,
    headers: &HeaderMap,
    refusal: Failure,
) -> Response {
    let looked_up = directory.looked_up_for(host(headers));
    tracing::warn!(looked_up, "cannot find the tenant of a request's host");
    ([("x-tenant-looked-up", looked_up)], refusal).into_response()
}

pub(crate) fn query_value<'a>(uri: &'a Uri, name: &str) -> Option<Cow<'a, str>> {
    // Decodes no other value, since one of them is a token.
    let decode = |text: &'a str| form_urlencoded::parse(text.as_bytes()).next();
    let is_named = |pair: &&'a str| {
        let key = pair.split_once('=').map_or(*pair, |(key, _)| key);
        decode(key).is_some_and(|(key, _)| key == name)
    };
    decode(uri.query()?.rsplit('&').find(is_named)?).map(|(_, value)| value)
}

/// The headers that `is_shown` picks, as policies see them in `request.headers`.
pub(crate) fn headers_json(headers: &HeaderMap, is_shown: impl Fn(&str) -> bool) -> String {
    let shown = headers.iter().filter(|(name, _)| is_shown(name.as_str()));
    let members = shown
        .map(|(name, value)| (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into()));
    serde_json::Value::Object(members.collect()).to_string()
}

fn too_many(message: &str) -> Failure {
    Failure::message(StatusCode::TOO_MANY_REQUESTS, message)
}

/// The body counts toward the memory budget as it comes, and until the charge is dropped.
async fn read_body(body: Body, tenant: &Tenant) -> Result<(Bytes, Charge), Failure> {
    let (mut charge, patience) =
        (tenant.budget.reserve(0), tenant.node.settings.timings.request_body);
    let has_room = |bytes| {
        let refusal = || too_many("The server has no room for a large body now");
        charge.hold_input(bytes).then_some(()).ok_or_else(refusal)
    };
    Ok((read_body_while(body, MAX_BODY_BYTES, patience, has_room).await?, charge))
}

/// Publishes all of a request's broadcasts, in order, or none.
async fn publish(
    tenant: &Tenant,
    sender: Sender,
    broadcasts: Vec<(Topic, Broadcast)>,
) -> Result<StatusCode, Failure> {
    let parcel = |(topic, broadcast)| Parcel {
        sender: Some(sender),
        ..Message::new(topic, broadcast).coming_from(Source::Http)
    };
    let span = step_span!("publish", broadcasts = broadcasts.len());
    let is_alone = broadcasts.len() == 1;
    let mut parcels: Vec<_> = broadcasts.into_iter().map(parcel).collect();
    if let Some(only) = parcels.pop_if(|_| is_alone) {
        parcels.extend(span.in_scope(|| tenant.try_publish(only, TraceParent::current())));
    }
    if !parcels.is_empty() {
        let patience = tenant.node.settings.timings.http_credit;
        // Boxed, so that the usual request's future stays small.
        let waiting = Box::pin(timeout(patience, tenant.publish(parcels)).instrument(span));
        waiting
            .await
            .map_err(|_| too_many("Subscribers are not keeping up with these broadcasts"))?;
    }
    Ok(StatusCode::ACCEPTED)
}
