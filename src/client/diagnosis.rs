//! `belfry doctor` and `belfry explain`: why nothing arrives, and what to do about it.

use anyhow::{Context, ensure};
use reqwest::{Method, StatusCode};
use serde_json::{Map, Value, json};

use super::target::{AdminFlags, Refusal};
use super::{cell, even_if_unread, print, print_table, printable};

#[derive(clap::Args)]
pub(crate) struct DoctorFlags {
    #[command(flatten)]
    subject: Subject,
}

#[derive(clap::Args)]
pub(crate) struct ExplainFlags {
    /// The user's token, as their client presents it
    #[arg(long, value_name = "JWT")]
    token: String,
    /// Follow a change of this table, or of each that fits a name with * or %
    #[arg(long, value_name = "SCHEMA.TABLE", required_unless_present = "topic")]
    table: Option<String>,
    /// Ask for the four permissions of this private channel instead
    #[arg(long, value_name = "NAME", conflicts_with_all =
        ["table", "row", "event", "filter", "select", "snapshot", "leave", "numbers"])]
    topic: Option<String>,
    /// Try the filter and the policies on the stored row that has this value. May be repeated
    #[arg(long, value_name = "COLUMN=VALUE", value_parser = column_and_value)]
    row: Vec<(String, String)>,
    /// The binding's event: INSERT, UPDATE, DELETE, or * for the first that is published of UPDATE, INSERT and DELETE
    #[arg(long)]
    event: Option<String>,
    /// The binding's filter, such as id=eq.1
    #[arg(long)]
    filter: Option<String>,
    /// The columns that the binding selects
    #[arg(long, value_name = "COLUMN,…", value_delimiter = ',')]
    select: Option<Vec<String>>,
    /// The binding has `snapshot: true`
    #[arg(long)]
    snapshot: bool,
    /// The binding has `leave: true`
    #[arg(long)]
    leave: bool,
    /// The binding's `numbers`
    #[arg(long, value_name = "text")]
    numbers: Option<String>,
    #[command(flatten)]
    subject: Subject,
}

#[derive(clap::Args)]
struct Subject {
    /// The tenant's id
    #[arg(long, value_name = "ID", default_value = "dev")]
    tenant: String,
    #[command(flatten)]
    admin: AdminFlags,
}

impl Subject {
    async fn ask(&self, route: &str, body: Option<Value>) -> anyhow::Result<Value> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let answer =
            self.admin.target()?.api(method, &["tenants", &self.tenant, route], body).await;
        answer.map_err(|error| match error.downcast_ref::<Refusal>() {
            Some(Refusal { status: StatusCode::NOT_FOUND, .. }) => {
                error.context(format!("there is no tenant {}; name one with --tenant", self.tenant))
            }
            _ => error,
        })
    }
}

pub(crate) async fn doctor(DoctorFlags { subject }: DoctorFlags) -> anyhow::Result<()> {
    let diagnosis = subject.ask("doctor", None).await?;
    let faults = items(&diagnosis["findings"]).filter(|found| found["severity"] == "fault").count();
    let plural = if faults == 1 { "" } else { "s" };
    let count = if faults == 0 { "No faults.".into() } else { format!("{faults} fault{plural}.") };
    let printed = if subject.admin.json {
        print(&diagnosis)
    } else {
        print_diagnosis(&diagnosis).and_then(|()| print_summary(&diagnosis, &count))
    };
    even_if_unread(printed)?;
    ensure!(faults == 0, "{faults} fault{plural} in the database of {}", subject.tenant);
    Ok(())
}

/// During an upgrade, a control plane may answer without one.
fn print_summary(answer: &Value, otherwise: &str) -> anyhow::Result<()> {
    if answer["summary"].is_string() { print(cell(&answer["summary"])) } else { print(otherwise) }
}

fn print_diagnosis(diagnosis: &Value) -> anyhow::Result<()> {
    for finding in items(&diagnosis["findings"]) {
        print(format_args!("{:<7} {}", cell(&finding["severity"]), cell(&finding["code"])))?;
        print(format_args!("{:<7} {}", "", cell(&finding["message"])))?;
        print_fix(finding, 8)?;
        print("")?;
    }
    if items(&diagnosis["slots"]).next().is_some() {
        let columns = ["name", "active", "lag_bytes", "retained_bytes"];
        let slots = items(&diagnosis["slots"]).map(|slot| columns.map(|name| cell(&slot[name])));
        print_table(["SLOT", "ACTIVE", "LAG BYTES", "RETAINED BYTES"], slots)?;
        print("")?;
    }
    Ok(())
}

pub(crate) async fn explain(flags: ExplainFlags) -> anyhow::Result<()> {
    let mut row = Map::new();
    for (name, value) in flags.row {
        ensure!(row.insert(name.clone(), value.into()).is_none(), "--row names {name} twice");
    }
    let token = flags.token.trim().trim_matches(['"', '\'']);
    let token = token.strip_prefix("Bearer ").unwrap_or(token);
    let select: Option<Vec<_>> =
        flags.select.as_ref().map(|names| names.iter().map(|name| name.trim()).collect());
    let question = json!({
        "token": token, "topic": flags.topic, "table": flags.table, "row": row,
        "event": flags.event, "filter": flags.filter, "select": select,
        "snapshot": flags.snapshot, "leave": flags.leave, "numbers": flags.numbers,
    });
    let explanation = flags.subject.ask("explain", Some(question)).await?;
    if flags.subject.admin.json {
        return print(explanation);
    }
    print_steps(items(&explanation["steps"]))?;
    for table in items(&explanation["tables"]) {
        print("")?;
        print(format_args!("{}: {}", cell(&table["table"]), cell(&table["summary"])))?;
        print_steps(items(&table["steps"]).filter(|step| step["status"] != "ok"))?;
    }
    print("")?;
    let arrives = explanation["arrives"] == true;
    print_summary(&explanation, if arrives { "No step stops it." } else { "A step stops it." })
}

fn print_steps<'a>(steps: impl Iterator<Item = &'a Value>) -> anyhow::Result<()> {
    let steps: Vec<_> = steps.collect();
    let width = steps.iter().map(|step| cell(&step["step"]).len()).max().unwrap_or_default();
    for step in steps {
        let [status, name, message] = ["status", "step", "message"].map(|key| cell(&step[key]));
        print(format_args!("{status:<6} {name:<width$}  {message}"))?;
        print_fix(step, width + 9)?;
    }
    Ok(())
}

/// On lines of its own, so that it can be copied.
fn print_fix(remark: &Value, indent: usize) -> anyhow::Result<()> {
    let mut lines = remark["fix"].as_str().into_iter().flat_map(str::lines);
    lines.try_for_each(|line| print(format_args!("{:indent$}    {}", "", printable(line))))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn column_and_value(text: &str) -> anyhow::Result<(String, String)> {
    let (column, value) = text.split_once('=').context("write it as COLUMN=VALUE")?;
    Ok((column.trim().into(), value.into()))
}
