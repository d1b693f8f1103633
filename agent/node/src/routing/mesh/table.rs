//! The claimed addresses that the mesh knows.

use std::collections::{BTreeMap, BTreeSet};

use berth_proto::kernel::{Item, Member};
use ipnet::IpNet;

use crate::claims::placement::Placement;

/// A placement as this node sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claimed {
    pub placement: Placement,
    pub is_here: bool,
    /// The device on which this node answers for it.
    pub uplink: Option<u32>,
}

#[derive(Debug)]
pub(super) struct Entry {
    pub claimed: Claimed,
    pub items: Box<[Item]>,
    pub members: Box<[Member]>,
}

#[derive(Debug, Default)]
pub(super) struct Table {
    pub entries: BTreeMap<IpNet, Entry>,
    pub by_node: BTreeSet<(String, IpNet)>,
    pub here: BTreeSet<IpNet>,
    /// Whether the entries in `here` were planned for a mesh with a tunnelled node.
    pub tunnels: bool,
}
