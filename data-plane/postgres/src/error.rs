//! What went wrong with a database: a kind for the client, and the cause and fix for the operator.

use belfry_proto::DatabaseFault as Fault;
use pgwire_replication::PgWireError;
use sqlx::postgres::PgDatabaseError;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct DatabaseError {
    pub fault: Fault,
    pub sqlstate: Option<String>,
    pub message: String,
}

pub mod sqlstate {
    pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
    pub const UNDEFINED_COLUMN: &str = "42703";
    pub const UNDEFINED_FUNCTION: &str = "42883";
    pub const UNDEFINED_TABLE: &str = "42P01";
    pub const PROGRAM_LIMIT_EXCEEDED: &str = "54000";
    pub const UNDEFINED_OBJECT: &str = "42704";
    pub const SERIALIZATION_FAILURE: &str = "40001";
    pub const CANNOT_CONNECT_NOW: &str = "57P03";
    pub const QUERY_CANCELED: &str = "57014";
    pub const LOCK_NOT_AVAILABLE: &str = "55P03";
    pub const NOT_IN_PREREQUISITE_STATE: &str = "55000";

    pub(crate) const INVALID_PARAMETER_VALUE: &str = "22023";
    pub(crate) const INVALID_PASSWORD: &str = "28P01";
    pub(crate) const INVALID_BINARY_REPRESENTATION: &str = "22P03";
    pub const FEATURE_NOT_SUPPORTED: &str = "0A000";
    pub const INTERNAL_ERROR: &str = "XX000";

    pub fn is_timeout(code: &str) -> bool {
        code == QUERY_CANCELED || code == LOCK_NOT_AVAILABLE
    }

    pub fn is_among(code: &str, classes: &[&str]) -> bool {
        classes.iter().any(|class| code.starts_with(class))
    }

    /// A conflict with another transaction, or a fault of the server's own. It says nothing about
    /// the statement, which may work the next time.
    pub fn is_passing(code: &str) -> bool {
        is_among(code, &["40", "55006", "58", "72", "F0", "XX"])
    }
}

const CHECK_ADDRESS: &str = "check that it runs, and db_host and db_port";
const CHECK_TLS: &str = "check ssl_enforced, ssl_verify and ssl_ca_cert: a server without TLS needs ssl_enforced set to false";

/// What follows "permission denied" when a grant is missing.
const GRANTED: [&str; 9] = [
    "for table",
    "for foreign table",
    "for view",
    "for materialized view",
    "for sequence",
    "for function",
    "for schema",
    "for database",
    "to set role",
];

impl DatabaseError {
    pub fn new(fault: Fault, message: impl Into<String>) -> Self {
        Self { fault, sqlstate: None, message: message.into() }
    }

    pub fn no_answer() -> Self {
        Self::new(Fault::Unavailable, format!("the database does not answer; {CHECK_ADDRESS}"))
    }

    pub fn is(&self, sqlstate: &str) -> bool {
        self.sqlstate.as_deref() == Some(sqlstate)
    }

    /// The message, without the general advice that ends it.
    pub fn cause(&self) -> &str {
        self.message.rsplit_once("; ").map_or(&self.message, |(cause, _)| cause)
    }

    /// Whatever keeps a connection from opening is no policy's doing.
    pub(crate) fn while_connecting(error: impl Into<Self>) -> Self {
        let mut error = error.into();
        if error.fault == Fault::Policy {
            error.fault = Fault::Unavailable;
        }
        error
    }

    /// A server that shuts down stops waiting for a standby with the SQLSTATE of a lost slot, or
    /// with one that a row filter can raise, in words that quote the row.
    pub(crate) fn while_streaming(error: impl Into<Self>) -> Self {
        let error = error.into();
        let openings = ["replication slot \"", "cannot specify logical replication slot \""];
        let is_of_slot = error.is(sqlstate::NOT_IN_PREREQUISITE_STATE)
            || error.is(sqlstate::INVALID_PARAMETER_VALUE)
                && openings.iter().any(|opening| error.message.starts_with(opening));
        if is_of_slot && error.message.contains("synchronized_standby_slots") {
            let cause = "Postgres is shutting down without a standby in synchronized_standby_slots";
            return Self::new(Fault::Unavailable, cause);
        }
        error
    }

    /// The statement names something that is not there, so it has decided nothing.
    pub fn is_broken_sql(&self) -> bool {
        self.fault == Fault::Policy
            && !self.is(sqlstate::INSUFFICIENT_PRIVILEGE)
            && self.sqlstate.as_ref().is_some_and(|code| sqlstate::is_among(code, &["42", "3F"]))
    }

    /// Of a stream: the fault lies in what it was sending, and not in its connection.
    pub fn is_about_content(&self) -> bool {
        let of_connection = ["08", "57", "53100", "53300", "53400", "55006"];
        self.sqlstate.as_ref().is_some_and(|code| !sqlstate::is_among(code, &of_connection))
    }

    pub(crate) fn unreadable(cause: impl ToString) -> Self {
        let sqlstate = Some(sqlstate::INVALID_BINARY_REPRESENTATION.into());
        Self { sqlstate, ..Self::new(Fault::Unavailable, cause.to_string()) }
    }

    /// In Postgres's words, which name an object. A policy's own can quote claims or data.
    pub fn is_missing_grant(&self) -> bool {
        let names = |what: &&str| self.message.starts_with(&format!("permission denied {what} "));
        self.is(sqlstate::INSUFFICIENT_PRIVILEGE) && GRANTED.iter().any(names)
    }

