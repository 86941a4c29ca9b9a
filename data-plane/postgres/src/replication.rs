//! A logical replication stream, as rows with positions.
//! The one module that knows the client crate.

use std::io::Write;
use std::time::Duration;

use belfry_proto::{Database, DatabaseFault as Fault, TlsMode};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationConfig, ReplicationEvent, TlsConfig};
use tempfile::NamedTempFile;

use crate::pgoutput::Parser;
use crate::server::STARTED_AT;
use crate::{DatabaseError, Row, TEXT_FORMS, Timelines, answered, sqlstate};

/// Postgres pings a client that has been quiet for half its timeout, which shows that it lives.
const SESSION_OPTIONS: [(&str, &str); 2] =
    [("wal_sender_timeout", "10s"), ("statement_timeout", "0")];

/// How soon Postgres hears of a confirmed position. It is told this often under back-pressure too.
const STATUS_INTERVAL: Duration = Duration::from_millis(250);

/// Each status resets Postgres's ping timer, so an idle client waits for the ping. A walsender that
/// was too busy to ping must still find one within its timeout, or it ends the stream.
const IDLE_STATUS_INTERVAL: Duration = Duration::from_secs(7);

/// A commit with `synchronous_commit` off is visible before it is flushed, and so can be streamed.
/// That takes up to three times `wal_writer_delay`, which is 200 ms by default.
pub const FLUSH_DELAY: Duration = Duration::from_millis(700);

/// Messages that the client reads ahead.
const READ_AHEAD: usize = 64;

/// From the Unix epoch to 2000, when the stream's clock starts.
const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

/// The first event still to come: a commit's LSN, and a row's index in its transaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub lsn: u64,
    pub index: u64,
}

impl Position {
    pub fn at(lsn: u64) -> Self {
        Self { lsn, index: 0 }
    }

