//! Gets an admin request to the leader, waiting out an election if need be.
//!
//! A call that a dying leader dropped is sent again. That leader may have made the change, so the
//! answer to a repeat tells how things stand, and not what the call has done.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, Uri, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use belfry_proto::HttpPart;
use belfry_proto::members_client::MembersClient;
use belfry_shared::grpc::Channel;
use belfry_shared::http::{Failure, read_body};
use futures_util::stream::{self, BoxStream, Stream};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::time::Instant;
use tonic::{Status, Streaming};
use tower::ServiceExt;

use super::headers::REPEATED_HEADER;
use super::{backup, cluster};
use crate::consensus::WriteError;
use crate::member::Member;

const RETRY: Duration = Duration::from_millis(50);
const PART_BYTES: usize = 1024 * 1024;

/// The only ones that a route reads. The token stays here.
const PASSED_HEADERS: [HeaderName; 2] = [header::IF_MATCH, header::IF_NONE_MATCH];

pub(super) struct Forwarder {
    member: Arc<Member>,
    routes: Router,
    /// To the last leader, by its address.
    connection: Mutex<Option<(String, Channel)>>,
}

struct Call {
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
    /// Attempts that may have reached a leader.
    deliveries: Arc<AtomicUsize>,
}

pub(super) async fn to_leader(
    State(forwarder): State<Arc<Forwarder>>,
    request: Request,
    _: Next,
) -> Result<Response, Failure> {
    let timings = &forwarder.member.settings.timings;
    let (head, body) = request.into_parts();
    let body = match head.uri.path() {
        backup::RESTORE_PATH => backup::read_backup(body).await?,
        _ => read_body(body, timings).await?,
    };
    let passed = PASSED_HEADERS
        .iter()
        .filter_map(|name| Some((name.clone(), head.headers.get(name)?.clone())));
    let call = Call {
        headers: passed.collect(),
        method: head.method,
        uri: head.uri,
        body,
        deliveries: Arc::default(),
    };
    let deadline = Instant::now() + timings.leader_wait;
    loop {
        let is_late = || Instant::now() >= deadline;
        let answer = forwarder.try_leader(&call).await;
        if let Some(answer) =
            answer.filter(|answer| answer.status() != StatusCode::SERVICE_UNAVAILABLE || is_late())
        {
            let is_repeat = call.deliveries.load(Ordering::Relaxed) > 1;
            return Ok(if is_repeat { with_doubt(answer) } else { answer });
        } else if call.uri.path() == cluster::STATUS_PATH
            && (forwarder.member.leadership.known_leader().is_none() || is_late())
        {
            // With no leader, what this member last knew is what an operator needs most.
            return Ok(forwarder.answer_here(&call).await);
        } else if is_late() {
            return Err(WriteError::NoQuorum.into());
        }
        tokio::time::sleep(RETRY).await;
    }
}

fn with_doubt(answer: Response) -> Response {
    // What has broken the precondition may be the call's own write.
    if answer.status() == StatusCode::PRECONDITION_FAILED {
        let cause =
            "The leader was lost during the call, so the change may or may not have applied";
        return Failure::message(StatusCode::SERVICE_UNAVAILABLE, cause).into_response();
    }
    ([(REPEATED_HEADER, "true")], answer).into_response()
}

impl Forwarder {
    pub(super) fn new(member: Arc<Member>, routes: Router) -> Self {
        Self { member, routes, connection: Mutex::default() }
    }

    async fn try_leader(&self, call: &Call) -> Option<Response> {
        if self.member.leadership.is_leading() {
            call.deliveries.fetch_add(1, Ordering::Relaxed);
            return Some(self.answer_here(call).await);
        }
        let mut server = self.member.consensus.raft.server_metrics();
        let leader_id = server.borrow().current_leader;
        let leader = self.member.leadership.known_leader()?;
        tokio::select! {
            biased;
            answer = self.forward(&leader.address, call) => answer.ok(),
            // A leader that hangs is not waited for once it has been replaced.
            _ = server.wait_for(|now| now.current_leader != leader_id) => None,
            // A member that does not vote may never hear of that.
            () = self.member.consensus.contacts.until_leader_is_silent() => None,
        }
    }

    async fn answer_here(&self, call: &Call) -> Response {
        let mut request = Request::new(Body::from(call.body.clone()));
        (*request.method_mut(), *request.uri_mut()) = (call.method.clone(), call.uri.clone());
        *request.headers_mut() = call.headers.clone();
        self.routes.clone().oneshot(request).await.into_response()
    }

    async fn forward(&self, leader: &str, call: &Call) -> Result<Response, Status> {
        let channel = match &mut *self.connection.lock() {
            Some((address, channel)) if address == leader => channel.clone(),
            stale => {
                stale.insert((leader.into(), self.member.settings.trust.connect(leader)?)).1.clone()
            }
        };
        let head = HttpPart {
            method: call.method.to_string(),
            uri: call.uri.to_string(),
            headers: as_text(&call.headers),
            ..HttpPart::default()
        };
        // The stream is not read unless there is a connection.
        let deliveries = call.deliveries.clone();
        let head = stream::iter([head]).inspect(move |_| {
            deliveries.fetch_add(1, Ordering::Relaxed);
        });
        let parts = head.chain(in_parts(call.body.clone()));
        let (head, body) =
            split(MembersClient::new(channel).forward(parts).await?.into_inner()).await?;
        let status =
            u16::try_from(head.status).ok().and_then(|code| StatusCode::from_u16(code).ok());
        let headers = HeaderMap::try_from(&head.headers).unwrap_or_default();
        Ok((status.unwrap_or(StatusCode::BAD_GATEWAY), headers, body).into_response())
    }
}

/// The leader's side.
pub(crate) async fn answer_forwarded(
    routes: Router,
    parts: Streaming<HttpPart>,
) -> Result<BoxStream<'static, Result<HttpPart, Status>>, Status> {
    let (head, body) = split(parts).await?;
    let request = Request::builder().method(head.method.as_str()).uri(head.uri).body(body);
    let mut request = request.map_err(|error| Status::invalid_argument(error.to_string()))?;
    *request.headers_mut() = HeaderMap::try_from(&head.headers).unwrap_or_default();
    let (head, body) = routes.oneshot(request).await.into_response().into_parts();
    let headers = as_text(&head.headers);
    let head = HttpPart { status: head.status.as_u16().into(), headers, ..HttpPart::default() };
    let body = body.into_data_stream().map_ok(|bytes| in_parts(bytes).map(Ok));
    let body = body.map_err(|error| Status::internal(error.to_string())).try_flatten();
    Ok(stream::iter([Ok(head)]).chain(body).boxed())
}

fn as_text(headers: &HeaderMap) -> HashMap<String, String> {
    let text = |value: &[u8]| String::from_utf8_lossy(value).into_owned();
    headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()))).collect()
}

fn in_parts(body: Bytes) -> impl Stream<Item = HttpPart> {
    stream::iter((0..body.len()).step_by(PART_BYTES).map(move |start| HttpPart {
        body: body.slice(start..body.len().min(start + PART_BYTES)),
        ..HttpPart::default()
    }))
}

async fn split(mut parts: Streaming<HttpPart>) -> Result<(HttpPart, Body), Status> {
    let head = parts.message().await?.ok_or_else(|| Status::aborted("the call has no head"))?;
    Ok((head, Body::from_stream(parts.map_ok(|part| part.body))))
}
