//! Keeps berth's nftables table as the masquerade policy and the cluster require.
//!
//! [`reconciler`] is a pure state machine. It asks [`policy_source`] which policy is in force, and [`table_sync`] what
//! to read and write. [`shell`] runs it on a thread, and carries out its [`effects`].

mod effects;
mod egress_counters;
pub(crate) mod egress_health;
mod host_firewall;
mod messages;
mod policy_source;
mod reconciler;
mod shell;
mod table_sync;
#[cfg(test)]
mod tests;

pub use messages::{Command, Config, Event, PolicyUpdate};
pub use policy_source::policy_in;
pub use shell::{Handle, Inbox, channel, start};
