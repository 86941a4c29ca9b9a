//! The part of a token's claims that says who its user is.

use serde_json::{Map, Value};

/// Without the times and ids in which two tokens of one user differ.
pub fn lasting_claims(claims: &str) -> Map<String, Value> {
    let mut claims: Map<_, _> = serde_json::from_str(claims).unwrap_or_default();
    claims.retain(|name, _| !["exp", "iat", "nbf", "jti", "session_id"].contains(&name.as_str()));
    claims
}
