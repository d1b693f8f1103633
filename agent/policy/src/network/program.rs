//! The chains and sets that enforce the policies, in terms that know nothing of nftables.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use berth_proto::{digest, hex, net::Family, network_policy::Direction};

use super::model::PortRange;

/// The digest of a chain, or of what decides a set's members. Pods with the same rules therefore share them, a chain
/// never changes, and a restarted agent arrives at the names that are in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id([u8; 10]);

impl Id {
    pub(super) fn of(content: &impl fmt::Debug) -> Self {
        Self(digest(&[format!("{content:?}").as_bytes()]))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&hex(&self.0))
    }
}

/// A member of a set: a range of the peer's addresses, and in some sets a range of the server's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Region {
    pub first: IpAddr,
    pub last: IpAddr,
    pub ports: Option<PortRange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SetShape {
    pub family: Family,
    pub has_ports: bool,
    /// Without them, each member is one address and port. Only such sets ever change.
    pub has_ranges: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Allow,
    Deny,
    Continue(Id),
}

/// It matches if the connection is in all of `sets` and has one of `ports`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    pub sets: Vec<(Id, SetShape)>,
    pub ports: Option<PortRange>,
    pub outcome: Outcome,
    pub purpose: &'static str,
}

/// The first step that matches decides. If none does, the connection is allowed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub direction: Direction,
    pub steps: Vec<Step>,
}

/// What the kernel must change, in one transaction.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    /// Each with its members, in order.
    pub new_sets: Vec<(Id, SetShape, Vec<Region>)>,
    pub new_chains: Vec<(Id, Chain)>,
    /// Members to add (true) and to remove (false).
    pub members: BTreeMap<Id, BTreeMap<Region, bool>>,
    /// By the name of a pod's veth: its chains for ingress and for egress. None leaves that direction open.
    pub interfaces: BTreeMap<String, [Option<Id>; 2]>,
    pub old_chains: Vec<Id>,
    pub old_sets: Vec<Id>,
}
