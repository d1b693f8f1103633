//! Finds the EgressPolicy that wins for a flow.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use anyhow::Result;
use berth_dataplane::nft::{self, EgressRules};
use berth_policy::{
    egress::Outcome,
    explain::facts::{EgressVerdict, Facts, Gateway, Hop, Way},
};
use berth_proto::{
    egress::AddressStatus,
    kernel::{Set, TUNNEL},
};

#[derive(Default)]
pub struct Known {
    pub node: String,
    pub rules: Option<Arc<EgressRules>>,
    pub addresses: Vec<AddressStatus>,
}

impl Known {
    /// Also corrects the route of a flow that goes to a gateway.
    pub fn judge(&self, facts: &mut Facts) -> Result<()> {
        // The kernel is asked, since the agent learns of a grant's start or end a little later.
        let granted = if self.addresses.is_empty() { BTreeSet::new() } else { nft::granted()? };
        facts.egress = self.verdict(facts, &granted);
        if let Some(EgressVerdict { gateway: Gateway::Node(_), .. }) = facts.egress {
            facts.way = Way::Out(Hop { device: TUNNEL.into(), index: 0, via: None, route: None });
        }
        Ok(())
    }

    fn verdict(&self, facts: &Facts, granted: &BTreeSet<IpAddr>) -> Option<EgressVerdict> {
        let is_in_the_cluster =
            facts.sets.iter().any(|set| [Set::Local, Set::Pods, Set::Nodes, Set::Claims].contains(set));
        if is_in_the_cluster || facts.way == Way::Here || facts.target != facts.destination {
            return None;
        }
        let (policy, outcome) = self.rules.as_ref()?.pods.get(&facts.sender.as_ref()?.device)?.verdict(facts.target)?;
        let is_its = |it: &&AddressStatus| matches!(outcome, Outcome::Translate(own) if own.address == it.address);
        let gateway = match self.addresses.iter().find(is_its) {
            Some(AddressStatus { gateway: Some(name), .. }) if *name != self.node => Gateway::Node(name.clone()),
            Some(it) if granted.contains(&it.address) => Gateway::Here,
            _ => Gateway::Nowhere,
        };
        Some(EgressVerdict { policy: policy.into(), outcome, gateway })
    }
}
