//! A revocation: the refusal of one user's tokens that were issued until some moment.
//!
//! All times are in seconds since the Unix epoch.

use belfry_proto as proto;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::http::Failure;

/// Above the 255 characters that OpenID Connect allows.
const MAX_SUB_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub revoked_at: i64,
    /// `None` for one that stays until it is removed.
    pub until: Option<i64>,
}

impl Revocation {
    pub fn has_ended(&self, now: i64) -> bool {
        self.until.is_some_and(|until| until <= now)
    }

    /// A token that does not say when it was issued counts as issued before.
    pub fn refuses(&self, issued_at: Option<i64>, now: i64) -> bool {
        !self.has_ended(now) && issued_at.is_none_or(|issued_at| issued_at <= self.revoked_at)
    }

    /// Refuses every token that either does, for as long as either does.
    pub fn merged(self, other: Self) -> Self {
        Self {
            revoked_at: self.revoked_at.max(other.revoked_at),
            until: self.until.zip(other.until).map(|(own, other)| own.max(other)),
        }
    }
}

impl From<proto::Revocation> for Revocation {
    fn from(proto::Revocation { revoked_at, until }: proto::Revocation) -> Self {
        Self { revoked_at, until }
    }
}

impl From<Revocation> for proto::Revocation {
    fn from(Revocation { revoked_at, until }: Revocation) -> Self {
        Self { revoked_at, until }
    }
}

/// The user that a request's body names.
pub fn read_sub(body: &Value) -> Result<&str, Failure> {
    match &body["sub"] {
        Value::String(sub) if sub.len() > MAX_SUB_BYTES => Err(invalid("sub", "is too large")),
        Value::String(sub) if !sub.trim().is_empty() => Ok(sub),
        Value::String(_) | Value::Null => Err(invalid("sub", "can't be blank")),
        _ => Err(invalid("sub", "is invalid")),
    }
}

/// The end that a request's body gives a revocation, if any.
pub fn read_until(body: &Value, now: i64) -> Result<Option<i64>, Failure> {
    let mut names = body.as_object().into_iter().flat_map(|fields| fields.keys());
    if let Some(name) = names.find(|name| !["sub", "until"].contains(&name.as_str())) {
        return Err(invalid(name, "is not a field; there are sub and until"));
    }
    let until = match &body["until"] {
        Value::Null => return Ok(None),
        Value::String(text) => text.trim().parse::<Timestamp>().ok(),
        value => value.as_f64().and_then(|it| Timestamp::from_second(it.ceil() as i64).ok()),
    };
    let forms = "must be a time such as 2030-01-02T03:04:05Z, or seconds since the Unix epoch";
    let until = until.ok_or_else(|| invalid("until", forms))?.as_second();
    if until <= now {
        return Err(invalid("until", "must be in the future"));
    }
    Ok(Some(until))
}

fn invalid(field: &str, error: &str) -> Failure {
    Failure::invalid(json!({field: [error]}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_issued_until_then_are_refused_until_the_end() {
        let revocation = Revocation { revoked_at: 100, until: Some(200) };
        let refused =
            [None, Some(99), Some(100), Some(101)].map(|iat| revocation.refuses(iat, 199));
        assert_eq!(refused, [true, true, true, false]);
        assert!(!revocation.refuses(None, 200));
    }

    #[test]
    fn a_second_revocation_never_weakens_the_first() {
        let revocation = |revoked_at, until| Revocation { revoked_at, until };
        assert_eq!(revocation(5, None).merged(revocation(7, Some(9))), revocation(7, None));
        assert_eq!(revocation(5, Some(20)).merged(revocation(4, Some(9))), revocation(5, Some(20)));
    }

    #[test]
    fn an_end_is_a_time_with_an_offset_or_seconds() {
        let read = |until| read_until(&json!({"sub": "ann", "until": until}), 50).ok();
        for until in [json!(60), json!(59.5), json!("1970-01-01T01:01:00+01:00\n")] {
            assert_eq!(read(until), Some(Some(60)));
        }
        assert_eq!(read(json!(null)), Some(None));
        // The past, milliseconds, and a time in no known zone.
        for until in [json!(50), json!(1.8e12), json!("2030-01-01T00:00:00"), json!(true)] {
            assert_eq!(read(until), None);
        }
    }
}
