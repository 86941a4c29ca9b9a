//! `belfry doctor` and `belfry explain`. Each fault is made on purpose, named, and cured by its fix.

mod support;

mod agreement;
mod commands;
mod doctor_fixes;
mod doctor_policies;
mod doctor_schema;
mod doctor_server;
mod doctor_tables;
mod explain_changes;
mod explain_topic;
mod explain_verdicts;
mod workers;
