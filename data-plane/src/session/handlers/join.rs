//! The one join path: admit, open, and reply under one deadline.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use belfry_accounting::{Charge, Count, Rate, Sender};
use belfry_fanout::{Answer, Grant};
use belfry_proto::DatabaseFault;
use belfry_protocol::{
    Bindings, Broadcast, ChannelId, Client, Close, Inbound, Interruption, JoinRequest,
    PresenceOption, Refusal, Reply, ResumeId, ResumeOption, ResumeOutcome, Topic, meta,
};
use belfry_shared::jwt::claims_json;
use serde_json::value::RawValue;
use serde_json::{Map, json};
use tokio::time::{Instant, sleep, timeout};
use tracing::{Instrument, Span};

use super::changes::ChangesOptions;
use super::opening::{Authorized, Opened, Opening};
use super::{changes, muted, private};
use crate::database_client::{Progress, Watch};
use crate::session::Flow;
use crate::session::access::Access;
use crate::session::channels::{Channel, Channels};
use crate::session::rejoins::RejoinState;
use crate::session::token::Token;
use crate::session::tracking::Tracking;
use crate::session::waits::{PendingJoin, Purpose};

/// For how long a late join shows that the tenant's joins are slow.
const LATENESS_MEMORY: Duration = Duration::from_secs(30);

pub(in crate::session) fn handle_join(
    channels: &mut Channels,
    inbound: &Inbound,
    payload: &RawValue,
) -> Flow {
    let span =
        tracing::info_span!("join", otel.kind = "server", tenant = %channels.caller.tenant.id);
    let _joining = span.clone().entered();
    // No `phx_close` for a replaced channel, since Python and Kotlin would drop the new one. After
    // a binding's error that is wanted: Python would rejoin on each repeat of it.
    let has_error = |watch: &Watch| {
        matches!(*watch.progress.borrow(), Progress::Reported { first_error: Some(_), .. })
    };
    let had_error = channels
        .by_topic
        .get(&*inbound.topic)
        .is_some_and(|old| old.changes.as_ref().is_some_and(has_error));
    let request = JoinRequest::parse(&inbound.topic, payload);
    let resumes = match request.as_ref().map(|request| &request.resume) {
        Ok(Some(ResumeOption::From(id, _))) => Some(id.key),
        _ => None,
    };
    let to_close = channels.replace(&inbound.topic, resumes).filter(|_| had_error);
    let (interrupted_by, kept) = channels.rejoins.handle_answer(&inbound.topic);
    let (join_ref, reference) = (inbound.join_ref.to_ref(), inbound.reference.to_ref());
    let admitted = request.and_then(|request| {
        if channels.caller.client == Client::Unknown {
            channels.caller.client = Client::of_join(request.version.as_deref(), &join_ref);
        }
        Ok((admit(channels, &inbound.topic, &request, interrupted_by)?, request))
    });
    let ((token, charge), mut request) = match admitted {
        Ok(admitted) => admitted,
        Err(Refusal::UnmatchedTopic) => {
            channels.caller.refuse_unmatched(inbound);
            return Ok(());
        }
        Err(refusal) => {
            channels.caller.refuse(&refusal, |reply| {
                reply.frame(channels.caller.format, [&join_ref, &reference], &inbound.topic)
            });
            return if refusal == Refusal::TooManyJoins {
                Err(Close::TooManyJoins)
            } else {
                Ok(())
            };
        }
    };

    let topic = Topic { path: Arc::from(&*inbound.topic), is_private: request.is_private };
    let channel = Box::new(Channel {
        channel_id: Arc::new(ChannelId {
            client: channels.caller.client,
            format: channels.caller.format,
            topic,
            join_ref,
            reference,
            resume_key: OnceLock::new(),
        }),
        token,
        hears_self: request.hears_self,
        wants_acks: request.wants_acks,
        is_rewindable: request.is_rewindable,
        identifies_broadcasts: request.identifies_broadcasts,
        has_broadcast: false,
        charge,
        tracking: Tracking::new(request.presence_key.as_deref(), request.identifies_presence),
        held_topic: None,
        access: None,
        muted_by: None,
        changes: None,
        resumable: None,
    });
    if channels.caller.tenant.config().settings.presence_enabled {
        request.presence = PresenceOption::Enabled;
    }
    open(channels, channel, request, kept, to_close, span);
    Ok(())
}

