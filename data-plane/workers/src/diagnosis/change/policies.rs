//! A table's policies: what each says of a user and a row, and what asking them costs.

use belfry_postgres::Datum;
use belfry_postgres::sqlstate::{UNDEFINED_COLUMN, UNDEFINED_FUNCTION};
use belfry_rls::executor::{Failure, is_denied};
use belfry_rls::policy::Policy;
use belfry_rls::subscribers::{Ownership, Subscriber, Subscribers};
use belfry_rls::table::qualify_names;

use super::Walk;
use super::row::Stored;
use super::trial::{SEE_ERROR, SERVED};
use crate::diagnosis::raising::{
    Depth, Raised, Trial, Tried, When, begin_brief, is_structural, raises, remedy,
};
use crate::diagnosis::{User, listed};

/// Those for `SELECT` on the table `$1`, each with its roles and whether the role `$2` is under it.
const POLICIES: &str = "
    select quote_ident(polname), polpermissive, pg_get_expr(polqual, polrelid),
           array(select named::regrole::text from unnest(polroles) named),
           exists (select from unnest(polroles) named where named = 0 or pg_has_role($2::name, named, 'usage'))
    from pg_policy where polrelid = $1::int8::oid and polcmd in ('r', '*') and polqual is not null
    order by not polpermissive, polname";

/// A row of `POLICIES`.
type Listed = (String, bool, String, Vec<String>, bool);

