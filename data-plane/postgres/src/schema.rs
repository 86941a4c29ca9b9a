//! The `realtime` schema: its migrations, the partitions of `messages`, and their publication.
//!
//! Each step can be repeated, and several nodes may try at once: an advisory lock lines them up.

use belfry_proto::DatabaseFault as Fault;
use sqlx::{Connection, Executor, PgConnection};

use crate::DatabaseError;

pub const PUBLICATION: &str = "supabase_realtime_messages_publication";

/// In order. A release only adds to them.
pub const MIGRATIONS: [&str; 2] = [
    include_str!("../../../migrations/0001_realtime.sql"),
    include_str!("../../../migrations/0002_changes.sql"),
];

/// No part of the schema's version.
pub const ROUTINES: &str = include_str!("../../../migrations/routines.sql");

const HAS_ROUTINES: &str = "select to_regprocedure('realtime.belfry_check(text, text, boolean, text[], text[])') is not null";

/// The key is "belfry" in ASCII.
const LOCK: &str = "select pg_advisory_xact_lock(108187749495417)";

/// Belfry's ledger has a name of its own: Supabase Realtime trusts the count of rows in its.
const CREATE_LEDGER: &str = "
    do $$ begin
      if to_regnamespace('realtime') is null then create schema realtime; end if;
      if to_regclass('realtime.belfry_migrations') is null then
        create table realtime.belfry_migrations (
          version integer primary key,
          applied_at timestamptz not null default now()
        );
      end if;
    end $$";

/// Yesterday to three days ahead, under the names, bounds and owner that Supabase Realtime expects.
/// Attached rather than created in place, which would wait for every reader and block every writer.
const CREATE_PARTITIONS: &str = "
    do $$ declare day date; name text; begin
      for day in select (now() at time zone 'utc')::date + n from generate_series(-1, 3) n loop
        name := format('realtime.%I', to_char(day, '\"messages_\"YYYY_MM_DD'));
        continue when to_regclass(name) is not null;
        execute format(
          'create table %1$s (like realtime.messages including defaults including constraints);
           alter table realtime.messages attach partition %1$s for values from (%2$L) to (%3$L)',
          name, to_char(day, 'YYYY-MM-DD'), to_char(day + 1, 'YYYY-MM-DD'));
        execute format(
          'alter table %s owner to %s',
          name, (select relowner::regrole from pg_class where oid = 'realtime.messages'::regclass));
      end loop;
    end $$";

/// Those of days that ended over 72 hours ago. Names sort by date. Writers queue behind the lock
/// that this needs, so with a long reader in the way it is left for the next time.
const DROP_PARTITIONS: &str = "
    do $$ declare expired regclass; begin
      perform set_config('lock_timeout', '100ms', true);
      for expired in
        select oid from pg_class join pg_inherits on inhrelid = oid
        where inhparent = 'realtime.messages'::regclass
          and relname ~ '^messages_\\d{4}_\\d\\d_\\d\\d$'
          and relname < to_char(now() at time zone 'utc' - interval '72 hours', '\"messages_\"YYYY_MM_DD')
      loop
        execute format('drop table %s', expired);
      end loop;
    exception when lock_not_available then null;
    end $$";

/// False once the schema has been dropped, or a day's partition is missing.
const IS_MAINTAINED: &str = "
    select to_regclass('realtime.belfry_migrations') is not null and bool_and(
      to_regclass('realtime.' || to_char((now() at time zone 'utc')::date + n, '\"messages_\"YYYY_MM_DD')) is not null)
    from generate_series(0, 3) n";

/// Names the publication and its entry for the table, if it publishes that table's inserts and no
/// other table.
const PUBLICATION_VERSION: &str = "
    select p.oid || '/' || r.oid, p.xmin::text::int8
    from pg_publication p join pg_publication_rel r on r.prpubid = p.oid
    where p.pubname = $1 and p.pubinsert and r.prrelid = to_regclass('realtime.messages')
      and not exists (
        select from pg_publication_tables t
        where t.pubname = p.pubname and not (t.schemaname = 'realtime' and t.tablename ~ '^messages(_|$)'))";

