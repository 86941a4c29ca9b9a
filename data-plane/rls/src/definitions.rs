//! The relations and functions that a table's policies can reach, as the catalog defines them.

use belfry_postgres::quote_identifier;
use serde::Deserialize;

use crate::dependencies::Commands;
use crate::executor::{Failure, PolicyExecutor, answered};
use crate::table::qualify_names;

const DEFINITIONS: &str =
    concat!(include_str!("sql/reached.sql"), include_str!("sql/definitions.sql"));

/// With the answer of `policy::may_fold_claims`, which a batch needs too and which costs as much.
const VERSION: &str = concat!(
    include_str!("sql/reached.sql"),
    include_str!("sql/definitions_version.sql"),
    "select version, (",
    include_str!("sql/folds.sql"),
    ") from version"
);

/// They are found by name, so there may be more than the policies use.
#[derive(Default, Deserialize)]
pub(crate) struct Definitions {
    pub relations: Vec<Relation>,
    pub functions: Vec<Function>,
    /// So a claim may differ within a policy from what it is alone.
    pub sets_claims: bool,
    /// Something in them that can answer differently with no write to a table, as `now()` does.
    pub unsteady: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Name {
    pub schema: String,
    /// So `$user` in a search path may mean it.
    pub is_schema_a_role: bool,
    pub name: String,
}

#[derive(Deserialize)]
pub(crate) struct Relation {
    pub id: u32,
    #[serde(flatten)]
    pub name: Name,
    /// Its `relkind`.
    pub kind: char,
    /// False for the policies' own table, unless they reach it again.
    pub is_read: bool,
    pub is_open_to_connection: bool,
    /// What its permissive policies admit for the role, if they apply and there are any.
    pub policy: Option<String>,
    /// Itself, and its partitions or children.
    pub parts: Vec<u32>,
    /// The WAL has every write to those.
    pub is_logged: bool,
    pub columns: Vec<Attribute>,
}

#[derive(Deserialize)]
pub(crate) struct Attribute {
    pub name: String,
    pub r#type: Type,
    /// It is no system column, and its collation compares bytes.
    pub is_plain: bool,
    /// An index begins with it.
    pub is_indexed: bool,
}

/// A type's id, and whether it is an enum.
#[derive(Clone, Copy, Deserialize)]
pub(crate) struct Type(pub u32, pub bool);

#[derive(Deserialize)]
pub(crate) struct Function {
    #[serde(flatten)]
    pub name: Name,
    /// Postgres has a function of its own by that name.
    pub is_built_in_name: bool,
    pub is_plpgsql: bool,
    pub is_definer: bool,
    pub is_strict: bool,
    pub is_variadic: bool,
    /// `None` unless it is SQL or PL/pgSQL, and sets nothing that could alter the claims.
    pub body: Option<String>,
    pub search_path: Option<String>,
    pub parameters: Vec<Parameter>,
    /// How many of the last parameters have a default.
    pub defaults: usize,
    /// Those, with commas between.
    pub defaults_sql: Option<String>,
    /// Of the items, if it returns an array.
    pub result: Type,
}

#[derive(Deserialize)]
pub(crate) struct Parameter {
    pub name: String,
    pub r#type: Type,
    pub has_collation: bool,
}

pub(crate) struct Version {
    /// It differs whenever the definitions may.
    pub text: String,
    pub may_fold_claims: bool,
}

impl Definitions {
    /// Within a transaction.
    pub(crate) async fn read(
        executor: &mut PolicyExecutor,
        table: u32,
        role: &str,
    ) -> Result<Self, Failure> {
        executor
            .aside(async |connection| {
                qualify_names(connection).await?;
                let query = sqlx::query_scalar(DEFINITIONS).bind(i64::from(table));
                let query = query.bind(Commands::Select.codes()).bind(role);
                let json: String = query.fetch_one(connection).await?;
                serde_json::from_str(&json).map_err(|error| sqlx::Error::Decode(error.into()))
            })
            .await
    }
}

impl Version {
    pub(crate) async fn read(executor: &mut PolicyExecutor, table: u32) -> Result<Self, Failure> {
        let query = sqlx::query_as(VERSION).bind(i64::from(table)).bind(Commands::Select.codes());
        let (text, may_fold_claims) = answered(query.fetch_one(executor.connection())).await?;
        Ok(Self { text, may_fold_claims })
    }
}

impl Name {
    /// Whether `parts`, as written under this search path, can mean it. It errs toward true.
    pub(crate) fn may_be(&self, parts: &[String], search_path: &str) -> bool {
        match parts {
            [schema, name] => *schema == self.schema && *name == self.name,
            [name] => {
                let spelled = self.schema.replace('"', "\"\"").to_lowercase();
                let is_on_path = search_path.to_lowercase().contains(&spelled)
                    || self.is_schema_a_role && search_path.contains("$user");
                *name == self.name && is_on_path
            }
            _ => false,
        }
    }
}

impl Relation {
    pub(crate) fn is_table(&self) -> bool {
        matches!(self.kind, 'r' | 'p')
    }

    pub(crate) fn sql_name(&self) -> String {
        format!("{}.{}", quote_identifier(&self.name.schema), quote_identifier(&self.name.name))
    }
}
