//! `belfry tenant import`: copies tenants from Supabase Realtime's metadata database.
//!
//! Each tenant is one write, so an import that stops can be run again.

mod cipher;
mod metadata;

use std::collections::HashSet;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use belfry_shared::tenant::TenantId;
use futures_util::{StreamExt, stream};
use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde_json::{Map, Value, json};

use self::cipher::Keys;
use self::metadata::{Metadata, Row};
use super::target::{Refusal, Target};
use super::{even_if_unread, print, print_table, printable};

/// Requests under way at once, which lets the leader write several to disk together.
const CONCURRENCY: usize = 16;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

const FAILED: &str = "failed";
const OUTCOMES: [&str; 4] = ["created", "replaced", "kept", FAILED];

#[derive(clap::Args)]
#[group(id = "import")]
pub(super) struct Flags {
    /// The metadata database, as postgres://USER@HOST:PORT/DATABASE. PGPASSWORD may hold the password
    #[arg(long, value_name = "URL")]
    db_url: SecretString,
    /// Where its tables are [default: _realtime, or else the search path]
    #[arg(long, value_name = "NAME")]
    schema: Option<String>,
    /// Also write the tenants that Belfry has already
    #[arg(long)]
    overwrite: bool,
    /// Decrypt and check every tenant, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Serialize)]
struct Report {
    external_id: String,
    /// One of `OUTCOMES`.
    outcome: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

pub(super) async fn run(flags: &Flags, target: &Target, as_json: bool) -> anyhow::Result<()> {
    let keys = Keys::from_variables()?;
    let url = flags.db_url.expose_secret().trim();
    let mut metadata = Metadata::open(url, flags.schema.as_deref()).await?;
    let total = metadata.count().await?;

    let (mut reports, mut seen, mut shown_at) = (Vec::new(), HashSet::new(), None::<Instant>);
    loop {
        let page = metadata.next_page().await?;
        if page.is_empty() {
            break;
        }
        let imports = page.into_iter().map(|row| {
            let tenant = read(&row, &keys, &mut seen);
            import(row.external_id, tenant, flags, target)
        });
        let mut imports = stream::iter(imports).buffered(CONCURRENCY);
        while let Some(report) = imports.next().await {
            let stopped = || format!("stopped after {} of {total} tenants", reports.len());
            reports.push(report.with_context(stopped)?);
            if !as_json && shown_at.is_none_or(|at| at.elapsed() >= PROGRESS_INTERVAL) {
                shown_at = Some(Instant::now());
                let _ = writeln!(std::io::stderr(), "{} of {total} tenants", reports.len());
            }
        }
    }
    show(&reports, flags.dry_run, as_json)
}

type Tenant = (TenantId, Map<String, Value>);

fn read(row: &Row, keys: &Keys, seen: &mut HashSet<TenantId>) -> anyhow::Result<Tenant> {
    let id: TenantId = row.external_id.parse().map_err(|fault| anyhow!("external_id {fault}"))?;
    ensure!(seen.insert(id.clone()), "external_id differs from another's only in letter case");
    Ok((id, row.to_fields(keys)?))
}

/// A fault of one tenant is its report. An error is one that the others would meet too.
async fn import(
    external_id: String,
    tenant: anyhow::Result<Tenant>,
    flags: &Flags,
    target: &Target,
) -> anyhow::Result<Report> {
    let failure = |external_id, reason: anyhow::Error| {
        Ok(Report { external_id, outcome: FAILED.into(), reason: Some(reason.to_string()) })
    };
    let (id, fields) = match tenant {
        Ok(tenant) => tenant,
        Err(reason) => return failure(external_id, reason),
    };
    let body = json!({"tenant": fields, "overwrite": flags.overwrite, "dry_run": flags.dry_run});
    let is_about_tenant = |refusal: &Refusal| {
        matches!(refusal.status, StatusCode::UNPROCESSABLE_ENTITY | StatusCode::PAYLOAD_TOO_LARGE)
    };
    match target.api(Method::POST, &["tenants", id.as_str(), "import"], Some(body)).await {
        Ok(answer) => {
            let outcome = answer["outcome"].as_str().context("the answer names no outcome")?;
            let reason = answer["drop_slots"].as_str();
            let reason =
                reason.map(|sql| format!("slots remain in its former database; run there: {sql}"));
            Ok(Report { external_id, outcome: outcome.into(), reason })
        }
        Err(error) if error.downcast_ref().is_some_and(is_about_tenant) => {
            failure(external_id, error)
        }
        Err(error) => Err(error),
    }
}

fn show(reports: &[Report], is_dry_run: bool, as_json: bool) -> anyhow::Result<()> {
    let count = |outcome: &str| reports.iter().filter(|report| report.outcome == outcome).count();
    if as_json {
        let mut summary = json!({"dry_run": is_dry_run, "tenants": reports});
        OUTCOMES.into_iter().for_each(|outcome| summary[outcome] = count(outcome).into());
        even_if_unread(print(summary))?;
    } else {
        let row = |report: &Report| {
            [&report.external_id, &report.outcome, report.reason.as_deref().unwrap_or_default()]
                .map(printable)
        };
        even_if_unread(print_table(["ID", "OUTCOME", "REASON"], reports.iter().map(row)))?;
        let counts = OUTCOMES.map(|outcome| format!("{} {outcome}", count(outcome))).join(", ");
        let remark = if is_dry_run { ". This was a dry run, and nothing has changed" } else { "" };
        even_if_unread(print(format_args!("\n{counts}{remark}")))?;
    }
    let failed = count(FAILED);
    ensure!(failed == 0, "{failed} of {} tenants cannot be imported", reports.len());
    Ok(())
}
