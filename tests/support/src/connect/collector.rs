//! An OpenTelemetry collector, which keeps the spans that it is sent.

use std::collections::BTreeSet;
use std::sync::Arc;

use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status};

use crate::eventually;

pub struct Collector {
    pub url: String,
    spans: Spans,
    _serving: JoinSet<Result<(), tonic::transport::Error>>,
}

/// Each with the process that sent it.
#[derive(Clone, Default)]
struct Spans(Arc<Mutex<Vec<(String, Span)>>>);

impl Collector {
    pub fn start() -> Self {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (url, spans) = (format!("http://{}", incoming.local_addr().unwrap()), Spans::default());
        let service = TraceServiceServer::new(spans.clone());
        let serving = Server::builder().serve_with_incoming(service, incoming);
        Self { url, spans, _serving: JoinSet::from_iter([serving]) }
    }

    pub fn spans(&self) -> Vec<Span> {
        self.spans.0.lock().iter().map(|(_, span)| span.clone()).collect()
    }

    /// Waits for a span with no parent here that has all of `paths` below it, and returns it. A path
    /// names each span on the way down, as in `a: join > c: check policies`.
    pub async fn until_trace(&self, paths: &[String]) -> Span {
        eventually(&format!("one trace with {paths:#?}"), async || {
            let spans = self.spans.0.lock();
            let is_root = |span: &Span| spans.iter().all(|it| it.1.span_id != span.parent_span_id);
            let roots = spans.iter().filter(|(_, span)| is_root(span));
            let traces: Vec<_> = roots.map(|root| (&root.1, paths_from(root, &spans))).collect();
            let found = traces.iter().find(|(_, has)| paths.iter().all(|path| has.contains(path)));
            let seen = || traces.iter().map(|(_, has)| has.clone()).collect::<Vec<_>>();
            found.map(|&(root, _)| root.clone()).ok_or_else(seen)
        })
        .await
    }
}

fn paths_from((process, span): &(String, Span), all: &[(String, Span)]) -> BTreeSet<String> {
    let own = format!("{process}: {}", span.name);
    let is_child = |it: &Span| it.trace_id == span.trace_id && it.parent_span_id == span.span_id;
    let below = all.iter().filter(|(_, it)| is_child(it)).flat_map(|it| paths_from(it, all));
    below.map(|path| format!("{own} > {path}")).chain([own.clone()]).collect()
}

pub fn attribute<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match attributes.iter().find(|it| it.key == key)?.value.as_ref()?.value.as_ref()? {
        any_value::Value::StringValue(text) => Some(text),
        _ => None,
    }
}

#[tonic::async_trait]
impl TraceService for Spans {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        for batch in request.into_inner().resource_spans {
            let resource = batch.resource.unwrap().attributes;
            let process = attribute(&resource, "service.instance.id").unwrap_or("dev");
            let spans = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.0.lock().extend(spans.map(|span| (process.to_owned(), span)));
        }
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
