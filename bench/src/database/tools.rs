//! Finds Postgres's client programs and points them at the private database.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::tether;

const PROGRAMS: [&str; 3] = ["psql", "pgbench", "pg_recvlogical"];

pub(super) struct Tools {
    bin: PathBuf,
    pub(super) db_url: String,
}

impl Tools {
    pub(super) fn find(db_url: String) -> Result<Self> {
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let mut installed: Vec<_> = versions.map(|version| version.path().join("bin")).collect();
        installed.sort();
        let (given, path) = (env::var_os("BELFRY_PG_BIN"), env::var_os("PATH").unwrap_or_default());
        let bin = (given.into_iter().map(PathBuf::from))
            .chain(env::split_paths(&path))
            .chain(installed.into_iter().rev())
            .find(|bin| PROGRAMS.iter().all(|program| bin.join(program).is_file()))
            .with_context(|| format!("no folder has {PROGRAMS:?}; name one in BELFRY_PG_BIN"))?;
        Ok(Self { bin, db_url })
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = tether::command(self.bin.join(program));
        // The user's settings could change the figures, or even the server.
        for (name, _) in env::vars_os() {
            if name.to_string_lossy().starts_with("PG") {
                command.env_remove(name);
            }
        }
        command.env("LC_ALL", "C");
        command
    }
}
