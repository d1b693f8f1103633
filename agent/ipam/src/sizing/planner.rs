//! Turns a request into a plan: how large each range must be, and what it then serves.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::{
    layout::{Need, place},
    request::{Blocks, MAX_NODES, MAX_SERVICES, Purpose, Request, Size},
    space::{Space, Taken, length_for, size},
    workload::Fit,
};
use crate::block::static_band_len;

/// Clouds keep a subnet's first two addresses and its last two.
const SUBNET_RESERVED: u64 = 4;
const CONTROL_PLANE_LENGTH: u8 = 28;

/// What one way of giving out blocks costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    pub blocks: Blocks,
    pub block_length: u8,
    /// The addresses that a node holds at the mean load. With growing blocks it is an upper estimate.
    pub held: u64,
    /// The addresses of the pod range that are set aside for each node.
    pub budget: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Range {
    pub purpose: Purpose,
    pub cidr: Ipv4Net,
    /// How many nodes, Services or control-plane hosts it has room for. The pod range counts nodes.
    pub serves: u64,
    /// The pod range's are those of its first block.
    pub bands: Bands,
}

/// A range's static and dynamic band, as the first and last address of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Bands {
    #[serde(rename = "static")]
    pub lower: Option<[Ipv4Addr; 2]>,
    #[serde(rename = "dynamic")]
    pub upper: [Ipv4Addr; 2],
}

impl Bands {
    /// The bands of a range that gives out all but its first and last `margin` addresses.
    fn new(cidr: Ipv4Net, margin: u32) -> Self {
        let (base, last) = (cidr.network().to_bits(), cidr.broadcast().to_bits() - margin);
        let len = static_band_len(size(cidr.prefix_len()).into()) as u32;
        let split = if len == 0 { base + margin } else { base + len + 1 };
        Self {
            lower: (len > 0).then(|| [base + margin, base + len].map(Ipv4Addr::from)),
            upper: [split, last].map(Ipv4Addr::from),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    /// How the workload fills a node, if one was given.
    pub fit: Option<Fit>,
    /// The counts of nodes and Services include the room for growth.
    pub nodes: u64,
    pub services: u64,
    pub mean_pods: u64,
    /// In the order of [`Purpose::ALL`].
    pub ranges: [Range; 4],
    /// Fixed, then growing.
    pub schemes: [Scheme; 2],
    pub chosen: Scheme,
    pub offers: Vec<Offer>,
}

/// Where else the pod range could lie.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub within: Ipv4Net,
    /// None if there is no room.
    pub cidr: Option<Ipv4Net>,
}

impl Plan {
    pub fn counts(&self) -> Counts {
        Counts { fit: self.fit, nodes: self.nodes, services: self.services, mean_pods: self.mean_pods }
    }

    pub fn cidr(&self, purpose: Purpose) -> Ipv4Net {
        self.ranges[purpose as usize].cidr
    }

    /// The share of the addresses that nodes hold at the mean load which pods use.
    pub fn percent_in_use(&self, scheme: Scheme) -> u64 {
        self.mean_pods * 100 / scheme.held
    }

    pub fn pod_range_length(&self, scheme: Scheme) -> Option<u8> {
        length_for(scheme.budget * self.nodes)
    }
}

impl Request {
    fn schemes(&self, mean: u64) -> [Scheme; 2] {
        // A podCIDR loses its first and last address.
        let fixed = self.headroom.times(self.pods_per_node).max(self.pods_per_node + 2).next_power_of_two();
        // Nodes differ, so each may have just taken a block for the sake of one address.
        let holds = |pods: u64| pods + self.spare + size(self.block_length) - 1;
        let budget = holds(self.headroom.times(mean).min(self.pods_per_node));
        [
            Scheme { blocks: Blocks::Fixed, block_length: 32 - fixed.ilog2() as u8, held: fixed, budget: fixed },
            Scheme { blocks: Blocks::Growing, block_length: self.block_length, held: holds(mean), budget },
        ]
    }

