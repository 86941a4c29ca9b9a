//! Looks a stored row up, and makes of it the change that the stream would bring.

use std::collections::BTreeMap;
use std::sync::Arc;

use belfry_postgres::replication::{Commit, Position};
use belfry_postgres::{Attribute, Datum, Relation, Row, Tuple};
use belfry_proto::Action;
use belfry_rls::Change;
use belfry_rls::executor::{Answer, Failure, OWN_ROLE, answered, is_denied};
use belfry_rls::image::Image;
use belfry_rls::table::{Column, Table, text_of};

use super::{Walk, names};
use crate::diagnosis::raising::raises;
use crate::diagnosis::{Streamed, fix};

/// For a row in the table `$1`: that table and those above it, those of them that log whole old
/// rows, the columns of its replica identity otherwise, and a commit that everyone sees.
const PLACE: &str = "
    with lineage (oid) as (select $1::int8::oid union select relid::oid from pg_partition_ancestors($1::int8::oid))
    select array(select oid::int8 from lineage),
           array(select oid::int8 from lineage join pg_class using (oid) where relreplident = 'f'),
           array(
             select attname::text from pg_attribute where attrelid = $1::int8::oid and attnum = any((
               select (indkey::int2[])[0:indnkeyatts - 1] from pg_index
               where indrelid = $1::int8::oid and (indisprimary or indisreplident)
               order by indisreplident desc limit 1
             )::int2[])
           ),
           pg_snapshot_xmin(pg_current_snapshot())::text::int8 - 1,
           (extract(epoch from now()) * 1000000)::int8";

/// Values by column.
pub(super) type Lookup = BTreeMap<String, Option<String>>;

pub(super) struct Stored {
    /// All of it that could be read.
    pub(super) image: Image<'static>,
    /// As the stream would describe its table, and for each column there, its number.
    relation: Arc<Relation>,
    pub(super) numbers: Vec<usize>,
    pub(super) is_old_whole: bool,
    commit: Commit,
}

impl Stored {
    /// An update leaves its values as they are.
    pub(super) fn change(&self, action: Action) -> Change {
        let version = |is_whole: bool| -> Tuple {
            let value = |(column, &number): (&Attribute, &usize)| {
                if is_whole || column.is_identity { self.image.get(number) } else { Datum::Absent }
            };
            self.relation.columns.iter().zip(&self.numbers).map(value).collect()
        };
        let has_old = action == Action::Delete || action == Action::Update && self.is_old_whole;
        let row = Row {
            relation: self.relation.clone(),
            action,
            new: (action != Action::Delete).then(|| version(true)),
            old: has_old.then(|| version(self.is_old_whole)),
            is_old_whole: has_old && self.is_old_whole,
        };
        Change { position: Position::default(), commit: self.commit, row }
    }

    /// The stream lacks it, and it cannot be computed.
    pub(super) fn is_unpublished(&self, column: &Column) -> bool {
        !column.is_generated && !self.numbers.contains(&column.number)
    }
}

