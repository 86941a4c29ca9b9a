//! The last few good tokens that belong to no user. A project's API keys come with every handshake
//! and request, and need verifying only once for as long as the tenant's secrets stay the same.

use std::collections::VecDeque;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use belfry_shared::jwt::Claims;
use parking_lot::RwLock;

/// The anon key and the service key, and the pair before them.
const MAX_KEYS: usize = 4;
const MAX_KEY_BYTES: usize = 1024;

/// Each with its expiry.
#[derive(Default)]
pub(super) struct ProjectKeys(RwLock<VecDeque<(Box<str>, Duration)>>);

impl ProjectKeys {
    /// `now` is since the Unix epoch.
    pub(super) fn recall(&self, token: &str, now: Duration) -> Option<Claims> {
        let is_same = |key: &str| verify_slices_are_equal(key.as_bytes(), token.as_bytes()).is_ok();
        let &(_, expires_at) = self.0.read().iter().find(|(key, _)| is_same(key))?;
        (now < expires_at).then_some(Claims { sub: None, expires_at, issued_at: None })
    }

    pub(super) fn remember(&self, token: &str, claims: &Claims) {
        if claims.sub.is_none() && token.len() <= MAX_KEY_BYTES {
            let mut keys = self.0.write();
            keys.truncate(MAX_KEYS - 1);
            keys.push_front((token.into(), claims.expires_at));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_is_recalled_and_only_until_it_expires() {
        let (keys, expires_at) = (ProjectKeys::default(), Duration::from_secs(100));
        let claims = Claims { sub: None, expires_at, issued_at: None };
        keys.remember("key", &claims);
        keys.remember("user", &Claims { sub: Some("ann".into()), ..claims.clone() });

        assert_eq!(keys.recall("key", expires_at / 2), Some(claims));
        assert_eq!(keys.recall("key", expires_at), None);
        for other in ["user", "ke", "kez", "key2"] {
            assert_eq!(keys.recall(other, expires_at / 2), None);
        }
    }
}
