//! Each channel's own token: its expiry, and its replacement by `access_token`.

use std::sync::Arc;

use belfry_protocol::{Inbound, Interruption, JoinRequest, Push, Refusal, json};
use belfry_shared::jwt::{TokenError, unix_now};
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::Session;
use super::waits::Purpose;
use crate::tenant::Tenant;

/// A token that was good when last checked. Has no `Debug`, to stay out of logs.
pub(crate) struct Token {
    pub(super) text: Arc<str>,
    pub(super) sub: Option<Box<str>>,
    /// At its expiry, or sooner: keys change, and so does the wall clock.
    pub(super) recheck_at: Instant,
}

impl Token {
    pub(crate) fn verify(text: Arc<str>, tenant: &Tenant) -> Result<Self, TokenError> {
        let claims = tenant.verify(&text)?;
        let life = claims.expires_at.saturating_sub(unix_now());
        let recheck_at = Instant::now() + life.min(tenant.node.settings.timings.token_recheck);
        Ok(Self { text, sub: claims.sub, recheck_at })
    }
}

impl Session {
    /// Verifies `text`, or else the socket's token, and keeps one copy where they are the same.
    pub(super) fn verify(&self, text: Option<&str>) -> Result<Token, TokenError> {
        let own = text.filter(|&text| *text != *self.token.text).map(Arc::from);
        Token::verify(own.unwrap_or_else(|| self.token.text.clone()), &self.tenant)
    }

    /// Fetches the tenant's published keys if `inbound` has a token that names a new one. It must
    /// then wait for that.
    pub(super) fn start_key_fetch(&mut self, inbound: &Inbound) -> bool {
        let Push::Event { event, payload } = &inbound.push else { return false };
        if !matches!(&**event, "phx_join" | "access_token") || !self.tenant.has_published_keys() {
            return false;
        }
        let members = json::members(payload).unwrap_or_default();
        let fetch = ["user_token", "access_token"]
            .into_iter()
            .find_map(|name| self.tenant.fetch_key_of(&json::text(members.get(name)?)?));
        let Some(fetched) = fetch else { return false };
        self.wait(&Arc::from(&*inbound.topic), Purpose::Answer, fetched, |_, ()| {});
        true
    }

    pub(super) fn handle_new_token(&mut self, topic: &str, payload: &RawValue) {
        let text =
            json::members(payload).and_then(|members| json::text(members.get("access_token")?));
        if let Some(text) = text.filter(|text| !JoinRequest::is_opaque_key(text))
            && let Some(old) = self.channels.get(topic).map(|channel| channel.token.text.clone())
            && *old != *text
        {
            self.replace_token(topic, self.verify(Some(&text)));
            self.renew_changes(topic, &old);
            self.reauthorize(topic);
        }
    }

    pub(super) fn recheck_tokens(&mut self, now: Instant) {
        let due = self.channels.iter().filter(|(_, channel)| channel.token.recheck_at <= now);
        let due: Vec<_> =
            due.map(|(topic, channel)| (topic.clone(), channel.token.text.clone())).collect();
        for (topic, text) in due {
            self.replace_token(&topic, Token::verify(text, &self.tenant));
        }
    }

    pub(super) fn is_user(&self, sub: &str) -> bool {
        let tokens = self.channels.values().map(|channel| &channel.token).chain([&self.token]);
        tokens
            .map(|token| token.sub.as_deref())
            .chain(self.waits.joins().map(|join| join.sub.as_deref()))
            .any(|found| found == Some(sub))
    }

    fn replace_token(&mut self, topic: &str, verdict: Result<Token, TokenError>) {
        match verdict {
            Ok(token) => {
                self.wake_by(token.recheck_at);
                if let Some(channel) = self.channels.get_mut(topic) {
                    channel.charge.replace(channel.token.text.len(), token.text.len());
                    channel.token = token;
                }
            }
            Err(TokenError::Expired { seconds_ago }) => {
                self.interrupt(topic, Interruption::TokenExpired { seconds_ago });
            }
            // The next fetch may bring the key, and an ended channel would never find out.
            Err(TokenError::UnknownKey(_)) if self.tenant.has_published_keys() => {
                self.interrupt(topic, Interruption::KeyUnpublished);
            }
            Err(fault) => self.end(topic, Refusal::Token(fault.clone()).code(), &fault.to_string()),
        }
    }
}
