//! The cluster's tenants: the leader's writes to them, and which secrets they have.

mod import;
mod revoke;
mod secrets;
mod store;

pub(crate) use import::{ImportMode, ImportOutcome};
pub(crate) use secrets::TenantSecrets;
pub(crate) use store::{Precondition, PutMode, TenantStore};
