//! The answer to a request that is refused.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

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
        let is_passing = self.status == StatusCode::SERVICE_UNAVAILABLE;
        let retry_after = is_passing.then_some([(axum::http::header::RETRY_AFTER, "1")]);
        (self.status, retry_after, Json(self.body)).into_response()
    }
}
