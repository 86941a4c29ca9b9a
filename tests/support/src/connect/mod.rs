//! What tests with a database need beyond the support of all tests.

mod collector;
mod database;
mod gate;
mod listener;
mod postgres;
mod project;
mod relay;

pub use collector::{Collector, attribute};
pub use database::{Database, ROOM};
pub use gate::Gate;
pub use listener::{Listener, MISSED, private, until_delivered};
pub use postgres::{Postgres, take_turn};
pub use project::{Project, SHOP, add_shop, start_cluster, until_worker};
pub use relay::Relay;

pub const UPSTREAM_SQL: &str = include_str!("upstream.sql");
