use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_dataplane::{netlink::survey as today, socket::Result};
use berth_proto::kernel::MAIN_TABLE;
use ipnet::IpNet;

use super::{
    connection::{FoundRoute, Netlink},
    link::Link,
};
use crate::compat::{
    convert::{each, values},
    model::kernel::Route,
};

#[deprecated = "kept only for older programs"]
#[derive(Debug, Default)]
pub struct Survey {
    pub links: BTreeMap<u32, Link>,
    pub addresses: Vec<(u32, IpAddr)>,
    pub routes: Vec<Route>,
    pub uplinks: BTreeSet<u32>,
    pub held: BTreeMap<IpAddr, String>,
}

impl Survey {
    pub fn take(host: &mut Netlink, blocks: &[IpNet]) -> Result<Self> {
        let today::Survey { links, addresses, uplinks, held, .. } = today::Survey::take(host, blocks)?;
        // Today's survey keeps only the routes that berth needs, and this one had them all.
        let is_kept = |FoundRoute { route, ours, .. }: &FoundRoute| {
            let is_of_no_network =
                matches!(route.to, IpNet::V6(to) if to.addr().is_unicast_link_local() || to.addr().is_multicast());
            !ours && route.table == MAIN_TABLE && !is_of_no_network
        };
        let routes = host.routes(is_kept)?.into_iter().map(|found| found.route).collect();
        Ok(Self { links: values(links), addresses, routes, uplinks, held })
    }

    pub fn device_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.get(&self.addresses.iter().find(|(_, own)| *own == address)?.0)
    }

    pub fn mtu(&self, node_address: Option<IpAddr>) -> u32 {
        let today = today::Survey {
            links: values(self.links.clone()),
            addresses: self.addresses.clone(),
            routes: each(self.routes.clone()),
            uplinks: self.uplinks.clone(),
            ..today::Survey::default()
        };
        today.mtu(node_address)
    }
}
