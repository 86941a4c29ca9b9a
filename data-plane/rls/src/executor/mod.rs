//! The policy executor: an engine's own SQL connection, on which Postgres is asked about rows.
//!
//! A query is a prepared statement that takes JSON and gives an array. It runs once per identity,
//! in a read-only transaction, and leaves nothing behind for the next. One that runs out of time is
//! not asked again for a while.

mod failure;

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use belfry_postgres::{self as postgres, DatabaseError, RecentSnapshots, Visibility, sqlstate};
use belfry_proto::{Database, DatabaseFault as Fault};
use belfry_shared::timings::Timings;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, Executor, PgConnection};
use tokio::time::Instant;

use crate::past::TrailingSnapshot;

pub use failure::Failure;

/// The role under which a statement runs as the connection itself.
pub const OWN_ROLE: &str = "none";

/// A call ends with the query that takes it past either of these.
const MAX_CALL_QUERIES: usize = 1000;
const MAX_CALL_BYTES: usize = 4 * 1024 * 1024;

/// At this many, all are prepared afresh.
const MAX_PREPARED: usize = 2000;

/// All the calls for one statement and batch may take this many times `policy_check`.
const CALLS_PER_BATCH: u32 = 3;

/// A client's pattern gets this part of `policy_check`.
const PATTERN_SHARE: u32 = 10;

const HAS_READ_REWRITTEN: &str = concat!(
    include_str!("../sql/locked.sql"),
    "select exists (select from locked where is_rewritten)"
);

/// A backoff grows to this many times `policy_backoff`.
const LONGEST_BACKOFF: u32 = 12;

/// In place of a statement's key, for the backoff of a client whose filters are slow.
const ANY_FILTER: u64 = 0;

pub struct PolicyExecutor {
    connection: PgConnection,
    timings: Arc<Timings>,
    pub opened_at: Instant,
    time_zone: String,
    /// The one that the connection came with, and the one that it has now.
    own_search_path: String,
    search_path: String,
    pub snapshots: RecentSnapshots,
    prepared: HashSet<u64>,
    /// By statement, for one requester or for all.
    backoffs: HashMap<(u64, Option<u64>), Backoff>,
    /// Checks get `quick_check` instead of `policy_check`,
    /// since there is a slow lane to repeat them.
    pub has_short_timeout: bool,
    /// Within this transaction, each identity gets plans of its own.
    pub(crate) replans: bool,
    /// How often a transaction has taken another's place.
    restarts: u64,
}

struct Backoff {
    until: Instant,
    span: Duration,
    sqlstate: String,
}

/// A query for one array, whose parameter is `jsonb`.
pub struct Statement {
    pub sql: String,
    pub key: u64,
    pub cost: Cost,
}

/// What a statement's time goes to, and so who backs off when it is slow.
#[derive(Clone, Copy, PartialEq)]
pub enum Cost {
    /// The tenant's own SQL, for every batch.
    PerBatch,
    /// The same, but it is not asked again, so many identities are no sign of slowness.
    OncePerToken,
    /// What each client has asked, so one's slowness says nothing of another's.
    PerClient,
}

/// The input is written out only for its call, since many may hold the same large row.
pub struct Query<'a, Input = String> {
    pub claims: &'a str,
    pub input: Input,
    /// Who backs off if it runs out of time.
    pub requester: u64,
}

/// The array, or an SQLSTATE.
pub type Answer = Result<Array, String>;

type Array = Vec<Option<String>>;

/// The same for equal values within one process, and not to be guessed from outside it.
pub fn key_of(value: impl Hash) -> u64 {
    static KEYS: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEYS.hash_one(value)
}

/// For every connection that evaluates the tenant's expressions.
pub fn connection_options(database: &Database) -> PgConnectOptions {
    postgres::options(database).application_name("belfry changes")
}

/// Gives up on a connection that has fallen silent.
pub async fn answered<T>(query: impl Future<Output = sqlx::Result<T>>) -> Result<T, Failure> {
    Ok(postgres::in_time(query).await??)
}

pub(crate) async fn has_read_rewritten(connection: &mut PgConnection) -> Result<bool, Failure> {
    answered(sqlx::query_scalar(HAS_READ_REWRITTEN).fetch_one(connection)).await
}

impl Statement {
    /// Statements of different `scope`s share no plan.
    /// A plan can skip a check of its role's rights.
    pub fn new(sql: String, scope: impl Hash) -> Self {
        Self { key: key_of((&sql, scope)), sql, cost: Cost::PerBatch }
    }

    fn backoff_key(&self) -> u64 {
        if self.cost == Cost::PerClient { ANY_FILTER } else { self.key }
    }

