//! The one join path: admit, open, and reply under one deadline.

use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::{Charge, Count, Rate, Sender};
use belfry_fanout::{Answer, Grant};
use belfry_proto::DatabaseFault;
use belfry_protocol::{
    Bindings, Broadcast, ChannelId, Client, Close, Inbound, Interruption, JoinRequest,
    PresenceOption, Refusal, Reply, Topic,
};
use belfry_shared::jwt::claims_json;
use belfry_shared::trace;
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout};
use tracing::{Instrument, Span};

use super::changes::ChangesOptions;
use super::opening::{Opened, Opening};
use super::presence::Tracking;
use super::private::Access;
use super::rejoins::Kept;
use super::waits::{PendingJoin, Purpose};
use super::{Channel, Flow, Session, Token};
use crate::database_client::{Progress, Watch};

/// For how long a late join shows that the tenant's joins are slow.
const LATENESS_MEMORY: Duration = Duration::from_secs(30);

impl Session {
    pub(super) fn handle_join(&mut self, inbound: &Inbound, payload: &RawValue) -> Flow {
        let span = tracing::info_span!("join", otel.kind = "server", tenant = %self.tenant.id);
        let _joining = span.clone().entered();
        // No `phx_close` for a replaced channel, since Python and Kotlin would drop the new one. After
        // a binding's error that is wanted: Python would rejoin on each repeat of it.
        let has_error = |watch: &Watch| {
            matches!(*watch.progress.borrow(), Progress::Reported { first_error: Some(_), .. })
        };
        let had_error = self
            .channels
            .get(&*inbound.topic)
            .is_some_and(|old| old.changes.as_ref().is_some_and(has_error));
        let to_close = self.leave(&inbound.topic).filter(|_| had_error);
        let (interrupted_by, kept) = self.rejoins.handle_answer(&inbound.topic);
        let (join_ref, reference) = (inbound.join_ref.to_ref(), inbound.reference.to_ref());
        let admitted = JoinRequest::parse(&inbound.topic, payload).and_then(|request| {
            if self.client == Client::Unknown {
                self.client = Client::of_join(request.version.as_deref(), &join_ref);
            }
            Ok((self.admit(&inbound.topic, &request, interrupted_by)?, request))
        });
        let ((token, charge), mut request) = match admitted {
            Ok(admitted) => admitted,
            Err(Refusal::UnmatchedTopic) => {
                self.refuse_unmatched(inbound);
                return Ok(());
            }
            Err(refusal) => {
                self.refuse(&refusal, |reply| {
                    reply.frame(self.format, [&join_ref, &reference], &inbound.topic)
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
                client: self.client,
                format: self.format,
                topic,
                join_ref,
                reference,
            }),
            token,
            hears_self: request.hears_self,
            wants_acks: request.wants_acks,
            has_broadcast: false,
            charge,
            tracking: Tracking::new(request.presence_key.as_deref()),
            access: None,
            muted_by: None,
            changes: None,
        });
        if self.tenant.config().settings.presence_enabled {
            request.presence = PresenceOption::Enabled;
        }
        self.open(channel, request, kept, to_close, span);
        Ok(())
    }

    fn open(
        &mut self,
        channel: Box<Channel>,
        mut request: JoinRequest,
        kept: Kept,
        to_close: Option<Arc<ChannelId>>,
        span: Span,
    ) {
        let (now, timings) = (Instant::now(), &self.tenant.node.settings.timings);
        let (presence, wants_ready) = (request.presence, request.wants_replication_ready);
        let time_limit = timings.join + request.wait.unwrap_or_default();
        let is_patient = self.is_patient(&request);
        let answer_by = now + if is_patient { time_limit } else { self.impatient_wait() };
        let bindings = Some(std::mem::take(&mut request.bindings))
            .filter(|bindings| !bindings.is_empty())
            .map(Arc::new);
        let options = bindings.clone().map(|bindings| {
            Box::new(ChangesOptions {
                bindings,
                claims: claims_json(&channel.token.text).unwrap_or_default(),
                wait: request.wait,
                deadline: answer_by.min(now + request.wait.unwrap_or(timings.subscribe_wait)),
                kept: kept.watch,
            })
        });
        let known = kept.reads.filter(|(token, _)| *token == channel.token.text);
        let opening = Opening {
            tenant: self.tenant.clone(),
            subscription: self.subscription(&channel.channel_id),
            principal: request.is_private.then(|| self.principal(&channel)),
            known_reads: known.map(|(_, reads)| reads),
            request,
            options,
            answer_by,
        };
        let opening = timeout(time_limit, opening.run()).instrument(span.clone());
        let (sub, channel_id) = (channel.token.sub.clone(), channel.channel_id.clone());
        let topic = channel_id.topic.path.clone();
        let purpose = Purpose::Join(PendingJoin { sub, channel_id, bindings: bindings.clone() });
        self.wait(&topic, purpose, opening, move |session, opened| {
            let _joining = span.entered();
            let may_mute = !is_patient && session.tenant.connect.has_database();
            match opened.unwrap_or(Err(Refusal::TimedOut)) {
                Ok(opened) => session.accept(channel, opened, presence, wants_ready),
                Err(refusal) => match passing_fault(&refusal).filter(|_| may_mute) {
                    Some(fault) => {
                        let (bindings, with_presence) =
                            (bindings.unwrap_or_default(), presence == PresenceOption::Enabled);
                        session.accept_muted(channel, &bindings, with_presence, fault);
                    }
                    None => session.refuse_opened(&channel.channel_id, refusal),
                },
            }
            to_close.inspect(|old| session.send(old.close()));
        });
    }