pub(in crate::session) fn handle_leave(channels: &mut Channels, inbound: &Inbound) {
    channels.rejoins.handle_answer(&inbound.topic);
    let (join_ref, reference) = (inbound.join_ref.to_ref(), inbound.reference.to_ref());
    let Some(Channel { channel_id, .. }) = channels.by_topic.get(&*inbound.topic).map(Box::as_ref)
    else {
        return channels.caller.send(Reply::Ok.frame(
            channels.caller.format,
            [&join_ref, &reference],
            &inbound.topic,
        ));
    };
    // A leave that names another join is a late one for a channel that was replaced.
    if join_ref.is_null() || channel_id.join_ref.is_null() || join_ref == channel_id.join_ref {
        let farewell = [channel_id.reply(&reference, Reply::Ok), channel_id.close()].concat();
        channels.leave(&inbound.topic);
        channels.caller.send(farewell);
    }
}

fn open(
    channels: &mut Channels,
    channel: Box<Channel>,
    mut request: JoinRequest,
    kept: RejoinState,
    to_close: Option<Arc<ChannelId>>,
    span: Span,
) {
    let (now, timings) = (Instant::now(), &channels.caller.tenant.node.settings.timings);
    let (presence, wants_ready) = (request.presence, request.wants_replication_ready);
    let time_limit = timings.join + request.wait.unwrap_or_default();
    let waits_for_full_join = waits_for_full_join(channels, &request);
    let answer_by = now + if waits_for_full_join { time_limit } else { impatient_wait(channels) };
    let bindings = Some(std::mem::take(&mut request.bindings))
        .filter(|bindings| !bindings.is_empty())
        .map(Arc::new);
    let options = bindings.clone().map(|bindings| {
        Box::new(ChangesOptions {
            bindings,
            claims: claims_json(&channel.token.text).unwrap_or_default(),
            wait: request.wait,
            asked_at: now,
            answer_by,
            kept: kept.watch,
        })
    });
    let known = kept.reads.filter(|(token, _)| *token == channel.token.text);
    let opening = Opening {
        tenant: channels.caller.tenant.clone(),
        subscription: channels.caller.joined(&channel.channel_id),
        principal: request.is_private.then(|| channels.principal(&channel)),
        known_reads: known.map(|(_, reads)| reads),
        request,
        token: channel.token.text.clone(),
        options,
        answer_by,
    };
    let opening = timeout(time_limit, opening.run()).instrument(span.clone());
    let (sub, channel_id) = (channel.token.sub.clone(), channel.channel_id.clone());
    let topic = channel_id.topic.path.clone();
    let (token, issued_at) = (channel.token.text.clone(), channel.token.issued_at);
    let purpose = Purpose::Join(PendingJoin {
        token,
        sub,
        issued_at,
        channel_id,
        bindings: bindings.clone(),
    });
    channels.waits.add(&topic, purpose, opening, move |channels, opened| {
        let _joining = span.entered();
        let may_mute = !waits_for_full_join && channels.caller.tenant.connect.has_database();
        match opened.unwrap_or(Err(Refusal::TimedOut)) {
            Ok(opened) => accept(channels, channel, opened, presence, wants_ready),
            Err(refusal) => match transient_fault(&refusal).filter(|_| may_mute) {
                Some(fault) => {
                    let (bindings, with_presence) =
                        (bindings.unwrap_or_default(), presence == PresenceOption::Enabled);
                    muted::accept_muted(channels, channel, &bindings, with_presence, fault);
                }
                None => refuse_opened(channels, &channel.channel_id, refusal),
            },
        }
        to_close.inspect(|old| channels.caller.send(old.close()));
    });
}

