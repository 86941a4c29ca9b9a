//! A private channel's four permissions, asked with the probe that joins and broadcasts use.

use aws_lc_rs::digest;
use belfry_postgres::{DatabaseError, quote_identifier, sqlstate};
use belfry_proto::connect_call::Call;
use belfry_proto::{DatabaseFault as Fault, Probe, StepStatus};
use sqlx::PgConnection;

use super::made_up::{USER, usual_claims};
use super::raising::{is_structural, raises, remedy};
use super::realtime::grant_messages;
use super::roles::Standing;
use super::{Findings, Steps, User, anon, fix, listed};
use crate::connect::answer;

const EXTENSIONS: [&str; 2] = ["broadcast", "presence"];

/// For the role `$1` and the command `$2`: whether it is granted, and the policies that apply.
const RULES: &str = "
    select has_schema_privilege($1::name, 'realtime', 'usage') and has_any_column_privilege($1::name, 'realtime.messages', $2),
           coalesce(array_agg(quote_ident(polname) order by polname) filter (where polpermissive), '{}'),
           coalesce(array_agg(quote_ident(polname) order by polname) filter (where not polpermissive), '{}')
    from pg_policy
    where polrelid = 'realtime.messages'::regclass and polcmd::text in ('*', case $2 when 'select' then 'r' else 'a' end)
      and exists (select from unnest(polroles) named where named = 0 or pg_has_role($1::name, named, 'usage'))";

