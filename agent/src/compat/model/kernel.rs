use std::{fmt, net::IpAddr};

use berth_node::routing::ip_rules::RulePlan;
use berth_proto::kernel as today;
pub use berth_proto::kernel::{
    BERTH_ID, CLAIM_METRIC, Element, MAIN_TABLE, NODE_METRIC, Neighbour, POD_METRIC, Set, TUNNEL, UNHELD_METRIC,
    UNREACHABLE_METRIC,
};
use ipnet::IpNet;

use crate::compat::convert::copy;

old_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    Route = today::Route {
        table: u32,
        to: IpNet,
        metric: u32,
        device: Option<u32>,
        via: Option<IpAddr>,
        source: Option<IpAddr>,
    }
    added { group: None }
}

impl Route {
    pub fn new(to: IpNet, metric: u32) -> Self {
        today::Route::new(to, metric).into()
    }

    pub fn same_hop(&self, other: &Self) -> bool {
        today::Route::same_hop(&copy(self), &copy(other))
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Item {
    Remote(Neighbour),
    Neighbour(Neighbour),
    Route(Route),
    Rule(IpNet),
    Proxy(u32, IpAddr),
}

impl Item {
    pub fn same_slot(&self, other: &Self) -> bool {
        today::Item::same_slot(&copy(self), &copy(other))
    }

    pub fn kind(&self) -> &'static str {
        today::Item::kind(&copy(self))
    }

    /// None for the kinds that are new.
    pub(in crate::compat) fn of(item: today::Item) -> Option<Self> {
        match item {
            today::Item::Remote(remote) => Some(Self::Remote(remote)),
            today::Item::Neighbour(neighbour) => Some(Self::Neighbour(neighbour)),
            today::Item::Route(route) => Some(Self::Route(route.into())),
            today::Item::Rule(rule) if rule.min_prefix.is_none() => Some(Self::Rule(rule.net)),
            today::Item::Proxy(device, address) => Some(Self::Proxy(device, address)),
            _ => None,
        }
    }
}

impl From<Item> for today::Item {
    fn from(item: Item) -> Self {
        match item {
            Item::Remote(remote) => Self::Remote(remote),
            Item::Neighbour(neighbour) => Self::Neighbour(neighbour),
            Item::Route(route) => Self::Route(route.into()),
            Item::Rule(block) => RulePlan::of_first_release().for_sources(block),
            Item::Proxy(device, address) => Self::Proxy(device, address),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        today::Item::from(*self).fmt(formatter)
    }
}