    /// A snapshot is taken anew for each join, so an early answer would never be followed by one.
    fn is_patient(&self, request: &JoinRequest) -> bool {
        self.client.is_patient() || request.wait.is_some() || request.bindings.has_snapshot()
    }

    /// A client that rejoins on a new socket brings nothing along. Where joins are slow, each of its
    /// tries would be late again.
    fn impatient_wait(&self) -> Duration {
        let timings = &self.tenant.node.settings.timings;
        let late_at = *self.tenant.joined_late_at.lock();
        let is_slow = late_at.is_some_and(|at| at.elapsed() < LATENESS_MEMORY);
        if is_slow && !self.client.rejoins_on_error() {
            timings.subscribe_wait
        } else {
            timings.quick_join
        }
    }

    /// Before the socket closes. Dart never gets over a join that is cut off without an answer.
    pub(crate) fn answer_pending_joins(&self) {
        if matches!(self.client, Client::Dart | Client::Unknown) {
            for PendingJoin { channel_id, bindings, .. } in self.waits.joins() {
                self.send(
                    channel_id.join_reply(Reply::Joined(&bindings.clone().unwrap_or_default())),
                );
            }
        }
    }

    /// The checks that need no waiting, in the order that clients know from Supabase Realtime.
    fn admit(
        &mut self,
        path: &str,
        request: &JoinRequest,
        interrupted_by: Option<Interruption>,
    ) -> Result<(Token, Charge), Refusal> {
        let (config, usage) = (self.tenant.config(), &self.tenant.usage);
        let token = self.verify(request.token.as_deref());
        let sender = self.sender(token.as_ref().ok());
        let is_over_join_rate = usage.is_over(Rate::Joins, sender);
        usage.add(Count::Joins, 1);
        usage.attribute(Rate::Joins, sender, 1);
        // The others would not try again. Their sockets are closed within the drain.
        if self.tenant.node.draining.is_cancelled() && self.is_patient(request) {
            return Err(Refusal::Restarting);
        } else if config.settings.private_only && !request.is_private {
            return Err(Refusal::PrivateOnly);
        }
        if self.permit.is_none() {
            self.permit = Some(usage.take_permit(&config.settings).ok_or(Refusal::TooManyUsers)?);
        }
        if is_over_join_rate {
            return Err(Refusal::TooManyJoins);
        }
        let channels = (self.channels.len() + self.waits.joins().count()) as u64;
        let is_at_limit = channels >= config.settings.max_channels_per_client;
        if usage.note_limit_if(is_at_limit, "max_channels_per_client") {
            return Err(Refusal::TooManyChannels);
        }
        let token = token.map_err(Refusal::Token)?;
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
        let charge = self.connection.budget().try_reserve(bytes).ok_or(Refusal::ShortOfMemory)?;
        Ok((token, charge))
    }

