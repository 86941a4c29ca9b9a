//! The routes that clients call, both bare and under the paths of Supabase's gateway.

mod request;
mod rest;
mod socket;

use std::sync::Arc;

use axum::Router;
use axum::routing::any;

use crate::tenant::Directory;

pub(crate) fn router(directory: Arc<Directory>) -> Router {
    rest::router()
        .route("/socket/websocket", any(socket::handshake))
        .route("/realtime/v1/websocket", any(socket::handshake))
        .with_state(directory)
}
