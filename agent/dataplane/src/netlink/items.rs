//! Reads, adds and removes [`Item`]s.

use std::collections::BTreeSet;

use berth_proto::{
    attachment::is_host_interface,
    kernel::{BERTH_ID, DEFAULT_PROTOCOL, FIRST_RELEASE_PROTOCOL, Item, POD_METRIC, Route},
    net::Family,
};
use netlink_packet_route::RouteNetlinkMessage as Rtm;
use nix::errno::Errno;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};

use super::{
    addresses::{self, Role},
    connection::Netlink,
    neighbours,
    routes::{self, FoundRoute},
    rules,
};
use crate::socket::{Result, found};

/// A route that no packet takes, by which a later agent or a cleanup learns of an unusual `--route-protocol`.
fn marker() -> Route {
    Route { table: BERTH_ID, ..Route::new(Family::V4.address(0).into(), POD_METRIC) }
}

impl Netlink {
    /// Adds the item, or replaces the one in its slot.
    pub fn put(&mut self, item: &Item) -> Result<()> {
        let message = match item {
            Item::Route(route) => Rtm::NewRoute(routes::message(route, self.protocol)),
            Item::Neighbour(neighbour) => Rtm::NewNeighbour(neighbours::permanent(neighbour)),
            Item::Remote(remote) => Rtm::NewNeighbour(neighbours::remote(remote)),
            Item::Proxy(device, address) => Rtm::NewNeighbour(neighbours::proxy(*device, *address, self.protocol)),
            Item::Address(device, address) => return self.add_address(*device, *address, Role::Gateway),
            Item::NextHop(hop) => return self.put_next_hop(hop),
            Item::Group(group) => return self.put_group(group),
            Item::Rule(rule) => return self.create(Rtm::NewRule(rules::message(rule, self.protocol)), NLM_F_EXCL),
            Item::MarkRule(rule) => return self.create(Rtm::NewRule(rules::by_mark(rule, self.protocol)), NLM_F_EXCL),
        };
        self.change(message, NLM_F_CREATE | NLM_F_REPLACE)
    }

    /// Succeeds if the item is not there.
    pub fn remove(&mut self, item: &Item) -> Result<()> {
        let message = match item {
            Item::Route(route) => Rtm::DelRoute(routes::message(route, self.protocol)),
            Item::Neighbour(neighbour) => Rtm::DelNeighbour(neighbours::permanent(neighbour)),
            Item::Remote(remote) => Rtm::DelNeighbour(neighbours::remote(remote)),
            Item::Proxy(device, address) => Rtm::DelNeighbour(neighbours::proxy(*device, *address, self.protocol)),
            Item::Address(device, address) => Rtm::DelAddress(addresses::message(*device, *address)),
            Item::NextHop(hop) => return found(self.remove_next_hop(hop.id)).map(drop),
            Item::Group(group) => return found(self.remove_next_hop(group.id)).map(drop),
            Item::Rule(rule) => Rtm::DelRule(rules::message(rule, self.protocol)),
            Item::MarkRule(rule) => Rtm::DelRule(rules::by_mark(rule, self.protocol)),
        };
        match found(self.change(message, 0)) {
            Err(error) if error.errno == Errno::EADDRNOTAVAIL => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The proxy entries and rules that bear this connection's protocol.
    fn proxies_and_rules(&mut self) -> Result<Vec<Item>> {
        Ok(self.proxies()?.into_iter().chain(self.rules()?.0).collect())
    }

    /// berth's items other than routes.
    pub fn other_items(&mut self, tunnel: Option<u32>) -> Result<Vec<Item>> {
        let mut items = [self.proxies_and_rules()?, self.next_hops()?].concat();
        if let Some(device) = tunnel {
            items.extend(self.permanent_entries(device)?);
            items.extend(self.addresses_of(device, None)?.into_iter().map(|address| Item::Address(device, address)));
        }
        Ok(items)
    }

    /// All that berth has made under any protocol, with that protocol.
    ///
    /// A protocol that berth has left may be another program's now, so a route must have berth's shape as well.
    pub fn items_of_any_protocol(&mut self) -> Result<Vec<(Item, u8)>> {
        let links = self.links()?;
        let veths: BTreeSet<u32> = links.iter().filter(|it| is_host_interface(&it.name)).map(|it| it.index).collect();
        let is_to_a_pod = |found: &FoundRoute| found.route.device.is_some_and(|device| veths.contains(&device));
        let mut routes = self.routes(|it| {
            it.route.has_berths_shape(it.protocol)
                && (it.route.metric != POD_METRIC || it.route == marker() || is_to_a_pod(it))
        })?;
        // Other routes could be another program's.
        let is_telling = |it: &&FoundRoute| it.route.table == BERTH_ID || it.route.metric == POD_METRIC;
        let mut protocols = BTreeSet::from([FIRST_RELEASE_PROTOCOL, DEFAULT_PROTOCOL, self.protocol]);
        protocols.extend(routes.iter().filter(is_telling).map(|found| found.protocol));
        // Those that tell go last, so that work which is cut short can be taken up again.
        routes.sort_by_key(|found| is_telling(&found));
        let mut items: Vec<_> = self.next_hops()?.into_iter().map(|item| (item, self.protocol)).collect();
        for &protocol in &protocols {
            let theirs = Self::open()?.with_protocol(protocol).proxies_and_rules()?;
            items.extend(theirs.into_iter().map(|item| (item, protocol)));
        }
        routes.retain(|found| protocols.contains(&found.protocol));
        items.extend(routes.into_iter().map(|found| (Item::Route(found.route), found.protocol)));
        Ok(items)
    }

    /// Gives this connection's protocol to all that berth made under another. Each item is replaced in one step, or
    /// added before its twin goes, so no packet is lost. Returns each one's outcome.
    pub fn adopt(&mut self) -> Result<Vec<(Item, Result<()>)>> {
        let mut items = self.items_of_any_protocol()?;
        items.retain(|(_, protocol)| *protocol != self.protocol);
        let mut adopt = |item: &Item, former| {
            self.put(item)?;
            if matches!(item, Item::Rule(_) | Item::MarkRule(_)) {
                Self::open()?.with_protocol(former).remove(item)
            } else {
                Ok(())
            }
        };
        let outcomes = items.into_iter().map(|(item, former)| (item, adopt(&item, former))).collect();
        match self.protocol {
            DEFAULT_PROTOCOL | FIRST_RELEASE_PROTOCOL => self.remove(&Item::Route(marker()))?,
            _ => self.put(&Item::Route(marker()))?,
        }
        Ok(outcomes)
    }
}