/// Reading or writing.
struct Way {
    is_write: bool,
    verb: &'static str,
    command: &'static str,
    clause: &'static str,
    /// What it allows, for each of `EXTENSIONS`.
    deeds: [&'static str; 2],
}

const WAYS: [Way; 2] = [
    Way {
        is_write: false,
        verb: "read",
        command: "select",
        clause: "using",
        deeds: ["receive broadcasts", "see presence"],
    },
    Way {
        is_write: true,
        verb: "write",
        command: "insert",
        clause: "with check",
        deeds: ["send broadcasts", "track presence"],
    },
];

pub(super) async fn explain(
    connection: &mut PgConnection,
    user: &User,
    topic: &str,
    steps: &mut Steps,
) -> Result<(), DatabaseError> {
    let Standing { name: role, obstacle } = Standing::read(connection, &user.role).await?;
    if let Some(obstacle) = obstacle {
        steps.stops("role", obstacle.message, obstacle.fix);
        return Ok(());
    }
    steps.ok("role", format!("The policies on realtime.messages are asked as {role}."));
    for way in &WAYS {
        way.explain(connection, user, &role, topic, steps).await?;
    }
    Ok(())
}

/// For `doctor`. The topics are made up, so only an error that no value causes is a fault.
pub(super) async fn check_policies(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<(), DatabaseError> {
    for way in &WAYS {
        let mut is_open_to_users = false;
        for role in ["authenticated", "anon"] {
            if Standing::read(connection, role).await?.obstacle.is_some() {
                continue;
            }
            let (is_granted, permissive, _) = way.rules(connection, role).await?;
            if !is_granted || permissive.is_empty() {
                continue;
            }
            let error = way.try_topics(connection, role).await.err();
            let is_denied =
                error.as_ref().is_some_and(|it| it.is(sqlstate::INSUFFICIENT_PRIVILEGE));
            is_open_to_users |= role == "authenticated" && !is_denied;
            let Some(error) = error else { continue };
            let Some(code) = error.sqlstate.clone() else { return Err(error) };
            let policies = format!("The {} policies of realtime.messages for {role}", way.command);
            if is_denied
                && is_open_to_users
                && let Some(fix) =
                    anon::narrow_policies(connection, "realtime.messages", way.command).await?
            {
                findings.advice("policy_denies_anon", format!("{policies} {}", anon::DENIED), fix);
            } else if is_structural(&code) {
                let message = format!("{policies} fail: the check {}.", raises(&code));
                findings.fault("messages_policy_fails", message, remedy(&code).to_owned());
            } else {
                let fix = if error.fault == Fault::Policy {
                    "They take no made-up topic or token. Ask `belfry explain` with real ones."
                } else {
                    "Look for a lock or a slow policy, and check again."
                };
                let message =
                    format!("{policies} could not be tried: the check {}.", raises(&code));
                findings.unchecked(message, fix);
            }
        }
    }
    Ok(())
}

impl Way {
    /// A row of `RULES`.
    async fn rules(
        &self,
        connection: &mut PgConnection,
        role: &str,
    ) -> sqlx::Result<(bool, Vec<String>, Vec<String>)> {
        sqlx::query_as(RULES).bind(role).bind(self.command).fetch_one(connection).await
    }

    /// Tries the usual forms of a topic, until the policies take one or fail whatever it is.
    async fn try_topics(
        &self,
        connection: &mut PgConnection,
        role: &str,
    ) -> Result<(), DatabaseError> {
        let claims = usual_claims(role).swap_remove(0).to_string();
        let mut outcome = Ok(());
        for topic in ["doctor", USER, "1", &format!("doctor:{USER}"), "doctor:1"] {
            outcome = self.probe(connection, &claims, topic).await.map(drop);
            let may_be_topic = outcome.as_ref().is_err_and(|error| {
                error.fault == Fault::Policy
                    && !error.sqlstate.as_deref().is_some_and(is_structural)
            });
            if !may_be_topic {
                break;
            }
        }
        outcome
    }

    /// Whether it is granted, for each of `EXTENSIONS`.
    async fn probe(
        &self,
        connection: &mut PgConnection,
        claims: &str,
        topic: &str,
    ) -> Result<Vec<bool>, DatabaseError> {
        let call = Call::Probe(Probe {
            topic: topic.into(),
            claims: claims.into(),
            headers: "{}".into(),
            extensions: EXTENSIONS.map(String::from).into(),
            is_write: self.is_write,
        });
        Ok(answer(connection, &call, 0).await?.granted)
    }

    async fn explain(
        &self,
        connection: &mut PgConnection,
        user: &User,
        role: &str,
        topic: &str,
        steps: &mut Steps,
    ) -> Result<(), DatabaseError> {
        let Self { is_write, verb, command, clause, deeds } = *self;
        let (is_granted, permissive, restrictive) = self.rules(connection, &user.role).await?;
        let (granted, raised) = match self.probe(connection, &user.claims, topic).await {
            Ok(granted) => (granted, None),
            Err(error) if matches!(error.fault, Fault::Policy | Fault::Canceled) => {
                (Vec::new(), Some(error))
            }
            Err(error) => return Err(error),
        };
        // A join needs one of the two reads, and no write.
        let is_refused = !is_write && !granted.contains(&true);
        let denied = if is_refused { StepStatus::Stops } else { StepStatus::Note };
        let policies = listed(permissive.iter().chain(&restrictive));
        for (index, (extension, deed)) in EXTENSIONS.into_iter().zip(deeds).enumerate() {
            let name = format!("{verb}_{extension}");
            if granted.get(index) == Some(&true) {
                steps.ok(&name, format!("The user may {deed}. Policies: {policies}."));
                continue;
            }
            let (why, fix) = if !is_granted {
                (format!("{role} lacks {command} on realtime.messages"), grant_messages(role))
            } else if let Some(error) = &raised {
                let fix = "Correct the policy. Postgres's own log has the error's text.".to_owned();
                (format!("{}. Policies: {policies}", failure(error)), fix)
            } else if !permissive.is_empty() && !restrictive.is_empty() {
                let why = format!(
                    "one of {} must admit it, and so must each of {}",
                    listed(&permissive),
                    listed(&restrictive)
                );
                (why, "Use the token of a user whom these admit, or change them.".into())
            } else {
                let why = if permissive.is_empty() {
                    format!("no {command} policy is for {role}")
                } else {
                    format!("none of these policies admits it: {policies}")
                };
                // Postgres cuts a name at 63 bytes, so what tells two apart comes early.
                let hash = digest::digest(&digest::SHA256, format!("{role} {topic}").as_bytes());
                let hash = hex::encode(&hash.as_ref()[..4]);
                let policy = format!("{verb} {extension} {hash}: {}, {topic}", user.role);
                let policy = quote_identifier(&policy.replace(char::is_control, " "));
                let fix = format!(
                    "-- This admits every user of the role. Add the real condition.\n\
                     create policy {policy} on realtime.messages for {command} to {role} \
                     {clause} (realtime.topic() = {} and extension = '{extension}');",
                    fix::literal(topic)
                );
                (why, fix)
            };
            steps.add(denied, &name, format!("The user may not {deed}: {why}."), fix);
        }
        if !is_write && granted == [false, true] {
            steps.note("join", "A join is refused unless it enables presence.", None);
        }
        Ok(())
    }
}

/// A policy's own message can quote data.
fn failure(error: &DatabaseError) -> String {
    match error.sqlstate.as_deref() {
        Some(code) if sqlstate::is_timeout(code) => "the check runs out of time".into(),
        Some(code) if !error.is_missing_grant() => {
            format!("the check raises SQLSTATE {code}")
        }
        _ => error.cause().into(),
    }
}
