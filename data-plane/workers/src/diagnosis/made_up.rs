//! Tokens and rows that stand in for real ones, so that policies can be run without them.

use belfry_rls::executor::{Failure, PolicyExecutor, answered};
use belfry_rls::table::Table;
use serde_json::{Value, json};
use uuid::Uuid;

pub(super) const USER: &str = "00000000-0000-4000-8000-000000000001";
const OTHER_USER: &str = "00000000-0000-4000-8000-000000000002";

/// The first second of the year 2100.
const EXPIRY: u64 = 4_102_444_800;

/// For each of the types `$1`: its category, its name, and its first label if it is an enum.
const TYPES: &str = "
    select t.oid::int8, typcategory::text, typname::text,
           (select enumlabel::text from pg_enum where enumtypid = t.oid order by enumsortorder limit 1)
    from pg_type t where t.oid = any($1::int8[]::oid[])";

/// A row of `TYPES`.
type Type = (i64, String, String, Option<String>);

/// What a row has in the columns of each kind.
struct Values<'a> {
    uuid: &'a str,
    text: &'a str,
    number: &'a str,
    flag: &'a str,
}

/// Each is a statement's input with one tuple.
pub(super) struct Rows {
    /// Whatever could name its owner names the user, so that the terms after that one are run.
    pub(super) own: String,
    /// The same with digits as its texts, which more casts accept.
    pub(super) own_with_digits: String,
    pub(super) of_other: String,
    pub(super) of_nulls: String,
    /// A text can name a table or a function, so a made-up one can cause any error.
    pub(super) has_text: bool,
}

/// Those of an API key, which stands for no user.
pub(super) fn key_claims(role: &str) -> Value {
    json!({"role": role, "iss": "belfry", "iat": 0, "exp": EXPIRY})
}

/// An app's tokens for the role are likely to resemble one of these.
pub(super) fn usual_claims(role: &str) -> Vec<Value> {
    if matches!(role, "anon" | "service_role") {
        return vec![key_claims(role)];
    }
    let of_user = |sub| {
        json!({
            "role": role, "iss": "belfry", "iat": 0, "exp": EXPIRY, "sub": sub, "aud": "authenticated",
            "email": "doctor@example.com", "phone": "", "session_id": USER, "is_anonymous": false,
            "aal": "aal1", "amr": [], "app_metadata": {}, "user_metadata": {},
        })
    };
    vec![of_user(USER), of_user("1")]
}

impl Rows {
    /// With these of the table's columns.
    pub(super) async fn make(
        executor: &mut PolicyExecutor,
        table: &Table,
        columns: &[usize],
        claims: &Value,
    ) -> Result<Self, Failure> {
        let columns: Vec<_> = columns.iter().filter_map(|&number| table.column(number)).collect();
        let ids: Vec<_> = columns.iter().map(|column| i64::from(column.item_id)).collect();
        let query = sqlx::query_as(TYPES).bind(ids).fetch_all(executor.connection());
        let types: Vec<Type> = answered(query).await?;
        let row = |values: Values| {
            let texts = columns.iter().map(|column| {
                let item =
                    values.of(types.iter().find(|it| it.0 == i64::from(column.item_id))?)?;
                let is_array = column.base_type.ends_with("[]");
                Some(if is_array { format!("{{{}}}", Value::from(item)) } else { item.into() })
            });
            json!([texts.collect::<Vec<Option<String>>>()]).to_string()
        };
        let sub = claims["sub"].as_str().unwrap_or(USER);
        let uuid = if Uuid::try_parse(sub).is_ok() { sub } else { USER };
        Ok(Self {
            own: row(Values { uuid, text: sub, number: "1", flag: "true" }),
            own_with_digits: row(Values { uuid, text: "1", number: "1", flag: "false" }),
            of_other: row(Values { uuid: OTHER_USER, text: "2", number: "2", flag: "false" }),
            of_nulls: json!([vec![Value::Null; columns.len()]]).to_string(),
            has_text: types.iter().any(|(_, category, ..)| category == "S"),
        })
    }
}

impl<'a> Values<'a> {
    /// `None` for a type whose values cannot be guessed.
    fn of(&self, (_, category, name, label): &'a Type) -> Option<&'a str> {
        match (category.as_str(), name.as_str()) {
            (_, "uuid") => Some(self.uuid),
            (_, "json" | "jsonb") => Some("{}"),
            ("S", _) => Some(self.text),
            ("N", _) => Some(self.number),
            ("B", _) => Some(self.flag),
            ("D", _) => Some("now"),
            ("T", _) => Some("1 day"),
            _ => label.as_deref(),
        }
    }
}
