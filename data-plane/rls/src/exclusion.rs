//! Whether a subscriber can get no row of a table, so that it can be told why nothing comes.

use crate::executor::{Failure, PolicyExecutor, Query, Statement, answered, key_of};
use crate::policy::{Policy, Rule};
use crate::shortlist::{Methods, Subject};
use crate::subscribers::{Ownership, Principal, ownership};
use crate::table::Table;

const HAS_NO_POLICY: &str = "
    select coalesce(realtime.belfry_row_security($2, $1::int8::oid), false) and not exists (
      select from pg_policy
      where polrelid = $1::int8::oid and polcmd in ('r', '*') and polpermissive and polqual is not null
        and exists (select from unnest(polroles) named where named = 0 or pg_has_role($2::name, named, 'usage'))
    )";

#[derive(Clone, Copy, PartialEq)]
pub enum Exclusion {
    /// No policy is for its role.
    Role,
    /// The policies compare rows with claims that its token lacks.
    Claims,
}

impl Exclusion {
    /// It looks at the token only if `with_claims`, which takes some milliseconds.
    pub async fn find(
        executor: &mut PolicyExecutor,
        (table, publication): (u32, &str),
        principal: &Principal,
        with_claims: bool,
    ) -> Result<Option<Self>, Failure> {
        let query = sqlx::query_scalar(HAS_NO_POLICY).bind(i64::from(table)).bind(&*principal.role);
        if answered(query.fetch_one(executor.connection())).await? {
            return Ok(Some(Self::Role));
        } else if !with_claims {
            return Ok(None);
        }
        executor.begin().await?;
        let lacks = lacks_claims(executor, (table, publication), principal).await;
        Ok(executor.end(lacks).await?.then_some(Self::Claims))
    }
}

async fn lacks_claims(
    executor: &mut PolicyExecutor,
    (table, publication): (u32, &str),
    principal: &Principal,
) -> Result<bool, Failure> {
    // Others' changes wait meanwhile, and this is only advice.
    executor.run("set local lock_timeout = 5").await?;
    let role = &*principal.role;
    let table = Table::read(executor, table, role).await?;
    let policy = Policy::read(executor, &table, role, role).await?;
    let Some(rule) = policy.rule().filter(|it| it.statement.is_some()) else { return Ok(false) };
    if let Rule { owners: Some(owners), .. } = rule
        && let Some(values) = values_of(executor, &owners.statement, principal).await?
        && ownership(owners, values) == Ownership::Rows(Vec::new())
    {
        return Ok(true);
    }
    if !rule.asks_everyone() {
        return Ok(false);
    }
    let methods =
        Methods::read(executor, Subject { table: &table, role, rule, publication }).await?;
    let Some(lookup) = methods.lookup.ok().filter(|it| !it.is_partly_open) else {
        return Ok(false);
    };
    let values = values_of(executor, &lookup.claims, principal).await?;
    Ok(values.is_some_and(|values| values.iter().all(Option::is_none)))
}

async fn values_of(
    executor: &mut PolicyExecutor,
    statement: &Statement,
    principal: &Principal,
) -> Result<Option<Vec<Option<String>>>, Failure> {
    let query =
        Query { claims: &principal.claims, input: "null", requester: key_of(&principal.claims) };
    Ok(executor.ask(&principal.role, statement, &[query]).await?.pop().and_then(Result::ok))
}
