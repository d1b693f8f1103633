//! The node's condition `NetworkPolicy`.

use std::time::Instant;

use berth_proto::{condition::State, list, reason::Reason};

use super::{Machine, Told};
use crate::network_policy::messages::Kind;

fn rights(kind: Kind) -> &'static str {
    match kind {
        Kind::NetworkPolicies => "networkpolicies.networking.k8s.io",
        Kind::ClusterNetworkPolicies => {
            "clusternetworkpolicies.policy.networking.k8s.io and its CustomResourceDefinition"
        }
        Kind::Namespaces => "namespaces",
        Kind::OwnPods | Kind::Pods => "pods",
        Kind::Nodes => "nodes",
    }
}

impl Machine {
    pub(super) fn condition(&self, now: Instant) -> State {
        let (needs, is_enforcing) = (self.needs().0, self.is_enforcing());
        let peers = [(needs.pods, Kind::Pods), (needs.nodes, Kind::Nodes)].into_iter();
        let peers = peers.filter(|(is_needed, kind)| *is_needed && !self.lists.has(*kind)).map(|(_, kind)| kind);
        if is_enforcing && !self.table.holds && self.table.reason != Reason::Starting {
            return self.table.clone();
        }
        if is_enforcing && self.has_ipvs {
            let why = "kube-proxy runs in IPVS mode, so packets to a Service bypass network policy; use its nftables \
                or iptables mode, and then delete the link kube-ipvs0";
            return State::no(Reason::Bypassed, why);
        }
        if self.lists.forbidden().next().is_some() {
            let rights = list(self.lists.forbidden().map(rights));
            let why = format!(
                "the agent is not allowed to list and watch {rights}, so it cannot enforce the current policies"
            );
            return State::no(Reason::Forbidden, format!("{why}; apply this release's manifests"));
        }
        if let Some(kind) = self.awaited(now).into_iter().chain(peers).next() {
            return State::no(
                Reason::Starting,
                format!("waiting for the API server to list {kind}; the rules stay as they are"),
            );
        }
        if self.told == Told::Nothing || self.unwritten.front().is_some_and(|(ticket, _)| *ticket <= self.whole_ticket)
        {
            return State::no(Reason::Starting, "the rules are not in the kernel yet");
        }
        match &self.flaws {
            Some((first, 1)) => State::no(Reason::UnsupportedRule, first),
            Some((first, count)) => State::no(
                Reason::UnsupportedRule,
                format!("{first}; {} more also use something that berth does not support", count - 1),
            ),
            None if !is_enforcing => State::yes(Reason::NoPolicies, ""),
            None if self.rules.audits => State::yes(Reason::Audited, "denied flows are reported, and not dropped"),
            None => State::yes(Reason::Enforced, ""),
        }
    }
}
