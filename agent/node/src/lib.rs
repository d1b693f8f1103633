//! The node agent.
//!
//! Each feature's folder has its pure state, its I/O and its tests. `state` joins the machines that deal in
//! addresses, and `event_loop` runs them. `routing`, `rules`, `fast_path` and `history` each run on a thread of their own.

pub mod agent;
mod attachments;
pub mod blocks;
mod channels;
pub mod claims;
pub mod cluster;
pub mod cni_install;
mod compat;
mod delay_queue;
pub mod diagnose;
mod egress;
mod event_loop;
mod fast_path;
pub mod health;
pub mod history;
pub mod http;
pub mod network_policy;
pub mod repair;
pub mod routing;
pub mod rules;
pub mod server;
pub mod settings;
#[cfg(test)]
mod simulation;
pub mod start;
mod state;
pub mod store;
mod sysctls;
pub mod thread;
