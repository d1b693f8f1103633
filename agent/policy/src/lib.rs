//! Policies, and their verdicts for a flow. Pure.

pub mod egress;
pub mod explain;
pub mod masquerade;
pub mod network;
