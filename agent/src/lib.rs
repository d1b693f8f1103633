//! berth gives Kubernetes pods their addresses and decides which traffic leaves under the node's.

mod commands;

/// The `berth` command.
pub mod cli {
    pub use crate::commands::main;
}