    pub fn from_server(code: &str, message: &str, hint: Option<&str>) -> Self {
        let (fault, fix) = match code {
            "28P01" => (Fault::Unavailable, Some("check db_user and db_password")),
            "28000" => (
                Fault::Unavailable,
                Some("check db_user, ssl_enforced and the server's pg_hba.conf"),
            ),
            "3D000" => (Fault::Unavailable, Some("check db_name")),
            "53300" if message.contains("max_wal_senders") => {
                (Fault::TooManyConnections, Some("raise max_wal_senders"))
            }
            "53300" => (
                Fault::TooManyConnections,
                Some("raise max_connections or the role's limit, or close some"),
            ),
            "53400" => (
                Fault::Unavailable,
                Some("drop a replication slot, or raise max_replication_slots"),
            ),
            _ if sqlstate::is_timeout(code) => {
                (Fault::Canceled, Some("look for a slow policy, or a lock on realtime.messages"))
            }
            _ if sqlstate::is_passing(code) => (Fault::Canceled, None),
            "23514" if message.contains("partition") => (Fault::MissingPartition, None),
            "42501"
                if message.starts_with("permission denied for")
                    && !message.ends_with("realtime")
                    && !message.contains("database") =>
            {
                (
                    Fault::Policy,
                    Some("grant that to the token's role if a policy uses it, and else to db_user"),
                )
            }
            "42501" => (
                Fault::Policy,
                Some(
                    "db_user needs REPLICATION, CREATE on the database, ownership of the schema realtime, \
                 and membership of the roles that tokens name",
                ),
            ),
            // Connection, resources, operator intervention, and a standby that is read-only.
            _ if sqlstate::is_among(code, &["08", "53", "57", "25006"]) => {
                (Fault::Unavailable, None)
            }
            _ => (Fault::Policy, None),
        };
        let message = fix.or(hint).map_or(message.to_owned(), |fix| format!("{message}; {fix}"));
        Self { fault, sqlstate: Some(code.to_owned()), message }
    }
}

impl From<sqlx::Error> for DatabaseError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) => {
                let hint =
                    error.try_downcast_ref::<PgDatabaseError>().and_then(PgDatabaseError::hint);
                Self::from_server(&error.code().unwrap_or_default(), error.message(), hint)
            }
            sqlx::Error::PoolTimedOut => {
                Self::new(Fault::PoolExhausted, "no pooled connection came free; raise db_pool")
            }
            sqlx::Error::Tls(cause) => {
                Self::new(Fault::Unavailable, format!("{cause}; {CHECK_TLS}"))
            }
            // rustls reports a certificate that it refuses this way.
            sqlx::Error::Io(cause) if cause.kind() == std::io::ErrorKind::InvalidData => {
                Self::new(Fault::Unavailable, format!("{cause}; {CHECK_TLS}"))
            }
            // Catalog functions see DDL that the statement's snapshot does not, and give null.
            sqlx::Error::Decode(_)
            | sqlx::Error::ColumnDecode { .. }
            | sqlx::Error::RowNotFound => {
                let cause = "the catalog changed while it was read";
                Self::from_server(sqlstate::SERIALIZATION_FAILURE, cause, None)
            }
            // Its own words would quote a character of the password.
            sqlx::Error::Configuration(cause) if cause.to_string().contains("saslprep") => {
                Self::new(
                    Fault::Unavailable,
                    "db_user or db_password has a character that SASLprep forbids; choose another",
                )
            }
            other => Self::new(Fault::Unavailable, format!("{other}; {CHECK_ADDRESS}")),
        }
    }
}

impl From<PgWireError> for DatabaseError {
    fn from(error: PgWireError) -> Self {
        let text = error.to_string();
        let from_server = text.trim_start_matches("server error: ").rsplit_once(" (SQLSTATE ");
        match (from_server, &error) {
            (Some((message, code)), _) => {
                Self::from_server(code.trim_end_matches(')'), message, None)
            }
            (None, PgWireError::Tls(_)) => {
                Self::new(Fault::Unavailable, format!("{text}; {CHECK_TLS}"))
            }
            (None, PgWireError::MessageTooLarge { .. }) => Self::unreadable(text),
            (None, _) => Self::new(Fault::Unavailable, text),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shutdown_without_a_standby_is_not_about_content_and_a_row_filters_error_is() {
        let is_about_content = |code, message: &str| {
            let message = message.replace('%', "\"synchronized_standby_slots\"");
            let error = DatabaseError::from_server(code, &message, None);
            DatabaseError::while_streaming(error).is_about_content()
        };
        for (code, message) in [
            ("55000", r#"replication slot "a" specified in parameter % does not have active_pid"#),
            ("22023", r#"replication slot "a" specified in parameter % does not exist"#),
            ("22023", r#"cannot specify logical replication slot "a" in parameter %"#),
        ] {
            assert!(!is_about_content(code, message), "{message}");
        }
        assert!(is_about_content("22023", "cannot get array length of a scalar"));
        assert!(is_about_content("22023", "unit % not recognized for type interval"));
    }

    #[test]
    fn a_policys_own_refusal_is_no_missing_grant() {
        let is_missing =
            |code, message| DatabaseError::from_server(code, message, None).is_missing_grant();
        assert!(is_missing("42501", "permission denied for table members"));
        assert!(!is_missing("42501", "permission denied for ann@example.com"));
        assert!(!is_missing("P0001", "permission denied for table 7 of ann@example.com"));
    }
}
