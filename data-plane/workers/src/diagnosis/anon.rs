//! Policies that name no role, and use what only signed-in users may. A grant to `anon` would end
//! the error too, but it is likely to have been withheld on purpose.

use sqlx::PgConnection;

use super::fix;

pub(super) const DENIED: &str =
    "use something that anon may not, and work for authenticated: the check raises SQLSTATE 42501.";

/// `None` if every policy names its roles. `table` is as SQL spells it.
pub(super) async fn narrow_policies(
    connection: &mut PgConnection,
    table: &str,
    command: &str,
) -> sqlx::Result<Option<String>> {
    let query = sqlx::query_scalar(include_str!("sql/anon.sql")).bind(table).bind(command);
    let policies: Vec<String> = query.fetch_all(connection).await?;
    let caution = fix::comment(
        "Add any other role that they should admit. Only if anon is one, grant it what they use instead.",
    );
    let statements = fix::for_each(&policies, |policy| {
        format!("alter policy {policy} on {table} to authenticated;")
    });
    Ok((!policies.is_empty()).then(|| caution + &statements))
}
