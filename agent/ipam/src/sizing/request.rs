//! What the user of `berth plan` asks for.

use ipnet::Ipv4Net;

use super::{amount::Milli, workload::Workload};

pub const MAX_NODES: u64 = 1_000_000;
/// What fits a /12, the largest Service range that every version of Kubernetes takes.
pub const MAX_SERVICES: u64 = (1 << 20) - 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Nodes,
    Pods,
    Services,
    ControlPlane,
}

impl Purpose {
    pub const ALL: [Self; 4] = [Self::Nodes, Self::Pods, Self::Services, Self::ControlPlane];

    /// Its flag is this name with `-range`.
    pub fn name(self) -> &'static str {
        ["node", "pod", "service", "control-plane"][self as usize]
    }

    /// Its key in JSON.
    pub fn key(self) -> &'static str {
        ["nodes", "pods", "services", "controlPlane"][self as usize]
    }

    /// A count with the unit that this range serves, such as "3 nodes".
    pub fn count(self, count: u64) -> String {
        let unit = ["node", "node", "Service", "host"][self as usize];
        format!("{count} {unit}{}", if count == 1 { "" } else { "s" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, clap::ValueEnum)]
#[serde(rename_all = "camelCase")]
pub enum Blocks {
    /// One block for each node, large enough for its most pods.
    Fixed,
    /// Small blocks, which a node takes and returns as its pods come and go.
    Growing,
}

#[derive(Clone, Debug)]
pub enum Size {
    Nodes(u64),
    Workload(Workload),
    /// As many nodes as the given pod range serves.
    OfPodRange,
}

/// The caller bounds each number, so that no product of them overflows.
#[derive(Clone, Debug)]
pub struct Request {
    pub size: Size,
    pub pods_per_node: u64,
    pub mean_pods: Option<u64>,
    pub services: u64,
    /// Addresses for each pod.
    pub headroom: Milli,
    /// More nodes and Services to leave room for, in percent.
    pub growth: u64,
    pub blocks: Blocks,
    /// The prefix length of a growing block.
    pub block_length: u8,
    /// The free addresses that a node with growing blocks keeps.
    pub spare: u64,
    pub in_use: Vec<Ipv4Net>,
    pub within: Vec<Ipv4Net>,
    pub pods_within: Vec<Ipv4Net>,
    /// In the order of [`Purpose::ALL`].
    pub given: [Option<Ipv4Net>; 4],
}