/// When this changes, rows may have gone unpublished.
#[derive(Clone, PartialEq)]
pub struct PublicationVersion {
    /// It is new whenever the publication is made anew.
    pub id: String,
    /// It is new whenever an option is set, also if that is set back.
    pub revision: i64,
}

pub async fn migrate(connection: &mut PgConnection) -> Result<(), DatabaseError> {
    let mut transaction = connection.begin().await?;
    transaction.execute(LOCK).await?;
    transaction.execute(CREATE_LEDGER).await?;
    let applied: i32 =
        sqlx::query_scalar("select coalesce(max(version), 0) from realtime.belfry_migrations")
            .fetch_one(&mut *transaction)
            .await?;
    let Some(due) = MIGRATIONS.get(applied as usize..) else {
        let known = MIGRATIONS.len();
        let refusal = format!(
            "the schema realtime has version {applied}, from a newer Belfry; this one knows up to {known}"
        );
        return Err(DatabaseError::new(Fault::Unavailable, refusal));
    };
    for (version, &migration) in (applied + 1..).zip(due) {
        transaction.execute(migration).await?;
        sqlx::query("insert into realtime.belfry_migrations values ($1)")
            .bind(version)
            .execute(&mut *transaction)
            .await?;
    }
    if !sqlx::query_scalar(HAS_ROUTINES).fetch_one(&mut *transaction).await? {
        transaction.execute(ROUTINES).await?;
    }
    Ok(transaction.commit().await?)
}

/// Migrates, and makes the partitions that are due. Drops expired ones if `drops_expired`.
pub async fn maintain(
    connection: &mut PgConnection,
    drops_expired: bool,
) -> Result<(), DatabaseError> {
    let mut transaction = connection.begin().await?;
    migrate(&mut transaction).await?;
    transaction.execute(CREATE_PARTITIONS).await?;
    if drops_expired {
        transaction.execute(DROP_PARTITIONS).await?;
    }
    Ok(transaction.commit().await?)
}

pub async fn is_maintained(connection: &mut PgConnection) -> Result<bool, DatabaseError> {
    Ok(sqlx::query_scalar(IS_MAINTAINED).fetch_one(connection).await?)
}

/// Both in one statement, so that an idle tenant costs its database little.
pub async fn is_maintained_and_version(
    connection: &mut PgConnection,
) -> Result<(bool, Option<PublicationVersion>), DatabaseError> {
    let sql = format!(
        "select * from ({IS_MAINTAINED}) as schema left join ({PUBLICATION_VERSION}) as version on true"
    );
    let query = sqlx::query_as(sqlx::AssertSqlSafe(sql)).bind(PUBLICATION);
    let (is_maintained, id, revision): (_, Option<_>, _) = query.fetch_one(connection).await?;
    Ok((is_maintained, id.zip(revision).map(|(id, revision)| PublicationVersion { id, revision })))
}

pub async fn publication_version(
    connection: &mut PgConnection,
) -> Result<Option<PublicationVersion>, DatabaseError> {
    let found = sqlx::query_as(PUBLICATION_VERSION).bind(PUBLICATION).fetch_optional(connection);
    Ok(found.await?.map(|(id, revision)| PublicationVersion { id, revision }))
}

/// Makes the publication anew, unless someone else just has.
pub async fn remake_publication(
    connection: &mut PgConnection,
) -> Result<PublicationVersion, DatabaseError> {
    let mut transaction = connection.begin().await?;
    transaction.execute(LOCK).await?;
    if publication_version(&mut transaction).await?.is_none() {
        let remake = format!(
            "drop publication if exists {PUBLICATION};
             create publication {PUBLICATION} for table realtime.messages"
        );
        transaction.execute(sqlx::AssertSqlSafe(remake)).await?;
    }
    let version = publication_version(&mut transaction).await?;
    transaction.commit().await?;
    version.ok_or_else(|| {
        DatabaseError::new(
            Fault::Unavailable,
            format!("{PUBLICATION} does not publish realtime.messages"),
        )
    })
}
