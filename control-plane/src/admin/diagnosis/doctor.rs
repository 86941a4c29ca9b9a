//! The route of `belfry doctor`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use belfry_proto::{self as proto, JobKind};
use serde::Serialize;
use utoipa::ToSchema;

use super::workers::Needed;
use super::{JOB_TIMEOUT, counted, unanswered, workers};
use crate::admin::openapi::Message;
use crate::admin::request::{Answer, find_tenant};
use crate::admin::view::Data;
use crate::member::Member;

#[derive(Serialize, ToSchema)]
pub(super) struct Diagnosis {
    /// `faults`, `no_database`, `suspended`, `no_tables`, `incomplete` or `ready`: the first that holds.
    verdict: &'static str,
    /// The verdict as a sentence.
    summary: String,
    /// Faults first.
    findings: Vec<Finding>,
    /// Those of the tenant's workers.
    slots: Vec<Slot>,
    /// False if the check did not get as far as the slots.
    slots_known: bool,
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

/// Check a tenant's database, and give the fix for each finding. Runs migrations that are due.
#[utoipa::path(get, path = "/api/tenants/{id}/doctor", responses(
    (status = OK, body = Data<Diagnosis>),
    (status = NOT_FOUND, body = Message),
    (status = BAD_GATEWAY, body = Message),
))]
pub(super) async fn doctor(
    State(member): State<Arc<Member>>,
    Path(id): Path<String>,
) -> Answer<Json<Data<Diagnosis>>> {
    let tenant = find_tenant(&member, &id).await?;
    let result = member.jobs.run(JobKind::Doctor, &tenant, JOB_TIMEOUT).await;
    let mut diagnosis = result.diagnosis.ok_or_else(|| unanswered(result.error))?;
    let has_fault = diagnosis.findings.iter().any(|finding| finding.is_fault);
    // A fault that has been found is the likely cause of a worker's error, and has the better fix.
    let trouble = workers::trouble(&member, &tenant, Needed::Both).await;
    let trouble = trouble.filter(|finding| !has_fault || finding.code != "worker_failing");
    diagnosis.findings.splice(..0, trouble);
    if tenant.settings.suspend {
        diagnosis.findings.push(proto::Finding {
            code: "suspended".into(),
            is_fault: false,
            message: "The tenant is suspended, and takes no socket.".into(),
            fix: Some("Set the tenant's `suspend` to `false`.".into()),
        });
    }
    diagnosis.findings.sort_by_key(|finding| !finding.is_fault);
    let (verdict, summary) = conclude(&diagnosis.findings);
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
    let (findings, slots, slots_known) =
        (findings.collect(), slots.collect(), !diagnosis.are_slots_unknown);
    Ok(Json(Data { data: Diagnosis { verdict, summary, findings, slots, slots_known } }))
}

/// The verdict, and its summary. The lack of a fault is not yet `ready`.
fn conclude(findings: &[proto::Finding]) -> (&'static str, String) {
    let has = |code: &str| findings.iter().any(|finding| finding.code == code);
    let faults = findings.iter().filter(|finding| finding.is_fault).count();
    let (verdict, summary) = if faults > 0 {
        return ("faults", format!("{}.", counted(faults, "fault")));
    } else if has("no_database") {
        ("no_database", "There is no database to check.")
    } else if has("suspended") {
        ("suspended", "Nothing arrives: the tenant is suspended.")
    } else if has("publication_empty") {
        ("no_tables", "No table can be followed: the publication is empty.")
    } else if has("unchecked") || has("more") {
        ("incomplete", "Not everything could be checked. The rest has no fault.")
    } else {
        ("ready", "No faults.")
    };
    (verdict, summary.into())
}
