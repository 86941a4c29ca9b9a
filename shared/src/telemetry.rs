//! A process's metrics, and the guarded route that shows them.

use std::sync::{Arc, OnceLock, PoisonError, RwLock};

use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::registry::Registry;

use crate::jwt::{Bearer, BearerGuard, SecretDigest};

type SecretCheck = Box<dyn Fn(SecretDigest) -> bool + Send + Sync>;

/// One per process: where both planes share one, each listener shows both.
#[derive(Clone)]
pub struct Metrics(Arc<Shared>);

struct Shared {
    guard: BearerGuard,
    is_unshared: OnceLock<SecretCheck>,
    registry: RwLock<Registry>,
}

#[derive(Debug)]
struct Panics;

impl Collector for Panics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let (name, help) = ("belfry_task_panics", "Tasks that have panicked");
        let encoder = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        ConstCounter::new(crate::tasks::panics()).encode(encoder)
    }
}

impl Metrics {
    pub fn new(guard: BearerGuard) -> Self {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(Panics));
        Self(Arc::new(Shared { guard, is_unshared: OnceLock::new(), registry: registry.into() }))
    }

    pub fn secret(&self) -> Option<SecretDigest> {
        self.0.guard.secrets().next()
    }

    /// Lets in tokens without a role while `is_unshared` knows that no tenant has their secret.
    /// Where both planes share a process, the first to say is asked.
    pub fn admit_without_role_if(
        &self,
        is_unshared: impl Fn(SecretDigest) -> bool + Send + Sync + 'static,
    ) {
        self.0.is_unshared.get_or_init(|| Box::new(is_unshared));
    }

    /// Adds a collector, whose series all get `labels`.
    pub fn register(&self, labels: &[(&'static str, &str)], collector: impl Collector) {
        let labels = labels.iter().map(|&(name, value)| (name.into(), value.to_owned().into()));
        let mut registry = self.0.registry.write().unwrap_or_else(PoisonError::into_inner);
        registry.sub_registry_with_labels(labels).register_collector(Box::new(collector));
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/metrics", get(show))
            .route("/metrics/{region}", get(show))
            .with_state(self.clone())
    }
}

async fn show(State(Metrics(shared)): State<Metrics>, headers: HeaderMap) -> Response {
    let is_operator = match shared.guard.admit(&headers) {
        Some(Bearer::Operator) => true,
        Some(Bearer::WithoutRole(secret)) => {
            shared.is_unshared.get().is_some_and(|is_unshared| is_unshared(secret))
        }
        Some(Bearer::User) | None => false,
    };
    if !is_operator {
        return StatusCode::FORBIDDEN.into_response();
    }
    let mut text = String::new();
    let registry = shared.registry.read().unwrap_or_else(PoisonError::into_inner);
    match prometheus_client::encoding::prometheus_text::encode(&mut text, &registry) {
        Ok(()) => ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
