//! The flags of `berth agent`.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, ensure};
use berth_ctl::{
    history::time,
    ip_masq_agent::{GoSwitch, MasqArgs},
    location::{self, Location},
};
use berth_dataplane::fastpath::{self, Hook};
use berth_ipam::{sizing::amount, supply::Settings};
use berth_node::{
    history,
    network_policy::{self, Mode},
    routing::{
        messages::RoutingSettings,
        peers::{NodeFacts, TunnelMode},
    },
    rules,
    settings::{FastPathMode, MetricsAddress, PodSettings, Standalone},
};
use berth_policy::masquerade::{Options, Translation, duration};
use berth_proto::{
    kernel::{DEFAULT_PROTOCOL, FIRST_RELEASE_PROTOCOL, is_usable_for_export, is_usable_protocol},
    names::is_plain,
    net::{IPV6_MIN_MTU, overlap, parse_block},
};
use clap::{ArgAction, ValueEnum};
use ipnet::IpNet;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run without Kubernetes, and give pods addresses from this block. Repeatable.
    #[arg(long, env = "BERTH_POD_CIDR", value_name = "CIDR", value_delimiter = ',', value_parser = parse_block)]
    pod_cidr: Vec<IpNet>,

    /// With --pod-cidr: this node's own address, for the tunnel. Repeatable.
    #[arg(long, env = "BERTH_NODE_ADDRESS", value_name = "ADDRESS", value_delimiter = ',', requires = "pod_cidr")]
    node_address: Vec<IpAddr>,

    /// With --pod-cidr: another node's addresses and blocks. Repeatable.
    #[arg(long, env = "BERTH_PEER", value_name = "ADDRESSES=CIDRS", value_delimiter = ';', requires = "pod_cidr")]
    peer: Vec<NodeFacts>,

    /// The name of this node's Node object, whose podCIDRs the agent uses as blocks [default: the host name].
    #[arg(long, env = "BERTH_NODE_NAME", value_name = "NAME")]
    node_name: Option<String>,

    #[command(flatten)]
    pub location: Location,

    /// Where to serve the status page, /status, /metrics, /healthz and /readyz.
    #[arg(long, env = "BERTH_LISTEN", value_name = "ADDRESS:PORT", default_value = "127.0.0.1:9742")]
    pub listen: SocketAddr,

    /// Where to serve only /metrics, for Prometheus. With []:PORT, listen on the Node's address once it has one.
    #[arg(long, env = "BERTH_METRICS_LISTEN", value_name = "ADDRESS:PORT")]
    #[arg(value_parser = metrics_address)]
    pub metrics_listen: Option<MetricsAddress>,

    /// The masquerade config file to watch. In a cluster, the agent watches the ConfigMap instead.
    #[arg(long, env = "BERTH_MASQ_CONFIG", value_name = "PATH", default_value = "/etc/config/ip-masq-agent")]
    masq_config: PathBuf,

    /// Only masquerade, as a replacement for ip-masq-agent. Another CNI plugin networks the pods.
    #[arg(long, env = "BERTH_MASQUERADE_ONLY", default_value = "false", action = ArgAction::Set, go_switch())]
    pub masquerade_only: bool,

    /// How to handle NetworkPolicy and ClusterNetworkPolicy. `audit` reports denied traffic without dropping it.
    /// `off` leaves both kinds to another policy engine.
    #[arg(long, env = "BERTH_NETWORK_POLICY", default_value = "enforce")]
    network_policy: NetworkPolicy,

    /// Which flows to log. `denied` logs the flows that network policy denies. `translated` also records each
    /// connection whose source this node translates, for `berth history`.
    #[arg(long, env = "BERTH_FLOW_LOG", default_value = "denied")]
    flow_log: FlowLog,
    /// How long to keep the records of `berth history`.
    #[arg(long, env = "BERTH_HISTORY_AGE", value_name = "DURATION", default_value = "30d", value_parser = history_age)]
    history_age: Duration,
    /// The most disk space for those records. A quarter is for addresses, and the rest for the flow log.
    #[arg(long, env = "BERTH_HISTORY_SIZE", value_name = "BYTES", default_value = "256Mi", value_parser = history_size)]
    history_size: u64,

    /// Whether to forward established flows with eBPF. If the kernel cannot run the fast path, `auto` continues with
    /// nftables alone, and `on` makes the agent exit.
    #[arg(long, env = "BERTH_FAST_PATH", default_value = "auto")]
    fast_path: FastPath,

    /// The one bit of the packet mark that berth uses.
    #[arg(long, env = "BERTH_FAST_PATH_MARK", value_name = "BIT", default_value = "0x1000", value_parser = mark)]
    fast_path_mark: u32,

    /// How many IPv6 leases the fast path can store, as a power of two. IPv4 gets twice as many. A lease records how
    /// to forward one direction of a flow.
    #[arg(long, env = "BERTH_FAST_PATH_FLOWS", value_name = "COUNT", default_value = "32768", value_parser = flows)]
    fast_path_flows: u32,

    /// How the fast path's eBPF programs attach to devices. `auto` uses TCX from Linux 6.6, and clsact before that.
    #[arg(long, env = "BERTH_FAST_PATH_HOOK", default_value = "auto")]
    fast_path_hook: FastPathHook,

    /// When to send pod traffic through the VXLAN tunnel. `auto` uses a direct route to nodes on the same link, and
    /// the tunnel to all others. In every mode, the node accepts both direct and tunnelled traffic.
    #[arg(long, env = "BERTH_TUNNEL", default_value = "auto")]
    tunnel: Tunnel,

    /// The tunnel's UDP port. It must be the same on every node.
    #[arg(long, env = "BERTH_VXLAN_PORT", value_name = "PORT", default_value = "4789")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    vxlan_port: u16,

    /// Make no routes or tunnel to other nodes. Use this if the cloud routes pod traffic between nodes.
    #[arg(long, env = "BERTH_NO_NODE_ROUTES", default_value = "false", action = ArgAction::Set, go_switch())]
    pub no_node_routes: bool,

    /// The protocol number that marks berth's routes and routing rules. If you change it, the agent takes over those
    /// that it made with the previous number.
    #[arg(long, env = "BERTH_ROUTE_PROTOCOL", value_name = "NUMBER", default_value_t = DEFAULT_PROTOCOL)]
    #[arg(value_parser = route_protocol)]
    route_protocol: u8,

    /// List this node's blocks and claimed addresses in this kernel routing table, for BIRD or FRR to announce.
    #[arg(long, env = "BERTH_EXPORT_TABLE", value_name = "NUMBER", value_parser = export_table)]
    export_table: Option<u32>,

    /// Keep only the routes and rules that the previous release knows, so that a rollback leaves none behind.
    #[arg(long, env = "BERTH_PREPARE_ROLLBACK", default_value = "false", action = ArgAction::Set, go_switch())]
    prepare_rollback: bool,

    /// The MTU of new pods [default: the uplink's MTU, minus the tunnel's header if the tunnel is in use].
    #[arg(long, env = "BERTH_MTU", value_parser = clap::value_parser!(u32).range(576..=65535))]
    mtu: Option<u32>,

    /// With a node-block class: ask for another growing block when fewer addresses than this are free, after setting
    /// one aside for each scheduled pod that has none yet.
    #[arg(long, env = "BERTH_SPARE_ADDRESSES", value_name = "COUNT", default_value_t = Settings::default().spare)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1024))]
    spare_addresses: u32,

    /// How long a growing block must be empty and not needed before the node returns it to its pool.
    #[arg(long, env = "BERTH_BLOCK_RETURN_DELAY", value_name = "DURATION", default_value = "1m", value_parser = delay)]
    block_return_delay: Duration,

    /// Install the CNI plugin, berth-cni, in this directory.
    #[arg(long, env = "BERTH_CNI_BIN_DIR", value_name = "DIR")]
    pub cni_bin_dir: Option<PathBuf>,

    /// Install the CNI network configuration (the conflist) in this directory.
    #[arg(long, env = "BERTH_CNI_CONF_DIR", value_name = "DIR")]
    pub cni_conf_dir: Option<PathBuf>,

    /// The format of the logs, which go to standard error.
    #[arg(long, env = "BERTH_LOG_FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    /// The lowest level to log: error, warn, info, debug or trace.
    #[arg(long, env = "BERTH_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,

    #[command(flatten)]
    masq: MasqArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum NetworkPolicy {
    Enforce,
    Audit,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum FlowLog {
    Off,
    Denied,
    Translated,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FastPath {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum FastPathHook {
    Auto,
    Tcx,
    Clsact,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Tunnel {
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn mark(text: &str) -> Result<u32, String> {
    let value = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u32::from_str_radix(digits, 16));
    match value {
        Ok(0x4000 | 0x8000) => Err("kube-proxy uses that bit".into()),
        Ok(bit) if bit.is_power_of_two() => Ok(bit),
        _ => Err("give one bit, such as 0x1000".into()),
    }
}

fn route_protocol(text: &str) -> Result<u8, &'static str> {
    let usable = text.parse().ok().filter(|protocol| is_usable_protocol(*protocol));
    usable.ok_or("give a number from 19 to 255 that no other program uses; routing daemons use 186 to 198")
}

fn export_table(text: &str) -> Result<u32, &'static str> {
    let usable = text.parse().ok().filter(|table| is_usable_for_export(*table));
    usable.ok_or("give the number of a routing table that nothing else uses; 0, 253 to 255 and 48711 are taken")
}

fn flows(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|count: &u32| count.is_power_of_two() && (2..=1 << 20).contains(count));
    count.ok_or("give a power of two from 2 to 1048576".into())
}

fn delay(text: &str) -> Result<Duration, String> {
    duration::parse(text)
        .filter(|it| it.as_secs() >= 1)
        .ok_or("give a duration of at least 1s, such as 90s or 5m".into())
}

fn history_age(text: &str) -> Result<Duration, &'static str> {
    time::duration(text)
        .ok()
        .filter(|it| it.as_secs() >= 60)
        .ok_or("give a duration of at least 1m, such as 12h or 30d")
}

