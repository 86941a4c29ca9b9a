//! What an operator installs and runs in the place of Supabase Realtime.

mod stack;

mod access;
mod import;
mod restarts;
mod settings;
mod standalone;
