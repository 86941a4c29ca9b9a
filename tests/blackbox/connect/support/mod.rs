//! What tests with a database need beyond the support of all tests.

mod collector;
mod database;
mod listener;
mod postgres;
mod project;
mod relay;

pub(super) use collector::{Collector, attribute};
pub(crate) use database::Database;
pub(crate) use listener::{Listener, MISSED, ROOM, private, until_delivered};
pub(crate) use postgres::{Postgres, take_turn};
pub(crate) use project::{Project, SHOP, add_shop, start_cluster, until_worker};
pub(crate) use relay::Relay;
