//! Runs a table's policies for one token, to see whether they raise an error: on no row, on made-up
//! rows, and on a sample of the stored ones. Only an SQLSTATE comes back.

use belfry_postgres::sqlstate;
use belfry_rls::executor::{Answer, Failure, OWN_ROLE, PolicyExecutor, Query, Statement, key_of};
use belfry_rls::policy::{Policy, Rule};
use belfry_rls::table::Table;
use serde_json::Value;

use super::made_up::Rows;

/// For each statement of a check that nobody's changes depend on.
pub(super) const BRIEF: &str = "set local statement_timeout = '2s'";

/// The rows that it has got through by then are the sample.
pub(super) const SAMPLE_TIME: &str = "set local statement_timeout = '500ms'";

const SAMPLE_ROWS: u64 = 1000;

const RECURSION: &str = "42P17";

/// Classes of error.
pub(super) const BAD_VALUE: &str = "22";
const BROKEN_CONSTRAINT: &str = "23";

/// One role's policies on one table, within a transaction from [`begin_brief`].
pub(super) struct Trial<'a> {
    pub(super) executor: &'a mut PolicyExecutor,
    pub(super) table: &'a Table,
    pub(super) policy: &'a Policy,
    pub(super) role: &'a str,
    /// The planner's estimate.
    pub(super) rows: u64,
}

pub(super) enum Tried {
    Passed {
        admits_any: bool,
    },
    Raised(Raised),
    TimedOut(String),
    /// No row can be made up for them, and none is stored.
    NoRow,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// No stored row is read, so it is cheap.
    MadeUp,
    Stored,
}

#[derive(PartialEq)]
pub(super) struct Raised {
    pub(super) when: When,
    pub(super) sqlstate: String,
}

/// From the mildest on.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum When {
    /// Its values may be the cause, and no real row may have such.
    OnMadeUpRow,
    /// On a stored row, or on made-up ones whose values are not the cause.
    OnRows,
    Always,
}

pub(super) async fn begin_brief(executor: &mut PolicyExecutor) -> Result<(), Failure> {
    executor.begin().await?;
    executor.run(BRIEF).await
}

pub(super) fn raises(code: &str) -> String {
    if sqlstate::is_timeout(code) {
        format!("runs out of time (SQLSTATE {code})")
    } else {
        format!("raises SQLSTATE {code}")
    }
}

/// It comes of what the SQL names or does, and of no value: a missing object or right, a write,
/// endless recursion.
pub(super) fn is_structural(code: &str) -> bool {
    sqlstate::is_among(code, &["0A", "25", "2F", "3F", "42", "54"])
}

/// For policies that raise this error.
pub(super) fn remedy(code: &str) -> &'static str {
    match code {
        sqlstate::INSUFFICIENT_PRIVILEGE => {
            "Grant the role select on the tables, and execute on the functions, that the policies use."
        }
        RECURSION | "54001" => {
            "The policies read their own table again. Move that read into a `security definer` function."
        }
        sqlstate::UNDEFINED_OBJECT => {
            "If a policy reads a setting, note that only `request.jwt.claims` is set. Use `auth.jwt()`, or `current_setting(name, true)`."
        }
        "25006" => "Policies are run in a read-only transaction. Take the write out of them.",
        _ if is_structural(code) => {
            "Correct the policy, or the function that it calls. A SELECT as the role shows the error's text."
        }
        _ => {
            "Make the policies false where they now raise an error, as for a claim that is missing or a value that a cast refuses. A SELECT as the role shows the error's text."
        }
    }
}

impl Tried {
    pub(super) fn of(when: When, sqlstate: &str) -> Self {
        if sqlstate::is_timeout(sqlstate) {
            Self::TimedOut(sqlstate.into())
        } else {
            Self::Raised(Raised { when, sqlstate: sqlstate.into() })
        }
    }
}

