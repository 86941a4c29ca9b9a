//! The routes of `belfry doctor` and `belfry explain`. A node does the work, and the member gives the
//! verdict, so that the command and the console say the same.

mod doctor;
mod explain;
mod question;
mod verdict;
mod workers;

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use belfry_shared::http::Failure;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::member::Member;

/// Longer than a node gives a job, so that what it has found by then is heard.
const JOB_TIMEOUT: Duration = Duration::from_secs(40);

pub(super) fn routes() -> OpenApiRouter<Arc<Member>> {
    OpenApiRouter::new().routes(routes!(doctor::doctor)).routes(routes!(explain::explain))
}

fn unanswered(error: Option<String>) -> Failure {
    let cause = error.as_deref().unwrap_or("the node is of an older release");
    Failure::message(
        StatusCode::BAD_GATEWAY,
        format!("no node has looked at the database: {cause}"),
    )
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
