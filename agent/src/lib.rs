//! berth gives Kubernetes pods their addresses and decides which traffic leaves under the node's.

// Every adapter in `compat` is deprecated, so this keeps them out of berth's own code.
#[deny(deprecated)]
mod commands;
#[cfg(target_os = "linux")]
#[expect(deprecated, reason = "the adapters are built from each other")]
mod compat;

#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use compat::{cluster, cni, controller, dataplane, ipam, model, node, policy, status, store};

/// The `berth` command.
pub mod cli {
    pub use crate::commands::main;
    #[cfg(target_os = "linux")]
    #[doc(hidden)]
    pub use crate::compat::cli::{Output, check_config, compat, location, retire, table};
}
