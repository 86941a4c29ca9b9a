//! Each channel's own token: its expiry, and its replacement by `access_token`.

use std::sync::Arc;

use belfry_protocol::{Inbound, Interruption, JoinRequest, Push, Refusal, json, meta};
use belfry_shared::jwt::TokenError;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::{changes, private, resuming};
use crate::session::channels::Channels;
use crate::session::token::Token;
use crate::session::waits::Purpose;

/// Fetches the tenant's published keys if `inbound` has a token that names a new one. It must
/// then wait for that.
pub(in crate::session) fn start_key_fetch(channels: &mut Channels, inbound: &Inbound) -> bool {
    let Push::Event { event, payload } = &inbound.push else { return false };
    if !matches!(&**event, "phx_join" | "access_token")
        || !channels.caller.tenant.has_published_keys()
    {
        return false;
    }
    let members = json::members(payload).unwrap_or_default();
    let fetch = ["user_token", "access_token"]
        .into_iter()
        .find_map(|name| channels.caller.tenant.fetch_key_of(&json::text(members.get(name)?)?));
    let Some(fetched) = fetch else { return false };
    channels.waits.add(&Arc::from(&*inbound.topic), Purpose::Keys, fetched, |_, ()| {});
    true
}

pub(in crate::session) fn handle_new_token(
    channels: &mut Channels,
    topic: &str,
    payload: &RawValue,
) {
    let text = json::members(payload).and_then(|members| json::text(members.get("access_token")?));
    if let Some(text) = text.filter(|text| !JoinRequest::is_opaque_key(text))
        && let Some(old) = channels.by_topic.get(topic).map(|channel| channel.token.text.clone())
        && *old != *text
    {
        replace_token(channels, topic, channels.caller.verify(Some(&text)));
        changes::renew_changes(channels, topic, &old);
        resuming::handle_new_token(channels, topic, &old);
        private::reauthorize(channels, topic);
    }
}

/// Whether a removed key signed the handshake's token, or that of a join which is under way and so
/// has no channel to end yet. That such a token has expired since does not count.
pub(in crate::session) fn has_socket_lost_its_key(channels: &Channels) -> bool {
    let caller = &channels.caller;
    let mut tokens = channels.waits.joins().map(|join| &join.token).chain([&caller.token.text]);
    tokens.any(|token| caller.tenant.verify(token).is_err_and(|fault| fault.is_about_key()))
}

pub(in crate::session) fn recheck_tokens(channels: &mut Channels, now: Instant) {
    recheck(channels, |token| token.recheck_at <= now);
}

pub(in crate::session) fn recheck_all_tokens(channels: &mut Channels) {
    recheck(channels, |_| true);
}

fn recheck(channels: &mut Channels, is_due: impl Fn(&Token) -> bool) {
    let due = channels.by_topic.iter().filter(|(_, channel)| is_due(&channel.token));
    let due: Vec<_> =
        due.map(|(topic, channel)| (topic.clone(), channel.token.text.clone())).collect();
    for (topic, text) in due {
        replace_token(channels, &topic, Token::verify(text, &channels.caller.tenant));
    }
}

fn replace_token(channels: &mut Channels, topic: &str, verdict: Result<Token, TokenError>) {
    match verdict {
        Ok(token) if cannot_be_named(channels, topic, &token) => {
            let refusal = Refusal::InvalidPayload(meta::SENDER_TOO_LONG);
            channels.end(topic, refusal.code(), meta::SENDER_TOO_LONG);
        }
        Ok(token) => {
            channels.wake_by(token.recheck_at);
            if let Some(channel) = channels.by_topic.get_mut(topic) {
                channel.charge.replace(channel.token.text.len(), token.text.len());
                channel.token = token;
            }
        }
        Err(TokenError::Expired { seconds_ago }) => {
            channels.interrupt(topic, Interruption::TokenExpired { seconds_ago });
        }
        // The next fetch may bring the key, and an ended channel would never find out.
        Err(TokenError::UnknownKey(_)) if channels.caller.tenant.has_published_keys() => {
            channels.interrupt(topic, Interruption::KeyUnpublished);
        }
        Err(fault) => channels.end(topic, Refusal::Token(fault.clone()).code(), &fault.to_string()),
    }
}

fn cannot_be_named(channels: &Channels, topic: &str, token: &Token) -> bool {
    let identifies = channels.by_topic.get(topic).is_some_and(|it| it.identifies_broadcasts);
    identifies && token.sender_member().is_none()
}
