//! What the rest of the agent tells the rule reconciler, and what it hears back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use berth_dataplane::nft::{EgressRules, PolicyRules};
use berth_policy::{
    masquerade::{Options, Policy, Translation},
    network::Delta,
};
use berth_proto::{
    condition::State,
    kernel::{Element, Member, Set},
};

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
    /// Until the first comes, the table keeps the policy rules that the kernel had. [`Event::PolicyWritten`] answers.
    NetworkPolicy(u64, PolicyUpdate),
    /// The same for egress policy, with no rules if there are no policies. [`Event::EgressWritten`] answers.
    Egress {
        ticket: u64,
        rules: Option<Arc<EgressRules>>,
        /// Whether a flow that the fast path carries may now need another source.
        revokes_leases: bool,
    },
}

#[derive(Debug)]
pub enum PolicyUpdate {
    /// No rules at all.
    Off,
    /// These rules, in place of all earlier ones.
    Whole(PolicyRules, Delta),
    /// With whether it may forbid open connections, so that the fast path's leases should end at once.
    Change(Delta, bool),
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Whether the kernel has berth's rules, so that pods may start.
    InForce(bool),
    /// Whether the table is as it should be, and if not, why.
    Judged(State),
    BarrierPassed(u64),
    PolicyWritten(u64),
    EgressWritten(u64),
    /// The policy to fall back on after a restart.
    PolicyAccepted(Arc<Policy>),
}
