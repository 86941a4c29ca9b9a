//! Supabase Realtime's metadata database, which is only ever read.
//!
//! Rows are read as JSON, so that a column which an older installation lacks is simply absent.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde_json::{Map, Value, json};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, PgConnection};
use tokio::time::timeout;

use super::cipher::Keys;
use crate::client::target::TIMEOUT;

const PAGE_ROWS: i64 = 500;
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);

const SELF_HOSTED_SCHEMA: &str = "_realtime";
const ENCRYPTED_SETTINGS: [&str; 5] = ["db_host", "db_port", "db_name", "db_user", "db_password"];

/// For the oldest rows, which name none.
const DEFAULT_REGION: &str = "us-east-1";

pub(super) struct Metadata {
    connection: PgConnection,
    /// Quoted.
    schema: String,
    last_read: Option<String>,
}

pub(super) struct Row {
    pub(super) external_id: String,
    tenant: String,
    settings: Option<String>,
}

impl Metadata {
    /// Without `schema`, looks in the self-hosted one and then on the search path.
    pub(super) async fn open(url: &str, schema: Option<&str>) -> anyhow::Result<Self> {
        let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
        let options = url.parse::<PgConnectOptions>().ok().filter(|_| is_postgres).context(
            "--db-url must look like postgres://USER:PASSWORD@HOST:PORT/DATABASE, with special characters percent-encoded",
        )?;
        let options = options.application_name("belfry import");
        let mut connection = within(TIMEOUT, options.connect()).await?;
        let finding = sqlx::query_scalar(
            "select quote_ident(nspname)
             from unnest(case when $1::text is null then $2::name || current_schemas(false)
                              else array[$1::name] end) with ordinality as tried (nspname, rank)
             join pg_namespace namespace using (nspname)
             where (select count(*) from pg_class
                    where relnamespace = namespace.oid and relname in ('tenants', 'extensions')) = 2
             order by rank limit 1",
        );
        let finding = finding.bind(schema).bind(SELF_HOSTED_SCHEMA).fetch_optional(&mut connection);
        let schema = within(QUERY_TIMEOUT, finding).await?.with_context(|| {
            let tried = schema.unwrap_or("_realtime or on the search path");
            format!("--db-url has no tables tenants and extensions in {tried}; name their --schema")
        })?;
        Ok(Self { connection, schema, last_read: None })
    }

    pub(super) async fn count(&mut self) -> anyhow::Result<i64> {
        let sql = format!("select count(external_id) from {}.tenants", self.schema);
        let counting = sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(&mut self.connection);
        within(QUERY_TIMEOUT, counting).await
    }

    /// Empty after the last. No transaction stays open between pages.
    pub(super) async fn next_page(&mut self) -> anyhow::Result<Vec<Row>> {
        let schema = &self.schema;
        let sql = format!(
            "select external_id::text, to_jsonb(tenant)::text,
                    (select settings::text from {schema}.extensions
                     where tenant_external_id = tenant.external_id and type = 'postgres_cdc_rls'
                     order by updated_at desc limit 1)
             from {schema}.tenants tenant
             where external_id is not null and ($1::text is null or external_id > $1)
             order by tenant.external_id limit $2"
        );
        let query = sqlx::query_as(AssertSqlSafe(sql)).bind(&self.last_read).bind(PAGE_ROWS);
        let page: Vec<(String, _, _)> =
            within(QUERY_TIMEOUT, query.fetch_all(&mut self.connection)).await?;
        if let Some((id, ..)) = page.last() {
            self.last_read = Some(id.clone());
        }
        let row = |(external_id, tenant, settings)| Row { external_id, tenant, settings };
        Ok(page.into_iter().map(row).collect())
    }
}

impl Row {
    /// As the admin API takes them. It ignores the columns that are no fields of its own.
    pub(super) fn to_fields(&self, keys: &Keys) -> anyhow::Result<Map<String, Value>> {
        let mut fields: Map<String, Value> = serde_json::from_str(&self.tenant)?;
        decrypt(&mut fields, "jwt_secret", keys)?;
        let extensions = self.settings.iter().map(|json| extension(json, keys));
        fields.insert("extensions".into(), extensions.collect::<anyhow::Result<_>>()?);
        Ok(fields)
    }
}

fn extension(json: &str, keys: &Keys) -> anyhow::Result<Value> {
    let mut settings: Map<String, Value> =
        serde_json::from_str(json).ok().context("its extension's settings are no JSON object")?;
    for name in ENCRYPTED_SETTINGS {
        decrypt(&mut settings, name, keys)?;
    }
    let port = settings.get("db_port").and_then(Value::as_str);
    ensure!(
        port.is_none_or(|port| port.trim().parse::<u16>().is_ok()),
        "db_port decrypts to no port's number"
    );
    settings.entry("region").or_insert(DEFAULT_REGION.into());
    Ok(json!({"type": "postgres_cdc_rls", "settings": settings}))
}

fn decrypt(object: &mut Map<String, Value>, name: &str, keys: &Keys) -> anyhow::Result<()> {
    if let Some(Value::String(text)) = object.get_mut(name) {
        *text = keys.decrypt(text).map_err(|fault| anyhow!("{name} {fault}"))?;
    }
    Ok(())
}

async fn within<T>(
    patience: Duration,
    call: impl Future<Output = sqlx::Result<T>>,
) -> anyhow::Result<T> {
    match timeout(patience, call).await {
        Ok(Err(sqlx::Error::Database(error))) => {
            Err(anyhow!("cannot read --db-url: {}", error.message()))
        }
        Ok(answer) => answer.map_err(|error| anyhow!("cannot read --db-url: {error}")),
        Err(_) => Err(anyhow!("the database of --db-url does not answer")),
    }
}
