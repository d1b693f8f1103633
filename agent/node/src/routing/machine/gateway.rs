//! Follows this node's [grants](berth_proto::egress::probe), and renews those of other gateways.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::Result;
use berth_proto::digest;

use super::{Routing, Timer};
use crate::routing::{effect::RoutingEffect, messages::RoutingReport};

/// A grant outlasts four lost renewals.
const RENEWAL: Duration = Duration::from_millis(400);
/// How many nodes renew in one round, in a cluster of any size.
const RENEWERS: usize = 16;
/// While a new gateway waits for its grant, and afterwards.
const POLLS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(500)];

impl Routing {
    fn held_here(&self) -> impl Iterator<Item = IpAddr> {
        self.egress_addresses()
            .map(|it| it.address)
            .filter(|it| self.gateway_hold(*it).is_some_and(|(_, is_here)| is_here))
    }

    pub(super) fn read_grants(&mut self) {
        if self.held_here().next().is_some() || !self.egress.served.is_empty() {
            self.emit(RoutingEffect::ReadGrants);
        }
    }

    /// An address is announced and exported only under a grant, since this node's view of its hold may be stale.
    pub(super) fn see_grants(&mut self, granted: Result<BTreeSet<IpAddr>>) {
        let granted = granted.unwrap_or_else(|_| self.egress.served.clone());
        let (served, awaited): (BTreeSet<_>, BTreeSet<_>) = self.held_here().partition(|it| granted.contains(it));
        self.after(POLLS[usize::from(awaited.is_empty())], Timer::Grants);
        let before = std::mem::replace(&mut self.egress.served, served.clone());
        if served != before {
            self.plan_egress();
            served.difference(&before).for_each(|new| self.announce((*new).into(), 1));
            self.emit(RoutingEffect::Report(RoutingReport::Served(served)));
        }
    }

    /// This needs neither the API server nor the gateway's agent. A gateway that no node can reach stops by itself.
    pub(super) fn renew_grants(&mut self) {
        if self.egress_addresses().next().is_none() {
            return;
        }
        self.after(RENEWAL, Timer::Renew);
        self.guard_arp();
        let (Some((tunnel, _)), Some(this_node)) = (self.tunnel.device, &self.this_node) else { return };
        self.egress.renewals += 1;
        let (peers, own_turn) = (self.mesh.peer_count(), u16::from_be_bytes(digest(&[this_node.name.as_bytes()])));
        if !(self.egress.renewals + usize::from(own_turn)).is_multiple_of(peers.div_ceil(RENEWERS).max(1)) {
            return;
        }
        // The only node of a cluster has nobody to lose its hold to.
        let alone = (self.knows_peers && peers == 0).then_some(tunnel.endpoint);
        let all = self.egress_addresses().filter_map(|it| Some((self.remote_gateway(it.address).or(alone)?, it)));
        self.emit(RoutingEffect::Renew(tunnel, all.collect()));
    }
}
