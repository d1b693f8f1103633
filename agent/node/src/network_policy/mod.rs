//! Enforces NetworkPolicy and ClusterNetworkPolicy for this node's pods.
//!
//! [`machine`] is pure. It joins what [`watches`] learns from the API with the node's attachments, and gives the rules
//! thread the changes to make. [`shell`] runs it on a thread of its own, so that a large cluster delays no other work.

mod addresses;
mod addresses_writer;
mod flow_log;
mod lists;
mod machine;
pub mod messages;
mod shell;
#[cfg(test)]
mod tests;
mod watches;

pub(crate) use messages::Input;
pub use messages::{Mode, Settings};
pub(crate) use shell::{Handle, Start, channel, start};
pub(crate) use watches::PolicyApi;
