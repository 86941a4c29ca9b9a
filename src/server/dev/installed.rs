//! Finds the Postgres servers that are installed on this machine.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Belfry's SQL needs this version or a later one.
const OLDEST_VERSION: u32 = 14;

/// Folders whose entries, by the start of their names, each hold a `bin` of one version.
const VERSIONED_PLACES: [(&str, &str); 6] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql"),
    ("/Applications/Postgres.app/Contents/Versions", ""),
];

/// The `bin` folder of a server: `given`, or else the first on PATH, or else the newest. With
/// `version`, only one of that major version will do.
pub(super) fn find(given: Option<&Path>, version: Option<u32>) -> Option<PathBuf> {
    let fits = |bin: &PathBuf| {
        let found = bin.join("initdb").is_file().then(|| version_in(bin)).flatten();
        found.is_some_and(|found| version.map_or(found >= OLDEST_VERSION, |wanted| found == wanted))
    };
    if let Some(given) = given {
        return std::path::absolute(given).ok().filter(fits);
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let by_pg_config =
        std::iter::once_with(|| output_of(Command::new("pg_config").arg("--bindir"))).flatten();
    let on_path = std::env::split_paths(&path).filter(|bin| bin.is_absolute());
    on_path.chain(by_pg_config.map(PathBuf::from)).find(fits).or_else(|| {
        let entries = VERSIONED_PLACES.iter().flat_map(|&(place, prefix)| {
            let entries = std::fs::read_dir(place).into_iter().flatten().flatten();
            entries.filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
        });
        entries.map(|entry| entry.path().join("bin")).filter(fits).max_by_key(|bin| version_in(bin))
    })
}

pub(super) fn how_to_install() -> &'static str {
    if cfg!(target_os = "macos") {
        "brew install postgresql@17"
    } else if Path::new("/etc/redhat-release").exists() {
        "sudo dnf install postgresql-server"
    } else {
        "sudo apt-get install postgresql"
    }
}

/// From a line such as `postgres (PostgreSQL) 15.18 (Debian 15.18-0+deb12u1)`.
fn version_in(bin: &Path) -> Option<u32> {
    let line = output_of(Command::new(bin.join("postgres")).arg("--version"))?;
    line.split_whitespace().nth(2)?.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

pub(super) fn output_of(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
