//! Warns a binding that the policies will show it nothing, as they do a socket that is still anon.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use belfry_postgres::{DatabaseError, quote_identifier};
use belfry_rls::{Exclusion, Failure, PolicyExecutor, Principal};
use serde_json::Value;
use tokio::time::Instant;

/// The role of an app's public key.
const ANON: &str = "anon";

/// How long an answer is used: one about a role, and one about a token, which takes far longer.
const KEPT_FOR_ROLE: Duration = Duration::from_millis(100);
const KEPT_FOR_TOKEN: Duration = Duration::from_secs(2);

/// While this many answers are in use, no other binding is warned.
const MAX_ANSWERS: usize = 32;

/// A table, a role, and the claims if they are looked at.
type Key = (u32, Arc<str>, Option<Arc<str>>);

/// Recent answers, each with the time until which it is used.
#[derive(Default)]
pub(super) struct Exclusions(HashMap<Key, (Option<Exclusion>, Instant)>);

impl Exclusions {
    /// For a binding that is served on `tables`, if it is excluded from them all.
    pub(super) async fn find(
        &mut self,
        executor: &mut PolicyExecutor,
        (principal, claims): (&Principal, &Value),
        (tables, publication): (&[u32], &str),
    ) -> Result<Option<Exclusion>, DatabaseError> {
        let is_anonymous = &*principal.role == ANON && claims["sub"].is_null() && tables.len() == 1;
        let kept_for = if is_anonymous { KEPT_FOR_TOKEN } else { KEPT_FOR_ROLE };
        let (now, mut found) = (Instant::now(), None);
        self.0.retain(|_, (_, until)| *until > now);
        for &table in tables {
            let key =
                (table, principal.role.clone(), is_anonymous.then(|| principal.claims.clone()));
            if !self.0.contains_key(&key) && self.0.len() < MAX_ANSWERS {
                let finding =
                    Exclusion::find(executor, (table, publication), principal, is_anonymous);
                let exclusion = match finding.await {
                    Err(Failure::Rejected { .. }) => None,
                    exclusion => exclusion?,
                };
                self.0.insert(key.clone(), (exclusion, Instant::now() + kept_for));
            }
            found = self.0.get(&key).and_then(|(exclusion, _)| *exclusion);
            if found.is_none() {
                break;
            }
        }
        Ok(found)
    }
}

pub(super) fn warning(exclusion: Exclusion, role: &str, table: &str) -> String {
    let who = match exclusion {
        Exclusion::Role => format!("the role {}", quote_identifier(role)),
        Exclusion::Claims => format!("the role {} without a user", quote_identifier(role)),
    };
    let advice = if role == ANON {
        "If a user is signed in, give the socket their token with realtime.setAuth()"
    } else {
        "Create a select policy for that role"
    };
    format!("No policy admits {who} to {table}, so its changes will not arrive. {advice}")
}
