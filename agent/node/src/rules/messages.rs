//! What the rest of the agent tells the rule reconciler, and what it hears back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use berth_policy::masquerade::{Options, Policy, Translation};
use berth_proto::kernel::{Element, Member, Set};

/// The name and content of each config file.
pub type Files = Vec<(String, Vec<u8>)>;

pub struct Config {
    /// None when the config comes through [`Command::Config`].
    pub file: Option<PathBuf>,
    pub options: Options,
    pub translation: Translation,
    pub old_chain: String,
    pub resync_interval: Option<Duration>,
    /// Whether to make only the sets that the first release can take over.
    pub prepares_rollback: bool,
}

#[derive(Debug)]
pub enum Command {
    /// The ConfigMap's files, or none if there is no ConfigMap.
    Config {
        files: Files,
        version: String,
    },
    /// All the members of a set. Until this comes, the set keeps what the kernel had.
    Replace(Set, BTreeSet<Element>),
    /// Members to add (true) and to remove (false).
    Change(BTreeMap<Member, bool>),
    OwnAddresses(Vec<IpAddr>),
    /// Asks for [`Event::BarrierPassed`] once all earlier commands are in force.
    Barrier(u64),
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Whether the kernel has berth's rules, so that pods may start.
    InForce(bool),
    BarrierPassed(u64),
    /// The policy to fall back on after a restart.
    PolicyAccepted(Arc<Policy>),
}
