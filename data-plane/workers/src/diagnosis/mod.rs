//! Answers "why is nothing arriving?": `doctor` for a database, and `explain` for one user.
//!
//! Both work on connections of their own, and commit nothing but migrations that are due. What they
//! say holds no password, no token, no value of a row, and no text that a policy has raised.

mod anon;
mod as_members;
mod as_owners;
mod change;
mod checking;
mod connection;
pub(crate) mod fix;
mod key;
mod made_up;
mod policies;
mod publication;
mod raising;
mod readers;
mod realtime;
mod report;
pub(crate) mod roles;
mod server;
pub(crate) mod shortcuts;
mod tables;
mod topic;

use std::sync::Arc;
use std::time::Duration;

use belfry_accounting::NodeBudget;
use belfry_postgres::{DatabaseError, schema};
use belfry_proto::question::Subject;
use belfry_proto::{Database, Job, JobResult, Question, WorkerKind};
use belfry_shared::jwt::{TokenError, claims_json};
use belfry_shared::tenant::TenantSettings;
use belfry_shared::timings::Timings;
use futures_util::FutureExt;
use serde::de::DeserializeOwned;
use serde_json::Value;
use sqlx::postgres::PgArguments;
use sqlx::query::QueryScalar;
use sqlx::{Connection, PgConnection, Postgres};
use tokio::time::timeout;

use crate::context::Host;
use report::Findings;

pub(crate) use publication::{PublicationFacts, Streamed};
pub(crate) use report::{Steps, listed};

const NO_DATABASE: &str = "The tenant has no database. Private channels, broadcasts from SQL and Postgres Changes need one.";
const ADD_DATABASE: &str =
    "Add one: set the tenant's `db_host`, `db_name`, `db_user` and `db_password`.";

/// A tenant's database, as one job sees it.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    tenant: &'a str,
    pub database: &'a Database,
    pub timings: &'a Arc<Timings>,
    pub budget: &'a Arc<NodeBudget>,
}

/// Whom a good token stands for.
pub(crate) struct User {
    pub(crate) role: String,
    /// A JSON object.
    pub claims: String,
}

/// What the node knows of the one who asks `explain`.
pub struct Asking<'a> {
    pub question: &'a Question,
    pub settings: &'a TenantSettings,
    /// The outcome of verifying the question's token.
    pub token: Result<(), TokenError>,
}

/// What has been found within `time_limit` is reported, with the reason if that is not all.
pub async fn run(
    job: &Job,
    host: &Host,
    asking: Option<Asking<'_>>,
    time_limit: Duration,
) -> JobResult {
    let (tenant, timings, budget) = (job.tenant.as_str(), &host.timings, &host.budget);
    let site = job.database.as_ref().map(|database| Site { tenant, database, timings, budget });
    let late = |_| Err(DatabaseError::no_answer());
    let Some(asking) = asking else {
        let mut findings = Findings::default();
        let outcome = timeout(time_limit, doctor(site, &mut findings).boxed()).await;
        if let Err(error) = outcome.unwrap_or_else(late) {
            findings.fault("unfinished", format!("The check could not finish: {error}."), None);
        }
        return JobResult { diagnosis: Some(findings.finish()), ..JobResult::default() };
    };
    let mut steps = Steps::default();
    let outcome = timeout(time_limit, explain(site, &asking, &mut steps).boxed()).await;
    if let Err(error) = outcome.unwrap_or_else(late) {
        let message = format!("The check could not finish: {error}.");
        steps.unfinished("database", message, "Run `belfry doctor`.");
    }
    JobResult { explanation: Some(steps.finish()), ..JobResult::default() }
}

async fn doctor(site: Option<Site<'_>>, findings: &mut Findings) -> Result<(), DatabaseError> {
    let Some(site) = site else {
        findings.advice("no_database", NO_DATABASE, ADD_DATABASE.to_owned());
        return Ok(());
    };
    let Some(mut connection) = connection::open(site, findings).await? else { return Ok(()) };
    let workers = [WorkerKind::Connect, WorkerKind::Changes];
    server::check(&mut connection, site, &workers, findings).await?;
    roles::check(&mut connection, findings).await?;
    let is_sound = realtime::check_migration(&mut connection, findings).await?
        && realtime::check_functions(&mut connection, findings).await?;
    if is_sound {
        realtime::check_tables(&mut connection, findings).await?;
    }
    if is_sound && !findings.has("messages_table") {
        topic::check_policies(&mut connection, findings).await?;
    }
    let published = publication::check(&mut connection, site, findings).await?;
    tables::check(&mut connection, site, &published, findings).await?;
    if is_sound {
        policies::check(site, &published, findings).await?;
    }
    policies::check_functions(&mut connection, findings).await?;
    Ok(connection.close().await?)
}

