//! The tenant's own role, and those that tokens name.

use belfry_postgres::{Access, DatabaseError, Role};
use sqlx::PgConnection;

use super::{Findings, fix};

/// Postgres cuts a longer name short.
const MAX_NAME_BYTES: usize = 63;

const OTHER_ROLE: &str = "Give the token another `role`, such as `service_role`.";

/// A role that a token names.
pub(crate) struct Standing {
    /// As SQL spells it.
    pub name: String,
    pub(crate) obstacle: Option<Obstacle>,
}

pub(crate) struct Obstacle {
    code: &'static str,
    pub message: String,
    pub(crate) fix: String,
}

impl Standing {
    pub(crate) async fn read(
        connection: &mut PgConnection,
        role: &str,
    ) -> Result<Self, DatabaseError> {
        let Role { name, own, access } = Role::read(connection, role).await?;
        let obstacle = match access {
            Access::Usable => None,
            Access::Missing => Some(Obstacle {
                code: "missing_role",
                message: format!("There is no role {name}, so tokens that name it are refused."),
                fix: if can_be_made(role) {
                    format!("create role {name} nologin;\ngrant {name} to {own};")
                } else {
                    OTHER_ROLE.into()
                },
            }),
            Access::Privileged => Some(Obstacle {
                code: "privileged_role",
                message: format!(
                    "{name} is a superuser or the tenant's `db_user`, so tokens that name it are refused."
                ),
                fix: OTHER_ROLE.into(),
            }),
            Access::NotMember => Some(Obstacle {
                code: "role_membership",
                message: format!(
                    "{own} may not act as {name}, so tokens that name it are refused."
                ),
                fix: fix::grant_role(connection, &name, &own, "set"),
            }),
        };
        Ok(Self { name, obstacle })
    }
}

fn can_be_made(role: &str) -> bool {
    let is_reserved = matches!(role, "" | "public" | "none") || role.starts_with("pg_");
    !is_reserved && role.len() <= MAX_NAME_BYTES
}

pub(super) async fn check(
    connection: &mut PgConnection,
    findings: &mut Findings,
) -> Result<(), DatabaseError> {
    for (role, is_expected) in [("anon", true), ("authenticated", true), ("service_role", false)] {
        let standing = Standing::read(connection, role).await?;
        if let Some(Obstacle { code, message, fix }) = standing.obstacle
            && (is_expected || code != "missing_role")
        {
            findings.lacks_users |= (code, role) == ("missing_role", "authenticated");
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
