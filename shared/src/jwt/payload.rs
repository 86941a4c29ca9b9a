//! Reads the claims that will be checked. The rest, which is most of a user's token, is never built.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// `None` unless `json` is an object. Of a repeated name the last counts, as it does in Postgres.
pub(super) fn read(json: &[u8], is_wanted: impl Fn(&str) -> bool) -> Option<Map<String, Value>> {
    let mut parser = serde_json::Deserializer::from_str(str::from_utf8(json).ok()?);
    let claims = parser.deserialize_map(Wanted(is_wanted)).ok()?;
    parser.end().ok().map(|()| claims)
}

struct Wanted<F>(F);

#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a, F: Fn(&str) -> bool> Visitor<'a> for Wanted<F> {
    type Value = Map<String, Value>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut claims = Map::new();
        while let Some(Name(name)) = object.next_key()? {
            if self.0(&name) {
                claims.insert(name.into_owned(), object.next_value()?);
            } else {
                object.next_value::<Skipped>()?;
            }
        }
        Ok(claims)
    }
}

/// Unlike `IgnoredAny`, it refuses what a `Value` would, which is how the workers read claims.
struct Skipped;

impl<'a> Deserialize<'a> for Skipped {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! skip {
    ($($visit:ident($($value:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'a> Visitor<'a> for Skipped {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    skip!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'a>>(self, mut array: A) -> Result<Self, A::Error> {
        while array.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self, A::Error> {
        while object.next_entry::<Self, Self>()?.is_some() {}
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn escapes_and_repeats_count_and_what_is_skipped_must_still_be_json() {
        let role = |json: &[u8]| read(json, |name| name == "role").map(Value::Object);
        let repeated = br#"{"role": "a", "other": {"role": "b"}, "r\u006fle": "c"}"#;
        assert_eq!(role(repeated), Some(json!({"role": "c"})));
        for json in [&br#"{"other": [}"#[..], b"{\"other\": \"\xff\"}", b"{} {}", b"[]"] {
            assert_eq!(role(json), None);
        }
        for other in [r#"["\ud83d"]"#.to_owned(), "[".repeat(200) + &"]".repeat(200)] {
            assert_eq!(role(format!(r#"{{"other": {other}}}"#).as_bytes()), None);
        }
    }
}