    fn grown(&self, count: u64) -> u64 {
        (count * (100 + self.growth)).div_ceil(100)
    }
}

/// How large the cluster is, in either family.
#[derive(Clone, Copy, Debug)]
pub struct Counts {
    pub fit: Option<Fit>,
    pub nodes: u64,
    pub services: u64,
    pub mean_pods: u64,
}

impl Request {
    /// `of_pod_range` gets the mean pods, and says how many nodes the given pod range serves, if there is one.
    pub(super) fn counts(&self, of_pod_range: impl FnOnce(u64) -> Option<u64>) -> Result<Counts, String> {
        let most = self.pods_per_node;
        let fit = match &self.size {
            Size::Workload(workload) => Some(workload.fit(most)?),
            _ => None,
        };
        let mean_pods = self.mean_pods.or(fit.map(|fit| fit.pods.div_ceil(fit.nodes))).unwrap_or(most);
        if mean_pods > most {
            return Err(format!(
                "--mean-pods {mean_pods} is above --pods-per-node {most}; lower the one or raise the other"
            ));
        }
        let nodes = match (&self.size, fit, of_pod_range(mean_pods)) {
            (Size::Nodes(nodes), ..) => self.grown(*nodes),
            (_, Some(fit), _) => self.grown(fit.nodes.min(MAX_NODES + 1)),
            (.., Some(nodes)) => nodes.clamp(1, MAX_NODES),
            _ => return Err("say how large the cluster is, with --nodes, a workload or --pod-range".into()),
        };
        let services = self.grown(self.services);
        for (count, limit, what) in [(nodes, MAX_NODES, "nodes"), (services, MAX_SERVICES, "Services")] {
            if count > limit {
                return Err(format!(
                    "the plan needs more than {limit} {what}, which is its limit; plan several clusters"
                ));
            }
        }
        Ok(Counts { fit, nodes, services, mean_pods })
    }
}

/// The IPv4 ranges.
pub fn plan(request: &Request) -> Result<Plan, String> {
    let (pod_range, kind) = (request.given[Purpose::Pods as usize], request.blocks as usize);
    let Counts { fit, nodes, services, mean_pods } =
        request.counts(|mean| Some(size(pod_range?.prefix_len()) / request.schemes(mean)[kind].budget))?;
    let schemes = request.schemes(mean_pods);
    let chosen = schemes[kind];
    let need = |purpose, count, each, reserved, longest| Need { purpose, count, each, reserved, longest };
    let needs = [
        need(Purpose::Nodes, nodes, 1, SUBNET_RESERVED, 29),
        need(Purpose::Pods, nodes, chosen.budget, 0, chosen.block_length),
        need(Purpose::Services, services, 1, 2, 28),
        need(Purpose::ControlPlane, 1, 1, SUBNET_RESERVED, CONTROL_PLANE_LENGTH),
    ];
    let cidrs = place(request, &needs)?;
    let ranges = needs.map(|need| {
        let cidr = cidrs[need.purpose as usize];
        let bands = match need.purpose {
            Purpose::Pods => {
                let block = Ipv4Net::new_assert(cidr.network(), chosen.block_length);
                Bands::new(block, (chosen.blocks == Blocks::Fixed).into())
            }
            _ => Bands::new(cidr, need.reserved as u32 / 2),
        };
        Range { purpose: need.purpose, cidr, serves: need.serves(cidr), bands }
    });
    let [node_range, pods, service_range, control_plane] = cidrs;
    let others = Taken::new(request.in_use.iter().copied().chain([node_range, service_range, control_plane]));
    let offers = Space::OFFERED.into_iter().filter(|(space, _)| *space != Space::of(pods));
    let offers =
        offers.map(|(_, within)| Offer { within, cidr: others.first_free(&[within], pods.prefix_len()) }).collect();
    Ok(Plan { fit, nodes, services, mean_pods, ranges, schemes, chosen, offers })
}
