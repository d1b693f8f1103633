//! Keeps each egress address's device, and the way from this node to its gateway.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::Result;
use berth_dataplane::netlink::Link;
use berth_proto::{
    condition::State,
    egress::{AddressStatus, EgressAddress, is_egress_id, vni_of},
    kernel::{CLAIM_METRIC, Item, NODE_METRIC, Neighbour, Route},
    net::Family,
    notice::Part,
    reason::Reason,
};

use super::{Routing, Timer};
use crate::{
    claims::messages::{Hold, Holder},
    egress::messages::Routed,
    health::update::Update,
    repair::RETRY,
    routing::{effect::RoutingEffect, messages::RoutingReport},
};

#[derive(Default)]
pub struct Egress {
    /// None until they are known.
    pub addresses: Option<BTreeSet<EgressAddress>>,
    /// Those that this node holds, and that its kernel has a grant for.
    pub served: BTreeSet<IpAddr>,
    pub renewals: usize,
    /// Whether the kernel has items that could not be judged before the addresses were known.
    pub has_leftovers: bool,
    device_failure: Option<String>,
    guard_failure: Option<String>,
    shown: (Option<Routed>, Vec<AddressStatus>),
}

impl Routing {
    pub(super) fn set_egress(&mut self, addresses: BTreeSet<EgressAddress>) {
        let has_devices = !addresses.is_empty() || self.egress_devices().next().is_some();
        self.egress.addresses = Some(addresses);
        self.guard_arp();
        self.read_grants();
        self.after(Duration::ZERO, Timer::Renew);
        if has_devices {
            self.survey(false);
        }
        self.plan_egress();
        if std::mem::take(&mut self.egress.has_leftovers) {
            self.rewrite();
        }
    }

    pub(super) fn egress_addresses(&self) -> impl Iterator<Item = EgressAddress> {
        self.egress.addresses.iter().flatten().copied()
    }

    pub(super) fn egress_devices(&self) -> impl Iterator<Item = &Link> {
        self.host.survey.links.values().filter(|link| link.is_for_egress())
    }

    /// The index of each address's device, where that is as it should be.
    fn right_devices(&self) -> BTreeMap<EgressAddress, u32> {
        let (Some((tunnel, _)), Some(addresses)) = (self.tunnel.device, &self.egress.addresses) else {
            return [].into();
        };
        let links: BTreeMap<_, _> = self.egress_devices().map(|link| (link.mac, link)).collect();
        let device = |it: &EgressAddress| {
            Some((*it, links.get(&it.mac()).filter(|link| tunnel.is_device_for(*it, link))?.index))
        };
        addresses.iter().filter_map(device).collect()
    }

    /// Every node has every device, so that the controller can try a node before it makes it a gateway.
    pub(super) fn keep_egress_devices(&mut self) {
        let Some(addresses) = &self.egress.addresses else { return };
        let (tunnel, right) = (self.tunnel.device.map(|(tunnel, _)| tunnel), self.right_devices());
        let names: BTreeSet<_> = addresses.iter().filter(|_| tunnel.is_some()).map(|it| it.device()).collect();
        let stale: Vec<_> =
            self.egress_devices().map(|link| link.name.clone()).filter(|it| !names.contains(it)).collect();
        let wanted: Vec<_> =
            addresses.iter().filter(|it| !right.contains_key(it)).filter_map(|it| Some((tunnel?, *it))).collect();
        if stale.is_empty() && wanted.is_empty() {
            self.see_egress_devices(Ok(()));
        } else {
            // The kernel's notifications bring the next survey.
            self.emit(RoutingEffect::KeepEgressDevices { stale, wanted });
        }
    }

    pub(super) fn see_egress_devices(&mut self, outcome: Result<()>) {
        self.egress.device_failure = outcome.err().map(|error| format!("{error:#}"));
        if self.egress.device_failure.is_some() {
            self.after(RETRY, Timer::Devices);
        }
        self.show_egress();
    }

    pub(super) fn guard_arp(&mut self) {
        self.emit(RoutingEffect::GuardArp(
            self.egress_addresses().map(|it| it.address).filter(IpAddr::is_ipv4).collect(),
        ));
    }

    pub(super) fn see_arp_guard(&mut self, outcome: Result<()>) {
        let is_needed = self.egress_addresses().any(|it| it.address.is_ipv4());
        let failure =
            outcome.err().filter(|_| is_needed).map(|error| format!("{error:#}; the kernel needs nftables for ARP"));
        if std::mem::replace(&mut self.egress.guard_failure, failure) != self.egress.guard_failure {
            self.show_egress();
        }
    }

    pub(super) fn egress_sysctls(&self) -> Vec<(String, &'static str)> {
        let tunnel = self.tunnel.device.map(|(tunnel, _)| tunnel);
        tunnel
            .iter()
            .flat_map(|tunnel| self.right_devices().into_keys().flat_map(|it| tunnel.sysctls_for(it)))
            .collect()
    }