impl Walk<'_> {
    /// True if they hide the row, or every row.
    pub(super) async fn explain_policies(
        &mut self,
        stored: Option<&Stored>,
    ) -> Result<bool, Failure> {
        let (name, role) = (self.facts.name.clone(), self.role);
        if !self.table.policies_apply {
            let message = if self.table.has_row_security {
                format!("{role} bypasses row-level security, and may see every row.")
            } else {
                format!("{name} has no row-level security, so {role} may see every row.")
            };
            self.steps.ok("policies", message);
            return Ok(false);
        }
        let (mut has_permissive, mut may_admit, mut is_vetoed) = (false, false, false);
        for (policy, is_permissive, sql, roles, applies) in self.read_policies().await? {
            let kind = if is_permissive { "The policy" } else { "The restrictive policy" };
            let policy = format!("{kind} {policy}");
            if !applies {
                let message = format!("{policy} is for {}, not for {role}.", listed(roles));
                self.steps.note("policy", message, None);
                continue;
            }
            let decision = match stored {
                Some(stored) => self.try_policy(&sql, stored).await?,
                None => None,
            };
            has_permissive |= is_permissive;
            may_admit |= is_permissive && decision != Some(Ok(false));
            is_vetoed |= !is_permissive && decision == Some(Ok(false));
            let sql = sql.split_whitespace().collect::<Vec<_>>().join(" ");
            match decision {
                Some(Ok(true)) => {
                    self.steps.ok("policy", format!("{policy} admits the row: {sql}"))
                }
                Some(Ok(false)) => self.steps.note(
                    "policy",
                    format!("{policy} does not admit the row: {sql}"),
                    None,
                ),
                Some(Err(sqlstate)) => {
                    let message = format!("{policy} {}: {sql}", raises(&sqlstate));
                    self.steps.stops("policy", message, SEE_ERROR.to_owned());
                }
                None => self.steps.note("policy", format!("{policy} applies: {sql}"), None),
            }
        }
        let failure = self.explain_errors(stored.is_some()).await?;
        let ownership = if stored.is_none() { self.ownership().await? } else { None };
        let other_token = "Use the token of a user whom the policies admit, or change them.";
        let (message, fix) = if !has_permissive {
            (format!("No policy admits the role {role} to {name}."), self.facts.admit(role))
        } else if let Some(code) = failure.as_ref().filter(|code| is_structural(code)) {
            (format!("Every SELECT from {name} as {role} {}.", raises(code)), remedy(code).into())
        } else if is_vetoed {
            (
                format!("A restrictive policy hides the row from this user of {role}."),
                other_token.into(),
            )
        } else if !may_admit {
            (format!("No policy admits this user of {role} to the row."), other_token.into())
        } else if failure.is_some() || ownership == Some(Ownership::Unknown) {
            let fix = "Give the token the claims that the policies read, in the types that they cast them to.";
            ("The policies raise an error on this token's claims.".into(), fix.into())
        } else if ownership == Some(Ownership::Rows(Vec::new())) {
            (format!("No policy admits this user of {role} to any row."), other_token.into())
        } else {
            return Ok(false);
        };
        self.steps.stops("policies", message, fix);
        Ok(true)
    }

    /// Gives the SQLSTATE that they raise whatever the row. If one is given, its trial has the rest.
    async fn explain_errors(&mut self, has_row: bool) -> Result<Option<String>, Failure> {
        let (policy, User { role, claims }) = (self.read_policy().await?, self.user);
        begin_brief(self.executor).await?;
        let (table, rows) = (&self.table, self.facts.rows);
        let mut trial = Trial { executor: self.executor, table, policy: &policy, role, rows };
        if has_row {
            let code = trial.select_nothing(claims).await;
            return Ok(self.executor.end(code).await?.filter(|code| is_structural(code)));
        }
        let tried =
            trial.run(&serde_json::from_str(claims).unwrap_or_default(), Depth::Stored).await;
        let (rows, code) = match self.executor.end(tried).await? {
            Tried::Passed { .. } | Tried::NoRow => return Ok(None),
            Tried::TimedOut(code) => return Err(Failure::rejected(&code, "the policies are slow")),
            Tried::Raised(Raised { when: When::Always, sqlstate }) => return Ok(Some(sqlstate)),
            Tried::Raised(Raised { when: When::OnRows, sqlstate }) => ("some rows", sqlstate),
            Tried::Raised(Raised { sqlstate, .. }) => ("a made-up row", sqlstate),
        };
        let message = format!(
            "On {rows} the check {}. A change of such a row interrupts the channel.",
            raises(&code)
        );
        self.steps.note("policies", message, remedy(&code).to_owned());
        Ok(None)
    }

    async fn read_policies(&mut self) -> Result<Vec<Listed>, Failure> {
        let query =
            sqlx::query_as(POLICIES).bind(i64::from(self.table.id)).bind(self.user.role.clone());
        self.executor.begin().await?;
        let reading = self.executor.aside(async |connection| {
            qualify_names(connection).await?;
            query.fetch_all(connection).await
        });
        let policies = reading.await;
        self.executor.end(policies).await
    }

    /// `None` if it cannot be tried on its own. The error is an SQLSTATE.
    async fn try_policy(
        &mut self,
        condition: &str,
        stored: &Stored,
    ) -> Result<Option<Result<bool, String>>, Failure> {
        let mut columns: Vec<_> = self.table.columns.iter().collect();
        columns.retain(|column| stored.image.get(column.number) != Datum::Absent);
        let numbers: Vec<_> = columns.iter().map(|column| column.number).collect();
        let input = format!("[{}]", stored.image.tuple(&numbers).unwrap_or_default());
        let from = self.table.stand_in(columns.into_iter());
        let user = self.user;
        let answer = self
            .ask(&user.role, format!("select array['t'] {from} where {condition}"), input)
            .await?;
        // Its text may name what the stand-in lacks, or what the role cannot name.
        let is_unfit = is_denied(&answer)
            || answer
                .as_ref()
                .is_err_and(|code| code == UNDEFINED_COLUMN || code == UNDEFINED_FUNCTION);
        Ok((!is_unfit).then(|| answer.map(|found| !found.is_empty())))
    }

    pub(super) async fn read_policy(&mut self) -> Result<Policy, Failure> {
        self.executor.begin().await?;
        let role = &self.user.role;
        let policy = Policy::read(self.executor, &self.table, role, role).await;
        self.executor.end(policy).await
    }

    /// What the owner index can tell without a row, as that a token without `sub` owns none.
    async fn ownership(&mut self) -> Result<Option<Ownership>, Failure> {
        let policy = self.read_policy().await?;
        let Some(query) = policy.rule().and_then(|rule| rule.owners.as_ref()) else {
            return Ok(None);
        };
        let (mut subscribers, principal) = (Subscribers::default(), self.principal());
        let place = subscribers.insert(Subscriber::new(
            SERVED,
            self.binding.clone(),
            &principal,
            None,
            None,
        ));
        self.executor.begin().await?;
        let computed = subscribers.compute_owners(self.executor, &self.user.role, query).await;
        self.executor.end(computed).await?;
        Ok(Some(subscribers[place].ownership.clone()))
    }
}
