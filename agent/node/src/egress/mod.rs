//! Gives this node's pods the rules of their EgressPolicies.
//!
//! [`machine`] is pure, and part of the node's state, so that an ADD can wait for it. [`watches`] feeds it. The way to
//! the gateways, and being one, are routing's work.

mod machine;
pub mod messages;
#[cfg(test)]
mod tests;
pub mod watches;

pub use machine::{Egress, EgressAtBoot};
