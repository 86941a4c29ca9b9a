//! `docs/commands.md` against what `--help` says: the flags, their defaults and their variables.

use std::collections::{BTreeMap, BTreeSet};

use belfry_test_support::{belfry, run};

const MANUAL: &str = include_str!("../../docs/commands.md");
const SERVERS: [&str; 4] = ["dev", "standalone", "control-plane", "data-plane"];

/// What `--help` says of each flag of `command` and of the commands below it.
async fn flags_of(command: &[&str], variables: &[(String, &str)]) -> BTreeMap<String, String> {
    let help = run(belfry(command).arg("--help").envs(variables.iter().cloned())).await.success();
    let mut flags = BTreeMap::new();
    for entry in help.split("\n      --").skip(1) {
        let (name, text) = entry.split_once(char::is_whitespace).unwrap();
        flags.insert(format!("--{name}"), text.to_owned());
    }
    for below in commands_in(&help) {
        flags.extend(Box::pin(flags_of(&[command, &[below]].concat(), variables)).await);
    }
    flags
}

fn commands_in(help: &str) -> Vec<&str> {
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").collect()
}

/// The sections that are about `command`, and those that it shares with others.
fn sections_of(command: &str) -> (String, String) {
    let with_heading = |fits: &dyn Fn(&str) -> bool| {
        let sections = MANUAL.split("\n## ").filter(|text| fits(text.lines().next().unwrap()));
        sections.collect::<Vec<_>>().join("\n")
    };
    let is_server = SERVERS.contains(&command);
    (
        with_heading(&|heading| heading.contains(&format!("`belfry {command}`"))),
        with_heading(&|heading| heading == "Variables" || is_server && heading.contains("share")),
    )
}

fn flags_in(text: &str) -> impl Iterator<Item = &str> {
    let spans = text.split('`').skip(1).step_by(2);
    spans.filter(|span| span.starts_with("--")).filter_map(|span| span.split(' ').next())
}

/// The cells of each row that describes flags.
fn rows_in(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = text.lines().filter(|line| line.starts_with("| `--"));
    rows.map(|row| row.trim_matches('|').split(" | ").map(str::trim).collect())
}

async fn commands() -> Vec<String> {
    let help = run(&mut belfry(&["--help"])).await.success();
    commands_in(&help).into_iter().map(String::from).collect()
}

#[tokio::test]
async fn the_manual_has_every_command_and_flag_and_no_other() {
    let mut real = BTreeSet::new();
    for command in commands().await {
        let (own, shared) = sections_of(&command);
        assert!(!own.is_empty(), "docs/commands.md has no heading with `belfry {command}`");
        for flag in flags_of(&[&command], &[]).await.into_keys() {
            let is_described = flags_in(&own).chain(flags_in(&shared)).any(|found| found == flag);
            assert!(is_described, "docs/commands.md lacks {flag} of belfry {command}");
            real.insert(flag);
        }
    }
    for flag in rows_in(MANUAL).flat_map(|cells| flags_in(cells[0])) {
        assert!(real.contains(flag), "docs/commands.md has {flag}, which no command takes");
    }
}

#[tokio::test]
async fn the_manual_has_the_servers_defaults() {
    let mut compared = 0;
    for command in SERVERS {
        let (flags, (own, shared)) = (flags_of(&[command], &[]).await, sections_of(command));
        for cells in rows_in(&own).chain(rows_in(&shared)).filter(|cells| cells.len() > 2) {
            let written = cells[cells.len() - 2].replace(['`', ','], "");
            for flag in flags_in(cells[0]).filter(|_| !written.starts_with("See ")) {
                let default = flags.get(flag).and_then(|text| text.split_once("[default: "));
                let default = default.and_then(|(_, rest)| rest.split(']').next());
                // One with spaces is a description, which the manual may word otherwise.
                if let Some(default) = default.filter(|default| !default.contains(' ')) {
                    assert_eq!(written, default, "the default of belfry {command} {flag}");
                    compared += 1;
                }
            }
        }
    }
    assert!(compared > 30, "only {compared} defaults were found");
}

#[tokio::test]
async fn the_manual_marks_the_flags_that_read_a_bare_variable() {
    let bare = |flag: &str| flag[2..].to_uppercase().replace('-', "_");
    for command in SERVERS {
        let flags = flags_of(&[command], &[]).await;
        let variables: Vec<_> = flags.keys().map(|flag| (bare(flag), "1")).collect();
        let (own, shared) = sections_of(command);
        // `--help` names the variable that is in effect.
        for (flag, text) in flags_of(&[command], &variables).await {
            let is_marked =
                [&own, &shared].iter().any(|text| text.contains(&format!("`{flag}` †")));
            let prefix = if is_marked { "" } else { "BELFRY_" };
            let variable = format!("[env: {prefix}{}]", bare(&flag));
            assert!(text.contains(&variable), "{variable} in belfry {command} {flag} {text}");
        }
    }
}