    fn name(&self) -> String {
        name_of(self.key)
    }
}

fn name_of(key: u64) -> String {
    format!("belfry_judge_{key}")
}

impl PolicyExecutor {
    pub async fn open(database: &Database, timings: Arc<Timings>) -> Result<Self, DatabaseError> {
        let options = connection_options(database).options([
            ("plan_cache_mode", "force_generic_plan".into()),
            ("statement_timeout", timings.policy_check.as_millis().to_string()),
            ("lock_timeout", (timings.policy_check / 2).as_millis().max(1).to_string()),
        ]);
        let (time_zone, prepared, backoffs) = Default::default();
        let (opened_at, mut connection) = (Instant::now(), postgres::connect(&options).await?);
        let query =
            sqlx::query_as(include_str!("../sql/search_paths.sql")).fetch_one(&mut connection);
        let (own_search_path, of_database): (_, Option<String>) = answered(query).await?;
        let mut executor = Self {
            connection,
            opened_at,
            snapshots: RecentSnapshots::default(),
            own_search_path,
            search_path: String::new(),
            timings,
            time_zone,
            prepared,
            backoffs,
            has_short_timeout: false,
            replans: false,
            restarts: 0,
        };
        executor.set_search_path(of_database.as_deref()).await?;
        Ok(executor)
    }

    pub fn note_snapshot(&mut self, snapshot: &Visibility) {
        self.snapshots.note(snapshot);
    }

    pub fn search_path(&self) -> &str {
        &self.search_path
    }

    /// Policies' helpers find names as in a user's `SELECT`: by the database's path, which one of
    /// `db_user`'s own would hide, and where Supabase's Data API looks.
    pub async fn set_search_path(&mut self, of_database: Option<&str>) -> Result<(), Failure> {
        let paths = [of_database.unwrap_or_default(), "public, extensions", &self.own_search_path];
        let path = Vec::from_iter(paths.into_iter().filter(|path| !path.is_empty())).join(", ");
        self.adopt_search_path(&path).await
    }

    /// For the whole path, as another executor has it.
    pub async fn adopt_search_path(&mut self, path: &str) -> Result<(), Failure> {
        if self.search_path != path {
            let query = sqlx::query("select set_config('search_path', $1, false)").bind(path);
            answered(query.execute(&mut self.connection)).await?;
            self.search_path = path.into();
        }
        Ok(())
    }

    pub fn connection(&mut self) -> &mut PgConnection {
        &mut self.connection
    }

    pub fn time_zone(&self) -> &str {
        &self.time_zone
    }

    pub async fn set_time_zone(&mut self, zone: &str) -> Result<(), Failure> {
        if self.time_zone != zone {
            let query = sqlx::query("select set_config('timezone', $1, false)").bind(zone);
            answered(query.execute(&mut self.connection)).await?;
            self.time_zone = zone.into();
        }
        Ok(())
    }

    pub async fn run(&mut self, sql: &'static str) -> Result<(), Failure> {
        answered(self.connection.execute(sql)).await.map(drop)
    }

    /// For one statement.
    pub fn timeout(&self) -> Duration {
        if self.has_short_timeout {
            self.timings.quick_check.min(self.timings.policy_check)
        } else {
            self.timings.policy_check
        }
    }

    /// For the rest of the transaction, since clients choose their patterns.
    pub(crate) async fn set_pattern_timeout(&mut self) -> Result<(), Failure> {
        self.set_timeout(self.timeout().min(self.timings.policy_check / PATTERN_SHARE)).await
    }

    pub(crate) async fn set_timeout(&mut self, timeout: Duration) -> Result<(), Failure> {
        let millis = timeout.as_millis().max(1).to_string();
        let query = sqlx::query("select set_config('statement_timeout', $1, true)").bind(millis);
        answered(query.execute(&mut self.connection)).await.map(drop)
    }

    pub async fn begin(&mut self) -> Result<(), Failure> {
        self.replans = false;
        self.begin_between("", "").await
    }

    /// Goes on in a new transaction, which sees the present and holds no locks.
    pub(crate) async fn restart(&mut self) -> Result<(), Failure> {
        self.restarts += 1;
        self.begin_between("rollback;", "").await
    }

    /// The same in the past. False if that has been let go, and it is in the present instead.
    pub(crate) async fn restart_in(
        &mut self,
        snapshot: &TrailingSnapshot,
    ) -> Result<bool, Failure> {
        self.restarts += 1;
        let import = format!("set transaction snapshot '{}';", snapshot.name);
        match self.begin_between("rollback;", &import).await {
            Ok(()) => Ok(true),
            // Postgres has said nothing, and a second try would wait as long.
            Err(Failure::Database(error)) if error.sqlstate.is_none() => Err(error.into()),
            Err(_) => self.restart().await.map(|()| false),
        }
    }

