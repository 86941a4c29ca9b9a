//! The statements behind a worker's calls.
//!
//! Policies are asked by trying real statements on `realtime.messages`, in a transaction that is
//! always rolled back.

use std::sync::LazyLock;

use belfry_postgres::{DatabaseError, sqlstate};
use belfry_proto::connect_call::Call;
use belfry_proto::{ConnectReply, DatabaseFault as Fault, Probe, Replay, Store, StoredMessage};
use belfry_protocol::MAX_NAME_BYTES;
use belfry_rls::policy::private_channels_may_fold_claims;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};
use sqlx::{Connection, Executor, PgConnection, Row};
use uuid::Uuid;

/// Sets nothing for a superuser, for the connection's own role, or for a name that is no role: as
/// `none` would, they would leave the statements running above every policy.
const BECOME_PRINCIPAL: &str = include_str!("sql/become_principal.sql");

/// A plan keeps what an immutable function gave for the principal before.
const BEGIN_AFRESH: &str = "begin; discard plans";

/// It returns nothing, so that select policies play no part in a write.
const INSERT_PROBE_ROWS: &str = include_str!("sql/insert_probe_rows.sql");

const SELECT_PROBE_ROWS: &str = include_str!("sql/select_probe_rows.sql");

/// Those three steps for several principals, in one statement. It takes no parameters, so its input
/// and output pass through settings.
static PROBE_READS: LazyLock<String> = LazyLock::new(|| {
    let step = |sql: &str, fields: &[&str]| {
        let bind = |sql: String, (number, field)| {
            sql.replace(&format!("${number}"), &format!("principal.{field}"))
        };
        (1..).zip(fields).fold(sql.replace("now() at time zone 'utc'", "utc_now"), bind)
    };
    format!(
        include_str!("sql/probe_reads.sql"),
        insert_probe_rows = step(INSERT_PROBE_ROWS, &["topic", "ids", "extensions"]),
        become_principal = step(BECOME_PRINCIPAL, &["claims", "headers", "topic"]),
        select_probe_rows = step(SELECT_PROBE_ROWS, &["ids"]),
    )
});

/// A policy that hangs must not keep the answers before it.
const PREPARE_READS: &str = "
    select set_config('belfry.principals', $1, true) is null, set_config('belfry.replans', $2::bool::text, true),
           set_config('statement_timeout', '250ms', true)";

/// For fewer probes, a plan for each costs less than finding out whether they may share one.
const MIN_TO_SHARE_PLANS: usize = 6;

/// What that statement says of one principal.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Read {
    Seen(Vec<String>),
    NoRole,
    /// An SQLSTATE and a message.
    Raised(String, String),
}

/// Leaves out the rows that the stream skips.
///
/// An adopted table has no `expires_at` until something is stored. The subquery's own column then
/// does not exist, and the name falls through to the null outside it.
const REPLAY: &str = "
    select stored.* from (select null::timestamp as expires_at) as fallback, lateral (
      select id::text, event, payload::text, binary_payload, skip_broadcast from realtime.messages
      where topic = $1 and extension = 'broadcast' and private is true
        and inserted_at >= to_timestamp($2::float8 / 1000) at time zone 'utc'
        and inserted_at <= now() at time zone 'utc' + interval '1 minute'
        and coalesce(expires_at > now() at time zone 'utc', true)
        and octet_length(event) <= $5
        and coalesce(octet_length(binary_payload), octet_length(payload::text)) <= $4
      and ($6::uuid is null or (inserted_at, ctid) <
             (select inserted_at, ctid from realtime.messages where id = $6::uuid and topic = $1 limit 1))
      order by inserted_at desc, ctid desc
      limit $3
    ) as stored";

const LACKS_MESSAGE: &str =
    "select not exists (select from realtime.messages where topic = $1 and id = $2::uuid)";

const STORE: &str = "
    insert into realtime.messages
      (id, topic, extension, event, private, payload, binary_payload, skip_broadcast, inserted_at, updated_at, expires_at)
    select $1::uuid, $2, 'broadcast', $3, true, $4::jsonb, $5, true, at, at, at + $7 * interval '1 second'
    from (select timestamp 'epoch' + $6 * interval '1 microsecond') as stored (at)
    on conflict do nothing";

