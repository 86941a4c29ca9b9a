//! Live queries: the options of a binding that keep a list equal to a query.

mod deletes;
mod filters;
mod leave;
mod list;
mod numbers;
mod snapshot;

use serde_json::Value;

use super::support::all_of;

/// A binding to every change of a table, with these options.
fn with(table: &str, options: Value) -> Value {
    let mut binding = all_of(table);
    binding.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    binding
}
