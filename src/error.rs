//! The error that any command returns for a bad command line.

/// A bad command line that clap cannot judge: its `requires` misses a variable that had to be trimmed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct MissingFlag(pub(crate) &'static str);
