//! The node's devices and routes as plain values. Aliases are left out: other programs keep what they like there.

use std::{cell::Cell, net::IpAddr};

use anyhow::Result;
use berth_proto::{
    kernel::{NODE_METRIC, UNREACHABLE_METRIC},
    net::{Family, is_host, overlap},
};
use ipnet::IpNet;
use serde::Serialize;

use super::{pods::pod_behind, routes::Routes};
use crate::netlink::{FoundRoute, Netlink, survey::Survey, tunnel::Tunnel};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// Those with a default route first.
    pub devices: Vec<Device>,
    /// All of berth's, and a bounded number of other programs'.
    pub routes: Vec<Route>,
    /// The blocks that berth's routes name.
    pub blocks: Vec<IpNet>,
    /// The MTU of the path to other nodes, before any tunnel header.
    pub mtu: u32,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    pub name: String,
    pub kind: String,
    pub mtu: u32,
    pub up: bool,
    pub addresses: Vec<IpNet>,
    /// It has a default route, or berth's route to another node.
    pub is_uplink: bool,
    pub pod: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Route {
    pub table: u32,
    pub to: IpNet,
    pub metric: u32,
    pub device: Option<String>,
    pub via: Option<IpAddr>,
    pub ours: bool,
}

/// Another daemon may hold a million routes, so only the first of them are kept, and those that can matter to berth.
fn read_routes(host: &mut Netlink) -> Result<Vec<FoundRoute>> {
    const MAX_FOREIGN: usize = 10_000;
    let is_ours = |it: &FoundRoute| it.route.has_berths_shape(it.protocol);
    let own = host.routes(is_ours)?;
    let blocks: Vec<_> = own.iter().filter(|it| it.route.metric == UNREACHABLE_METRIC).map(|it| it.route.to).collect();
    let counts = [const { Cell::new(0) }; 3];
    let mut found = host.routes(|it| {
        let to = &it.route.to;
        let is_attached_network = !is_host(to) && it.hops.iter().any(|(_, gateway)| gateway.is_none());
        // Each class has its own limit, so that a flood of one cannot hide another.
        let count = match to.prefix_len() == 0 || blocks.iter().any(|block| overlap(block, to)) {
            true => &counts[0],
            false if is_attached_network => &counts[1],
            false => &counts[2],
        };
        is_ours(it) || count.replace(count.get() + 1) < MAX_FOREIGN
    })?;
    // No packet takes these.
    found.retain(|it| !it.route.is_exported());
    found.iter_mut().for_each(|it| it.ours = is_ours(it));
    Ok(found)
}

impl Network {
    pub fn read() -> Result<Self> {
        let mut host = Netlink::open()?;
        let (links, found) = (host.links()?, read_routes(&mut host)?);
        let mut routes = Routes::open()?;
        let mut addresses = routes.addresses(Family::V4)?;
        addresses.extend(routes.addresses(Family::V6).unwrap_or_default());

        let devices_of = |keep: &dyn Fn(&FoundRoute) -> bool| -> Vec<u32> {
            found.iter().filter(|it| keep(it)).flat_map(FoundRoute::devices).collect()
        };
        let defaults = devices_of(&|it| it.route.to.prefix_len() == 0);
        let to_nodes = devices_of(&|it| it.ours && it.route.metric == NODE_METRIC);
        let survey = Survey::take(&mut host, &[])?;
        let direct = to_nodes.iter().filter_map(|index| survey.links.get(index)).map(|link| link.mtu).min();
        let mtu = survey.mtu(Tunnel::endpoint_of(&mut host)?).max(direct.unwrap_or(0));

        let name = |index: u32| links.iter().find(|link| link.index == index).map(|link| link.name.clone());
        let routes = found.iter().map(|it| Route {
            table: it.route.table,
            to: it.route.to,
            metric: it.route.metric,
            device: it.devices().next().and_then(name),
            via: it.route.via,
            ours: it.ours,
        });
        let routes: Vec<Route> = routes.collect();
        let blocks = routes.iter().filter(|it| it.ours && it.metric == UNREACHABLE_METRIC).map(|it| it.to).collect();
        let mut links: Vec<_> = links.iter().collect();
        links.sort_by_key(|link| !defaults.contains(&link.index));
        let devices = links.into_iter().map(|link| Device {
            name: link.name.clone(),
            kind: link.kind.clone(),
            mtu: link.mtu,
            up: link.running,
            addresses: addresses.iter().filter(|it| it.device == link.index).map(|it| it.net).collect(),
            is_uplink: defaults.contains(&link.index) || to_nodes.contains(&link.index),
            pod: pod_behind(link).map(|pod| pod.name),
        });
        Ok(Self { devices: devices.collect(), routes, blocks, mtu })
    }
}