    pub(crate) fn restarts(&self) -> u64 {
        self.restarts
    }

    async fn begin_between(&mut self, before: &str, after: &str) -> Result<(), Failure> {
        let sql = format!(
            "{before} begin isolation level repeatable read read only; {after} set local statement_timeout = {}",
            self.timeout().as_millis()
        );
        answered(self.connection.execute(AssertSqlSafe(sql))).await.map(drop)
    }

    /// Ends the transaction, unless `outcome` says that the connection is lost.
    pub async fn end<T>(&mut self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        // A short time limit can cancel even the rollback, and ends with that error.
        if !matches!(outcome, Err(Failure::Database(_)))
            && let Err(failure) = self.run("rollback").await
        {
            let Failure::Rejected { .. } = failure else { return Err(failure) };
            self.run("rollback").await?;
        }
        outcome
    }

    /// Within a transaction, runs `work` so that its errors, locks and settings leave no trace.
    pub async fn aside<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T, Failure> {
        self.run("savepoint aside").await?;
        let outcome = answered(work(&mut self.connection)).await;
        if !matches!(outcome, Err(Failure::Database(_))) {
            self.run("rollback to aside").await?;
        }
        outcome
    }

    /// As the connection's own role, since the subscriber's may not use every schema that it names.
    pub async fn prepare(&mut self, statement: &Statement) -> Result<(), Failure> {
        if self.prepared.len() >= MAX_PREPARED {
            self.deallocate(self.prepared.iter().copied().collect()).await?;
        }
        if !self.prepared.contains(&statement.key) {
            let sql = format!("prepare {}(jsonb) as {}", statement.name(), statement.sql);
            self.aside(async |connection| connection.execute(AssertSqlSafe(sql)).await).await?;
            self.prepared.insert(statement.key);
        }
        Ok(())
    }

    async fn deallocate(&mut self, keys: Vec<u64>) -> Result<(), Failure> {
        let known = keys.into_iter().filter(|key| self.prepared.remove(key));
        let sql: String = known.map(|key| format!("deallocate {};", name_of(key))).collect();
        answered(self.connection.execute(AssertSqlSafe(sql))).await.map(drop)
    }

