//! What `belfry explain` is asked.

use belfry_proto::question::Subject;
use belfry_proto::{self as proto, ChangeQuestion};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::admin::request::{Answer, invalid};

const MAX_QUESTION_BYTES: usize = 256 * 1024;

/// Needs `table` or `topic`. All that follows `table` is about it.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Question {
    token: String,
    /// A private channel's name.
    topic: Option<String>,
    /// As `schema.table`. The schema is `public` if it is left out. Either may be `*`, or have `%`.
    table: Option<String>,
    /// Values by column, which look up a stored row.
    #[schema(value_type = Option<Object>)]
    row: Option<Map<String, Value>>,
    /// This and the rest are as in a binding.
    event: Option<String>,
    filter: Option<String>,
    select: Option<Vec<String>>,
    snapshot: Option<bool>,
    leave: Option<bool>,
    numbers: Option<String>,
}

/// What a question is about.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Asked {
    Channel,
    Row,
    Table,
    /// Those of a wildcard.
    Tables,
}

pub(super) fn read_question(body: Value) -> Answer<(proto::Question, Asked)> {
    if body.to_string().len() > MAX_QUESTION_BYTES {
        return Err(invalid("body", "is over 256 KiB"));
    }
    let Question { token, topic, table, row, event, filter, select, snapshot, leave, numbers } =
        serde_json::from_value(body).map_err(|error| invalid("body", &error.to_string()))?;
    let is_name = |name: &str| !name.is_empty() && !name.contains('\0');
    let is_event = |event: &str| {
        ["*", "INSERT", "UPDATE", "DELETE"].iter().any(|known| known.eq_ignore_ascii_case(event))
    };
    let (subject, asked) = match (topic, table) {
        (Some(topic), None) if is_name(&topic) => (Subject::Topic(topic), Asked::Channel),
        (Some(_), None) => return Err(invalid("topic", "must be a channel's name")),
        (None, Some(table)) => {
            let (schema, table) = table.split_once('.').unwrap_or(("public", table.as_str()));
            if !is_name(schema) || !is_name(table) {
                return Err(invalid("table", "must be schema.table"));
            } else if !event.as_deref().is_none_or(is_event) {
                return Err(invalid("event", "must be INSERT, UPDATE, DELETE or *"));
            }
            let is_wildcard = [schema, table].iter().any(|name| *name == "*" || name.contains('%'));
            let asked = match (is_wildcard, row.as_ref().is_some_and(|row| !row.is_empty())) {
                (true, true) => return Err(invalid("row", "needs one table, without * or %")),
                (true, false) => Asked::Tables,
                (false, true) => Asked::Row,
                (false, false) => Asked::Table,
            };
            let binding = json!({
                "schema": schema, "table": table, "event": event, "filter": filter,
                "select": select, "snapshot": snapshot, "leave": leave, "numbers": numbers,
            });
            let row = row.into_iter().flatten().map(|(column, value)| match value {
                Value::Null | Value::String(_) => (column, value),
                other => (column, other.to_string().into()),
            });
            let row = Value::Object(row.collect()).to_string();
            (Subject::Change(ChangeQuestion { binding: binding.to_string(), row }), asked)
        }
        _ => return Err(invalid("body", "must have either table or topic")),
    };
    Ok((proto::Question { token: token.trim().into(), subject: Some(subject) }, asked))
}