impl Trial<'_> {
    pub(super) async fn run(&mut self, claims: &Value, depth: Depth) -> Result<Tried, Failure> {
        let text = claims.to_string();
        if let Some(code) = self.select_nothing(&text).await? {
            return Ok(Tried::of(When::Always, &code));
        }
        let Some(rule) = self.policy.rule() else { return Ok(Tried::Passed { admits_any: true }) };
        let (made_up, is_whatever_the_text) = self.try_made_up(rule, claims).await?;
        let is_open = match &made_up {
            Tried::Raised(raised) => raised.when == When::OnMadeUpRow,
            Tried::TimedOut(_) => false,
            Tried::Passed { .. } | Tried::NoRow => true,
        };
        if !is_open || depth == Depth::MadeUp {
            return Ok(made_up);
        }
        let stored = self.try_stored(&text).await?;
        let admits_stored = stored == Ok(true);
        let has_rows = admits_stored || self.has_rows().await?;
        Ok(match (stored, made_up) {
            (stored, Tried::Raised(raised))
                if is_whatever_the_text
                    && (!has_rows || stored.as_ref() == Err(&raised.sqlstate)) =>
            {
                Tried::of(When::Always, &raised.sqlstate)
            }
            (Err(code), Tried::NoRow) => Tried::of(When::OnRows, &code),
            (Err(code), _) if code != sqlstate::QUERY_CANCELED => Tried::of(When::OnRows, &code),
            (_, Tried::NoRow) if has_rows => Tried::Passed { admits_any: admits_stored },
            (_, Tried::Passed { .. }) if admits_stored => Tried::Passed { admits_any: true },
            (_, made_up) => made_up,
        })
    }

    /// Gives the SQLSTATE of what the policies lack or do wrong before they see any row.
    pub(super) async fn select_nothing(&mut self, claims: &str) -> Result<Option<String>, Failure> {
        let sql = format!("select array(select 't'::text from {} limit 0)", self.table.sql_name());
        let statement = Statement::new(sql, self.role);
        Ok(self.ask(self.role, &statement, claims, "null").await?.err())
    }

    async fn has_rows(&mut self) -> Result<bool, Failure> {
        if !self.table.is_open_to_connection {
            return Ok(self.rows > 0);
        }
        let sql = format!("select array(select 't'::text from {} limit 1)", self.table.sql_rows());
        let found = self.ask(OWN_ROLE, &Statement::new(sql, OWN_ROLE), "", "null").await?;
        Ok(found.is_ok_and(|rows| !rows.is_empty()))
    }

    /// With the statement that the worker runs. The flag is true if every row raises one structural
    /// error, even that of nulls, so that no text is likely to be its cause.
    async fn try_made_up(&mut self, rule: &Rule, claims: &Value) -> Result<(Tried, bool), Failure> {
        let Some(statement) = &rule.statement else { return Ok((Tried::NoRow, false)) };
        let rows = Rows::make(self.executor, self.table, &rule.columns, claims).await?;
        let (claims, mut errors, mut admits_any) = (claims.to_string(), Vec::new(), false);
        for row in [&rows.own, &rows.own_with_digits, &rows.of_other, &rows.of_nulls] {
            let answer = self.ask(self.role, statement, &claims, row).await?;
            admits_any |= answer.as_ref().is_ok_and(|admitted| !admitted.is_empty());
            match answer.err() {
                Some(code) if sqlstate::is_timeout(&code) => {
                    return Ok((Tried::TimedOut(code), false));
                }
                error => errors.push(error),
            }
        }
        Ok(match judge(&errors, rule.columns.is_empty(), admits_any) {
            Tried::Raised(Raised { sqlstate, .. }) if rows.has_text && is_structural(&sqlstate) => {
                let is_uniform = errors.iter().all(|error| error.as_ref() == Some(&sqlstate));
                (Tried::of(When::OnMadeUpRow, &sqlstate), is_uniform)
            }
            tried => (tried, false),
        })
    }

    /// Whether they admit a row of the sample, or else an SQLSTATE. A sample scan uses no index, so
    /// the policies see each of its rows.
    pub(super) async fn try_stored(
        &mut self,
        claims: &str,
    ) -> Result<Result<bool, String>, Failure> {
        let percent = (100.0 * SAMPLE_ROWS as f64 / self.rows.max(1) as f64).min(100.0);
        let sql = format!(
            "select array[count(*)::text] from (select from {} tablesample system ({percent}) repeatable (0) limit {SAMPLE_ROWS}) as sample",
            self.table.sql_rows()
        );
        self.executor.run(SAMPLE_TIME).await?;
        let answer = self.ask(self.role, &Statement::new(sql, self.role), claims, "null").await?;
        self.executor.run(BRIEF).await?;
        Ok(answer.map(|count| count != [Some("0".to_owned())]))
    }

    pub(super) async fn ask(
        &mut self,
        role: &str,
        statement: &Statement,
        claims: &str,
        input: &str,
    ) -> Result<Answer, Failure> {
        let query = Query { claims, requester: key_of(role), input };
        Ok(self.executor.ask(role, statement, &[query]).await?.remove(0))
    }
}

/// `errors` are those of the made-up rows, in their order.
fn judge(errors: &[Option<String>], reads_no_column: bool, admits_any: bool) -> Tried {
    let is_in =
        |error: &Option<String>, class| error.as_ref().is_some_and(|it| it.starts_with(class));
    // A domain has refused such a row before the policies saw it.
    let is_tried = |error: &&Option<String>| !is_in(error, BROKEN_CONSTRAINT);
    let Some((_of_nulls, with_values)) = errors.split_last() else { return Tried::NoRow };
    if !with_values.iter().any(|error| is_tried(&error)) {
        return Tried::NoRow;
    }
    let is_every_row = errors.iter().filter(is_tried).all(Option::is_some);
    let mut raised = with_values.iter().enumerate().filter(|(_, error)| is_tried(error));
    if let Some(code) = errors.iter().flatten().find(|code| is_structural(code)) {
        return Tried::of(if is_every_row { When::Always } else { When::OnRows }, code);
    }
    // A cast that refuses the user's id as a text, and takes digits, is not at fault.
    let is_telling = |&(index, error): &(usize, &Option<String>)| {
        error.is_some() && (index > 0 || !is_in(error, BAD_VALUE))
    };
    let Some((_, Some(code))) = raised.find(is_telling) else {
        return Tried::Passed { admits_any };
    };
    Tried::of(if reads_no_column { When::Always } else { When::OnMadeUpRow }, code)
}
