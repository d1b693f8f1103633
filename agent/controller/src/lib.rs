//! The one allocator of addresses to claims.
//!
//! Watches keep the `cache` up to date, a pure `plan` turns it into writes, and `write` sends a batch of those before
//! the next plan. `reconcile` joins the three. The cache may be stale and a second controller may be running, so each
//! write is safe by itself: it creates a name that is a lock, or compares a version, or first confirms a fact that
//! cannot be undone.

mod agents;
mod cache;
mod controller;
mod egress;
mod kind;
mod leader;
mod metrics;
mod plan;
mod reconcile;
#[cfg(test)]
mod simulation;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod trend;
mod write;

pub use controller::{Controller, Options, run};
pub use leader::Election;
pub use write::Api;
