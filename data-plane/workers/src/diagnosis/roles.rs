//! The tenant's own role, and those that tokens name.

use belfry_postgres::{Access, DatabaseError, Role};
use sqlx::PgConnection;

use super::Findings;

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
                fix: format!("create role {name} nologin;\ngrant {name} to {own};"),
            }),
            Access::Privileged => Some(Obstacle {
                code: "privileged_role",
                message: format!(
                    "{name} is a superuser or the tenant's `db_user`, so tokens that name it are refused."
                ),
                fix: "Give the token another `role`, such as `service_role`.".into(),
            }),
            Access::NotMember => Some(Obstacle {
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
) -> Result<(), DatabaseError> {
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
