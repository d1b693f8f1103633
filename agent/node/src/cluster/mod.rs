//! The agent's side of the Kubernetes API: watches turn into events, and commands into writes.
//!
//! Nothing here is on an ordinary pod's way to its address, so the API server may be away at any time.

pub mod command;
pub mod event;
pub mod listed;
pub mod listener;
pub mod on_demand;
mod run;
pub(crate) mod watches;

pub use run::Cluster;