    fn accept(
        &mut self,
        mut channel: Box<Channel>,
        opened: Opened,
        presence: PresenceOption,
        wants_ready: bool,
    ) {
        let (
            Opened { listening, reads, is_unconfirmed, replayed, changes, is_unannounced },
            channel_id,
        ) = (opened, channel.channel_id.clone());
        channel.access = reads.map(|reads| Access::new(reads, presence));
        let mut grant = channel
            .access
            .as_ref()
            .map_or(Grant { broadcasts: true, presence: Some(presence) }, Access::grant);
        let mut is_interrupted = false;
        if grant.presence == Some(PresenceOption::Enabled) {
            let (usage, sender) = (&self.tenant.usage, self.sender(Some(&channel.token)));
            if usage.is_over(Rate::PresenceEvents, sender) {
                (is_interrupted, grant.presence) = (true, None);
            } else {
                usage.attribute(Rate::PresenceEvents, sender, 1);
            }
        }
        let late = changes
            .as_ref()
            .filter(|changes| changes.is_late)
            .map(|late| late.watch.progress.clone());
        channel.changes = changes.map(|changes| changes.watch);
        let bindings = channel.changes.as_ref().map(|watch| &*watch.bindings);
        let mut frames =
            channel_id.join_reply(Reply::Joined(bindings.unwrap_or(&Bindings::default())));
        let metas = replayed.iter().map(|stored| Broadcast::live_meta(&stored.id)).collect();
        replayed
            .into_iter()
            .for_each(|stored| Broadcast::append_replayed(stored, &mut frames, &channel_id));
        listening.answer(Answer { frames, grant, replayed: metas });

        self.insert(channel);
        if is_interrupted {
            return self.interrupt(&channel_id.topic.path, Interruption::PresenceRate);
        }
        if let Some(progress) = late {
            self.await_late_changes(channel_id.clone(), progress);
        }
        if is_unconfirmed {
            self.reauthorize(&channel_id.topic.path);
        }
        if is_unannounced {
            self.await_late_peers(channel_id.clone());
        }
        if wants_ready {
            self.report_replication_ready(channel_id);
        } else if channel_id.topic.is_private && !self.tenant.connect.is_stream_live() {
            self.warn_unless_stream_starts(channel_id);
        }
    }

    pub(super) fn insert(&mut self, channel: Box<Channel>) {
        self.rejoins.handle_joined(&channel.channel_id.topic.path);
        self.wake_by(channel.token.recheck_at);
        self.channels.insert(channel.channel_id.topic.path.clone(), channel);
    }

    fn await_late_peers(&mut self, channel_id: Arc<ChannelId>) {
        let (tenant_mesh, topic) = (self.tenant.tenant_mesh.clone(), channel_id.topic.path.clone());
        let announced = async move { tenant_mesh.reachable().await };
        self.wait(&topic.clone(), Purpose::Notice, announced, move |session, ()| {
            session.interrupt(&topic, Interruption::PeerLate);
        });
    }

    fn warn_unless_stream_starts(&mut self, channel_id: Arc<ChannelId>) {
        let tenant = self.tenant.clone();
        let live = async move {
            timeout(tenant.node.settings.timings.stream_silent, tenant.connect.stream_live()).await
        };
        self.wait(&channel_id.topic.path.clone(), Purpose::Notice, live, move |session, live| {
            if live.is_err() {
                session.send(channel_id.warning(&Interruption::StreamSilent.to_string()));
            }
        });
    }

    fn report_replication_ready(&mut self, channel_id: Arc<ChannelId>) {
        let tenant = self.tenant.clone();
        let live = async move {
            timeout(tenant.node.settings.timings.replication_ready, tenant.connect.stream_live())
                .await
        };
        self.wait(&channel_id.topic.path.clone(), Purpose::Notice, live, move |session, live| {
            match live {
                Ok(()) => session.send(channel_id.notice("Replication connection established")),
                Err(_) => session.interrupt(&channel_id.topic.path, Interruption::ReplicationLate),
            }
        });
    }

    fn refuse_opened(&self, channel_id: &ChannelId, mut refusal: Refusal) {
        if refusal == Refusal::Database(DatabaseFault::BrokenPolicy) {
            refusal = Refusal::Unauthorized(channel_id.topic.name().into());
        }
        self.refuse(&refusal, |reply| channel_id.join_reply(reply));
    }

    fn refuse(&self, refusal: &Refusal, frame: impl FnOnce(Reply) -> Vec<u8>) {
        self.tenant.usage.add_error(refusal.code());
        trace::fail(refusal.code());
        self.send(frame(Reply::Reason(&refusal.to_string())));
    }
}

fn passing_fault(refusal: &Refusal) -> Option<DatabaseFault> {
    match refusal {
        Refusal::Database(fault) => Some(*fault),
        Refusal::TimedOut => Some(DatabaseFault::NodeTimeout),
        Refusal::ReplayFailed(DatabaseFault::Policy | DatabaseFault::BrokenPolicy) => None,
        Refusal::ReplayFailed(fault) => Some(*fault),
        _ => None,
    }
}
