//! Warns a binding that the policies will show it nothing, as they do a socket that is still anon.

use std::collections::HashMap;
use std::sync::Arc;

use belfry_postgres::{DatabaseError, quote_identifier};
use belfry_rls::{Exclusion, Failure, PolicyExecutor, Principal};
use serde_json::Value;

use super::state::LaneState;

/// The role of an app's public key.
const ANON: &str = "anon";

/// In one turn of admissions. Beyond it, no more bindings are warned.
const MAX_LOOKS: usize = 32;

/// A table, a role, and the claims if they are looked at.
type Key = (u32, Arc<str>, Option<Arc<str>>);

/// What has been found in one turn.
#[derive(Default)]
pub(super) struct Warnings(HashMap<Key, Option<Exclusion>>);

impl Warnings {
    /// For a binding that is served on `tables`.
    pub(super) async fn find(
        &mut self,
        executor: &mut PolicyExecutor,
        state: &LaneState,
        (principal, claims): (&Principal, &Value),
        tables: &[u32],
    ) -> Result<Option<String>, DatabaseError> {
        let lease = &state.worker.lease;
        let is_anonymous = &*principal.role == ANON && claims["sub"].is_null() && tables.len() == 1;
        let mut found = None;
        for &table in tables {
            let key =
                (table, principal.role.clone(), is_anonymous.then(|| principal.claims.clone()));
            if !self.0.contains_key(&key) && self.0.len() < MAX_LOOKS {
                let place = (table, lease.database.publication.as_str());
                let exclusion =
                    match Exclusion::find(executor, place, principal, is_anonymous).await {
                        Err(Failure::Rejected { .. }) => None,
                        exclusion => exclusion?,
                    };
                self.0.insert(key.clone(), exclusion);
            }
            found = self.0.get(&key).copied().flatten();
            if found.is_none() {
                break;
            }
        }
        let Some(exclusion) = found else { return Ok(None) };
        let subject = match tables {
            [table] => state.publication.name_of(*table),
            _ => "any table of the binding".to_owned(),
        };
        let warning = words(exclusion, &principal.role, &subject);
        if lease.tenant.usage.is_due_to_log("no policy") {
            tracing::warn!(tenant = %lease.tenant.id, role = ?principal.role, table = ?subject, "no policy admits a subscriber, which gets no changes");
        }
        Ok(Some(warning))
    }
}

fn words(exclusion: Exclusion, role: &str, table: &str) -> String {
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
