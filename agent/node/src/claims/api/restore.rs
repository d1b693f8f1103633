//! Keeps this node off addresses that another node may still carry after etcd was restored from a snapshot. Pure.
//!
//! A restore forgets the holds that were taken since the snapshot. Each node cuts off its own pods once it has listed
//! the claims again, but some do so later than others.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use berth_api::{
    names::NODE_BLOCK_NAMESPACE,
    watch::{Event, Name},
};
use berth_proto::net::overlap;
use ipnet::IpNet;

use super::watch::Kept;

/// Every agent that reaches the API server has listed again within this time.
const SETTLE: Duration = Duration::from_secs(45);

#[derive(Default)]
pub struct Restore {
    /// The claims that other nodes hold, each with its version.
    held: BTreeMap<Name, (u64, IpNet)>,
    /// The addresses whose holds were forgotten, and until when they wait.
    unsettled: Vec<(IpNet, Instant)>,
    /// This node's blocks that overlap those.
    blocks: BTreeMap<String, IpNet>,
    is_interrupted: bool,
}

impl Restore {
    /// Hides this node's hold on an unsettled block, so that the node takes it afresh before it uses it.
    pub fn see(&mut self, event: &mut Event<Kept>, node_name: &str, now: Instant) {
        match event {
            Event::Listed(listing) => {
                self.unsettled.retain(|(_, until)| now < *until);
                for (name, (version, net)) in std::mem::take(&mut self.held) {
                    let listed = listing.objects.get(&name).and_then(|(facts, _)| facts.as_ref());
                    if listed.is_none_or(|facts| facts.version < version) {
                        self.unsettled.push((net, now + SETTLE));
                    }
                }
                self.blocks.clear();
                listing.objects.iter_mut().for_each(|(name, kept)| self.see_claim(name, kept, node_name, now));
            }
            Event::Changed { name, object, .. } => {
                self.held.remove(name);
                if name.namespace == NODE_BLOCK_NAMESPACE {
                    self.blocks.remove(&name.name);
                }
                object.iter_mut().for_each(|kept| self.see_claim(name, kept, node_name, now));
            }
            Event::Notices(notices) => self.is_interrupted = notices.interruption.is_some(),
            Event::Unreadable(_) | Event::Failed { .. } => {}
        }
    }

    fn see_claim(&mut self, name: &Name, (facts, block): &mut Kept, node_name: &str, now: Instant) {
        let Some(facts) = facts else { return };
        if facts.hold.as_ref().is_some_and(|hold| hold.node.name != node_name) {
            self.held.insert(name.clone(), (facts.version, facts.net));
        }
        if let Some(block) = block.as_mut().filter(|_| self.check_address(facts.net, now).is_err()) {
            block.holder = None;
            self.blocks.insert(name.name.clone(), facts.net);
        }
    }

    /// Says why the node must not take a claim with this address now.
    pub fn check(&self, net: IpNet, now: Instant) -> Result<(), String> {
        if self.is_interrupted {
            return Err("this node's watch of IPClaims is interrupted".into());
        }
        self.check_address(net, now)
    }

    /// The same for one of the node's block claims.
    pub fn check_block(&self, name: &str, now: Instant) -> Result<(), String> {
        self.blocks.get(name).map_or(Ok(()), |net| self.check_address(*net, now))
    }

    fn check_address(&self, net: IpNet, now: Instant) -> Result<(), String> {
        match self.unsettled.iter().any(|(other, until)| now < *until && overlap(other, &net)) {
            true => Err(format!(
                "another node's hold on {net} has vanished, as after a restore of etcd; berth waits {} seconds for \
                 that node to stop using the address",
                SETTLE.as_secs()
            )),
            false => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use berth_api::watch::Listing;
    use berth_proto::attachment::Key;

    use super::*;
    use crate::claims::messages::{ClaimFacts, Hold, NodeId};

    fn net(host: u8) -> IpNet {
        format!("10.0.0.{host}/32").parse().unwrap()
    }

    /// Each claim is its address's last byte, its version and its holder's node.
    fn listed(claims: &[(u8, u64, Option<&str>)]) -> Event<Kept> {
        let claim = |&(host, version, node): &(u8, u64, Option<&str>)| {
            let key = Key { container_id: "c".into(), ifname: "eth0".into() };
            let hold = node.map(|name| Hold { node: NodeId { name: name.into(), uid: "u".into() }, key });
            let facts =
                ClaimFacts { version, net: net(host), hold, programmed: true, masquerade: true, announce: false };
            (Name::new("n", &host.to_string()), (Some(facts), None))
        };
        Event::Listed(Listing { objects: claims.iter().map(claim).collect(), ..Listing::default() })
    }

    #[test]
    fn only_another_nodes_hold_that_went_back_in_time_makes_its_address_wait() {
        let (mut restore, now) = (Restore::default(), Instant::now());
        let before = [(1, 9, Some("other")), (2, 9, Some("other")), (3, 9, Some("other")), (4, 9, Some("own"))];
        restore.see(&mut listed(&before), "own", now);
        restore.see(&mut listed(&[(2, 5, None), (3, 12, None)]), "own", now);
        let waiting = |now| [1, 2, 3, 4].map(|host| restore.check(net(host), now).is_err());
        assert_eq!(waiting(now), [true, true, false, false]);
        assert_eq!(waiting(now + SETTLE), [false; 4]);
    }
}