/// An early answer could not be followed by a snapshot, nor by what is resumed or rewound.
fn waits_for_full_join(channels: &Channels, request: &JoinRequest) -> bool {
    channels.caller.client.waits_for_full_join()
        || request.wait.is_some()
        || request.bindings.has_snapshot()
        || request.resume.is_some()
        || request.rewind > 0
}

/// A client that rejoins on a new socket brings nothing along. Where joins are slow, each of its
/// tries would be late again.
fn impatient_wait(channels: &Channels) -> Duration {
    let timings = &channels.caller.tenant.node.settings.timings;
    let late_at = *channels.caller.tenant.joined_late_at.lock();
    let is_slow = late_at.is_some_and(|at| at.elapsed() < LATENESS_MEMORY);
    if is_slow && !channels.caller.client.rejoins_on_error() {
        timings.subscribe_wait
    } else {
        timings.quick_join
    }
}

/// Before the socket closes. Dart never gets over a join that is cut off without an answer.
pub(in crate::session) fn answer_pending_joins(channels: &Channels) {
    if matches!(channels.caller.client, Client::Dart | Client::Unknown) {
        for PendingJoin { channel_id, bindings, .. } in channels.waits.joins() {
            channels
                .caller
                .send(channel_id.join_reply(Reply::Joined(&bindings.clone().unwrap_or_default())));
        }
    }
}

/// The checks that need no waiting, in the order that clients know from Supabase Realtime.
fn admit(
    channels: &mut Channels,
    path: &str,
    request: &JoinRequest,
    interrupted_by: Option<Interruption>,
) -> Result<(Token, Charge), Refusal> {
    let (config, usage) = (channels.caller.tenant.config(), &channels.caller.tenant.usage);
    let token = channels.caller.verify(request.token.as_deref());
    let sender = channels.caller.sender(token.as_ref().ok());
    let is_over_join_rate = usage.is_over(Rate::Joins, sender);
    usage.add(Count::Joins, 1);
    usage.attribute(Rate::Joins, sender, 1);
    // The others would not try again. Their sockets are closed within the drain.
    if channels.caller.tenant.node.draining.is_cancelled() && waits_for_full_join(channels, request)
    {
        return Err(Refusal::Restarting);
    } else if config.settings.private_only && !request.is_private {
        return Err(Refusal::PrivateOnly);
    }
    if channels.caller.permit.is_none() {
        channels.caller.permit =
            Some(usage.take_permit(&config.settings).ok_or(Refusal::TooManyUsers)?);
    }
    if is_over_join_rate {
        return Err(Refusal::TooManyJoins);
    }
    let count = (channels.by_topic.len() + channels.waits.joins().count()) as u64;
    let is_at_limit = count >= config.settings.max_channels_per_client;
    if usage.note_limit_if(is_at_limit, "max_channels_per_client") {
        return Err(Refusal::TooManyChannels);
    }
    let token = token.map_err(Refusal::Token)?;
    if request.identifies_broadcasts && token.sender_member().is_none() {
        return Err(Refusal::InvalidPayload(meta::SENDER_TOO_LONG));
    }
    // A refused client backs off. An accepted one would be interrupted again at once.
    let is_still_limited = |cause: &Interruption| match cause {
        Interruption::EventRate => {
            let topic = Topic { path: path.into(), is_private: request.is_private };
            usage.is_over(Rate::Events, sender)
                || usage.stays_over(Rate::Events, Sender::named(topic))
        }
        Interruption::PresenceRate => usage.is_over(Rate::PresenceEvents, sender),
        _ => false,
    };
    if let Some(cause) = interrupted_by.filter(is_still_limited) {
        return Err(Refusal::StillLimited(cause));
    }
    let key = request.presence_key.as_ref().map_or(0, String::len);
    let bytes = path.len() + key + token.text.len() + request.bindings.weight();
    let charge =
        channels.caller.connection.budget().try_reserve(bytes).ok_or(Refusal::ShortOfMemory)?;
    Ok((token, charge))
}