fn history_size(text: &str) -> Result<u64, &'static str> {
    Some(amount::memory(text)?.times(1)).filter(|bytes| *bytes >= 1 << 20).ok_or("give at least 1Mi")
}

impl Args {
    pub fn in_cluster(&self) -> bool {
        !self.masquerade_only && self.pod_cidr.is_empty()
    }

    pub fn node_name(&self) -> Result<String> {
        let name = match &self.node_name {
            Some(name) => name.clone(),
            None => std::fs::read_to_string("/proc/sys/kernel/hostname")?.trim().to_lowercase(),
        };
        ensure!(is_plain(&name), "{name:?} cannot be a Node's name; give --node-name");
        Ok(name)
    }

    pub fn masquerade(&self) -> rules::Config {
        let masq = &self.masq;
        rules::Config {
            file: (!self.in_cluster()).then(|| self.masq_config.clone()),
            options: Options {
                all_reserved: masq.nomasq_all_reserved_ranges,
                ipv6: masq.enable_ipv6 || !self.masquerade_only,
            },
            translation: Translation { random_fully: masq.random_fully, to_ports: masq.to_ports.clone() },
            old_chain: masq.masq_chain.clone(),
            resync_interval: masq.resync_interval,
            prepares_rollback: self.prepare_rollback,
        }
    }

