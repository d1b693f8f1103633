//! `berth plan`: sizes a cluster's ranges offline.

mod families;
mod json;
mod manifests;
mod text;

use std::io::Write;

use anyhow::{Result, anyhow};
use berth_api::crd::Address;
use berth_ipam::{
    sizing::{
        self, Blocks, Counts, MAX_NODES, MAX_SERVICES, PRIVATE, Plan, Purpose, Request, Size, Workload,
        amount::{self, Milli},
        ipv6::{self, Ipv6Plan, Ipv6Request},
    },
    supply::Settings,
};
use berth_proto::net::check_block;
use clap::{ArgGroup, value_parser};
use families::Families;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

const EXAMPLES: &str = "Examples:
  berth plan --nodes 64
  berth plan --pod-range 10.64.0.0/18
  berth plan --services 50 --replicas 10 --pod-cpu 0.5 --pod-memory 1GB --node-cpu 6 --node-memory 12GB
  berth plan --nodes 500 --in-use 10.0.0.0/9,172.16.0.0/12 --pods-within 100.64.0.0/10
  berth plan --nodes 64 --ip-families dual --within fd12:3456:789a::/48
  berth plan --nodes 1000 --mean-pods 30 --blocks growing -o yaml > plan.yaml";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    /// The manifests of the node-block classes, their pools and the masquerade config.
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

    /// The address families to plan. The default is those of the ranges and spaces that you give, or else IPv4.
    #[arg(long, value_name = "FAMILY", value_delimiter = ',', ignore_case = true)]
    ip_families: Vec<Families>,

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

    /// What the IPv4 pod range is sized for. Both kinds are compared.
    #[arg(long, help_heading = "Blocks", value_name = "KIND", default_value = "fixed")]
    blocks: Blocks,
    /// The pods on an average node. The default is the workload's, or else --pods-per-node.
    #[arg(long, help_heading = "Blocks", value_name = "N", value_parser = value_parser!(u64).range(1..))]
    mean_pods: Option<u64>,
    /// The prefix length of a growing block.
    #[arg(long, help_heading = "Blocks", value_name = "LENGTH", default_value_t = 29, value_parser = value_parser!(u8).range(16..=31))]
    block_length: u8,
    /// The prefix length of a node's one IPv6 block.
    #[arg(long, help_heading = "Blocks", value_name = "LENGTH", default_value_t = 64, value_parser = value_parser!(u8).range(48..=126))]
    ipv6_block_length: u8,
    /// The agent's flag of this name: the free addresses that a node with growing blocks keeps.
    #[arg(long, help_heading = "Blocks", value_name = "N", default_value_t = Settings::default().spare)]
    #[arg(value_parser = value_parser!(u32).range(1..=1024))]
    spare_addresses: u32,

    /// Ranges or addresses to stay clear of. Repeatable, or separated by commas.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = any_range)]
    in_use: Vec<IpNet>,
    /// Where ranges may lie, in order of preference. The defaults are RFC 1918's three, and fd00::/8.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = space)]
    within: Vec<IpNet>,
    /// The same for the pod range alone, such as 100.64.0.0/10 or 240.0.0.0/4.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = space)]
    pods_within: Vec<IpNet>,
    /// Check this node range instead of choosing one. Give one for each family.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = range)]
    node_range: Vec<IpNet>,
    /// Check this pod range instead of choosing one. Give one for each family.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = range)]
    pod_range: Vec<IpNet>,
    /// Check this Service range instead of choosing one. Give one for each family.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = range)]
    service_range: Vec<IpNet>,
    /// Check this IPv4 control-plane range instead of choosing one.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = range)]
    control_plane_range: Vec<IpNet>,
    /// Networks that have a route to the pod range, and so need no masquerade.
    #[arg(long, help_heading = "Ranges", value_name = "CIDR", value_delimiter = ',', value_parser = any_range)]
    routed: Vec<IpNet>,
}

/// Host bits are dropped, so that what `ip address` prints can be pasted.
fn any_range(text: &str) -> Result<IpNet, String> {
    Ok(text.trim().parse::<Address>()?.0.trunc())
}

