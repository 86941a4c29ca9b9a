//! Carries a trace from one task or process to another, as a W3C `traceparent`.
//!
//! Only a client's request starts a trace. With tracing off, no span is made and nothing is carried.

use std::collections::HashMap;
use std::sync::Arc;

use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Status, TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

pub(crate) const HEADER: &str = "traceparent";

/// Like `info_span!`, for a step of whatever trace is under way. Outside one, it makes no span.
#[macro_export]
macro_rules! step_span {
    ($($span:tt)+) => {
        if ::tracing::Span::current().is_none() {
            ::tracing::Span::none()
        } else {
            ::tracing::info_span!($($span)+)
        }
    };
}

/// A span that others may continue from. Unlike a [`Span`], it does not keep that span open.
#[derive(Clone, Debug, PartialEq)]
pub struct TraceParent(Arc<str>);

impl TraceParent {
    /// `None` unless the current span is being recorded.
    pub fn current() -> Option<Self> {
        let context = Some(Span::current()).filter(|span| !span.is_none())?.context();
        if !context.span().span_context().is_sampled() {
            return None;
        }
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&context, &mut headers);
        headers.remove(HEADER).map(Self::from)
    }

    pub fn in_headers(headers: &HeaderMap) -> Option<Self> {
        Some(Self(headers.get(HEADER)?.to_str().ok()?.into()))
    }

    /// Makes a new span a child of this one. If this is malformed, it starts a trace of its own.
    pub fn adopt(&self, span: Span) -> Span {
        if !span.is_disabled() {
            let headers = HashMap::from([(HEADER.to_owned(), self.0.to_string())]);
            let _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
        }
        span
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for TraceParent {
    fn from(header: String) -> Self {
        Self(header.into())
    }
}

/// Marks the current span as failed. `code` must hold nothing that a client wrote.
pub fn fail(code: &'static str) {
    Span::current().set_status(Status::error(code));
}
