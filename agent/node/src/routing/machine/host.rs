//! Follows the host: its devices, its sysctls, and those of other programs' routes that bear on berth's.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::Result;
use berth_api::node_network::{NodeNetwork, Role};
use berth_dataplane::{
    netlink::{
        foreign_routes::{ForeignRoutes, Interest},
        monitor::Change,
        probe_device::ProbeDevice,
        survey::Survey,
        tunnel::Tunnel,
    },
    sysctl,
};
use berth_proto::{
    findings::RENUMBER,
    kernel::{Element, Item, MAIN_TABLE, Route, Set},
    net::{Family, is_host, overlap},
    notice::{Notice, Topic},
    status::Drift,
};
use ipnet::IpNet;

use super::{Routing, Timer};
use crate::{
    fast_path::command::FastPathCommand,
    health::update::Update,
    repair::RETRY,
    routing::{
        effect::RoutingEffect,
        ip_rules::RulePlan,
        messages::RoutingReport,
        peers::{TunnelEnd, TunnelMode, Underlay},
    },
    rules,
};

/// Another program's changes come in bursts, and a survey reads every link.
const SETTLE: Duration = Duration::from_millis(40);
/// How long another plugin may take to give a new veth its address.
const FOREIGN_SETUP: Duration = Duration::from_secs(5);
/// After a dump of the routes, other programs' changes cause no other for this many times as long as it took.
const DUMP_REST: u32 = 9;

impl Routing {
    /// The routes are read if asked for, or if they have not been searched for addresses of the present blocks.
    pub(super) fn survey(&mut self, with_routes: bool) {
        let blocks = self.local.blocks.clone();
        let is_searched = self.host.blocks.as_ref().is_some_and(|known| blocks.iter().all(|it| known.contains(it)));
        let interest = (with_routes || !is_searched).then(|| {
            let announced = self.mesh.claimed_here().filter(|(_, it)| it.placement.announce).map(|(net, _)| net.addr());
            Interest { addresses: self.mesh.node_addresses().chain(announced).collect(), blocks: blocks.clone() }
        });
        self.emit(RoutingEffect::Survey { blocks, interest });
    }

    pub(super) fn see_survey(&mut self, outcome: Result<(Survey, Option<ForeignRoutes>)>, took: Duration) {
        let (mut survey, routes) = match outcome {
            Ok(found) => found,
            Err(error) => {
                tracing::warn!("cannot read the node's network configuration, and will try again: {error:#}");
                return self.after(RETRY, Timer::Routes);
            }
        };
        if let Some(routes) = routes {
            (self.host.routes, self.host.next_dump) = (routes, self.now + took * DUMP_REST);
        }
        self.host.routes.host_routes.retain(|address, _| self.local.blocks.iter().any(|it| it.contains(address)));
        survey.add_routes(&self.host.routes);
        (self.host.survey, self.host.blocks) = (survey, Some(self.local.blocks.clone()));
        let blocks = self.local.blocks.iter().copied().map(Element::from).collect();
        self.emit(RoutingEffect::Rules(rules::Command::Replace(Set::Local, blocks)));
        let routed = self.settings.tunnel_mode.map(|_| self.own_addresses()).unwrap_or_default();
        self.emit(RoutingEffect::Rules(rules::Command::OwnAddresses(routed)));
        self.show_overlaps();
        // Until the Node's addresses are known, they would all count as unlisted.
        if !self.local.addresses.is_empty() {
            self.show(Update::Network(self.network()));
        }
        self.keep_probe_device();
        self.keep_tunnel();
    }

    /// The hosts of a network that a block overlaps are out of reach, and take their pods' packets for their own.
    fn show_overlaps(&mut self) {
        let (survey, mut notices) = (&self.host.survey, Vec::new());
        for Route { to, device, .. } in
            survey.routes.iter().filter(|it| it.via.is_none() && it.to.prefix_len() > 0 && !is_host(&it.to))
        {
            let Some(link) = device.and_then(|device| survey.links.get(&device)) else { continue };
            // An earlier plugin's bridge has the block until its pods are replaced.
            let clashes = |block: &&IpNet| overlap(block, to) && !(*block == to && link.kind == "bridge");
            notices.extend(self.local.blocks.iter().find(clashes).map(|block| {
                Notice::with_cure(format!("the block {block} overlaps the network {to} on {}", link.name), RENUMBER)
                    .fault()
            }));
        }
        self.show(Update::Notices(Topic::Ranges, notices));
    }

