//! The rows and columns of a table that its publication streams. A snapshot holds no others, since
//! nothing would keep them up to date.

use sqlx::{AssertSqlSafe, PgConnection};

use crate::executor::{Failure, answered};
use crate::table::Column;

pub struct Extent {
    /// The SQL that picks the rows, unless it is all.
    pub(crate) condition: Option<String>,
    /// The column lists of the tables that hold the rows.
    lists: Vec<Vec<String>>,
}

impl Extent {
    pub async fn read(
        connection: &mut PgConnection,
        table: u32,
        publication: &str,
    ) -> Result<Self, Failure> {
        let is_old = connection.server_version_num().is_some_and(|version| version < 150_000);
        let (schemas, filter) = if is_old {
            ("(select 0::oid as pnpubid, 0::oid as pnnspid)", "null::text")
        } else {
            ("pg_publication_namespace", "pg_get_expr(r.prqual, r.prrelid)")
        };
        let sql = format!(include_str!("sql/extent.sql"), schemas = schemas, filter = filter);
        let query = sqlx::query_as(AssertSqlSafe(sql)).bind(i64::from(table)).bind(publication);
        let parts: Vec<(i64, bool, Option<String>, Vec<String>)> =
            answered(query.fetch_all(connection)).await?;

        let filter_of = |(_, is_published, filter, _): &(_, bool, Option<String>, _)| {
            if *is_published { filter.clone() } else { Some("false".into()) }
        };
        let first = parts.first().and_then(filter_of);
        let condition = if parts.iter().all(|part| filter_of(part) == first) {
            first
        } else {
            let alternatives = parts.iter().map(|part| {
                format!("tableoid = {} and ({})", part.0, filter_of(part).unwrap_or("true".into()))
            });
            Some(alternatives.collect::<Vec<_>>().join(" or "))
        };
        let lists = parts.into_iter().map(|(.., list)| list).filter(|list| !list.is_empty());
        Ok(Self { condition, lists: lists.collect() })
    }

    pub(crate) fn is_whole(&self) -> bool {
        self.condition.is_none() && self.lists.is_empty()
    }

    pub(crate) fn has(&self, column: &Column) -> bool {
        self.lists.iter().all(|list| list.contains(&column.name))
    }
}
