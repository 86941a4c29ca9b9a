//! What tests of Postgres Changes need beyond the support of all tests with a database.

mod bystander;
mod dice;
mod event;
mod stage;
mod subscriber;

pub(super) use bystander::Bystander;
pub(super) use dice::{Dice, seeds};
pub(crate) use event::{Change, Event, delete, insert, update};
pub(crate) use stage::{ANN, BOB, Stage, TIMINGS, anon, furnish, on_one_stage, user};
pub(crate) use subscriber::{CHANNEL, Subscriber, all_of, filtered};
