//! A policy of either kind, and what it looks at in a pod.

use std::{fmt, sync::Arc};

use berth_proto::network_policy::Direction;

use super::{
    labels::{Labels, Selector},
    ranges::Ranges,
};

/// Those that a policy can name. Each has its number in the IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }

    /// In any letter case. Kubernetes means TCP where it names none.
    pub fn named(name: Option<&str>) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(name.unwrap_or("tcp")))
    }

    pub fn numbered(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|it| *it as u8 == number)
    }
}

/// Inclusive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub fn one(protocol: Protocol, port: u16) -> Self {
        Self { protocol, first: port, last: port }
    }

    /// Puts the ranges in order, and joins those that touch.
    pub(super) fn merge(ranges: &mut Vec<Self>) {
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let joins = next.protocol == kept.protocol && next.first.saturating_sub(1) <= kept.last;
            kept.last = if joins { kept.last.max(next.last) } else { kept.last };
            joins
        });
    }
}

/// A container's port that has a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerPort {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
}

/// All that a policy can tell of a pod. The replicas of a workload share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Profile {
    pub namespace: Box<str>,
    pub labels: Labels,
    pub ports: Box<[ContainerPort]>,
}

/// A pod together with its namespace's labels, which are None while the namespace is unknown.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    pub profile: &'a Profile,
    pub namespace_labels: Option<&'a Labels>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Namespaces {
    One(String),
    Matching(Selector),
}

impl Namespaces {
    pub fn include(&self, name: &str, labels: Option<&Labels>) -> bool {
        match self {
            Self::One(own) => own == name,
            Self::Matching(selector) => selector.matches_all() || labels.is_some_and(|it| selector.matches(it)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PodSelector {
    pub namespaces: Namespaces,
    pub pods: Selector,
}

impl PodSelector {
    pub fn all() -> Self {
        Self { namespaces: Namespaces::Matching(Selector::default()), pods: Selector::default() }
    }

    pub fn matches(&self, Workload { profile, namespace_labels }: Workload) -> bool {
        self.namespaces.include(&profile.namespace, namespace_labels) && self.pods.matches(&profile.labels)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Peer {
    Addresses(Ranges),
    Pods(Arc<PodSelector>),
    Nodes(Selector),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ports {
    pub ranges: Vec<PortRange>,
    /// A ClusterNetworkPolicy gives no protocol with a name.
    pub named: Vec<(String, Option<Protocol>)>,
}

impl Ports {
    /// The ports that these stand for at a destination, which is None unless it is a pod.
    pub fn at(&self, destination: Option<&Profile>) -> impl Iterator<Item = PortRange> {
        let is_named = |port: &&ContainerPort| {
            self.named
                .iter()
                .any(|(name, protocol)| **name == *port.name && protocol.is_none_or(|it| it == port.protocol))
        };
        let resolved = destination.into_iter().flat_map(|pod| &pod.ports).filter(is_named);
        self.ranges.iter().copied().chain(resolved.map(|port| PortRange::one(port.protocol, port.number)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Accept,
    Deny,
    Pass,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Rule {
    /// Only a ClusterNetworkPolicy's rules can have one.
    pub name: String,
    pub action: Action,
    pub peers: Vec<Peer>,
    /// None matches every protocol.
    pub ports: Option<Ports>,
}

/// In the order in which they decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    /// Empty for a ClusterNetworkPolicy.
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) tier: Tier,
    pub(super) priority: i32,
    pub(super) subject: PodSelector,
    /// For ingress and for egress. None where the policy has no say.
    pub(super) rules: [Option<Vec<Rule>>; 2],
    /// The first thing in it that berth cannot enforce as written, and what it does instead.
    pub(super) flaw: Option<String>,
}

impl Policy {
    pub(super) fn rules(&self, direction: Direction) -> Option<&[Rule]> {
        self.rules[direction as usize].as_deref()
    }

    pub(super) fn directions(&self) -> [bool; 2] {
        self.rules.each_ref().map(Option::is_some)
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.tier {
            Tier::NetworkPolicy => write!(out, "NetworkPolicy {}/{}", self.namespace, self.name),
            Tier::Admin | Tier::Baseline => write!(out, "ClusterNetworkPolicy {}", self.name),
        }
    }
}