    /// What the devices with a default route or the Node's address need.
    fn network(&self) -> NodeNetwork {
        let (survey, mut network) = (&self.host.survey, NodeNetwork::default());
        let defaults = survey.routes.iter().filter(|it| it.to.prefix_len() == 0).filter_map(|it| it.device);
        let homes = self.local.addresses.iter().filter_map(|it| survey.device_of(*it)).filter(|it| it.name != "lo");
        let devices: BTreeSet<u32> = defaults.chain(homes.map(|link| link.index)).collect();
        for route in survey.routes.iter().filter(|it| it.device.is_some_and(|device| devices.contains(&device))) {
            match route.via {
                Some(gateway) => network.add(Role::Gateway, gateway),
                None => network.add_subnet(route.to),
            }
        }
        // IPv6's temporary addresses would cause a write every day, and no pool is likely to hit one.
        let is_unlisted = |address: &IpAddr| address.is_ipv4() && !self.local.addresses.contains(address);
        let own = survey.addresses.iter().filter(|(device, address)| devices.contains(device) && is_unlisted(address));
        own.for_each(|(_, address)| network.add(Role::Host, *address));
        network
    }

    /// The last step of a survey. `tunnel` is this node's end of it, or why there is none.
    pub(super) fn replan(&mut self, tunnel: Result<TunnelEnd, String>) {
        self.keep_sysctls();
        let mode =
            self.settings.tunnel_mode.map(|mode| if self.fallback.is_for_all { TunnelMode::Always } else { mode });
        let underlay = mode.map(|mode| self.underlay(mode, tunnel));
        let rules = match self.settings.prepares_rollback {
            true => RulePlan::of_first_release(),
            false => RulePlan::new(&self.host.survey.rules, self.settings.mark),
        };
        if self.is_settled
            && let Some(delta) = self.mesh.reblock(&self.local.blocks, &underlay, &rules)
        {
            self.write(delta);
        } else if self.mesh.rebase(&self.local.blocks, underlay, rules) || !self.is_settled {
            self.rewrite();
        }
        self.export_blocks();
        self.keep_egress_devices();
        self.plan_egress();
        self.follow_uplinks();
        self.emit(RoutingEffect::FastPath(FastPathCommand::Uplinks(self.uplinks())));
        let (blocks, held) = (self.local.blocks.clone(), self.host.survey.held.clone());
        self.emit(RoutingEffect::Report(RoutingReport::Surveyed { blocks, held }));
    }

    pub(super) fn underlay(&self, mode: TunnelMode, tunnel: Result<TunnelEnd, String>) -> Underlay {
        let (survey, addresses) = (&self.host.survey, self.own_addresses());
        let home = addresses.iter().find(|it| it.is_ipv4()).and_then(|it| survey.device_of(*it)).map(|it| it.index);
        let routes = survey.routes.clone();
        // Only the devices that matter, so that another one's coming and going changes nothing.
        let devices: BTreeSet<u32> = routes.iter().filter_map(|route| route.device).chain(home).collect();
        let lacks_arp = |device: &u32| survey.links.get(device).is_some_and(|link| !link.has_arp);
        let point_to_point = devices.iter().copied().filter(lacks_arp).collect();
        let strict = if self.settings.prepares_rollback { BTreeSet::new() } else { &survey.strict & &devices };
        Underlay { mode, addresses, home, routes, point_to_point, strict, tunnel, pooled: self.local.pooled.clone() }
    }

    /// The Node's addresses that are on a device here.
    pub(super) fn own_addresses(&self) -> Vec<IpAddr> {
        self.local.addresses.iter().copied().filter(|address| self.host.survey.device_of(*address).is_some()).collect()
    }

    pub(super) fn has_block(&self, family: Family) -> bool {
        self.local.blocks.iter().any(|block| family.has(block.addr()))
    }

    /// Whether the node has a block of the family, or holds a claim of it.
    pub(super) fn has_pods(&self, family: Family) -> bool {
        self.has_block(family) || self.mesh.claimed_here().any(|(net, _)| family.has(net.addr()))
    }

    pub(super) fn keep_sysctls(&mut self) {
        let (survey, mut wanted) = (&self.host.survey, Vec::new());
        for family in Family::BOTH.into_iter().filter(|family| self.has_pods(*family)) {
            wanted.push((sysctl::forwarding(family).to_owned(), "1"));
            wanted.extend(self.tunnel.device.iter().flat_map(|_| Tunnel::sysctls(family)));
            wanted.extend(self.probes.device.iter().flat_map(|_| ProbeDevice::sysctls(family)));
        }
        if self.has_pods(Family::V4) {
            // A network manager may turn it off for the device that it manages.
            let defaults = survey.routes.iter().filter(|route| route.to == Family::V4.everything());
            let own = self.local.addresses.iter().filter(|it| it.is_ipv4()).filter_map(|it| survey.device_of(*it));
            let devices = defaults.filter_map(|route| survey.links.get(&route.device?)).chain(own);
            wanted.extend(devices.map(|link| (sysctl::of_device(Family::V4, &link.name, "forwarding"), "1")));
        }
        wanted.extend(self.claim_sysctls());
        wanted.extend(self.egress_sysctls());
        self.emit(RoutingEffect::KeepSysctls(wanted));
    }

    fn uplinks(&self) -> BTreeSet<u32> {
        let own = self.egress_devices().map(|link| link.index).chain(self.tunnel_index());
        self.host.survey.uplinks.iter().copied().chain(own).collect()
    }