    /// None with `--masquerade-only`.
    pub fn pods(&self) -> Result<Option<PodSettings>> {
        if self.masquerade_only {
            let serves_pods = !self.pod_cidr.is_empty() || self.cni_bin_dir.is_some() || self.cni_conf_dir.is_some();
            ensure!(
                !serves_pods,
                "--masquerade-only serves no pods, so it takes no --pod-cidr, --cni-bin-dir or --cni-conf-dir"
            );
            ensure!(
                self.flow_log != FlowLog::Translated,
                "--masquerade-only knows no pods and keeps no history, so it takes no --flow-log translated"
            );
            return Ok(None);
        }
        for (at, block) in self.pod_cidr.iter().enumerate() {
            if let Some(other) = self.pod_cidr[..at].iter().find(|other| overlap(other, block)) {
                anyhow::bail!("--pod-cidr {block} overlaps {other}");
            }
        }
        let has_ipv6 = self.pod_cidr.iter().any(|block| block.addr().is_ipv6());
        ensure!(
            !has_ipv6 || self.mtu.is_none_or(|mtu| mtu >= IPV6_MIN_MTU),
            "--mtu must be at least 1280 for an IPv6 block"
        );
        let node = NodeFacts { addresses: self.node_address.clone(), blocks: self.pod_cidr.clone() };
        let peers = self.peer.iter().map(|peer| (berth_proto::list(&peer.addresses), peer.clone())).collect();
        let tunnel_mode = match self.tunnel {
            Tunnel::Auto => TunnelMode::Auto,
            Tunnel::Always => TunnelMode::Always,
            Tunnel::Never => TunnelMode::Never,
        };
        let hook = match self.fast_path_hook {
            FastPathHook::Auto => None,
            FastPathHook::Tcx => Some(Hook::Tcx),
            FastPathHook::Clsact => Some(Hook::Clsact),
        };
        Ok(Some(PodSettings {
            state_dir: self.location.state_dir.clone(),
            socket: self.location.socket.clone(),
            standalone: (!self.in_cluster()).then_some(Standalone { node, peers }),
            fast_path_mode: match self.fast_path {
                FastPath::Auto => FastPathMode::Auto,
                FastPath::On => FastPathMode::On,
                FastPath::Off => FastPathMode::Off,
            },
            fast_path: fastpath::Settings {
                bpffs: self.location.bpffs.clone(),
                mark: self.fast_path_mark,
                flows: self.fast_path_flows,
                hook,
            },
            routing: RoutingSettings {
                tunnel_mode: (!self.no_node_routes).then_some(tunnel_mode),
                tunnel_port: self.vxlan_port,
                mark: self.fast_path_mark,
                prepares_rollback: self.prepare_rollback,
                mtu: self.mtu,
                export_table: self.export_table.filter(|_| !self.prepare_rollback),
            },
            route_protocol: if self.prepare_rollback { FIRST_RELEASE_PROTOCOL } else { self.route_protocol },
            growth: Settings { spare: self.spare_addresses, return_delay: self.block_return_delay },
            has_egress_policy: self.in_cluster(),
            history: Some(history::Settings {
                max_age: self.history_age,
                max_bytes: self.history_size,
                logs_flows: self.flow_log == FlowLog::Translated,
            }),
            network_policy: self.in_cluster().then_some(network_policy::Settings {
                mode: match self.network_policy {
                    NetworkPolicy::Enforce => Mode::Enforce,
                    NetworkPolicy::Audit => Mode::Audit,
                    NetworkPolicy::Off => Mode::Off,
                },
                logs_denied: self.flow_log != FlowLog::Off,
            }),
        }))
    }
}

/// Also reads `[]:PORT`, which `[$(POD_IP)]:9743` becomes until a cloud provider gives the Node an address.
pub(super) fn metrics_address(text: &str) -> Result<MetricsAddress, &'static str> {
    match text.strip_prefix("[]:").and_then(|port| port.parse().ok()) {
        Some(port) => Ok(MetricsAddress::OfNode(port)),
        None => location::listen_address(text).map(MetricsAddress::Fixed),
    }
}
