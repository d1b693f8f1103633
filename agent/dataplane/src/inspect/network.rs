//! The node's devices and routes as plain values. Aliases are left out: other programs keep what they like there.

use std::net::IpAddr;

use anyhow::Result;
use berth_proto::{
    kernel::{NODE_METRIC, UNREACHABLE_METRIC},
    net::Family,
};
use ipnet::IpNet;
use serde::Serialize;

use super::{Routes, pod_behind};
use crate::netlink::{FoundRoute, Netlink, survey::Survey, tunnel::Tunnel};

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Network {
    /// Those with a default route first.
    pub devices: Vec<Device>,
    pub routes: Vec<Route>,
    /// The blocks that berth's routes name.
    pub blocks: Vec<IpNet>,
    /// The MTU of the way to other nodes, before any tunnel header.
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

impl Network {
    pub fn read() -> Result<Self> {
        let mut host = Netlink::open()?;
        let (links, mut found) = (host.links()?, host.routes(|_| true)?);
        found.iter_mut().for_each(|it| it.ours = it.route.has_berths_shape(it.protocol));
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