fn space(text: &str) -> Result<IpNet, String> {
    let net = text.trim().parse().map_err(|_| "write a CIDR, such as 10.64.0.0/18 or fd00:10::/48")?;
    check_block(&net).map(|()| net)
}

fn range(text: &str) -> Result<IpNet, String> {
    space(text).and_then(|net| v4(&net).map_or(Ok(()), sizing::check_range).map(|()| net))
}

fn v4(net: &IpNet) -> Option<Ipv4Net> {
    if let IpNet::V4(net) = net { Some(*net) } else { None }
}

fn v6(net: &IpNet) -> Option<Ipv6Net> {
    if let IpNet::V6(net) = net { Some(*net) } else { None }
}

/// The ranges of one family, or else `default`.
fn among<T: Copy>(nets: &[IpNet], of_family: fn(&IpNet) -> Option<T>, default: &[T]) -> Vec<T> {
    Some(Vec::from_iter(nets.iter().filter_map(of_family))).filter(|it| !it.is_empty()).unwrap_or(default.into())
}

/// A plan has at least one of the two.
struct Plans {
    counts: Counts,
    ipv4: Option<Plan>,
    ipv6: Option<Ipv6Plan>,
}

impl Plans {
    /// IPv4's first, as Kubernetes makes the first family the primary one.
    fn cidrs(&self, purpose: Purpose) -> Vec<IpNet> {
        let ipv4 = self.ipv4.as_ref().map(|plan| plan.cidr(purpose).into());
        ipv4.into_iter().chain(self.ipv6.as_ref().map(|plan| plan.cidr(purpose).into())).collect()
    }

    /// Each family's pod range, and the prefix length of its blocks.
    fn pod_ranges(&self) -> impl Iterator<Item = (IpNet, u8)> {
        let lengths =
            [self.ipv4.as_ref().map(|it| it.chosen.block_length), self.ipv6.as_ref().map(|it| it.block_length)];
        self.cidrs(Purpose::Pods).into_iter().zip(lengths.into_iter().flatten())
    }
}

impl Args {
    /// In the order of [`Purpose::ALL`].
    fn given(&self) -> [&[IpNet]; 4] {
        [&self.node_range, &self.pod_range, &self.service_range, &self.control_plane_range]
    }

    fn plans(&self) -> Result<Plans, String> {
        let ([has_ipv4, has_ipv6], mut request) = (families::chosen(self)?, self.request());
        if matches!((&request.size, &self.pod_range[..]), (Size::OfPodRange, [IpNet::V6(_)])) {
            let Counts { nodes, services, .. } = ipv6::plan(&request, &self.ipv6_request(), None)?.counts;
            request = Request { size: Size::Nodes(nodes), services, growth: 0, ..request };
        }
        let ipv4 = has_ipv4.then(|| sizing::plan(&request)).transpose()?;
        let counts = ipv4.as_ref().map(Plan::counts);
        let ipv6 = has_ipv6.then(|| ipv6::plan(&request, &self.ipv6_request(), counts)).transpose()?;
        Ok(Plans { counts: counts.or(ipv6.as_ref().map(|it| it.counts)).ok_or("give --ip-families")?, ipv4, ipv6 })
    }

    fn ipv6_request(&self) -> Ipv6Request {
        Ipv6Request {
            block_length: self.ipv6_block_length,
            in_use: among(&self.in_use, v6, &[]),
            within: among(&self.within, v6, &[ipv6::UNIQUE_LOCAL]),
            pods_within: among(&self.pods_within, v6, &[]),
            given: ipv6::PURPOSES.map(|purpose| self.given()[purpose as usize].iter().find_map(v6)),
        }
    }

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
            in_use: among(&self.in_use, v4, &[]),
            within: among(&self.within, v4, &PRIVATE),
            pods_within: among(&self.pods_within, v4, &[]),
            given: self.given().map(|nets| nets.iter().find_map(v4)),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    let plan = args.plans().map_err(|why| anyhow!(why))?;
    let text = match args.output {
        Format::Table => text::render(&plan, args.pods_per_node),
        Format::Json => serde_json::to_string_pretty(&json::render(&plan, args.pods_per_node))? + "\n",
        Format::Yaml => manifests::render(&plan, &args.routed),
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
