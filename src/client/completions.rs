//! `belfry completions`: a shell's script that completes commands and flags.

use clap::CommandFactory;

use super::print;
use crate::cli::Cli;

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub(crate) fn run(flags: &Flags) -> anyhow::Result<()> {
    // Not straight to standard output, where a closed pipe would be a panic.
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut Cli::command(), "belfry", &mut script);
    print(String::from_utf8(script)?.trim_end())
}