async fn explain(
    site: Option<Site<'_>>,
    asking: &Asking<'_>,
    steps: &mut Steps,
) -> Result<(), DatabaseError> {
    let question = asking.question;
    let Some(user) = check_token(asking, steps) else { return Ok(()) };
    let Some(site) = site else {
        steps.stops("database", NO_DATABASE, ADD_DATABASE.to_owned());
        return Ok(());
    };
    let (mut findings, mut time_zone) = (Findings::default(), None);
    let mut connection = connection::open(site, &mut findings).await?;
    if let Some(connection) = &mut connection {
        // A right that is missing stops nothing while the schema needs no work.
        let is_migrated = schema::maintain(connection, false).await.is_ok()
            || realtime::check_migration(connection, &mut findings).await?;
        if is_migrated && matches!(question.subject, Some(Subject::Change(_))) {
            realtime::check_functions(connection, &mut findings).await?;
            let workers = [WorkerKind::Changes];
            time_zone = server::check(connection, site, &workers, &mut findings).await?;
        }
    }
    for fault in findings.finish().findings.into_iter().filter(|finding| finding.is_fault) {
        steps.stops("database", fault.message, fault.fix);
    }
    let Some(mut connection) = connection.filter(|_| !steps.has_stopped()) else { return Ok(()) };
    steps.ok("database", "The database is within reach, and set up.");
    match &question.subject {
        Some(Subject::Topic(name)) => topic::explain(&mut connection, &user, name, steps).await?,
        Some(Subject::Change(change)) => {
            if asking.settings.private_only {
                let message = "The tenant has `private_only` on, so the channel must be private, and its policies must let this user join.";
                steps.note("channel", message, None);
            }
            change::explain(site, time_zone.as_deref(), &user, change, steps).await?;
        }
        None => {
            let message = "The node is too old to understand the question.";
            steps.unfinished("question", message, "Upgrade the nodes.");
        }
    }
    Ok(connection.close().await?)
}

fn check_token(asking: &Asking, steps: &mut Steps) -> Option<User> {
    if asking.settings.suspend {
        let message = "The tenant is suspended, and takes no socket.";
        steps.stops("tenant", message, fix::setting("suspend", "false"));
        return None;
    }
    if let Err(error) = &asking.token {
        let fix = match error {
            TokenError::Expired { .. } => {
                "Get a new token, and give it to the client with `setAuth`."
            }
            TokenError::Revoked => {
                "Issue the user a new token, or end the revocation with `belfry tenant unrevoke`."
            }
            TokenError::MissingClaims => "Issue the token with `role` and `exp`.",
            TokenError::Malformed => {
                "Give the whole JWT, and no `sb_` key. It must be one whose `nbf` has passed, and whose claims meet the node's JWT_CLAIM_VALIDATORS."
            }
            _ => {
                "Sign it with the tenant's `jwt_secret`, or a key of its `jwt_jwks` or `jwt_jwks_url`."
            }
        };
        steps.stops("token", format!("{error}."), fix.to_owned());
        return None;
    }
    let claims = claims_json(&asking.question.token).unwrap_or_default();
    let read: Value = serde_json::from_str(&claims).unwrap_or_default();
    let role = read["role"].as_str().unwrap_or_default().to_owned();
    let user = match &read["sub"] {
        Value::Null => "no `sub`".into(),
        Value::String(sub) => format!("the user {sub}"),
        sub => format!("the user {sub}"),
    };
    steps.ok("token", format!("The token is good. It has the role {role}, and {user}."));
    Some(User { role, claims })
}

/// Runs a query whose one value is JSON, as text.
async fn fetch_json<T: DeserializeOwned>(
    connection: &mut PgConnection,
    query: QueryScalar<'_, Postgres, String, PgArguments>,
) -> Result<T, DatabaseError> {
    let json = query.fetch_one(connection).await?;
    Ok(serde_json::from_str(&json).map_err(|error| sqlx::Error::Decode(error.into()))?)
}
