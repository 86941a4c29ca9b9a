//! The route of `belfry explain`.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use belfry_proto::{self as proto, JobKind, StepStatus, TableExplanation};
use serde::Serialize;
use utoipa::ToSchema;

use super::question::{Asked, Question, read_question};
use super::verdict::Conclusion;
use super::workers::Needed;
use super::{JOB_TIMEOUT, unanswered, workers};
use crate::admin::openapi::{Errors, Message};
use crate::admin::request::{Answer, find_tenant, read_json};
use crate::admin::view::Data;
use crate::member::Member;

#[derive(Serialize, ToSchema)]
pub(super) struct Explanation {
    #[serde(flatten)]
    conclusion: Conclusion,
    /// If it depends on the row, and they could be counted.
    rows: Option<Rows>,
    steps: Vec<Step>,
    /// Those of a wildcard. The steps above are common to them.
    tables: Vec<TableVerdict>,
}

#[derive(Serialize, ToSchema)]
struct TableVerdict {
    table: String,
    #[serde(flatten)]
    conclusion: Conclusion,
    rows: Option<Rows>,
    steps: Vec<Step>,
}

#[derive(Serialize, ToSchema)]
struct Rows {
    /// The stored rows that the user can select.
    selectable: u32,
    /// Of those, the ones that pass the binding's filter and the publication's.
    matching: u32,
    /// There are more than were counted.
    has_more: bool,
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

/// Say whether a token gets a table's changes, or may join a private channel, and what stops it.
#[utoipa::path(post, path = "/api/tenants/{id}/explain", request_body = Question, responses(
    (status = OK, body = Data<Explanation>),
    (status = NOT_FOUND, body = Message),
    (status = UNPROCESSABLE_ENTITY, body = Errors),
    (status = BAD_GATEWAY, body = Message),
))]
pub(super) async fn explain(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
    body: Body,
) -> Answer<Json<Data<Explanation>>> {
    let tenant = find_tenant(&member, &id).await?;
    let (question, asked) = read_question(read_json(&member, body).await?)?;
    let result = member.jobs.run_with(JobKind::Explain, Some(question), &tenant, JOB_TIMEOUT).await;
    let mut found = result.explanation.ok_or_else(|| unanswered(result.error))?;
    let has_stopped = found.steps.iter().any(|step| step.status() == StepStatus::Stops);
    let needed = if asked == Asked::Channel { Needed::Connect } else { Needed::Both };
    if !has_stopped
        && let Some(proto::Finding { message, fix, .. }) =
            workers::trouble(&member, &tenant, needed).await
    {
        let (name, status) = ("stream".into(), StepStatus::Stops.into());
        found.steps.push(proto::Step { name, status, message, fix, is_unfinished: true });
    }
    Ok(Json(Data { data: Explanation::new(asked, found) }))
}

impl Explanation {
    fn new(asked: Asked, proto::Explanation { steps, mut tables }: proto::Explanation) -> Self {
        let named = if asked == Asked::Tables { None } else { tables.pop() }.unwrap_or_default();
        let tables: Vec<_> = tables.into_iter().map(|it| TableVerdict::new(&steps, it)).collect();
        let conclusion = match asked {
            Asked::Channel => Conclusion::of_channel(&steps),
            Asked::Row => Conclusion::of_row(&steps),
            Asked::Table => Conclusion::of_table(&steps, &named),
            Asked::Tables => Conclusion::of_tables(
                &steps,
                &Vec::from_iter(tables.iter().map(|it| &it.conclusion)),
            ),
        };
        let steps = steps.into_iter().map(Step::from).collect();
        Self { conclusion, rows: named.rows.map(Rows::from), steps, tables }
    }
}

impl TableVerdict {
    fn new(shared: &[proto::Step], table: TableExplanation) -> Self {
        Self {
            conclusion: Conclusion::of_table(shared, &table),
            table: table.name,
            rows: table.rows.map(Rows::from),
            steps: table.steps.into_iter().map(Step::from).collect(),
        }
    }
}

impl From<proto::RowCount> for Rows {
    fn from(proto::RowCount { selectable, matching, has_more }: proto::RowCount) -> Self {
        Self { selectable, matching, has_more }
    }
}

impl From<proto::Step> for Step {
    fn from(step: proto::Step) -> Self {
        let status = match step.status() {
            StepStatus::Ok => "ok",
            StepStatus::Stops => "stops",
            StepStatus::Note => "note",
        };
        Self { step: step.name, status, message: step.message, fix: step.fix }
    }
}
