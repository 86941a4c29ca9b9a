//! Sends spans to an OpenTelemetry collector, by OTLP over gRPC.

use std::time::Duration;

use anyhow::Context;
use opentelemetry::KeyValue;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use reqwest::Url;
use tracing::Subscriber;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

/// How long a stopping process waits for its collector.
const LAST_EXPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Traces(SdkTracerProvider);

impl Traces {
    pub(super) fn start(to: &str, ratio: f64, instance: Option<String>) -> anyhow::Result<Self> {
        let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(to);
        if to.starts_with("https:") {
            exporter = exporter.with_tls_config(ClientTlsConfig::new().with_native_roots());
        }
        let resource = Resource::builder()
            .with_service_name("belfry")
            .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
            .with_attributes(instance.map(|name| KeyValue::new("service.instance.id", name)));
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter.build().context("cannot use --otlp-endpoint")?)
            .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(ratio))))
            .with_resource(resource.build());
        Ok(Self(provider.build()))
    }

    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer()
            .with_tracer(self.0.tracer("belfry"))
            .with_location(false)
            .with_target(false)
            .with_threads(false)
            .with_tracked_inactivity(false)
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        // The library logs a failure.
        let _ = self.0.shutdown_with_timeout(LAST_EXPORT_TIMEOUT);
    }
}

pub(super) fn endpoint(text: &str) -> Result<String, &'static str> {
    match Url::parse(text) {
        Ok(url) if !matches!(url.scheme(), "http" | "https") => Err(NOT_HTTP),
        Ok(url) if url.path() != "/" => Err("it must have no path: traces go by gRPC, not HTTP"),
        Ok(url) => Ok(url.into()),
        Err(_) => Err(NOT_HTTP),
    }
}

const NOT_HTTP: &str = "it must start with http:// or https://";

pub(super) fn ratio(text: &str) -> Result<f64, &'static str> {
    let ratio = text.trim().parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
    ratio.ok_or("it must be a number from 0 to 1")
}