    /// Within a transaction. Gives an answer for each query.
    pub async fn ask(
        &mut self,
        role: &str,
        statement: &Statement,
        queries: &[Query<'_, impl Display>],
    ) -> Result<Vec<Answer>, Failure> {
        let was_prepared = self.prepared.contains(&statement.key);
        let answers = self.ask_all(role, statement, queries).await?;
        // After DDL, Postgres parses the statement again as whichever role executes it.
        if was_prepared && answers.iter().any(is_denied) {
            self.deallocate(vec![statement.key]).await?;
            return self.ask_all(role, statement, queries).await;
        }
        Ok(answers)
    }

    async fn ask_all(
        &mut self,
        role: &str,
        statement: &Statement,
        queries: &[Query<'_, impl Display>],
    ) -> Result<Vec<Answer>, Failure> {
        let is_hurried = self.has_short_timeout && statement.cost != Cost::OncePerToken;
        let time_limit =
            if is_hurried { self.timeout() } else { self.timings.policy_check * CALLS_PER_BATCH };
        let mut deadline = Instant::now() + time_limit;
        let (subject, mut spent) = (statement.backoff_key(), HashMap::<u64, Duration>::new());
        let mut answers = Vec::with_capacity(queries.len());
        while let Some(next) = queries.get(answers.len()) {
            let is_overdue = (Instant::now() > deadline).then_some(sqlstate::QUERY_CANCELED);
            if let Some(sqlstate) = self.backing_off(subject, next.requester).or(is_overdue) {
                answers.push(Err(sqlstate.to_owned()));
                continue;
            }
            let (mut call, mut bytes) = (Vec::new(), 0);
            for Query { claims, input, requester } in
                queries[answers.len()..].iter().take(MAX_CALL_QUERIES)
            {
                if bytes >= MAX_CALL_BYTES || self.backing_off(subject, *requester).is_some() {
                    break;
                }
                let input = input.to_string();
                bytes += claims.len() + input.len();
                call.push(Query { claims, input, requester: *requester });
            }
            let called = match self.prepare(statement).await {
                Ok(()) => self.call(role, statement, &call).await?,
                Err(Failure::Rejected { sqlstate, .. }) => {
                    vec![(Err(sqlstate), Duration::ZERO); call.len()]
                }
                Err(failure) => return Err(failure),
            };
            let was_backing_off = self.has_backoffs(subject);
            for (query, (answer, took)) in call.iter().zip(called) {
                let total = spent.entry(query.requester).or_default();
                *total += took;
                let timed_out = answer.as_ref().err().filter(|code| sqlstate::is_timeout(code));
                let is_greedy = statement.cost == Cost::PerClient && *total > self.timeout() / 2;
                if (timed_out.is_some() || is_greedy)
                    && self.backing_off(subject, query.requester).is_none()
                {
                    // The tenant's own statement is slow for all once it is for a second requester.
                    let is_own_fault = statement.cost == Cost::PerClient || !was_backing_off;
                    let sqlstate = timed_out.map_or(sqlstate::QUERY_CANCELED, String::as_str);
                    self.backoff((subject, is_own_fault.then_some(query.requester)), sqlstate);
                    // The first that is found out takes no time from those behind it.
                    if spent.values().filter(|&&total| total > self.timeout() / 2).count() == 1 {
                        deadline = deadline.max(Instant::now() + self.timeout());
                    }
                }
                answers.push(answer);
            }
            let is_unfinished = answers.len() < queries.len() && Instant::now() > deadline;
            if is_unfinished && statement.cost != Cost::PerClient {
                self.backoff((subject, None), sqlstate::QUERY_CANCELED);
            }
        }
        Ok(answers)
    }

    /// Answers the first of `queries`, and as many more as it has time for, each with its time.
    async fn call(
        &mut self,
        role: &str,
        statement: &Statement,
        queries: &[Query<'_>],
    ) -> Result<Vec<(Answer, Duration)>, Failure> {
        let (claims, inputs): (Vec<_>, Vec<_>) =
            queries.iter().map(|query| (query.claims, query.input.as_str())).unzip();
        let query = sqlx::query_as(
            "select answer, failure, seconds from realtime.belfry_check($1, $2, $3, $4, $5) order by who",
        );
        let replans = self.replans && role != OWN_ROLE;
        let query = query.bind(role).bind(statement.name()).bind(replans).bind(claims).bind(inputs);
        let rows: Vec<(Option<Array>, Option<String>, f64)> =
            answered(query.fetch_all(&mut self.connection)).await?;
        if !(1..=queries.len()).contains(&rows.len()) {
            return Err(DatabaseError::new(
                Fault::Unavailable,
                "realtime.belfry_check is not Belfry's own",
            )
            .into());
        }
        let read = |(answer, failure, seconds): (Option<Array>, Option<String>, f64)| {
            let took = Duration::try_from_secs_f64(seconds).unwrap_or_default();
            (failure.map_or(Ok(answer.unwrap_or_default()), Err), took)
        };
        Ok(rows.into_iter().map(read).collect())
    }

    /// Whether the client's filters have lately run out of time.
    pub fn is_slow_client(&self, client: u64) -> bool {
        self.backing_off(ANY_FILTER, client).is_some()
    }

    /// Whether any client's have. Anyone can open more sockets, so no new pattern is trusted then.
    pub fn has_slow_clients(&self) -> bool {
        self.has_backoffs(ANY_FILTER)
    }

    pub fn note_slow_client(&mut self, client: u64) {
        self.backoff((ANY_FILTER, Some(client)), sqlstate::QUERY_CANCELED);
    }

    fn has_backoffs(&self, statement: u64) -> bool {
        self.backoffs
            .iter()
            .any(|(who, backoff)| who.0 == statement && backoff.until > Instant::now())
    }

    /// Why the statement is not to be run now, for this requester.
    fn backing_off(&self, statement: u64, requester: u64) -> Option<&str> {
        let mut backoffs = [None, Some(requester)]
            .into_iter()
            .filter_map(|who| self.backoffs.get(&(statement, who)));
        backoffs
            .find(|backoff| backoff.until > Instant::now())
            .map(|backoff| backoff.sqlstate.as_str())
    }

    fn backoff(&mut self, who: (u64, Option<u64>), sqlstate: &str) {
        let (now, first) = (Instant::now(), self.timings.policy_backoff);
        self.backoffs.retain(|_, backoff| now < backoff.until + first * LONGEST_BACKOFF);
        let span = self
            .backoffs
            .get(&who)
            .map_or(first, |last| (last.span * 2).min(first * LONGEST_BACKOFF));
        self.backoffs.insert(who, Backoff { until: now + span, span, sqlstate: sqlstate.into() });
    }
}

/// The same query may succeed later.
pub(crate) fn has_timed_out(answer: &Answer) -> bool {
    answer.as_ref().is_err_and(|code| sqlstate::is_timeout(code))
}

pub fn is_denied(answer: &Answer) -> bool {
    answer.as_ref().is_err_and(|code| code == sqlstate::INSUFFICIENT_PRIVILEGE)
}
