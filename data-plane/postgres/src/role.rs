//! Whether Belfry may act as the role that a token names.

use sqlx::PgConnection;

/// From Postgres 16 on, a member may lack the right to set the role.
const QUERY: &str = "
    select quote_ident($1), quote_ident(session_user), r.rolsuper or r.rolname = session_user,
           pg_has_role(r.oid, case when current_setting('server_version_num')::int < 160000 then 'member' else 'set' end)
    from (select) as one left join pg_roles r on r.rolname::text = $1";

pub struct Role {
    /// As SQL spells it.
    pub name: String,
    /// The connection's role, likewise.
    pub own: String,
    pub access: Access,
}

pub enum Access {
    Usable,
    Missing,
    /// A superuser or the connection's role, under which the policies would not be the token's own.
    Privileged,
    NotMember,
}

impl Role {
    pub async fn read(connection: &mut PgConnection, role: &str) -> sqlx::Result<Self> {
        let (name, own, is_privileged, is_member) =
            sqlx::query_as(QUERY).bind(role).fetch_one(connection).await?;
        let access = match (is_privileged, is_member) {
            (None, _) => Access::Missing,
            (Some(true), _) => Access::Privileged,
            (_, Some(true)) => Access::Usable,
            _ => Access::NotMember,
        };
        Ok(Self { name, own, access })
    }
}
