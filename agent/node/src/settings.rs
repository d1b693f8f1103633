//! All that the agent does beyond masquerading, as its flags set it.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use berth_dataplane::{fastpath, netlink::Netlink};
use berth_ipam::supply;

use crate::{
    history, network_policy,
    routing::{messages::RoutingSettings, peers::NodeFacts},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FastPathMode {
    Auto,
    On,
    Off,
}

pub struct PodSettings {
    pub state_dir: PathBuf,
    pub socket: PathBuf,
    /// None in a cluster.
    pub standalone: Option<Standalone>,
    pub fast_path_mode: FastPathMode,
    pub fast_path: fastpath::Settings,
    pub routing: RoutingSettings,
    pub route_protocol: u8,
    pub growth: supply::Settings,
    /// None without a cluster.
    pub network_policy: Option<network_policy::Settings>,
    /// False where nothing watches EgressPolicies for the agent.
    pub has_egress_policy: bool,
    /// None where nothing is to be recorded.
    pub history: Option<history::Settings>,
}

impl PodSettings {
    pub(crate) fn open_netlink(&self) -> Result<Netlink> {
        let host = Netlink::open().context("cannot open a netlink socket")?;
        Ok(host.with_protocol(self.route_protocol).with_export_table(self.routing.export_table))
    }
}

/// What the flags say in place of the Nodes.
pub struct Standalone {
    pub node: NodeFacts,
    pub peers: BTreeMap<String, NodeFacts>,
}

#[derive(Clone, Copy, Debug)]
pub enum MetricsAddress {
    Fixed(SocketAddr),
    /// This port on the Node's address, once it has one.
    OfNode(u16),
}
