//! The Connect worker, on real Postgres. Each test has a server of its own, from the folder that
//! `BELFRY_PG_BIN` names or else the one that is installed. Without any, these tests fail.

mod admin;
mod adoption;
mod bad_days;
mod crowds;
mod dev;
mod metrics;
mod moves;
mod muting;
mod parting;
mod partitions;
mod passing_faults;
mod placement;
mod privileges;
mod resets;
mod reviews;
mod slots;
mod stream;
mod survey;
mod tls;
mod traces;
