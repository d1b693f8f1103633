//! The node's addresses as one pure state machine, made of one smaller machine for each feature.
//!
//! [`NodeState::handle`] takes an [`Event`] and the time, and returns [`Effect`]s. The event loop carries those out,
//! and their outcomes come back as events.

mod admission;
pub mod context;
pub mod effect;
pub mod event;
mod machine;
#[cfg(test)]
mod tests;

pub use effect::Effect;
pub use event::Event;
pub use machine::{Boot, NodeState};