/// Null unless it can name them all.
const PUBLIC_TOPICS: &str = "
    select case when count(*) < $1 and not row_security_active('realtime.messages')
      then coalesce(array_agg(topic), '{}') end
    from (
      select distinct topic from realtime.messages
      where private is false and octet_length(topic) <= 4096 limit $1
    ) as public";

const MAX_PUBLIC_TOPICS: i64 = 5000;

/// The year 9999, beyond which `to_timestamp` may fail.
const MAX_SINCE_MS: i64 = 253_402_300_799_000;

/// All of one replay, which must fit in a gRPC message and an outbox.
const MAX_REPLAY_BYTES: usize = 24 * 1024 * 1024;

pub async fn answer(
    connection: &mut PgConnection,
    call: &Call,
    max_payload_bytes: u64,
) -> Result<ConnectReply, DatabaseError> {
    let mut reply = ConnectReply::default();
    match call {
        Call::Probe(probe) => {
            let mut transaction = connection.begin_with(BEGIN_AFRESH).await?;
            reply.granted = if probe.is_write {
                may_write(&mut transaction, probe).await
            } else {
                may_read(&mut transaction, probe).await
            }?;
            // Its rollback travels with the ping that the pool sends anyway,
            // which saves a round trip.
            drop(transaction);
        }
        Call::Replay(replay) => {
            reply.messages = newest(connection, replay, max_payload_bytes).await?;
            reply.is_paged = true;
            if let Some(before) = replay.before.as_ref().filter(|_| reply.messages.is_empty()) {
                let query = sqlx::query_scalar(LACKS_MESSAGE).bind(&replay.topic).bind(before);
                reply.lacks_before = query.fetch_one(connection).await?;
            }
        }
        Call::PublicTopics(_) => {
            let query = sqlx::query_scalar(PUBLIC_TOPICS).bind(MAX_PUBLIC_TOPICS);
            let topics: Option<_> = query.fetch_one(connection).await?;
            let unknown = "the public topics of realtime.messages are hidden, or too many to list";
            reply.topics = topics.ok_or_else(|| DatabaseError::new(Fault::Canceled, unknown))?;
        }
        Call::AccessVersion(_) | Call::Review(_) => {
            return Err(DatabaseError::new(Fault::Unavailable, "only a worker answers that call"));
        }
        Call::Store(store) => match insert(connection, store).await {
            Err(error) if error.is(sqlstate::UNDEFINED_COLUMN) => {
                connection.execute("alter table realtime.messages add column if not exists expires_at timestamp").await?;
                insert(connection, store).await?;
            }
            stored => stored?,
        },
    }
    Ok(reply)
}

/// Answers read probes in order: as many as are quickly done.
pub(super) async fn answer_reads(
    connection: &mut PgConnection,
    probes: &[&Probe],
) -> Result<Vec<Result<ConnectReply, DatabaseError>>, DatabaseError> {
    let asked = probes.iter().map(|Probe { topic, claims, headers, extensions, .. }| {
        let ids = row_ids(extensions);
        json!({"topic": topic, "claims": claims, "headers": headers, "extensions": extensions, "ids": ids})
    });
    let mut transaction = connection.begin().await?;
    let replans = probes.len() < MIN_TO_SHARE_PLANS
        || private_channels_may_fold_claims(&mut transaction).await?;
    sqlx::query(PREPARE_READS)
        .bind(asked.collect::<Value>().to_string())
        .bind(replans)
        .execute(&mut *transaction)
        .await?;
    let rows = transaction.fetch_all(PROBE_READS.as_str()).await?;
    let reads = rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
    let reads: Vec<Read> =
        serde_json::from_str(reads).map_err(|error| sqlx::Error::Decode(error.into()))?;
    let answer = |(read, probe): (Read, &&Probe)| match read {
        Read::Seen(seen) => {
            Ok(ConnectReply { granted: granted(probe, &seen), ..ConnectReply::default() })
        }
        Read::NoRole => Err(no_role()),
        Read::Raised(code, message) => Err(DatabaseError::from_server(&code, &message, None)),
    };
    Ok(reads.into_iter().zip(probes).map(answer).collect())
}