fn accept(
    channels: &mut Channels,
    mut channel: Box<Channel>,
    opened: Opened,
    presence: PresenceOption,
    wants_ready: bool,
) {
    let response = opened_response(channels, &opened);
    let Opened {
        listening,
        held_topic,
        authorized,
        resumable,
        rewound,
        replayed,
        changes,
        is_unannounced,
    } = opened;
    let Authorized { reads, asked_at, is_unconfirmed } = authorized;
    let (caller, channel_id) = (&channels.caller, channel.channel_id.clone());
    channel.access = reads.map(|reads| {
        let known = caller.known(&channel_id, &channel.token, reads, asked_at);
        Access::new(reads, presence, caller.tenant.reviews.register(known))
    });
    let mut grant = channel
        .access
        .as_ref()
        .map_or(Grant { broadcasts: true, presence: Some(presence) }, Access::grant);
    let mut is_interrupted = false;
    if grant.presence == Some(PresenceOption::Enabled) {
        let (usage, sender) =
            (&channels.caller.tenant.usage, channels.caller.sender(Some(&channel.token)));
        if usage.is_over(Rate::PresenceEvents, sender) {
            (is_interrupted, grant.presence) = (true, None);
        } else {
            usage.attribute(Rate::PresenceEvents, sender, 1);
        }
    }
    let late =
        changes.as_ref().filter(|changes| changes.is_late).map(|late| late.watch.progress.clone());
    channel.changes = changes.map(|changes| changes.watch);
    let bindings = channel.changes.as_ref().map(|watch| &*watch.bindings);
    let none = Bindings::default();
    let mut frames = channel_id.join_reply(match bindings.unwrap_or(&none) {
        bindings if response.is_empty() => Reply::Joined(bindings),
        bindings => Reply::JoinedWith(bindings, response),
    });
    let ids = replayed.messages.iter().map(|stored| stored.id.as_str().into()).collect();
    let oldest = replayed.messages.first().filter(|_| replayed.has_earlier);
    let notice = oldest.map(|oldest| channel_id.replay_notice(&oldest.id));
    for stored in replayed.messages {
        Broadcast::append_replayed(stored, &mut frames, &channel_id);
    }
    frames.extend(notice.unwrap_or_default());
    let rewound = rewound.map(|rewound| rewound.messages).unwrap_or_default();
    listening.answer(Answer { frames, grant, replayed: ids, rewound });

    // One that is about to be told that it was late has missed what no journal has.
    let is_on_time = late.is_none() && !is_unannounced && !is_unconfirmed;
    if let Some((resumable, ..)) = resumable.filter(|_| is_on_time) {
        resumable.claim.attach(channels.caller.joined(&channel_id));
        channel.resumable = Some(Box::new(resumable));
    }

    let announced = is_unannounced.then(|| held_topic.reachable());
    channel.held_topic = Some(held_topic);
    channels.insert(channel);
    if is_interrupted {
        return channels.interrupt(&channel_id.topic.path, Interruption::PresenceRate);
    }
    if let Some(progress) = late {
        changes::await_late_changes(channels, channel_id.clone(), progress);
    }
    if is_unconfirmed {
        private::reauthorize(channels, &channel_id.topic.path);
    }
    if let Some(announced) = announced {
        await_late_peers(channels, channel_id.topic.path.clone(), announced);
    }
    if wants_ready {
        report_replication_ready(channels, channel_id);
    } else if channel_id.topic.is_private && !channels.caller.tenant.connect.is_stream_live() {
        warn_unless_stream_starts(channels, channel_id);
    }
}

