//! Reads a request's body within limits.

use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use futures_util::StreamExt;

use super::failure::Failure;
use crate::timings::Timings;

/// For every route that states no other.
pub const MAX_BODY_BYTES: usize = 8_000_000;

/// Reads a body, within the limits of size and time.
pub async fn read_body(body: Body, timings: &Timings) -> Result<Bytes, Failure> {
    read_body_within(body, MAX_BODY_BYTES, timings.request_body).await
}

pub async fn read_body_within(
    body: Body,
    max_bytes: usize,
    timeout: Duration,
) -> Result<Bytes, Failure> {
    read_body_while(body, max_bytes, timeout, |_| Ok(())).await
}

/// `has_capacity` is told the size so far after each piece, and may refuse the rest.
pub async fn read_body_while(
    body: Body,
    max_bytes: usize,
    timeout: Duration,
    mut has_capacity: impl FnMut(usize) -> Result<(), Failure>,
) -> Result<Bytes, Failure> {
    let reading = async {
        let (mut pieces, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(piece) = pieces.next().await {
            let piece = piece
                .map_err(|_| Failure::message(StatusCode::BAD_REQUEST, "The body was cut short"))?;
            if bytes.len() + piece.len() > max_bytes {
                let message = format!("The body is over the limit of {max_bytes} bytes");
                return Err(Failure::message(StatusCode::PAYLOAD_TOO_LARGE, message));
            }
            has_capacity(bytes.len() + piece.len())?;
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    };
    let too_slow = |_| Failure::message(StatusCode::REQUEST_TIMEOUT, "The body came too slowly");
    tokio::time::timeout(timeout, reading).await.map_err(too_slow)?
}