    /// With whether it is this node's.
    pub(super) fn gateway_hold(&self, address: IpAddr) -> Option<(&Hold, bool)> {
        let claimed = self.mesh.claimed(&address.into())?;
        Some((claimed.placement.hold.as_ref().filter(|hold| hold.holder() == Holder::Gateway)?, claimed.is_here))
    }

    /// The tunnel's end on the gateway, if that is another node.
    pub(super) fn remote_gateway(&self, address: IpAddr) -> Option<IpAddr> {
        let ((hold, _), (tunnel, _)) = (self.gateway_hold(address)?, self.tunnel.device?);
        self.mesh.peer(&hold.node.name)?.address(Family::of(tunnel.endpoint))
    }

    /// Call when an address, a hold, a gateway's Node, a grant or a device may have changed.
    pub(super) fn plan_egress(&mut self) {
        let devices = self.right_devices();
        let addresses = self.egress_addresses().filter(|it| self.has_pods(it.family()) && self.this_node.is_some());
        let items = addresses.flat_map(|it| self.egress_items(it, devices.get(&it).copied())).collect();
        let delta = self.mesh.set_egress(items);
        self.write_unless_comparing(delta);
        self.show_egress();
    }

    /// Without a route in its table, a packet goes the usual way. There it is translated, or dropped for want of a grant.
    fn egress_items(&self, it: EgressAddress, device: Option<u32>) -> Vec<Item> {
        let Some(tunnel) = self.tunnel_index() else { return Vec::new() };
        let mut items = vec![self.mesh.rules().for_egress(it, self.settings.mark)];
        if let Some(gateway) = self.remote_gateway(it.address) {
            let (hop, mac) = (it.next_hop(), it.mac());
            let default = Route::new(it.family().everything(), NODE_METRIC);
            items.extend([
                Item::Remote(Neighbour { device: tunnel, address: gateway, mac }),
                Item::Neighbour(Neighbour { device: tunnel, address: hop, mac }),
                Item::Route(Route { table: it.id(), device: Some(tunnel), via: Some(hop), ..default }),
            ]);
        } else if device.is_some() && self.gateway_hold(it.address).is_some_and(|(_, is_here)| is_here) {
            // The kernel answers ARP and NDP only for an address that it would forward.
            items.push(Item::Route(Route { device, ..Route::new(it.address.into(), CLAIM_METRIC) }));
            let table = self.export_table().filter(|_| self.egress.served.contains(&it.address));
            items.extend(table.map(|table| Item::Route(Route::exported(table, it.address.into(), None))));
        }
        items
    }

    /// Whether an item that the kernel has may be there for an egress address.
    pub(super) fn is_for_egress(&self, item: &Item) -> bool {
        let is_device = |index| self.host.survey.links.get(&index).is_some_and(Link::is_for_egress);
        match item {
            Item::MarkRule(_) => true,
            Item::Remote(entry) | Item::Neighbour(entry) => vni_of(entry.mac).is_some(),
            Item::Route(route) if route.is_exported() => route.device.is_none() && berth_proto::net::is_host(&route.to),
            Item::Route(route) => is_egress_id(route.table) || route.device.is_some_and(is_device),
            _ => false,
        }
    }

    fn show_egress(&mut self) {
        let Some(addresses) = self.egress.addresses.clone().filter(|_| self.host.blocks.is_some()) else { return };
        let failure = self.egress.device_failure.clone().or(self.egress.guard_failure.clone());
        let state = failure.clone().map_or_else(State::in_sync, |why| State::no(Reason::KernelRefused, why));
        self.show(Update::Part(Part::Gateway, state));
        let status = |it: &EgressAddress| AddressStatus {
            address: it.address,
            device: it.device(),
            gateway: self.gateway_hold(it.address).map(|(hold, _)| hold.node.name.clone()),
            is_served_here: self.egress.served.contains(&it.address),
        };
        let statuses: Vec<_> = addresses.iter().map(status).collect();
        if self.egress.shown.1 != statuses {
            self.egress.shown.1.clone_from(&statuses);
            self.show(Update::EgressAddresses(statuses));
        }
        let tunnel = match (failure, self.tunnel.device) {
            (Some(why), _) => Err(why),
            _ if !self.knows_peers || self.this_node.is_none() => return,
            (None, None) if self.settings.tunnel_mode.is_none() => {
                Err("this node has no tunnel, because it runs with --no-node-routes".into())
            }
            (None, None) => Err(self.tunnel.failure.clone().unwrap_or("no device has this Node's address".into())),
            (None, Some(_)) if self.right_devices().len() < addresses.len() => return,
            (None, Some((tunnel, _))) => Ok(SocketAddr::new(tunnel.endpoint, tunnel.port)),
        };
        let routed = Routed { addresses, tunnel };
        if self.egress.shown.0.replace(routed.clone()).as_ref() != Some(&routed) {
            self.emit(RoutingEffect::Report(RoutingReport::Egress(routed)));
        }
    }
}
