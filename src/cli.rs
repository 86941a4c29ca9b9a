//! The command line, and the environment variables behind its flags.

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::{client, logging, server};

/// Flags that mean the same as Supabase Realtime's variable of their name, without `BELFRY_`.
const INHERITED: &[&str] = &[
    "API_TOKEN_BLOCKLIST",
    "CLIENT_PRESENCE_MAX_CALLS",
    "CLIENT_PRESENCE_WINDOW_MS",
    "DB_HOST",
    "DB_NAME",
    "DB_PORT",
    "DB_SSL",
    "DB_SSL_CA_CERT",
    "DB_USER",
    "JANITOR_SCHEDULE_TIMER_IN_MS",
    "JWT_CLAIM_VALIDATORS",
    "LOG_LEVEL",
    "METRICS_TOKEN_BLOCKLIST",
    "NODE_BALANCE_UPTIME_THRESHOLD_IN_MS",
    "NO_CHANNEL_TIMEOUT_IN_MS",
    "PORT",
    "REBALANCE_CHECK_INTERVAL_IN_MS",
    "REGION",
    "REGION_MAPPING",
    "RLIMIT_NOFILE",
    "RUN_JANITOR",
    "SEED_SELF_HOST",
    "SELF_HOST_TENANT_NAME",
    "TENANT_MAX_BYTES_PER_SECOND",
    "TENANT_MAX_CHANNELS_PER_CLIENT",
    "TENANT_MAX_CONCURRENT_USERS",
    "TENANT_MAX_EVENTS_PER_SECOND",
    "TENANT_MAX_JOINS_PER_SECOND",
];

/// A realtime server for Supabase clients.
#[derive(Parser)]
#[command(name = "belfry", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) logging: logging::Flags,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a server for development, with a tenant and keys ready to use
    Dev(Box<server::dev::Flags>),
    /// Run a whole server in one process, in the place of Supabase Realtime's container
    Standalone(Box<server::standalone::Flags>),
    /// Run one member of a cluster's control plane
    ControlPlane(Box<server::control_plane::Flags>),
    /// Run one node of a cluster, which holds clients' sockets
    DataPlane(Box<server::data_plane::Flags>),
    /// Manage tenants
    Tenant(Box<client::tenant::Flags>),
    /// See and change the cluster
    Cluster(client::cluster::Flags),
    /// Check a tenant's database, and print the fix for each fault
    Doctor(client::diagnosis::DoctorFlags),
    /// Say whether a user gets a table's changes or may use a private channel, and why
    Explain(Box<client::diagnosis::ExplainFlags>),
    /// Watch a channel
    Listen(client::listen::Flags),
    /// Broadcast to a channel
    Send(client::send::Flags),
    /// Mint a token
    Token(client::token::Flags),
    /// Print a script that lets a shell complete commands and flags
    Completions(client::completions::Flags),
}

impl Command {
    /// What tells this process from the others of its cluster.
    pub(crate) fn instance(&self) -> Option<String> {
        match self {
            Self::ControlPlane(flags) => Some(format!("member-{}", flags.id)),
            Self::DataPlane(flags) => Some(flags.name.clone()),
            _ => None,
        }
    }
}

impl Cli {
    /// The error is one line that names the mistake. Help is printed, and ends the process.
    pub(crate) fn read() -> Result<Self, String> {
        let matches = with_variables(Self::command()).try_get_matches();
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|mut error| {
            if !error.use_stderr()
                || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            {
                error.exit();
            }
            // A tenant's field may hold a secret.
            if error
                .get(ContextKind::InvalidArg)
                .is_some_and(|flag| flag.to_string().starts_with("--set "))
                && error.kind() == ErrorKind::ValueValidation
            {
                error.insert(ContextKind::InvalidValue, ContextValue::String("…".into()));
            }
            let text = error.to_string();
            let lines = text.trim_start_matches("error: ").lines().map(str::trim);
            let lines = lines
                .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            let line = lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
            let line = line.replace(" tip:", ";");
            // An address that is refused may hold a password.
            let words = line
                .split(' ')
                .map(|word| if word.contains("://") && word.contains('@') { "'…'" } else { word });
            let line = words.collect::<Vec<_>>().join(" ");
            match variable_at_fault(&error) {
                Some(name) => format!("{name}: {line}"),
                None => line,
            }
        })
    }
}

fn with_variables(command: clap::Command) -> clap::Command {
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

/// Lets a flag read the first of its variables that has a value.
fn with_variable(mut flag: Arg) -> Arg {
    let Some(long) = flag.get_long() else { return flag };
    let (own, set) = (own_variable(long), set_variables(long));
    if matches!(flag.get_action(), ArgAction::SetTrue) {
        flag = flag.value_parser(BoolishValueParser::new());
    }
    match set.iter().find(|(_, value)| !value.trim().is_empty()) {
        Some((name, value)) if value == value.trim() => flag.env(name),
        // clap would keep the carriage return that a Windows editor leaves in an env file.
        Some((_, value)) => {
            flag.default_value(value.trim().to_owned()).required(false).hide_default_value(true)
        }
        // Compose files pass an unset variable as an empty one.
        None if !set.is_empty() => flag,
        None => flag.env(&own),
    }
    .hide_env_values(true)
}

fn own_variable(flag: &str) -> String {
    format!("BELFRY_{}", flag.to_uppercase().replace('-', "_"))
}

/// Of a flag's own variable and the one that it inherits, those that are set, with their values.
fn set_variables(flag: &str) -> Vec<(String, String)> {
    let own = own_variable(flag);
    let inherited = own.strip_prefix("BELFRY_").filter(|name| INHERITED.contains(name));
    let names = [own.as_str()].into_iter().chain(inherited);
    names.filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))).collect()
}

/// clap names the flag, which whoever set a variable has never typed.
fn variable_at_fault(error: &clap::Error) -> Option<String> {
    let usage = error.get(ContextKind::InvalidArg)?.to_string();
    let flag = usage.split(' ').next()?;
    let is_typed =
        std::env::args_os().any(|arg| arg.to_string_lossy().split('=').next() == Some(flag));
    error.get(ContextKind::InvalidValue).filter(|_| !is_typed)?;
    let set = set_variables(flag.strip_prefix("--")?);
    Some(set.into_iter().find(|(_, value)| !value.trim().is_empty())?.0)
}