    pub fn next(self) -> Self {
        Self { index: self.index + 1, ..self }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Commit {
    pub xid: u32,
    /// Since the Unix epoch, by the database's clock.
    pub at_micros: i64,
}

pub enum Event {
    Row(Position, Commit, Row),
    /// Everything before this has been sent.
    Reached(Position),
    /// The server lives.
    Alive,
}

pub struct Replication {
    client: ReplicationClient,
    parser: Parser,
    /// The next row's, within a transaction.
    position: Option<Position>,
    commit: Commit,
    /// The client crate takes a CA only as a file.
    _ca_file: Option<NamedTempFile>,
}

/// The server, and where its WAL ends now.
pub struct System {
    pub id: String,
    pub timeline: u32,
    /// As a [`super::Survey`] names it.
    pub server: i64,
    pub wal_end: u64,
    /// In which the stream writes its timestamps.
    pub time_zone: String,
}

impl Replication {
    /// Connects, without reading the slot yet. `slot` holds only `[a-z0-9_]`.
    pub async fn connect(
        database: &Database,
        slot: &str,
        publication: &str,
        reader: &str,
    ) -> Result<(Self, System), DatabaseError> {
        let ca_file = database.ca_certificate.as_ref().map(|pem| {
            NamedTempFile::new().and_then(|mut file| file.write_all(pem.as_bytes()).map(|()| file))
        });
        let ca_file = ca_file.transpose().map_err(|error| {
            DatabaseError::new(
                Fault::Unavailable,
                format!("cannot write ssl_ca_cert to a temporary file: {error}"),
            )
        })?;
        let tls = match database.tls() {
            TlsMode::Off => TlsConfig::disabled(),
            TlsMode::Unverified => TlsConfig::require(),
            TlsMode::Verified => {
                // Unless the name is given, an IP address is refused whatever the certificate says.
                TlsConfig::verify_full(ca_file.as_ref().map(|file| file.path().to_owned()))
                    .with_sni_hostname(&database.host)
            }
        };
        let Database { host, user, password, name, .. } = database;
        let (host, user, name) = (host.as_str(), user.as_str(), name.as_str());
        let options = SESSION_OPTIONS
            .iter()
            .chain(&TEXT_FORMS)
            .map(|(name, value)| format!("-c {name}={value}"));
        let options = options.collect::<Vec<_>>().join(" ");
        let connect = |password: &str| {
            let config = ReplicationConfig::new(host, user, password, name, slot, publication)
                .with_port(database.port as u16)
                .with_tls(tls.clone())
                .with_application_name(reader)
                .with_options(&options)
                .with_status_interval(STATUS_INTERVAL)
                .with_wakeup_interval(IDLE_STATUS_INTERVAL)
                .with_buffer_size(READ_AHEAD);
            Self::log_in(config)
        };
        // SCRAM takes the password after SASLprep, which the client leaves out, and md5 as it is.
        let prepared = stringprep::saslprep(password).unwrap_or(password.into());
        let (mut replication, system) = match connect(&prepared).await {
            Err(error) if error.is(sqlstate::INVALID_PASSWORD) && prepared != *password => {
                connect(password).await?
            }
            connected => connected?,
        };
        replication._ca_file = ca_file;
        Ok((replication, system))
    }

    /// The client dials in the background, so only the first answer shows whether that worked.
    async fn log_in(config: ReplicationConfig) -> Result<(Self, System), DatabaseError> {
        let client = ReplicationClient::connect_gated(config).await;
        let client = client.map_err(DatabaseError::while_connecting)?;
        let (parser, commit) = Default::default();
        let mut replication = Self { client, parser, position: None, commit, _ca_file: None };
        let system = tokio::time::timeout(super::CONNECT_TIMEOUT, replication.identify()).await;
        Ok((replication, system.map_err(|_| DatabaseError::no_answer())??))
    }

    async fn identify(&mut self) -> Result<System, DatabaseError> {
        let system = self.client.identify_system().await?;
        Ok(System {
            id: system.system_id,
            timeline: system.timeline,
            server: self.value_of(&format!("select {STARTED_AT}")).await?.parse().unwrap_or(0),
            wal_end: system.xlogpos.0,
            time_zone: self.value_of("SHOW TimeZone").await?,
        })
    }

    async fn value_of(&mut self, query: &str) -> Result<String, DatabaseError> {
        let rows = self.client.simple_query(query).await?;
        let value = rows.into_iter().flatten().flatten().next().unwrap_or_default();
        Ok(String::from_utf8_lossy(&value).into())
    }

    /// Waits for write transactions that are open.
    /// A temporary slot lasts as long as this connection.
    pub async fn create_slot(&mut self, slot: &str, is_durable: bool) -> Result<(), DatabaseError> {
        let life = if is_durable { "" } else { "TEMPORARY" };
        let command =
            format!("CREATE_REPLICATION_SLOT {slot} {life} LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        Ok(self.client.simple_query(&command).await.map(drop)?)
    }

    /// Lets standbys keep a copy of a durable slot. Needs Postgres 17.
    pub async fn enable_failover(&mut self, slot: &str) -> Result<(), DatabaseError> {
        let command = format!("ALTER_REPLICATION_SLOT {slot} (FAILOVER true)");
        answered(self.client.simple_query(&command)).await.map(drop)
    }

    pub async fn timelines(&mut self, own: u32) -> Result<Timelines, DatabaseError> {
        if own == 1 {
            return Ok(Timelines::read(own, ""));
        }
        let rows =
            match answered(self.client.simple_query(&format!("TIMELINE_HISTORY {own}"))).await {
                // The file may be gone, or the command barred. Then a failover is a gap.
                Err(error) if error.sqlstate.is_some() => Vec::new(),
                rows => rows?,
            };
        let history = rows.into_iter().flatten().flatten().nth(1).unwrap_or_default();
        Ok(Timelines::read(own, &String::from_utf8_lossy(&history)))
    }

    /// Acquires the slot, and streams from its confirmed position.
    pub async fn start(&mut self) -> Result<(), DatabaseError> {
        self.client.start().await?;
        answered(self.client.wait_started()).await
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Event, DatabaseError> {
        if let Some(truncation) = self.parser.next_truncation() {
            return Ok(self.number(truncation));
        }
        let ended = || DatabaseError::new(Fault::Unavailable, "the replication stream has ended");
        Ok(
            match self
                .client
                .recv()
                .await
                .map_err(DatabaseError::while_streaming)?
                .ok_or_else(ended)?
            {
                ReplicationEvent::Begin { final_lsn, xid, commit_time_micros } => {
                    let at_micros = commit_time_micros.saturating_add(POSTGRES_EPOCH_MICROS);
                    self.commit = Commit { xid, at_micros };
                    self.position = Some(Position::at(final_lsn.0));
                    Event::Alive
                }
                ReplicationEvent::XLogData { data, .. } => {
                    let row = self.parser.parse(data).map_err(DatabaseError::unreadable)?;
                    row.map_or(Event::Alive, |row| self.number(row))
                }
                ReplicationEvent::Commit { end_lsn, .. } => {
                    self.position = None;
                    Event::Reached(Position::at(end_lsn.0))
                }
                // This is how the slot passes WAL that holds nothing for it.
                ReplicationEvent::KeepAlive { wal_end, .. } if self.position.is_none() => {
                    Event::Reached(Position::at(wal_end.0))
                }
                _ => Event::Alive,
            },
        )
    }

    fn number(&mut self, row: Row) -> Event {
        let Some(position) = &mut self.position else { return Event::Alive };
        Event::Row(std::mem::replace(position, position.next()), self.commit, row)
    }

    /// Lets Postgres forget all before `position`. A transaction that it lies within is kept whole.
    pub fn confirm(&self, position: Position) {
        self.client.update_applied_lsn(Lsn(position.lsn));
    }
}

impl Drop for Replication {
    /// The client's own way waits for a server that may never answer.
    fn drop(&mut self) {
        self.client.abort();
    }
}
