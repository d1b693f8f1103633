//! Policies, and their verdicts for a flow. Pure.

pub mod explain;
pub mod masquerade;
pub mod network;
