//! Keeps berth's nftables table as the masquerade policy and the cluster require.

mod host_firewall;
mod messages;
mod policy_source;
mod reconciler;

pub use messages::{Command, Config, Event, Handle, Inbox, channel};
pub use policy_source::policy_in;
pub use reconciler::start;
