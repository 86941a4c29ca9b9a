//! The routes of `belfry doctor` and `belfry explain`. A node does the work.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use belfry_proto::question::Subject;
use belfry_proto::{self as proto, ChangeQuestion, JobKind, StepStatus};
use belfry_shared::http::Failure;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::openapi::{Errors, Message};
use super::request::{Answer, find_tenant, invalid, read_json};
use super::view::Data;
use crate::member::Member;

/// Longer than a node gives a job, so that what it has found by then is heard.
const JOB_TIMEOUT: Duration = Duration::from_secs(40);

const MAX_QUESTION_BYTES: usize = 256 * 1024;

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(doctor)).routes(routes!(explain))
}

#[derive(Serialize, ToSchema)]
struct Diagnosis {
    /// Faults first.
    findings: Vec<Finding>,
    /// Those of the tenant's workers.
    slots: Vec<Slot>,
}

#[derive(Serialize, ToSchema)]
struct Finding {
    code: String,
    /// `fault` if it stops a feature or a table for everyone, and else `advice`.
    severity: &'static str,
    message: String,
    /// SQL if it ends with a semicolon, and else a sentence.
    fix: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Slot {
    name: String,
    active: bool,
    retained_bytes: u64,
    lag_bytes: u64,
}

/// Needs `table` or `topic`. All that follows `table` is about it.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Question {
    token: String,
    /// A private channel's name.
    topic: Option<String>,
    /// As `schema.table`. The schema is `public` if it is left out.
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

#[derive(Serialize, ToSchema)]
struct Explanation {
    /// No step stops it.
    arrives: bool,
    steps: Vec<Step>,
}

#[derive(Serialize, ToSchema)]
struct Step {
    step: String,
    /// `ok`, `stops` or `note`.
    status: &'static str,
    message: String,
    /// SQL if it ends with a semicolon, and else a sentence.
    fix: Option<String>,
}

/// Check a tenant's database, and give the fix for each finding. Runs migrations that are due.
#[utoipa::path(get, path = "/api/tenants/{id}/doctor", responses(
    (status = OK, body = Data<Diagnosis>),
    (status = NOT_FOUND, body = Message),
    (status = BAD_GATEWAY, body = Message),
))]
async fn doctor(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
) -> Answer<Json<Data<Diagnosis>>> {
    let tenant = find_tenant(&member, &id).await?;
    let result = member.jobs.run(JobKind::Doctor, &tenant, JOB_TIMEOUT).await;
    let mut diagnosis = result.diagnosis.ok_or_else(|| unanswered(result.error))?;
    let stalls =
        member.jobs.ask_workers(&tenant).await.into_iter().filter_map(|report| report.stall);
    diagnosis.findings.splice(..0, stalls);
    let findings = diagnosis.findings.into_iter().map(|finding| Finding {
        code: finding.code,
        severity: if finding.is_fault { "fault" } else { "advice" },
        message: finding.message,
        fix: finding.fix,
    });
    let slots = diagnosis.slots.into_iter().map(|slot| Slot {
        name: slot.name,
        active: slot.is_active,
        retained_bytes: slot.retained_bytes,
        lag_bytes: slot.lag_bytes,
    });
    Ok(Json(Data { data: Diagnosis { findings: findings.collect(), slots: slots.collect() } }))
}

/// Say whether a token gets a table's changes, or may join a private channel, and what stops it.
#[utoipa::path(post, path = "/api/tenants/{id}/explain", request_body = Question, responses(
    (status = OK, body = Data<Explanation>),
    (status = NOT_FOUND, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
    (status = BAD_GATEWAY, body = Message),
))]
async fn explain(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    body: Body,
) -> Answer<Json<Data<Explanation>>> {
    let tenant = find_tenant(&member, &id).await?;
    let question = read_question(read_json(&member, body).await?)?;
    let result = member.jobs.run_with(JobKind::Explain, Some(question), &tenant, JOB_TIMEOUT).await;
    let steps = result.explanation.ok_or_else(|| unanswered(result.error))?.steps;
    let arrives = steps.iter().all(|step| step.status() != StepStatus::Stops);
    let steps = steps.into_iter().map(|step| Step {
        status: match step.status() {
            StepStatus::Ok => "ok",
            StepStatus::Stops => "stops",
            StepStatus::Note => "note",
        },
        step: step.name,
        message: step.message,
        fix: step.fix,
    });
    Ok(Json(Data { data: Explanation { arrives, steps: steps.collect() } }))
}

fn unanswered(error: Option<String>) -> Failure {
    let cause = error.as_deref().unwrap_or("the node is of an older release");
    Failure::message(
        StatusCode::BAD_GATEWAY,
        format!("no node has looked at the database: {cause}"),
    )
}

fn read_question(body: Value) -> Answer<proto::Question> {
    if body.to_string().len() > MAX_QUESTION_BYTES {
        return Err(invalid("body", "is over 256 KiB"));
    }
    let Question { token, topic, table, row, event, filter, select, snapshot, leave, numbers } =
        serde_json::from_value(body).map_err(|error| invalid("body", &error.to_string()))?;
    let is_name = |name: &str| !name.is_empty() && !name.contains('\0');
    let is_event = |event: &str| {
        ["*", "INSERT", "UPDATE", "DELETE"].iter().any(|known| known.eq_ignore_ascii_case(event))
    };
    let subject = match (topic, table) {
        (Some(topic), None) if is_name(&topic) => Subject::Topic(topic),
        (Some(_), None) => return Err(invalid("topic", "must be a channel's name")),
        (None, Some(table)) => {
            let (schema, table) = table.split_once('.').unwrap_or(("public", table.as_str()));
            if !is_name(schema) || !is_name(table) {
                return Err(invalid("table", "must be schema.table"));
            } else if !event.as_deref().is_none_or(is_event) {
                return Err(invalid("event", "must be INSERT, UPDATE, DELETE or *"));
            }
            let binding = json!({
                "schema": schema, "table": table, "event": event, "filter": filter,
                "select": select, "snapshot": snapshot, "leave": leave, "numbers": numbers,
            });
            let row = row.into_iter().flatten().map(|(column, value)| match value {
                Value::Null | Value::String(_) => (column, value),
                other => (column, other.to_string().into()),
            });
            let row = Value::Object(row.collect()).to_string();
            Subject::Change(ChangeQuestion { binding: binding.to_string(), row })
        }
        _ => return Err(invalid("body", "must have either table or topic")),
    };
    Ok(proto::Question { token: token.trim().into(), subject: Some(subject) })
}
