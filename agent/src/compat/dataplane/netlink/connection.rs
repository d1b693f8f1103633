use std::{
    net::IpAddr,
    ops::{Deref, DerefMut},
};

use berth_dataplane::{
    netlink::{self as today, Filter},
    socket::Result,
};
use berth_proto::kernel::FIRST_RELEASE_PROTOCOL;

use super::link::Link;
use crate::compat::{
    convert::{copy, each, maybe},
    model::kernel::{Item, Route},
};

/// Its routes and rules bear the first release's protocol.
#[deprecated = "kept only for older programs"]
pub struct Netlink {
    today: today::Netlink,
}

impl Netlink {
    pub fn open() -> Result<Self> {
        Ok(Self { today: today::Netlink::open()?.with_protocol(FIRST_RELEASE_PROTOCOL) })
    }

    forward! {
        &mut self
        fn delete_link(name: &str) -> Result<()>;
        fn set_group(index: u32, group: u32) -> Result<()>;
        fn addresses(namespace: Option<i32>) -> Result<Vec<(u32, IpAddr)>>;
        fn delete_clsact(index: u32) -> Result<()>;
        fn filters(index: u32, ingress: bool) -> Result<Vec<Filter>>;
    }

    pub fn put(&mut self, item: &Item) -> Result<()> {
        self.today.put(&copy(item))
    }

    pub fn remove(&mut self, item: &Item) -> Result<()> {
        self.today.remove(&copy(item))
    }

    pub fn route_to(&mut self, to: IpAddr) -> Result<Option<FoundRoute>> {
        self.today.route_to(to).map(maybe)
    }

    pub fn routes(&mut self, keep: impl Fn(&FoundRoute) -> bool) -> Result<Vec<FoundRoute>> {
        self.today.routes(|found| keep(&copy(found))).map(each)
    }

    pub fn rules_and_entries(&mut self, tunnel: Option<u32>) -> Result<Vec<Item>> {
        Ok(self.today.other_items(tunnel)?.into_iter().filter_map(Item::of).collect())
    }

    pub fn link(&mut self, name: &str) -> Result<Option<Link>> {
        self.today.link(name).map(maybe)
    }

    pub fn link_at(&mut self, index: u32) -> Result<Option<Link>> {
        self.today.link_at(index).map(maybe)
    }

    pub fn links(&mut self) -> Result<Vec<Link>> {
        self.today.links().map(each)
    }
}

impl Deref for Netlink {
    type Target = today::Netlink;

    fn deref(&self) -> &Self::Target {
        &self.today
    }
}

impl DerefMut for Netlink {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.today
    }
}

#[deprecated = "kept only for older programs"]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FoundRoute {
    pub route: Route,
    pub ours: bool,
    pub devices: Vec<u32>,
}

impl From<today::FoundRoute> for FoundRoute {
    fn from(found: today::FoundRoute) -> Self {
        Self { route: found.route.into(), ours: found.ours, devices: found.devices().collect() }
    }
}

#[deprecated = "kept only for older programs"]
pub struct Namespace {
    pub(super) today: today::Namespace,
}

impl Namespace {
    pub fn open(path: &str) -> anyhow::Result<Self> {
        Ok(Self { today: today::Namespace::open(path, None)? })
    }

    forward! { &mut self fn has_link(name: &str) -> anyhow::Result<bool>; }
}
