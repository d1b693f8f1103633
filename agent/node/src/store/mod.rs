//! Durable node state.

mod database;
pub mod messages;
pub(crate) mod outbox;
pub(crate) mod writer;

pub use database::{FORMAT, Opened, Store};
