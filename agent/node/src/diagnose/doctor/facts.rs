//! Gathers all that the doctor judges. The bundle holds these facts, so none may be a secret.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_dataplane::{
    host_firewall::{self, Chains, Packet},
    inspect::{self, Network, sets},
    sysctl,
};
use berth_policy::{
    explain::facts::{Inside, Obstacle},
    masquerade::DEFAULT_CHAIN,
};
use berth_proto::{
    kernel::Set,
    net::{Family, number},
    notice::{Details, Notice, Part, Topic},
    status::Status,
};
use ipnet::IpNet;
use serde::Serialize;

use super::files::{self, CniConfig};
use crate::cni_install::USUAL_CONF_DIR;

/// How many ranges of each set are tried against other programs' nat chains.
const SAMPLES: usize = 32;
const SYSCTLS: [&str; 7] = [
    "ipv4/ip_forward",
    "ipv4/conf/all/rp_filter",
    "ipv6/conf/all/forwarding",
    "ipv6/conf/all/disable_ipv6",
    "netfilter/nf_conntrack_count",
    "netfilter/nf_conntrack_max",
    "netfilter/nf_conntrack_tcp_be_liberal",
];

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    pub version: &'static str,
    pub kernel: String,
    /// Its status, or why there is none.
    #[serde(skip)]
    pub agent: Result<Status, String>,
    #[serde(skip)]
    pub notices: Vec<(Topic, Notice)>,
    /// The part that gives the agent's `Programmed` its reason.
    #[serde(skip)]
    pub fault: Option<Part>,
    pub masquerade_only: bool,
    pub blocks: Vec<IpNet>,
    /// Those that this kernel has, by their path below `/proc/sys/net`.
    pub sysctls: BTreeMap<&'static str, u64>,
    pub forwarding_off: Vec<String>,
    /// Whether berth's table masquerades; None without the table.
    pub table: Option<bool>,
    #[serde(skip)]
    pub exempt: Vec<(IpAddr, IpAddr)>,
    /// Other nodes' blocks.
    #[serde(skip)]
    pub peers: Vec<(IpAddr, IpAddr)>,
    pub network: Network,
    pub pods: Vec<PodInside>,
    pub dropping: Vec<Obstacle>,
    /// Chains that translate pods' traffic to an address which berth spares.
    pub translating: Vec<(IpAddr, Obstacle)>,
    pub old_chains: Vec<OldChain>,
    pub cni_configs: Vec<CniConfig>,
    /// The masquerade config's path, and files that may be meant for it.
    pub lookalikes: Option<(String, Vec<String>)>,
    /// The topics of the agent's notices that the doctor has looked at itself.
    #[serde(skip)]
    pub covered: Vec<Topic>,
    /// What could not be read.
    pub gaps: Vec<String>,
}

/// A pod's end of its veth, with its way to the outside in the family of `address`.
#[derive(Debug, Serialize)]
pub struct PodInside {
    pub pod: String,
    /// One that berth gave it.
    pub address: IpAddr,
    pub inside: Inside,
}

#[derive(Debug, Serialize)]
pub struct OldChain {
    pub label: String,
    pub cure: String,
    /// An exempt address that it masquerades.
    pub conflict: Option<IpAddr>,
}

impl Default for Facts {
    fn default() -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            kernel: String::new(),
            agent: Ok(Status::default()),
            notices: Vec::new(),
            fault: None,
            masquerade_only: false,
            blocks: Vec::new(),
            sysctls: BTreeMap::new(),
            forwarding_off: Vec::new(),
            table: None,
            exempt: Vec::new(),
            peers: Vec::new(),
            network: Network::default(),
            pods: Vec::new(),
            dropping: Vec::new(),
            translating: Vec::new(),
            old_chains: Vec::new(),
            cni_configs: Vec::new(),
            lookalikes: None,
            covered: Vec::new(),
            gaps: Vec::new(),
        }
    }
}

/// `agent` is its answer, or why there is none. The other two override the agent's settings.
pub fn gather(
    agent: Result<Details, String>,
    cni_conf_dir: Option<&Path>,
    masq_chain: Option<&String>,
) -> Result<Facts> {
    ensure!(
        inspect::may_read(),
        "berth doctor needs NET_ADMIN; run it as root on the node, or use `kubectl berth doctor`"
    );
    let mut facts = Facts {
        kernel: std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default().trim().into(),
        notices: agent.as_ref().map(|it| it.notices.clone()).unwrap_or_default(),
        fault: agent.as_ref().ok().and_then(|it| it.fault),
        agent: agent.map(|it| it.status),
        sysctls: SYSCTLS.iter().filter_map(|path| Some((*path, sysctl::read(path).ok()?.parse().ok()?))).collect(),
        network: Network::read().context("cannot read the node's devices and routes")?,
        covered: vec![Topic::Conntrack, Topic::Ranges],
        ..Facts::default()
    };
    let settings = facts.agent.as_ref().ok().map(|status| status.settings.clone());
    facts.blocks = match &facts.agent {
        Ok(status) => status.blocks.iter().map(|block| block.cidr).collect(),
        Err(_) => facts.network.blocks.clone(),
    };
    facts.masquerade_only = settings.as_ref().is_some_and(|it| it.masquerade_only);
    let old_chain = masq_chain.or(settings.as_ref().map(|it| &it.masq_chain)).filter(|it| !it.is_empty());
    let old_chain = old_chain.map_or(DEFAULT_CHAIN, String::as_str);
    // One unreadable thing must not hide the rest.
    let outcomes =
        [facts.read_table(), facts.read_chains(old_chain), facts.read_old_chains(old_chain), facts.read_pods()];
    facts.gaps.extend(outcomes.into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))));
    facts.read_forwarding();

    let usual = (settings.is_none() && !facts.masquerade_only).then(|| PathBuf::from(USUAL_CONF_DIR));
    let agents = settings.as_ref().and_then(|it| it.cni_conf_dir.clone());
    if let Some(folder) =
        cni_conf_dir.map(PathBuf::from).or(agents.clone()).or(usual).filter(|_| !facts.masquerade_only)
    {
        facts.cni_configs = files::cni_configs(&folder);
        // The doctor judges the folder as it is now, and the agent's notice can be one poll behind.
        facts.covered.extend((Some(&folder) == agents.as_ref()).then_some(Topic::OtherNetwork));
    }
    let beside = |path: &Path| (path.display().to_string(), files::lookalikes(path));
    facts.lookalikes = settings.as_ref().and_then(|it| it.masq_config.as_deref()).map(beside);
    Ok(facts)
}

