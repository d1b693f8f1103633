//! The addresses that should have a gateway, and the nodes that could be one.

use std::{collections::BTreeMap, net::SocketAddr};

use berth_api::{
    crd::{EgressPolicy, IPClaim},
    names::NAMESPACE,
};
use berth_ipam::scope;
use berth_proto::egress::EgressAddress;

use crate::cache::{Objects, facts::CachedNode};

/// An address in a policy's status.
#[derive(Clone, Copy)]
pub struct Wanted<'a> {
    pub policy: &'a EgressPolicy,
    pub claim: &'a IPClaim,
    pub address: EgressAddress,
}

/// By the names of their claims.
pub fn wanted(objects: &Objects) -> BTreeMap<&str, Wanted<'_>> {
    let all = objects.egress_policies.all().flat_map(|policy| policy.addresses_in_use().map(move |it| (policy, it)));
    let with_claim = all.filter_map(|(policy, (in_use, address))| {
        let claim = objects
            .claims
            .get(NAMESPACE, &in_use.claim)
            .filter(|claim| super::status::usable(claim) == Ok(address.address))?;
        Some((in_use.claim.as_str(), Wanted { policy, claim, address }))
    });
    with_claim.collect()
}

pub fn tunnel_of(node: &CachedNode) -> Option<SocketAddr> {
    node.egress.as_ref()?.as_ref().ok()?.tunnel
}

impl Wanted<'_> {
    /// Whether the node's labels let it be the gateway.
    pub fn suits(&self, node: &CachedNode) -> bool {
        let labels = &node.facts.labels;
        self.policy.spec.gateway_selector.as_ref().is_none_or(|selector| selector.matches(labels))
            && self.claim.status.as_ref().is_some_and(|status| scope::includes(labels, &status.node_selector))
    }

    /// The end of its tunnel, if the node could take the address now.
    pub fn could_move_to(&self, node: &CachedNode) -> Option<SocketAddr> {
        tunnel_of(node).filter(|_| node.is_ready && !node.facts.is_out_of_service && self.suits(node))
    }
}
