//! Whether the database can be reached, and is one that Belfry can use at all.

use belfry_postgres::{self as postgres, DatabaseError};
use belfry_proto::{Database, DatabaseFault as Fault};
use sqlx::PgConnection;

use super::{Findings, Site, fix};

const OLDEST_VERSION: u32 = 14;

/// `None` if there is nothing more to check.
pub(super) async fn open(
    site: Site<'_>,
    findings: &mut Findings,
) -> Result<Option<PgConnection>, DatabaseError> {
    // A migration's commit must not wait for a standby that may be the very fault.
    let options = postgres::options(site.database)
        .application_name("belfry doctor")
        .options([("synchronous_commit", "local")]);
    let mut connection = match postgres::connect(&options).await {
        Ok(connection) => connection,
        Err(error) => {
            let (code, fix) = remedy(&error);
            let Database { host, port, .. } = site.database;
            let message = format!("Belfry cannot connect to {host}:{port}: {}.", error.cause());
            findings.fault(code, message, fix);
            return Ok(None);
        }
    };
    let version = connection.server_version_num().map_or(OLDEST_VERSION, |number| number / 10_000);
    if version < OLDEST_VERSION {
        let fix = format!("Upgrade to Postgres {OLDEST_VERSION} or later.");
        findings.fault("version", format!("Postgres {version} is too old."), fix);
        return Ok(None);
    }
    let query = sqlx::query_scalar::<_, bool>("select pg_is_in_recovery()");
    if query.fetch_one(&mut connection).await? {
        let fix =
            "Point the tenant's `db_host` and `db_port` at the primary, or promote this server.";
        findings.fault("standby", "The server is a standby, which is read-only.", fix.to_owned());
        return Ok(None);
    }
    Ok(Some(connection))
}

fn remedy(error: &DatabaseError) -> (&'static str, String) {
    let says = |words: &str| error.cause().contains(words);
    let (code, fix) = match error.sqlstate.as_deref() {
        None if says("does not support TLS") => {
            return ("tls", fix::setting("ssl_enforced", "false"));
        }
        None if error.message.contains("ssl_verify") => (
            "tls",
            "Set the tenant's `ssl_ca_cert` to the authority of the server's certificate, and `db_host` to a name in it.",
        ),
        Some("28000") if says("pg_hba.conf") && says("no encryption") => (
            "pg_hba",
            "Set the tenant's `ssl_enforced` to `true`, or let pg_hba.conf admit the node without TLS.",
        ),
        Some("28000") if says("pg_hba.conf") => ("pg_hba", "Let pg_hba.conf admit the node."),
        Some("28P01" | "28000") => {
            ("credentials", "Correct the tenant's `db_user` and `db_password`.")
        }
        Some("3D000") => ("db_name", "Correct the tenant's `db_name`."),
        Some("42501") => ("connect_privilege", "Grant `db_user` CONNECT on the database."),
        _ if error.fault == Fault::TooManyConnections => (
            "connections",
            "Close some connections, or raise max_connections or the role's connection limit.",
        ),
        _ => (
            "unreachable",
            "Start Postgres, or correct the tenant's `db_host` and `db_port`. They must not lead to a pooler.",
        ),
    };
    (code, fix.into())
}
