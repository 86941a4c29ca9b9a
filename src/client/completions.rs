//! `belfry completions`: a shell's script that completes commands and flags.

use super::print;

#[derive(clap::Args)]
pub(crate) struct Flags {
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

pub(crate) fn run(flags: &Flags, mut command: clap::Command) -> anyhow::Result<()> {
    // Not straight to standard output, where a closed pipe would be a panic.
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut command, "belfry", &mut script);
    print(String::from_utf8(script)?.trim_end())
}
