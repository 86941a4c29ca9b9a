//! Tenants as the control plane stores them, and how an operator's request changes one.

mod database;
mod fields;
mod keys;
mod patch;
mod record;
mod revocations;
mod secret_index;
mod spelling;
#[cfg(test)]
mod tests;
mod webhook;

pub(crate) use database::Database;
pub use database::setting_names as database_setting_names;
pub(crate) use fields::{BLANK, FieldError, INVALID, TOO_LARGE};
pub(crate) use keys::{KeysSet, useless_key_set};
pub(crate) use patch::with_nulls_for_unset;
pub(crate) use record::{OpenTenant, TenantRecord};
pub(crate) use revocations::{MAX_REVOCATIONS, MAX_REVOKED_BYTES, Revocations};
pub(crate) use secret_index::SecretIndex;
pub(crate) use spelling::misnamed_fields;