impl Facts {
    pub fn families(&self) -> impl Iterator<Item = Family> + use<> {
        let is_used = |family: Family| {
            self.blocks.iter().any(|block| family.has(block.addr())) || (self.masquerade_only && family == Family::V4)
        };
        Family::BOTH.map(|family| is_used(family).then_some(family)).into_iter().flatten()
    }

    fn read_table(&mut self) -> Result<()> {
        self.table = host_firewall::own_families()?.map(|families| !families.is_empty());
        self.masquerade_only |= self.agent.is_err() && self.table.is_some() && !sets::serves_pods()?;
        (self.exempt, self.peers) = (sets::ranges(Set::Exempt)?, sets::ranges(Set::Pods)?);
        Ok(())
    }

    fn read_pods(&mut self) -> Result<()> {
        for pod in inspect::pods()? {
            for address in pod.addresses {
                let inside = inspect::inside(&pod.device, Family::of(address).far_away())?;
                self.pods.extend(inside.map(|inside| PodInside { pod: pod.name.clone(), address, inside }));
            }
        }
        Ok(())
    }

    fn read_forwarding(&mut self) {
        for family in self.families() {
            let devices = self.network.devices.iter().filter(|it| it.pod.is_some() || it.is_uplink);
            let devices = [None].into_iter().chain(devices.map(|it| Some(it.name.as_str())));
            self.forwarding_off.extend(devices.filter_map(|device| inspect::forwarding_off(family, device)));
        }
        self.forwarding_off.sort();
        self.forwarding_off.dedup();
    }

    /// Tries other programs' chains on made-up packets. None is sent.
    fn read_chains(&mut self, old_chain: &str) -> Result<()> {
        if self.masquerade_only {
            // Another plugin's pods have devices and addresses that berth does not know.
            return Ok(());
        }
        self.covered.push(Topic::HostFirewall);
        let uplink = self.network.devices.iter().find(|it| it.is_uplink).map_or("", |it| &it.name);
        for family in self.families() {
            let mut chains = Chains::read(family)?;
            let within = |(first, last): &(IpAddr, IpAddr)| family.address(number(*first).saturating_add(1)).min(*last);
            let is_routed = |address: &IpAddr| !matches!(address, IpAddr::V6(it) if it.is_unicast_link_local());
            let samples = |ranges: &[(IpAddr, IpAddr)]| -> Vec<IpAddr> {
                ranges.iter().filter(|it| family.has(it.0)).map(within).filter(is_routed).take(SAMPLES).collect()
            };
            let is_link_local = |address: &IpAddr| matches!(address, IpAddr::V4(it) if it.is_link_local());
            let mut spared = [samples(&self.peers), samples(&self.exempt)].concat();
            spared.sort_by_key(is_link_local);
            for block in self.blocks.iter().filter(|block| family.has(block.addr())) {
                let source = within(&(block.network(), block.broadcast()));
                let packet = Packet::from_pod(source, uplink);
                for obstacle in chains.dropping_pods(source, uplink)? {
                    if !self.dropping.iter().any(|known| known.chain == obstacle.chain) {
                        self.dropping.push(obstacle);
                    }
                }
                for &destination in &spared {
                    let found = chains.translating(Packet { destination, ..packet }, old_chain)?;
                    let is_new = |it: &Obstacle| self.translating.iter().all(|(_, known)| known.chain != it.chain);
                    // ip-masq-agent's chain is judged whole, below.
                    let found = found.filter(|it| is_new(it) && it.cure != host_firewall::retire(old_chain));
                    self.translating.extend(found.map(|obstacle| (destination, obstacle)));
                }
            }
        }
        Ok(())
    }

    fn read_old_chains(&mut self, name: &str) -> Result<()> {
        self.covered.push(Topic::OldChain);
        for chain in host_firewall::old_chains(name)? {
            let conflict = chain.disagrees(&self.exempt);
            self.old_chains.push(OldChain { label: chain.label(), cure: host_firewall::retire(name), conflict });
        }
        Ok(())
    }
}