    fn is_for_probes(&self, index: u32) -> bool {
        self.probes.device.is_some_and(|device| [device.index, device.inlet].contains(&index))
    }

    /// Whether the device is any but a pod's veth.
    fn knows(&self, index: u32) -> bool {
        self.host.survey.links.contains_key(&index) || self.tunnel_index() == Some(index) || self.is_for_probes(index)
    }

    /// Schedules a look at whatever the change may concern.
    pub(super) fn see_kernel(&mut self, change: Change) {
        match change {
            Change::Overflow => {
                let drift = Drift {
                    kind: "resync",
                    what: "any changes that were missed when netlink notifications were lost".into(),
                };
                self.show(Update::Repaired { pod: None, drift });
                self.see_kernel(Change::ManyForeignRoutes);
            }
            Change::ManyForeignRoutes => {
                self.emit(RoutingEffect::RevokeLeases);
                self.dump_soon(Timer::Routes);
                self.dump_soon(Timer::Resync);
            }
            Change::Link { index, is_pod: false } => {
                if !self.knows(index) {
                    self.host.resurvey_until = self.now + FOREIGN_SETUP;
                }
                self.see_device(index, true);
            }
            Change::Address { index, present } if self.knows(index) => self.see_device(index, !present),
            Change::Shaping(index) => self.emit(RoutingEffect::FastPath(FastPathCommand::Check(index))),
            Change::Sysctl(index) if u32::try_from(index).ok().is_none_or(|index| self.knows(index)) => {
                self.keep_sysctls();
                // It may be the reverse-path filter, which the routes depend on.
                self.after(SETTLE, Timer::Devices);
            }
            Change::Item { item, present } if self.contradicts(&item, present) => self.after(SETTLE, Timer::Resync),
            Change::Resolved(device) if self.tunnel_index() == Some(device) => self.after(SETTLE, Timer::Resync),
            Change::EntryDeleted(device, address) if self.mesh.wants_neighbour(device, address) => {
                self.after(SETTLE, Timer::Resync);
            }
            Change::ForeignRoute(route) => self.see_foreign_route(&route),
            Change::SubnetRoute => {
                self.emit(RoutingEffect::RevokeLeases);
                self.dump_soon(Timer::Routes);
            }
            Change::ForeignRule => {
                self.emit(RoutingEffect::RevokeLeases);
                self.after(SETTLE, Timer::Devices);
            }
            _ => {}
        }
    }

    /// IPv4 routes go without a notification when their device goes down or loses an address.
    fn see_device(&mut self, index: u32, may_lose_routes: bool) {
        self.after(SETTLE, Timer::Devices);
        if may_lose_routes && self.host.routes.depends_on(index) {
            self.dump_soon(Timer::Routes);
        }
        if may_lose_routes && self.uplinks().contains(&index) {
            self.emit(RoutingEffect::RevokeLeases);
            self.after(SETTLE, Timer::Resync);
        }
        if may_lose_routes && self.is_for_probes(index) {
            self.after(SETTLE * 2, Timer::Resync);
        }
    }

    /// A routing daemon may hold the whole Internet's routes, so most changes must cost no dump.
    fn see_foreign_route(&mut self, route: &Route) {
        self.emit(RoutingEffect::RevokeLeases);
        let leads_to_a_node =
            route.table == MAIN_TABLE && (route.to.prefix_len() == 0 || self.mesh.has_node_in(&route.to));
        let is_in_a_block = is_host(&route.to) && self.local.blocks.iter().any(|block| block.contains(&route.to));
        if leads_to_a_node || is_in_a_block || self.host.routes.may_add_uplink(route) || self.is_announced_in(&route.to)
        {
            self.dump_soon(Timer::Routes);
        }
        // It may have replaced one of berth's, or override it.
        if self.mesh.has_route(route.table, route.to) {
            self.after(SETTLE, Timer::Resync);
        }
    }

    pub(super) fn dump_soon(&mut self, timer: Timer) {
        self.timers.schedule(timer, self.host.next_dump.max(self.now + SETTLE));
    }

    /// Whether a notification shows the kernel to differ from the mesh.
    fn contradicts(&self, item: &Item, present: bool) -> bool {
        let is_ours = match item {
            Item::Route(route) => !route.belongs_to_a_veth(self.settings.export_table),
            Item::Neighbour(entry) | Item::Remote(entry) => self.tunnel_index() == Some(entry.device),
            Item::Address(..)
            | Item::NextHop(_)
            | Item::Group(_)
            | Item::Rule(_)
            | Item::MarkRule(_)
            | Item::Proxy(..) => true,
        };
        // The notice of a deleted neighbour has no MAC to match it by.
        let is_wanted = || match item {
            Item::Neighbour(entry) if !present => self.mesh.wants_neighbour(entry.device, entry.address),
            _ => self.mesh.wants(item),
        };
        is_ours && is_wanted() != present
    }
}
