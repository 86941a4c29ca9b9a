//! `belfry cluster`: members, nodes and backups.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use belfry_shared::file::write_private;
use belfry_shared::grpc::Address;
use reqwest::Method;
use serde_json::{Value, json};

use super::target::{AdminFlags, data_of};
use super::{cell, even_if_unread, print, print_table};

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the members and the nodes. Fails if there is no leader
    Status,
    /// Make a node shed its sockets and take no more, until it restarts
    Drain {
        /// Its name, as `belfry cluster status` shows it
        node: String,
    },
    /// Give a seat to a member that is running, with the others in its --peers
    AddMember {
        /// The member's number, as in its --peers
        seat: u64,
        /// Its gRPC address
        #[arg(value_name = "HOST:PORT")]
        address: Address,
    },
    /// Remove a seat. Its member can then be stopped
    RemoveMember {
        /// The member's number, as `belfry cluster status` shows it
        seat: u64,
    },
    /// Save all tenants to a file, with their secrets still encrypted
    Backup { file: PathBuf },
    /// Load a backup into a new cluster that has its key as BELFRY_ENCRYPTION_KEY or BELFRY_ENCRYPTION_KEY_NEXT
    Restore { file: PathBuf },
    /// Say whether BELFRY_ENCRYPTION_KEY_NEXT can be removed. Fails until it can
    Encryption,
}

pub(crate) async fn run(Flags { action, admin }: Flags) -> anyhow::Result<()> {
    let target = admin.target()?;
    let (for_people, for_programs) = match action {
        Action::Status => {
            return status(&target.api(Method::GET, &["cluster"], None).await?, admin.json);
        }
        Action::Encryption => {
            let status = target.api(Method::GET, &["cluster", "encryption"], None).await?;
            return encryption(&status, admin.json);
        }
        Action::Drain { node } => {
            let drained = target.api(Method::POST, &["nodes", &node, "drain"], None).await;
            drained.with_context(|| format!("cannot drain node {node}"))?;
            (format!("Node {node} is draining"), json!({"draining": node}))
        }
        Action::AddMember { seat, address } => {
            let body = json!({"address": address.to_string()});
            let added = target
                .api(Method::PUT, &["cluster", "members", &seat.to_string()], Some(body))
                .await;
            added.with_context(|| format!("cannot add member {seat}"))?;
            (format!("Member {seat} at {address} votes"), json!({"added": seat}))
        }
        Action::RemoveMember { seat } => {
            let removed =
                target.api(Method::DELETE, &["cluster", "members", &seat.to_string()], None).await;
            removed.with_context(|| format!("cannot remove member {seat}"))?;
            (format!("Member {seat} is removed, and can be stopped"), json!({"removed": seat}))
        }
        Action::Backup { file } => {
            // It takes the place of whatever has that name, even /dev/stdout.
            let is_special = file.symlink_metadata().is_ok_and(|found| !found.is_file());
            ensure!(!is_special && file != *"-", "{} is not a regular file", file.display());
            let url = target.url(&["api", "cluster", "backup"]);
            let backup = target.call(|http| http.get(url)).await?.bytes().await?;
            write_private(&file, &[&backup])
                .with_context(|| format!("cannot write {}", file.display()))?;
            let tenants = backup.iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1);
            (
                format!("Saved {} to {}", count(tenants as u64), file.display()),
                json!({"tenants": tenants, "file": file.to_string_lossy()}),
            )
        }
        Action::Restore { file } => {
            let backup =
                std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
            let url = target.url(&["api", "cluster", "restore"]);
            let restored = data_of(target.call(|http| http.post(url).body(backup)).await?).await?;
            (
                format!("Restored {}", count(restored["tenants"].as_u64().unwrap_or_default())),
                restored,
            )
        }
    };
    if admin.json { print(for_programs) } else { print(for_people) }
}

fn count(tenants: u64) -> String {
    format!("{tenants} tenant{}", if tenants == 1 { "" } else { "s" })
}

fn encryption(status: &Value, as_json: bool) -> anyhow::Result<()> {
    let is_done = status["done"] == true;
    if as_json {
        even_if_unread(print(status))?;
    } else if is_done {
        print("All tenants are encrypted with BELFRY_ENCRYPTION_KEY, and no member needs another")?;
    }
    ensure!(
        is_done,
        "keep both keys: {}, with {} left",
        cell(&status["cause"]),
        count(status["tenants_left"].as_u64().unwrap_or_default())
    );
    Ok(())
}

fn status(cluster: &Value, as_json: bool) -> anyhow::Result<()> {
    even_if_unread(if as_json { print(cluster) } else { print_status(cluster) })?;
    ensure!(
        !cluster["leader"].is_null(),
        "the control plane has no leader; this is what the member last knew"
    );
    Ok(())
}

fn print_status(cluster: &Value) -> anyhow::Result<()> {
    let rows = |name| cluster[name].as_array().into_iter().flatten();
    let role = |member: &Value| match member["voter"].as_bool() {
        _ if member["id"] == cluster["leader"] => "leader",
        Some(false) => "learner",
        _ => "voter",
    };
    let members = rows("members").map(|member| {
        [cell(&member["id"]), cell(&member["address"]), role(member).into(), cell(&member["state"])]
    });
    print_table(["MEMBER", "ADDRESS", "ROLE", "STATE"], members)?;
    print("")?;
    let header = ["NODE", "REGION", "ADDRESS", "STATE", "LOAD", "CONNECTIONS"];
    print_table(header, rows("nodes").map(node_row))?;
    if cluster["degraded"] == true {
        let problems: Vec<_> = rows("problems").map(cell).collect();
        print(format_args!("\nThe cluster is degraded: {}", problems.join("; ")))?;
    }
    Ok(())
}

fn node_row(node: &Value) -> [String; 6] {
    let known = ["name", "region", "address", "state", "load", "connections"];
    known.map(|name| match name {
        "load" | "connections" if node["state"] == "down" => "-".into(),
        "load" | "connections" if node["reporting"] == false => "unknown".into(),
        "state" if node["reporting"] == false && node["state"] != "down" => "unknown".into(),
        _ => cell(&node[name]),
    })
}