/// What the reply says of the join's `resume` and `rewind`.
fn opened_response(channels: &Channels, opened: &Opened) -> Map<String, serde_json::Value> {
    let (tenant, mut response) = (&channels.caller.tenant, Map::new());
    if let Some((resumable, cursor, outcome)) = &opened.resumable {
        let id = ResumeId { key: resumable.claim.key, node: tenant.node.mesh.own.incarnation };
        response.insert("resume".into(), outcome.to_json(id, *cursor));
        match outcome {
            ResumeOutcome::Started => {}
            ResumeOutcome::Resumed => tenant.usage.add(Count::Resumes, 1),
            ResumeOutcome::Reset(_) => tenant.usage.add(Count::Resets, 1),
        }
    }
    if let Some(rewound) = &opened.rewound {
        response.insert("rewind".into(), json!({"complete": rewound.is_complete}));
    }
    response
}

fn await_late_peers(
    channels: &mut Channels,
    topic: Arc<str>,
    announced: impl Future<Output = ()> + Send + 'static,
) {
    channels.waits.add(&topic.clone(), Purpose::Notice, announced, move |channels, ()| {
        channels.interrupt(&topic, Interruption::PeerLate);
    });
}

/// A channel that was warned is interrupted once the stream runs, so that its app knows when to fetch.
fn warn_unless_stream_starts(channels: &mut Channels, channel_id: Arc<ChannelId>) {
    let time_limit = channels.caller.tenant.node.settings.timings.stream_silent;
    await_stream(channels, &channel_id.topic.path.clone(), time_limit, move |channels, is_live| {
        if is_live {
            return;
        }
        channels.caller.send(channel_id.warning(&Interruption::StreamSilent.to_string()));
        let (connect, topic) =
            (channels.caller.tenant.connect.clone(), channel_id.topic.path.clone());
        // Or all would rejoin at once.
        let pause = channels.caller.tenant.node.settings.timings.gap_spread.mul_f64(rand::random());
        let live = async move {
            connect.stream_live().await;
            sleep(pause).await;
        };
        channels.waits.add(&topic.clone(), Purpose::Notice, live, move |channels, ()| {
            channels.interrupt(&topic, Interruption::StreamLate);
        });
    });
}

fn report_replication_ready(channels: &mut Channels, channel_id: Arc<ChannelId>) {
    let time_limit = channels.caller.tenant.node.settings.timings.replication_ready;
    await_stream(channels, &channel_id.topic.path.clone(), time_limit, move |channels, is_live| {
        if is_live {
            channels.caller.send(channel_id.notice("Replication connection established"));
        } else {
            channels.interrupt(&channel_id.topic.path, Interruption::ReplicationLate);
        }
    });
}

/// `then` is told whether the database's stream has started within `time_limit`.
fn await_stream(
    channels: &mut Channels,
    topic: &Arc<str>,
    time_limit: Duration,
    then: impl FnOnce(&mut Channels, bool) + Send + 'static,
) {
    let connect = channels.caller.tenant.connect.clone();
    let live = async move { timeout(time_limit, connect.stream_live()).await.is_ok() };
    channels.waits.add(topic, Purpose::Notice, live, then);
}

fn refuse_opened(channels: &Channels, channel_id: &ChannelId, mut refusal: Refusal) {
    if refusal == Refusal::Database(DatabaseFault::BrokenPolicy) {
        refusal = Refusal::Unauthorized(channel_id.topic.name().into());
    }
    channels.caller.refuse(&refusal, |reply| channel_id.join_reply(reply));
}

fn transient_fault(refusal: &Refusal) -> Option<DatabaseFault> {
    match refusal {
        Refusal::Database(fault) => Some(*fault),
        Refusal::TimedOut => Some(DatabaseFault::NodeTimeout),
        Refusal::ReplayFailed(DatabaseFault::Policy | DatabaseFault::BrokenPolicy) => None,
        Refusal::ReplayFailed(fault) => Some(*fault),
        _ => None,
    }
}
