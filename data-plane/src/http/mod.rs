//! The routes that clients call, both bare and under the paths of Supabase's gateway.

mod batch;
mod gate;
mod single;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use axum::routing::{any, get, post};
use belfry_shared::http::Failure;
use tower_http::cors::{AllowHeaders, Any, CorsLayer};

use crate::hub::{Publication, Source};
use crate::protocol::{Broadcast, Topic};
use crate::socket::handshake;
use crate::tenant::{Directory, Tenant};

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
    let api = Router::new()
        .route("/api/ping", get(gate::ping).options(preflight))
        .route("/api/broadcast", post(batch::broadcast).options(preflight))
        .route("/api/broadcast/{topic}/events/{event}", post(single::broadcast).options(preflight))
        .layer(cors);
    Router::new()
        .route("/socket/websocket", any(handshake))
        .route("/realtime/v1/websocket", any(handshake))
        .nest("/realtime/v1", api.clone())
        .merge(api)
        .with_state(directory)
}

pub(crate) fn host(headers: &HeaderMap) -> Option<&str> {
    headers.get(header::HOST)?.to_str().ok()
}

pub(crate) fn query_value<'a>(uri: &'a Uri, name: &str) -> Option<Cow<'a, str>> {
    let pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.filter(|(key, _)| key == name).last().map(|(_, value)| value)
}

fn too_many(message: &str) -> Failure {
    Failure::message(StatusCode::TOO_MANY_REQUESTS, message)
}

/// Publishes all of a request's broadcasts, in order, or none.
async fn publish(
    tenant: &Tenant,
    broadcasts: Vec<(Topic, Broadcast)>,
) -> Result<StatusCode, Failure> {
    // Only the tenant's database can say who may write to a private topic.
    if broadcasts.iter().any(|(topic, _)| topic.is_private) {
        return Err(Failure::message(
            StatusCode::UNPROCESSABLE_ENTITY,
            "Tenant database unavailable",
        ));
    }
    let publication = |(topic, broadcast)| Publication {
        topic,
        broadcast,
        source: Source::Http,
        except: None,
        ack: None,
    };
    let publishing = tenant.publish(broadcasts.into_iter().map(publication).collect());
    let published =
        tokio::time::timeout(tenant.node.settings.timings.http_credit, publishing).await;
    published.map_err(|_| too_many("Subscribers are not keeping up with these broadcasts"))?;
    Ok(StatusCode::ACCEPTED)
}
