//! One EgressPolicy.

use std::{net::IpAddr, sync::Arc};

use berth_proto::{digest, egress::EgressAddress, hex};
use ipnet::IpNet;

use crate::network::{Ranges, Selector};

/// Link-local and multicast addresses. Another node would reach another host by them, such as its own metadata service.
const ON_THE_LINK: [&str; 5] = ["169.254.0.0/16", "224.0.0.0/4", "255.255.255.255/32", "fe80::/10", "ff00::/8"];

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub priority: i32,
    pub sources: Vec<Source>,
    pub destinations: Arc<Destinations>,
    pub action: Action,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Source {
    pub namespaces: Selector,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Masquerade,
    KeepSource,
    /// With those of its addresses that are allocated.
    Translate(Vec<EgressAddress>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Destinations {
    /// A digest of the ranges, so that policies with the same ones share a set.
    pub id: String,
    ranges: Ranges,
}

impl Destinations {
    /// `nets` is None for all.
    pub fn new(nets: Option<Vec<IpNet>>, except: impl IntoIterator<Item = IpNet>) -> Self {
        let except = Ranges::of(except.into_iter().chain(ON_THE_LINK.iter().filter_map(|net| net.parse().ok())));
        let nets = nets.unwrap_or_else(|| berth_proto::net::Family::BOTH.map(|it| it.everything()).into());
        let blocks: Vec<_> = IpNet::aggregate(&nets).into_iter().map(|net| Ranges::block(net, &except)).collect();
        let ranges = Ranges::union(blocks.iter().flat_map(Ranges::iter));
        let text: String = ranges.iter().map(|(first, last)| format!("{first}-{last},")).collect();
        Self { id: hex(&digest::<8>(&[text.as_bytes()])), ranges }
    }

    /// Inclusive, and in order.
    pub fn ranges(&self) -> impl Iterator<Item = (IpAddr, IpAddr)> {
        self.ranges.iter()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.ranges.contains(address)
    }
}
