//! A drawn table: its shape, and what the WAL carries of it.

use belfry_test_support::changes::Dice;

use super::columns::{
    BODY, CODE, Column, EXTRA, IDS, PLAIN, REV, SHARD, SIZE, TWICE, identifier, identifiers,
    literal,
};
use super::policies::Rules;
use super::setting::Setting;

/// How many rows a table can hold. They go by their numbers.
pub(super) const ROWS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum ReplicaIdentity {
    Key,
    Index(Vec<&'static str>),
    Full,
}

#[derive(Debug)]
pub(super) struct Table {
    pub(super) schema: &'static str,
    pub(super) name: &'static str,
    pub(super) columns: Vec<Column>,
    pub(super) key: Vec<&'static str>,
    pub(super) identity: ReplicaIdentity,
    /// Those that the publication's column list leaves out.
    pub(super) unpublished: Vec<&'static str>,
    pub(super) is_partitioned: bool,
    /// The type of `EXTRA`, while it exists.
    pub(super) extra: Option<&'static str>,
    pub(super) rules: Rules,
}

impl Table {
    pub(super) fn draw(
        dice: &mut Dice,
        schema: &'static str,
        name: &'static str,
        setting: &Setting,
    ) -> Self {
        let mut columns = [PLAIN, &[dice.pick(IDS), REV, CODE, BODY]].concat();
        let mut key = vec!["id"];
        if dice.percent(25) {
            columns.push(SHARD);
            key.insert(0, SHARD.name);
        }
        let is_partitioned = dice.percent(20);
        let identity = match dice.number(1..=10) {
            // Postgres 14 logs null in such a table's old rows for a column that was added with a default.
            ..=3 if !is_partitioned || setting.version >= 15 => ReplicaIdentity::Full,
            4 | 5 if !is_partitioned => ReplicaIdentity::Index(vec![CODE.name]),
            6 if !is_partitioned => ReplicaIdentity::Index([&key[..], &[CODE.name]].concat()),
            _ => ReplicaIdentity::Key,
        };
        let mut unpublished = dice.some(25, PLAIN.iter().map(|column| column.name));
        let wants_list = dice.percent(30) && identity == ReplicaIdentity::Key && !is_partitioned;
        let generated = dice.some(60, [TWICE, SIZE]);
        if !wants_list {
            columns.extend(generated);
        }
        if !(wants_list && setting.version >= 15) {
            unpublished.clear();
        }
        dice.shuffle(&mut columns);
        let rules = Rules::default();
        Self {
            schema,
            name,
            columns,
            key,
            identity,
            unpublished,
            is_partitioned,
            extra: None,
            rules,
        }
    }

    pub(super) fn path(&self) -> String {
        format!("{}.{}", identifier(self.schema), identifier(self.name))
    }

    pub(super) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.columns.iter().map(|column| column.name).chain(self.extra.map(|_| EXTRA))
    }

    pub(super) fn has_generated(&self) -> bool {
        self.names().any(|name| name == TWICE.name || name == SIZE.name)
    }

    /// Each column of a row's key, with its value as SQL.
    pub(super) fn key_of(&self, row: usize) -> Vec<(&'static str, String)> {
        let ids = self.column("id").unwrap().values;
        match self.key.len() {
            1 => vec![("id", literal(ids[row]))],
            _ => vec![(SHARD.name, (row % 2).to_string()), ("id", literal(ids[row / 2]))],
        }
    }

    pub(super) fn condition_for(&self, row: usize) -> String {
        let parts = self.key_of(row).into_iter().map(|(name, value)| format!("{name} = {value}"));
        parts.collect::<Vec<_>>().join(" and ")
    }

    /// The columns of an old row that the WAL has.
    pub(super) fn logged(&self) -> Vec<&'static str> {
        match &self.identity {
            ReplicaIdentity::Key => self.key.clone(),
            ReplicaIdentity::Index(names) => names.clone(),
            ReplicaIdentity::Full => self.names().collect(),
        }
    }

    /// The SQL that makes and publishes it.
    pub(super) fn definition(&self) -> String {
        let (path, key) = (self.path(), identifiers(self.key.iter().copied()));
        let columns =
            self.columns.iter().map(|it| format!("{} {}", identifier(it.name), it.definition));
        let columns = columns.collect::<Vec<_>>().join(", ");
        let layout = if self.is_partitioned { " partition by hash (id)" } else { "" };
        let mut sql = vec![
            // The dropped column makes columns' numbers differ from their places.
            format!("create table {path} (dropped int, {columns}, primary key ({key})){layout}"),
            format!("alter table {path} drop dropped, alter body set storage external"),
            format!("alter table {path} owner to keeper"),
        ];
        let mut relations = vec![path.clone()];
        for part in (0..2).filter(|_| self.is_partitioned) {
            let leaf = identifier(&format!("{} {part}", self.name));
            let bounds = format!("with (modulus 2, remainder {part})");
            sql.push(format!("create table {leaf} partition of {path} for values {bounds}"));
            relations.push(leaf);
        }
        match &self.identity {
            ReplicaIdentity::Key => {}
            ReplicaIdentity::Index(names) => {
                let index = identifier(&format!("{} identity", self.name));
                sql.push(format!("create unique index {index} on {path} ({})", names.join(", ")));
                sql.push(format!("alter table {path} replica identity using index {index}"));
            }
            ReplicaIdentity::Full => {
                sql.extend(
                    relations.iter().map(|it| format!("alter table {it} replica identity full")),
                );
            }
        }
        let id = self.column("id").unwrap().definition;
        let shard = self.column(SHARD.name).map_or("0", |column| column.name);
        sql.push(format!(
            "create function {}({id}, integer) returns boolean language sql stable security definer \
             as $$ select exists (select from {path} where (id, {shard}, owner) = ($1, $2, auth.uid())) $$",
            identifier(&format!("owns {}", self.name)),
        ));
        let list = match self.unpublished[..] {
            [] => String::new(),
            _ => format!(
                "({})",
                identifiers(self.names().filter(|it| !self.unpublished.contains(it)))
            ),
        };
        sql.push(format!("alter publication supabase_realtime add table {path} {list}"));
        sql.join(";\n")
    }

    /// Adds, retypes or drops `EXTRA`, and returns the SQL. No policy may be in the way.
    pub(super) fn alter_extra(&mut self) -> String {
        let (extra, action) = match self.extra {
            None => (Some("integer"), "add extra integer default 1"),
            Some("integer") => (Some("bigint"), "alter extra type bigint"),
            Some(_) => (None, "drop extra"),
        };
        self.extra = extra;
        if !self.unpublished.is_empty() && !self.unpublished.contains(&EXTRA) {
            self.unpublished.push(EXTRA);
        }
        format!("alter table {} {action}", self.path())
    }
}
