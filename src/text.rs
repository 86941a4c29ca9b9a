//! Files as editors save them.

use std::path::Path;

use anyhow::{Context, ensure};

pub(crate) fn without_byte_order_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

/// `flag` is the flag or variable that named the file.
pub(crate) fn read_pem(path: &Path, flag: &str) -> anyhow::Result<String> {
    let pem = std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} ({flag})", path.display()))?;
    ensure!(pem.contains("-----BEGIN "), "{} ({flag}) is not in PEM", path.display());
    Ok(without_byte_order_mark(&pem).into())
}
