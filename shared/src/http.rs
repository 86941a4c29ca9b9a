//! The HTTP listener that both planes use, and the routes that every listener answers.
//!
//! It drives hyper directly so that an upgrade gives back the `TcpStream` itself.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use crate::timings::Timings;

/// For every route that states no other.
pub const MAX_BODY_BYTES: usize = 8_000_000;

/// For the request line and all headers together, which may hold several large tokens.
const MAX_HEAD_BYTES: usize = 128 * 1024;

/// `accept` fails again at once while the process is out of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves `router` until `stop`, then gives requests under way a moment to finish.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    timings: Arc<Timings>,
    stop: CancellationToken,
) {
    let connections = TaskTracker::new();
    while let Some(stream) = stop.run_until_cancelled(accept(&listener)).await {
        connections.spawn(serve_connection(stream, router.clone(), timings.clone(), stop.clone()));
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

/// The next connection, with Nagle's delay off. Outlasts a shortage of descriptors.
pub(crate) async fn accept(listener: &TcpListener) -> TcpStream {
    let mut has_warned = false;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                if stream.set_nodelay(true).is_ok() {
                    return stream;
                }
            }
            Err(error) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(%error, "cannot accept connections; check the open-file limit");
                }
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    router: Router,
    timings: Arc<Timings>,
    stop: CancellationToken,
) {
    let has_spoken = AtomicBool::new(false);
    let service = hyper::service::service_fn(|request| {
        has_spoken.store(true, Ordering::Relaxed);
        router.clone().oneshot(request)
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(timings.keep_alive)
            .max_buf_size(MAX_HEAD_BYTES)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades()
    );
    let never_spoke = async {
        tokio::time::sleep(timings.first_request).await;
        if has_spoken.load(Ordering::Relaxed) {
            std::future::pending::<()>().await;
        }
    };
    // A connection's errors are its client's doing, and hyper has answered those it could.
    tokio::select! {
        biased;
        _ = &mut connection => {}
        () = never_spoke => {}
        () = stop.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = tokio::time::timeout(timings.last_words, connection).await;
        }
    }
}

/// `/healthcheck`, `/readyz`, and 404 for whatever is left. Call it last.
pub fn with_health(
    router: Router,
    readiness: impl Fn() -> Result<(), &'static str> + Clone + Send + Sync + 'static,
) -> Router {
    let readyz = move || async move {
        match readiness() {
            Ok(()) => (StatusCode::OK, "ok"),
            Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
        }
    };
    let not_found = || async { Failure::not_found() };
    router
        .route("/healthcheck", get(|| async { "ok" }))
        .route("/readyz", get(readyz))
        .fallback(not_found)
        .method_not_allowed_fallback(not_found)
}

/// A refused request: its status and its JSON body.
#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub body: serde_json::Value,
}

impl Failure {
    /// `{"message": …}`
    pub fn message(status: StatusCode, message: impl ToString) -> Self {
        Self { status, body: json!({"message": message.to_string()}) }
    }

    /// `{"error": …}`
    pub fn error(status: StatusCode, error: impl ToString) -> Self {
        Self { status, body: json!({"error": error.to_string()}) }
    }

    /// 422 with `{"errors": …}`, which lists messages by field.
    pub fn invalid(errors: serde_json::Value) -> Self {
        Self { status: StatusCode::UNPROCESSABLE_ENTITY, body: json!({"errors": errors}) }
    }

    pub fn not_found() -> Self {
        Self::message(StatusCode::NOT_FOUND, "not found")
    }

    pub fn bad_json(error: impl std::fmt::Display) -> Self {
        Self::message(StatusCode::BAD_REQUEST, format_args!("The body is not valid JSON: {error}"))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(self.body)).into_response()
    }
}

/// Reads a body, within the limits of size and time.
pub async fn read_body(body: Body, timings: &Timings) -> Result<Bytes, Failure> {
    read_body_within(body, MAX_BODY_BYTES, timings.request_body).await
}

pub async fn read_body_within(
    body: Body,
    max_bytes: usize,
    patience: Duration,
) -> Result<Bytes, Failure> {
    match tokio::time::timeout(patience, axum::body::to_bytes(body, max_bytes)).await {
        Ok(Ok(bytes)) => Ok(bytes),
        Ok(Err(error)) => Err(if error.into_inner().is::<http_body_util::LengthLimitError>() {
            let message = format!("The body is over the limit of {max_bytes} bytes");
            Failure::message(StatusCode::PAYLOAD_TOO_LARGE, message)
        } else {
            Failure::message(StatusCode::BAD_REQUEST, "The body was cut short")
        }),
        Err(_) => Err(Failure::message(StatusCode::REQUEST_TIMEOUT, "The body came too slowly")),
    }
}
