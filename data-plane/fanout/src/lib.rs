//! Delivery to the sockets of one node: a tenant's `hub` decides who gets what, and each socket's
//! `outbox` writes it.

mod hub;
pub mod outbox;

pub use hub::*;
