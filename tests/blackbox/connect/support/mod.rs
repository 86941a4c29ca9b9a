//! What tests with a database need beyond the support of all tests.

mod database;
mod listener;
mod postgres;
mod project;
mod relay;

pub(super) use database::Database;
pub(super) use listener::{Listener, MISSED, ROOM, private, until_delivered};
pub(super) use postgres::{Postgres, take_turn};
pub(super) use project::{Project, SHOP, add_shop, start_cluster, until_worker};
pub(super) use relay::Relay;
