//! What tests of Postgres Changes need beyond the support of all tests with a database.

#[doc(hidden)]
pub mod group;

mod bystander;
mod dice;
mod event;
mod readers;
mod stage;
mod subscriber;
mod writer;

pub use bystander::Bystander;
pub use dice::{Dice, seeds};
pub use event::{Change, Event, delete, insert, update};
pub use readers::{Readers, Received};
pub use stage::{ANN, BOB, Stage, TIMINGS, anon, create_owned_table, furnish, user};
pub use subscriber::{CHANNEL, Subscriber, all_of, filtered};
pub use writer::Writer;
