//! Routes claimed addresses to their holders, and answers for those that are announced here.

use std::{collections::BTreeSet, time::Duration};

use berth_dataplane::announce;
use berth_proto::net::Family;
use ipnet::IpNet;

use super::{Routing, Timer};
use crate::{
    claims::{messages::NodeId, placement::Moves},
    routing::{
        effect::RoutingEffect,
        mesh::{Delta, table::Claimed},
    },
};

/// An announcement is not acknowledged, so it is sent again.
const ANNOUNCEMENTS: u8 = 3;
const ANNOUNCEMENT_GAP: Duration = Duration::from_secs(1);
/// A host that missed a failover would otherwise send to the old gateway for as long as it caches neighbours.
const GATEWAY_REMINDER: Duration = Duration::from_secs(10);

impl Routing {
    pub(super) fn place_claims(&mut self, mut moves: Moves, this_node: NodeId) {
        let before = self.this_node.replace(this_node.clone());
        if before.as_ref() != Some(&this_node) {
            self.start_sweep_after(&this_node.name);
            // Under another UID, the holds in this node's name may have become, or ceased to be, its own.
            for (net, claimed) in self.mesh.claimed_on(&this_node.name) {
                moves.entry(net).or_insert_with(|| Some(claimed.placement.clone()));
            }
        }
        let delta = self.move_claims(moves);
        if before.is_some() {
            self.write(delta);
        } else {
            self.is_settled = false;
        }
        // The grants first, so that an export which outlasted a restart is not taken for stale.
        self.read_grants();
        self.plan_egress();
        if before.is_none() {
            self.rewrite();
        }
    }

    fn move_claims(&mut self, moves: Moves) -> Delta {
        let (mut delta, mut has_arrivals) = (Delta::default(), false);
        for (net, placement) in moves {
            let claimed = placement.map(|placement| {
                let is_here = placement.hold.as_ref().is_some_and(|hold| Some(&hold.node) == self.this_node.as_ref());
                has_arrivals |= is_here;
                let is_announced = is_here && placement.announce;
                if is_announced {
                    self.after(Duration::ZERO, Timer::Announce(net, 1));
                }
                // The survey may have passed over a route that puts the address on a link.
                if is_announced && self.link_of(&net).is_none() {
                    self.dump_soon(Timer::Routes);
                }
                Claimed { placement, is_here, uplink: is_announced.then(|| self.uplink_for(&net)).flatten() }
            });
            self.mesh.set_claimed(net, claimed, &mut delta);
        }
        if has_arrivals {
            self.keep_sysctls();
        }
        delta
    }

    /// After a survey, moves each announcement to the uplink that it belongs on now.
    pub(super) fn follow_uplinks(&mut self) {
        let here = self.mesh.claimed_here();
        let astray = here.filter(|(net, it)| it.placement.announce && it.uplink != self.uplink_for(net));
        let astray: Moves = astray.map(|(net, it)| (net, Some(it.placement.clone()))).collect();
        if !astray.is_empty() {
            let delta = self.move_claims(astray);
            self.write(delta);
        }
    }

    pub(super) fn is_announced_in(&self, range: &IpNet) -> bool {
        self.mesh.claimed_here().any(|(net, claimed)| claimed.placement.announce && range.contains(&net))
    }

    /// The uplink whose subnet has the address.
    fn link_of(&self, net: &IpNet) -> Option<u32> {
        let survey = &self.host.survey;
        let on_link = survey.routes.iter().filter(|route| route.via.is_none() && route.to.contains(net));
        let on_link = on_link.filter(|route| route.device.is_some_and(|device| survey.uplinks.contains(&device)));
        on_link.max_by_key(|route| route.to.prefix_len())?.device
    }

    /// That uplink, or else the device with the node's own address.
    fn uplink_for(&self, net: &IpNet) -> Option<u32> {
        let own =
            || self.local.addresses.iter().find_map(|own| self.host.survey.device_of(*own)).map(|link| link.index);
        self.link_of(net).or_else(own)
    }

    /// What the claims that are announced here need.
    pub(super) fn claim_sysctls(&self) -> BTreeSet<(String, &'static str)> {
        let mut wanted = BTreeSet::new();
        for (net, claimed) in self.mesh.claimed_here() {
            let family = Family::of(net.addr());
            let uplink = claimed.uplink.and_then(|device| self.host.survey.links.get(&device));
            wanted.extend(uplink.into_iter().flat_map(|link| announce::sysctls(family, &link.name)));
        }
        wanted
    }

    pub(super) fn announce(&mut self, net: IpNet, round: u8) {
        let Some(link) = self.mesh.claimed(&net).and_then(|it| self.host.survey.links.get(&it.uplink?)) else { return };
        let is_egress = self.gateway_hold(net.addr()).is_some();
        if is_egress && !self.egress.served.contains(&net.addr()) {
            return;
        }
        self.emit(RoutingEffect::Announce(link.clone().into(), net));
        if round < ANNOUNCEMENTS {
            self.after(ANNOUNCEMENT_GAP, Timer::Announce(net, round + 1));
        } else if is_egress {
            self.after(GATEWAY_REMINDER, Timer::Announce(net, round));
        }
    }
}
