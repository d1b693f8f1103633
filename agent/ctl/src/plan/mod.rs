//! `berth plan`: sizes a cluster's ranges offline.

mod json;
mod manifests;
mod text;

use std::io::Write;

use anyhow::{Result, anyhow};
use berth_api::crd::Address;
use berth_ipam::{
    sizing::{
        self, Blocks, MAX_NODES, MAX_SERVICES, PRIVATE, Request, Size, Workload,
        amount::{self, Milli},
    },
    supply::Settings,
};
use berth_proto::net::check_block;
use clap::{ArgGroup, value_parser};
use ipnet::{IpNet, Ipv4Net};

const EXAMPLES: &str = "Examples:
  berth plan --nodes 64
  berth plan --pod-range 10.64.0.0/18
  berth plan --services 50 --replicas 10 --pod-cpu 0.5 --pod-memory 1GB --node-cpu 6 --node-memory 12GB
  berth plan --nodes 500 --in-use 10.0.0.0/9,172.16.0.0/12 --pods-within 100.64.0.0/10
  berth plan --nodes 1000 --mean-pods 30 --blocks growing -o yaml | kubectl apply -f -";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    /// The manifests of the node-block class, its pool and the masquerade config.
    Yaml,
}

#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = ArgGroup::new("workload").multiple(true).conflicts_with("nodes")
    .requires_all(["services", "replicas", "pod_cpu", "pod_memory", "node_cpu", "node_memory"]))]
pub struct Args {
    /// The table and the JSON hold the same figures.
    #[arg(short, long, default_value = "table")]
    output: Format,

    /// The most nodes. Without it they follow from the workload, or else from --pod-range.
    #[arg(long, help_heading = "Size", value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_NODES))]
    nodes: Option<u64>,
    /// The most pods on one node: the kubelet's maxPods.
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = 110, value_parser = value_parser!(u64).range(1..=65534))]
    pods_per_node: u64,
    /// The most Services.
    #[arg(long, help_heading = "Size", value_name = "N", default_value_t = 1000, value_parser = value_parser!(u64).range(1..=MAX_SERVICES))]
    services: u64,
    /// Addresses to plan for each pod, so that a freed one can rest. GKE plans 2.
    #[arg(long, help_heading = "Size", value_name = "FACTOR", default_value = "2", value_parser = amount::headroom)]
    headroom: Milli,
    /// Leave room for this many percent more nodes and Services.
    #[arg(long, help_heading = "Size", value_name = "PERCENT", default_value_t = 0, value_parser = value_parser!(u64).range(..=1000))]
    growth: u64,

    /// The most pods behind each of the --services.
    #[arg(long, help_heading = "Workload", group = "workload", value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000))]
    replicas: Option<u64>,
    /// What a pod requests, such as 0.5 or 500m.
    #[arg(long, help_heading = "Workload", group = "workload", value_name = "CPUS", value_parser = amount::cpu)]
    pod_cpu: Option<Milli>,
    /// What a pod requests, such as 1GB or 512Mi.
    #[arg(long, help_heading = "Workload", group = "workload", value_name = "BYTES", value_parser = amount::memory)]
    pod_memory: Option<Milli>,
    /// What a node has for pods.
    #[arg(long, help_heading = "Workload", group = "workload", value_name = "CPUS", value_parser = amount::cpu)]
    node_cpu: Option<Milli>,
    /// What a node has for pods.
    #[arg(long, help_heading = "Workload", group = "workload", value_name = "BYTES", value_parser = amount::memory)]
    node_memory: Option<Milli>,

    /// What the pod range is sized for. Both kinds are compared.
    #[arg(long, help_heading = "Blocks", value_name = "KIND", default_value = "fixed")]
    blocks: Blocks,
    /// The pods on an average node. The default is the workload's, or else --pods-per-node.
    #[arg(long, help_heading = "Blocks", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    mean_pods: Option<u64>,
    /// The prefix length of a growing block.
    #[arg(long, help_heading = "Blocks", value_name = "LENGTH", default_value_t = 29, value_parser = value_parser!(u8).range(16..=31))]
    block_length: u8,
    /// The agent's flag of this name: the free addresses that a node with growing blocks keeps.
    #[arg(long, help_heading = "Blocks", value_name = "N", default_value_t = Settings::default().spare)]
    #[arg(value_parser = value_parser!(u32).range(1..=1024))]
    spare_addresses: u32,

    /// Ranges or addresses to stay clear of. Repeatable, or separated by commas.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = any_range)]
    in_use: Vec<IpNet>,
    /// Where ranges may lie, in order of preference. The default is RFC 1918's three.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = space)]
    within: Vec<Ipv4Net>,
    /// The same for the pod range alone, such as 100.64.0.0/10 or 240.0.0.0/4.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = space, conflicts_with = "pod_range")]
    pods_within: Vec<Ipv4Net>,
    /// Check this node range instead of choosing one.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_parser = range)]
    node_range: Option<Ipv4Net>,
    /// Check this pod range instead of choosing one.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_parser = range)]
    pod_range: Option<Ipv4Net>,
    /// Check this Service range instead of choosing one.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_parser = range)]
    service_range: Option<Ipv4Net>,
    /// Check this control-plane range instead of choosing one.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_parser = range)]
    control_plane_range: Option<Ipv4Net>,
    /// Networks that have a route to the pod range, and so need no masquerade.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = any_range)]
    routed: Vec<IpNet>,
}

/// Host bits are dropped, so that what `ip address` prints can be pasted.
fn any_range(text: &str) -> Result<IpNet, String> {
    Ok(text.trim().parse::<Address>()?.0.trunc())
}

fn space(text: &str) -> Result<Ipv4Net, String> {
    match text.trim().parse() {
        Ok(IpNet::V4(net)) => check_block(&net.into()).map(|()| net),
        Ok(IpNet::V6(_)) => Err("only IPv4 is planned; for IPv6, give each node a /64".into()),
        Err(_) => Err("write a CIDR, such as 10.64.0.0/18".into()),
    }
}

fn range(text: &str) -> Result<Ipv4Net, String> {
    space(text).and_then(|net| sizing::check_range(net).map(|()| net))
}

impl Args {
    fn workload(&self) -> Option<Workload> {
        Some(Workload {
            pods: self.services * self.replicas?,
            pod_cpu: self.pod_cpu?,
            pod_memory: self.pod_memory?,
            node_cpu: self.node_cpu?,
            node_memory: self.node_memory?,
        })
    }

    fn request(&self) -> Request {
        let v4 = |net: &IpNet| if let IpNet::V4(net) = net { Some(*net) } else { None };
        Request {
            size: self.nodes.map(Size::Nodes).or(self.workload().map(Size::Workload)).unwrap_or(Size::OfPodRange),
            pods_per_node: self.pods_per_node,
            mean_pods: self.mean_pods,
            services: self.services,
            headroom: self.headroom,
            growth: self.growth,
            blocks: self.blocks,
            block_length: self.block_length,
            spare: self.spare_addresses.into(),
            in_use: self.in_use.iter().filter_map(v4).collect(),
            within: if self.within.is_empty() { PRIVATE.into() } else { self.within.clone() },
            pods_within: self.pods_within.clone(),
            given: [self.node_range, self.pod_range, self.service_range, self.control_plane_range],
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let plan = sizing::plan(&args.request()).map_err(|why| anyhow!(why))?;
    let text = match args.output {
        Format::Table => text::render(&plan, args.pods_per_node),
        Format::Json => serde_json::to_string_pretty(&json::render(&plan, args.pods_per_node))? + "\n",
        Format::Yaml => manifests::render(&plan, &args.routed),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
