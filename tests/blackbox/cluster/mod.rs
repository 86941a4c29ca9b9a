//! Members and nodes as separate processes. Each cluster takes a loopback address of its own, which
//! only Linux offers without being set up.

mod admin;
mod backup;
mod commands;
mod crashes;
mod damage;
mod data_directory;
mod delivery;
mod drain;
mod floods;
mod formats;
mod limits;
mod members;
mod partitions;
mod power;
mod presence;
mod relay;
mod revocation;
mod sessions;
mod starting;
mod topics;
mod trust;
mod upgrade;
mod workers;
