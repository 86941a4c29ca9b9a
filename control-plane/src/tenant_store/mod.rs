mod import;
mod store;

pub(crate) use import::{ImportMode, ImportOutcome};