async fn may_read(
    connection: &mut PgConnection,
    probe: &Probe,
) -> Result<Vec<bool>, DatabaseError> {
    let ids = insert_probe_rows(connection, &probe.topic, &probe.extensions).await?;
    become_principal(connection, probe).await?;
    let seen: Vec<String> =
        sqlx::query_scalar(SELECT_PROBE_ROWS).bind(ids).fetch_all(connection).await?;
    Ok(granted(probe, &seen))
}

fn granted(probe: &Probe, seen: &[String]) -> Vec<bool> {
    probe.extensions.iter().map(|extension| seen.contains(extension)).collect()
}

async fn may_write(
    connection: &mut PgConnection,
    probe: &Probe,
) -> Result<Vec<bool>, DatabaseError> {
    become_principal(connection, probe).await?;
    connection.execute("savepoint probe").await?;
    let mut granted = Vec::new();
    for extension in probe.extensions.chunks(1) {
        if !granted.is_empty() {
            connection.execute("rollback to probe").await?;
        }
        granted.push(match insert_probe_rows(connection, &probe.topic, extension).await {
            Err(error) if error.is(sqlstate::INSUFFICIENT_PRIVILEGE) => false,
            inserted => inserted.map(|_| true)?,
        });
    }
    Ok(granted)
}

async fn become_principal(
    connection: &mut PgConnection,
    probe: &Probe,
) -> Result<(), DatabaseError> {
    let query =
        sqlx::query(BECOME_PRINCIPAL).bind(&probe.claims).bind(&probe.headers).bind(&probe.topic);
    query.fetch_optional(connection).await?.map(drop).ok_or_else(no_role)
}

fn no_role() -> DatabaseError {
    DatabaseError::new(
        Fault::Policy,
        "a token's role does not exist, is a superuser, or is db_user itself",
    )
}

fn row_ids(extensions: &[String]) -> Vec<String> {
    extensions.iter().map(|_| Uuid::new_v4().to_string()).collect()
}

async fn insert_probe_rows(
    connection: &mut PgConnection,
    topic: &str,
    extensions: &[String],
) -> Result<Vec<String>, DatabaseError> {
    let ids = row_ids(extensions);
    sqlx::query(INSERT_PROBE_ROWS)
        .bind(topic)
        .bind(&ids)
        .bind(extensions)
        .execute(connection)
        .await?;
    Ok(ids)
}

async fn newest(
    connection: &mut PgConnection,
    replay: &Replay,
    max_payload_bytes: u64,
) -> Result<Vec<StoredMessage>, DatabaseError> {
    let query = sqlx::query_as(REPLAY)
        .bind(&replay.topic)
        .bind(replay.since_ms.clamp(0, MAX_SINCE_MS))
        .bind(replay.limit)
        .bind(i64::try_from(max_payload_bytes).unwrap_or(i64::MAX))
        .bind(MAX_NAME_BYTES as i32)
        .bind(&replay.before);
    let (mut rows, mut messages, mut size) = (query.fetch(connection), Vec::new(), 0);
    while let Some(row) = rows.try_next().await? {
        let (id, event, json, bytes, is_copy): (_, _, Option<String>, Option<Vec<u8>>, bool) = row;
        let (is_json, payload) =
            (bytes.is_none(), bytes.or(json.map(String::into_bytes)).unwrap_or_default());
        // The last one only shows that there are more, and is not sent.
        if (messages.len() as i64) + 1 < replay.limit {
            size += payload.len();
        }
        if size > MAX_REPLAY_BYTES {
            let cause = "a replay is over 24 MiB; the client must ask for fewer messages";
            return Err(DatabaseError::new(Fault::Policy, cause));
        }
        messages.push(StoredMessage {
            id,
            event,
            is_json,
            payload: payload.into(),
            is_from_sql: !is_copy,
        });
    }
    messages.reverse();
    Ok(messages)
}

async fn insert(connection: &mut PgConnection, store: &Store) -> Result<(), DatabaseError> {
    let Some(StoredMessage { id, event, is_json, payload, .. }) = &store.message else {
        return Ok(());
    };
    let (json, bytes) =
        if *is_json { (str::from_utf8(payload).ok(), None) } else { (None, Some(&payload[..])) };
    let query = sqlx::query(STORE).bind(id).bind(&store.topic).bind(event).bind(json).bind(bytes);
    query.bind(store.inserted_at_micros).bind(store.ttl_seconds).execute(connection).await?;
    Ok(())
}
