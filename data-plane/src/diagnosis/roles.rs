//! The tenant's own role, and those that tokens name.

use sqlx::PgConnection;

use super::Findings;
use crate::postgres::Trouble;

/// A role's name, the connection's, whether it is above the policies, and whether it can be assumed.
const STANDING: &str = "
    select quote_ident($1), quote_ident(session_user), r.rolsuper or r.rolname = session_user,
           pg_has_role(r.oid, case when current_setting('server_version_num')::int < 160000 then 'member' else 'set' end)
    from (select) as one left join pg_roles r on r.rolname::text = $1";

/// A role that a token names.
pub(crate) struct Standing {
    /// As SQL spells it.
    pub(crate) name: String,
    pub(crate) obstacle: Option<Obstacle>,
}

pub(crate) struct Obstacle {
    code: &'static str,
    pub(crate) message: String,
    pub(crate) fix: String,
}

impl Standing {
    pub(crate) async fn read(connection: &mut PgConnection, role: &str) -> Result<Self, Trouble> {
        let (name, own, is_above, is_usable): (String, String, Option<bool>, Option<bool>) =
            sqlx::query_as(STANDING).bind(role).fetch_one(connection).await?;
        let obstacle = match (is_above, is_usable) {
            (None, _) => Some(Obstacle {
                code: "missing_role",
                message: format!("There is no role {name}, so tokens that name it are refused."),
                fix: format!("create role {name} nologin;\ngrant {name} to {own};"),
            }),
            (Some(true), _) => Some(Obstacle {
                code: "privileged_role",
                message: format!(
                    "{name} is a superuser or the tenant's `db_user`, so tokens that name it are refused."
                ),
                fix: "Give the token another `role`, such as `service_role`.".into(),
            }),
            (_, Some(true)) => None,
            _ => Some(Obstacle {
                code: "role_membership",
                message: format!(
                    "{own} may not act as {name}, so tokens that name it are refused."
                ),
                fix: format!("grant {name} to {own};"),
            }),
        };
        Ok(Self { name, obstacle })
    }
}

pub(super) async fn check(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<(), Trouble> {
    for (role, is_expected) in [("anon", true), ("authenticated", true), ("service_role", false)] {
        let standing = Standing::read(connection, role).await?;
        if let Some(Obstacle { code, message, fix }) = standing.obstacle
            && (is_expected || code != "missing_role")
        {
            findings.add(code == "role_membership", code, message, fix);
        }
    }
    let query = sqlx::query_scalar::<_, bool>("select current_setting('is_superuser')::bool");
    if query.fetch_one(connection).await? {
        findings.advice(
            "superuser",
            "Belfry connects as a superuser. Whoever can write a policy can run SQL with its rights.",
            "In production, set the tenant's `db_user` to a role that has only REPLICATION, CREATE on the \
             database, and membership of the roles that tokens name."
                .to_owned(),
        );
    }
    Ok(())
}
