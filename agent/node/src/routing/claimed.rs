//! Routes claimed addresses to their holders, and answers for those that are announced here.

use std::collections::BTreeSet;

use berth_dataplane::{announce, netlink::Netlink, sysctl};
use berth_proto::{net::Family, reason::Reason};
use ipnet::IpNet;

use super::{
    Routing,
    mesh::{
        Delta,
        claimed::{Claimed, MAX_ANNOUNCED},
    },
    placement::Moves,
};
use crate::{
    holds::model::{NodeId, first_addresses},
    mender::Mended,
};

impl Routing {
    /// `moves` covers every claim the first time.
    pub fn place(&mut self, host: &mut Netlink, moves: Moves, this_node: &NodeId) -> Mended {
        let (mut delta, mut has_arrivals) = (Delta::default(), false);
        for (net, placement) in moves {
            let claimed = placement.map(|placement| {
                let is_here = placement.hold.as_ref().is_some_and(|hold| hold.node == *this_node);
                has_arrivals |= is_here;
                let uplink = (is_here && placement.announce).then(|| self.uplink_for(&net)).flatten();
                Claimed { placement, is_here, uplink }
            });
            self.mesh.set_claimed(net, claimed, &mut delta);
        }
        if has_arrivals {
            self.keep_sysctls();
        }
        if std::mem::replace(&mut self.knows_claims, true) {
            return self.apply(host, delta);
        }
        drop(delta);
        self.is_settled = false;
        self.share_members();
        self.resync(host)
    }

    /// The device whose subnet has the address, or else the one with the node's own.
    pub fn uplink_for(&self, net: &IpNet) -> Option<u32> {
        let on_link = self.survey.routes.iter().filter(|route| route.via.is_none() && route.to.contains(net));
        let on_link = on_link.filter(|route| route.device.is_some_and(|device| self.survey.uplinks.contains(&device)));
        let own = || self.local.addresses.iter().find_map(|own| self.survey.device_of(*own)).map(|link| link.index);
        on_link.max_by_key(|route| route.to.prefix_len()).and_then(|route| route.device).or_else(own)
    }

    /// What the claims that are held here need. They may be of a family in which the node has no block.
    pub(super) fn claim_sysctls(&self) -> BTreeSet<(String, &'static str)> {
        let mut wanted = BTreeSet::new();
        for (net, claimed) in self.mesh.claimed_here() {
            let family = Family::of(net.addr());
            wanted.insert((sysctl::forwarding(family).to_owned(), "1"));
            let uplink = claimed.uplink.and_then(|device| self.survey.links.get(&device));
            wanted.extend(uplink.into_iter().flat_map(|link| announce::sysctls(family, &link.name)));
        }
        wanted
    }

    /// Returns whether this node answers for `net`.
    pub fn announce(&self, net: &IpNet) -> bool {
        let Some(link) = self.mesh.claimed(net).and_then(|it| self.survey.links.get(&it.uplink?)) else { return false };
        if let Err(error) = announce::announce(link, first_addresses((net.network(), net.broadcast()), MAX_ANNOUNCED)) {
            self.board.warn(
                None,
                Reason::AnnounceFailed,
                &format!("cannot announce {net} on {}: {error:#}", link.name),
            );
        }
        true
    }
}
