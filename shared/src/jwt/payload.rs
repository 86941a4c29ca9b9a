//! Reads the claims that will be judged. The rest, which is most of a user's token, is never built.

use std::borrow::Cow;
use std::fmt;

use serde::de::{IgnoredAny, MapAccess, Visitor};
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
                object.next_value::<IgnoredAny>()?;
            }
        }
        Ok(claims)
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
    }
}