impl Walk<'_> {
    /// `None` if there is no such row, or it is not published.
    pub(super) async fn find_row(&mut self, lookup: &Lookup) -> Result<Option<Stored>, Failure> {
        let Some((role, leaf, image)) = self.read_row(lookup).await? else { return Ok(None) };
        let query = sqlx::query_as(PLACE).bind(leaf);
        let (stream_id, logging, identity, xid, at_micros): (
            Vec<i64>,
            Vec<i64>,
            Vec<String>,
            i64,
            i64,
        ) = answered(query.fetch_one(self.executor.connection())).await?;
        let publication = self.publication.name.clone();
        let streamed =
            self.publication.streamed.iter().find(|table| stream_id.contains(&table.id.into()));
        let Some(Streamed { id, name, row_filter, columns, .. }) = streamed else {
            let fix = format!("alter publication {publication} add table {};", self.facts.name);
            self.steps.stops("publication", "The row's partition is not published.", fix);
            return Ok(None);
        };
        let is_old_whole = logging.contains(&leaf) && logging.contains(&i64::from(*id));
        let is_streamed = |column: &&Column| {
            !column.is_generated
                && columns.as_ref().is_none_or(|names| names.contains(&column.name))
        };
        let attribute = |column: &Column| Attribute {
            name: column.name.clone(),
            type_id: column.type_id,
            modifier: column.modifier,
            is_identity: is_old_whole || identity.contains(&column.name),
        };
        let (columns, numbers) = (self.table.columns.iter().filter(is_streamed))
            .map(|column| (attribute(column), column.number))
            .unzip();
        let (relation, commit) =
            (Arc::new(Relation { id: *id, columns }), Commit { xid: xid as u32, at_micros });
        if let Some(condition) = row_filter.clone() {
            let fix = fix::publish_whole(&publication, name);
            let passes = self.select(&role, &[format!("({condition})::text")], lookup).await?;
            if !passes.is_ok_and(|values| values == [Some("true".to_owned())]) {
                self.steps.stops("publication", format!("The row does not meet {condition}."), fix);
                return Ok(None);
            }
        }
        Ok(Some(Stored { image, relation, numbers, is_old_whole, commit }))
    }

    /// As `db_user`, or else as the user. Gives that role, and the id of the row's own table.
    async fn read_row(
        &mut self,
        lookup: &Lookup,
    ) -> Result<Option<(String, i64, Image<'static>)>, Failure> {
        if let Some(name) = lookup.keys().find(|name| self.column(name).is_none()) {
            let fix = format!("Use the table's columns: {}.", names(self.table.columns.iter()));
            self.steps.stops("row", format!("{} has no column {name}.", self.facts.name), fix);
            return Ok(None);
        }
        let (user, mut failure) = (self.user, None);
        for role in [OWN_ROLE, user.role.as_str()] {
            let is_read = |column: &&Column| role == OWN_ROLE || column.is_readable;
            let (numbers, mut values): (Vec<_>, Vec<_>) =
                (self.table.columns.iter().filter(is_read))
                    .map(|column| (column.number, text_of(&column.sql_name())))
                    .unzip();
            // Selecting a system column takes a grant on the whole table.
            let leaf = if self.table.is_partitioned {
                "tableoid".into()
            } else {
                self.table.id.to_string()
            };
            values.push(format!("{leaf}::text"));
            let answer = self.select(role, &values, lookup).await?;
            if role == OWN_ROLE && !is_denied(&answer) {
                failure = answer.as_ref().err().cloned();
            }
            let mut values = answer.unwrap_or_default();
            let Some(leaf) = values.pop().flatten().and_then(|id| id.parse().ok()) else {
                continue;
            };
            let mut image = Image::empty(&self.table);
            numbers.into_iter().zip(values).for_each(|(number, value)| image.set(number, value));
            let is_by_key = self.table.key().all(|column| lookup.contains_key(&column.name));
            let which = if is_by_key {
                "The row is found."
            } else {
                "The first such row, by its key, is used."
            };
            self.steps.ok("row", which);
            return Ok(Some((role.into(), leaf, image)));
        }
        let message = match failure {
            Some(sqlstate) if sqlstate.starts_with("22") => {
                format!("A value does not suit its column's type (SQLSTATE {sqlstate}).")
            }
            Some(sqlstate) => format!("Looking the row up {}.", raises(&sqlstate)),
            None => format!(
                "Neither `db_user` nor this user can select such a row of {}.",
                self.facts.name
            ),
        };
        self.steps.stops("row", message, "Give the values of a stored row.".to_owned());
        Ok(None)
    }

    async fn select(
        &mut self,
        role: &str,
        values: &[String],
        lookup: &Lookup,
    ) -> Result<Answer, Failure> {
        let input = serde_json::json!(lookup.values().collect::<Vec<_>>()).to_string();
        let sql = select_sql(&self.table, values, lookup);
        self.ask(role, sql, input).await
    }
}

fn select_sql(table: &Table, values: &[String], lookup: &Lookup) -> String {
    let conditions = lookup.iter().enumerate().filter_map(|(index, (name, value))| {
        let column = table.columns.iter().find(|column| column.name == *name)?;
        let (name, given) = (column.sql_name(), column.value_of(&format!("$1 ->> {index}")));
        Some(match value {
            Some(_) => format!("{name}::{} {} {given}", column.base_type, column.operator("=")),
            None => format!("{name} is null"),
        })
    });
    let key: Vec<_> = table.key().map(Column::sql_name).collect();
    format!(
        "select array[{}] as belfry_values from {} where {} order by {} limit 1",
        values.join(", "),
        table.sql_rows(),
        conditions.collect::<Vec<_>>().join(" and "),
        key.join(", ")
    )
}
