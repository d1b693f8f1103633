//! What other programs' forward and nat chains would do to a packet.

use std::{collections::BTreeMap, io, net::IpAddr, rc::Rc};

use anyhow::{Context, Result};
use berth_policy::explain::facts::{Effect, Obstacle, Service};
use berth_proto::{attachment::VETH_PREFIX, net::Family};

use super::{
    backend::Backend,
    legacy, nft,
    old_chain::retire,
    rule::{Action, Rule, Test},
    walk::{Outcome, Packet, walk},
};
use crate::nft::TABLE as OWN_TABLE;

enum TableRef {
    Nft(nft::Table),
    Legacy(legacy::Table),
}

/// A chain that a hook calls, with the chains of its table that walks have read so far.
struct HookedChain {
    source: TableRef,
    /// iptables' program and table, if the chain is iptables'.
    iptables: Option<(String, &'static str)>,
    /// Such as `inet firewall`.
    table: String,
    name: String,
    rules: Vec<Rule>,
    drops: bool,
    cache: BTreeMap<String, Rc<[Rule]>>,
}

/// Other programs' chains that see one family's forwarded packets.
pub struct Chains {
    forward: Vec<HookedChain>,
    postrouting: Vec<HookedChain>,
}

impl Chains {
    pub fn read(family: Family) -> Result<Self> {
        let forward = bases(family, libc::NF_INET_FORWARD, "filter", "FORWARD");
        let postrouting = bases(family, libc::NF_INET_POST_ROUTING, "nat", "POSTROUTING");
        Ok(Self {
            forward: forward.context("cannot read the forward chains")?,
            postrouting: postrouting.context("cannot read the nat chains")?,
        })
    }

    /// The chains that drop the packet or may do so, the certain ones first.
    pub fn dropping(&mut self, packet: Packet) -> Result<Vec<Obstacle>> {
        let mut found = Vec::new();
        for base in &mut self.forward {
            let Outcome { rule, certain, drops_some } = base.walk(packet)?;
            let (chain, effect, certain) = match (rule, drops_some) {
                (Some((chain, Action::Drop)), _) => (chain, Effect::DropsByRule, certain),
                (None, _) if base.drops => (base.name.clone(), Effect::DropsByPolicy, certain),
                (_, Some(chain)) => (chain, Effect::DropsByRule, false),
                _ => continue,
            };
            let remedy = match effect {
                Effect::DropsByPolicy => base.admit_pods(),
                _ => format!("find the rule with `{}`, and delete or narrow it", base.listing(&chain)),
            };
            found.push(Obstacle { chain: base.label(&chain), effect, certain, cure: remedy });
        }
        found.sort_by_key(|obstacle| !obstacle.certain);
        Ok(found)
    }

    /// The same for a packet from a pod at `source` to the outside by `uplink`, and the chains that surely drop its reply.
    pub fn dropping_pods(&mut self, source: IpAddr, uplink: &str) -> Result<Vec<Obstacle>> {
        let packet = Packet::from_pod(source, uplink);
        let replies = self.dropping(packet.reply())?.into_iter().filter(|it| it.certain);
        Ok(self.dropping(packet)?.into_iter().chain(replies).collect())
    }

    /// The chain that gives the packet another source. `old_chain` is the name of ip-masq-agent's.
    pub fn translating(&mut self, packet: Packet, old_chain: &str) -> Result<Option<Obstacle>> {
        for base in &mut self.postrouting {
            let Outcome { rule: Some((chain, action)), certain, .. } = base.walk(packet)? else { continue };
            let effect = match action {
                Action::Masquerade => Effect::Masquerades,
                Action::Snat => Effect::Translates,
                _ => continue,
            };
            let remedy = match chain == old_chain && base.iptables.is_some() {
                true => retire(old_chain),
                false => format!("find the rule with `{}`; delete it, and stop what wrote it", base.listing(&chain)),
            };
            return Ok(Some(Obstacle { chain: base.label(&chain), effect, certain, cure: remedy }));
        }
        Ok(None)
    }
}

fn bases(
    family: Family,
    hook: i32,
    iptables_table: &'static str,
    iptables_chain: &str,
) -> io::Result<Vec<HookedChain>> {
    let iptables = |backend: Backend| Some((backend.program(family), iptables_table));
    let mut bases = Vec::new();
    for nft::BaseChain { table, name, drops } in nft::base_chains(hook)? {
        if table.name == OWN_TABLE
            || table.ip_family().is_some_and(|it| it != family)
            || table.is_awake()? != Some(true)
        {
            continue;
        }
        let is_iptables = table == nft::Table::iptables(family, iptables_table) && name == iptables_chain;
        bases.push(HookedChain {
            iptables: iptables(Backend::Nft).filter(|_| is_iptables),
            table: table.label(),
            rules: table.rules(&name)?,
            source: TableRef::Nft(table),
            name,
            drops,
            cache: BTreeMap::new(),
        });
    }
    if let Some(table) = legacy::read_if_visible(family, iptables_table)? {
        let (rules, policy) = table.built_in(hook);
        bases.push(HookedChain {
            source: TableRef::Legacy(table),
            iptables: iptables(Backend::Legacy),
            table: String::new(),
            name: iptables_chain.into(),
            rules,
            drops: policy == Action::Drop,
            cache: BTreeMap::new(),
        });
    }
    Ok(bases)
}

impl HookedChain {
    fn walk(&mut self, packet: Packet) -> Result<Outcome> {
        let Self { source, cache, .. } = self;
        let mut reader = |name: &str| {
            if !cache.contains_key(name) {
                let rules = match source {
                    TableRef::Nft(table) => table.rules(name)?,
                    TableRef::Legacy(table) => table.chain(name),
                };
                cache.insert(name.into(), rules.into());
            }
            Ok(cache[name].clone())
        };
        walk(packet, &self.name, &self.rules, &mut reader)
            .with_context(|| format!("cannot read {}", self.label(&self.name)))
    }

    fn label(&self, chain: &str) -> String {
        match &self.iptables {
            Some((program, _)) => format!("the chain {} of {program}", chain.escape_debug()),
            None => format!("the nftables chain {} {}", self.table, chain.escape_debug()),
        }
    }

    fn listing(&self, chain: &str) -> String {
        match &self.iptables {
            Some((program, table)) => format!("{program} -t {table} -S {}", chain.escape_debug()),
            None => format!("nft -a list chain {} {}", self.table, chain.escape_debug()),
        }
    }

    fn admit_pods(&self) -> String {
        match &self.iptables {
            Some((program, _)) => admit_in_iptables(program),
            None => admit_in_nftables(&format!("{} {}", self.table, self.name.escape_debug())),
        }
    }
}

pub(super) fn admit_in_iptables(program: &str) -> String {
    let [from, to] = ["-i", "-o"].map(|side| format!("{program} -A FORWARD {side} {VETH_PREFIX}+ -j ACCEPT"));
    format!("let pods through with `{from}; {to}`")
}

pub(super) fn admit_in_nftables(chain: &str) -> String {
    let [from, to] = ["iifname", "oifname"].map(|side| format!("add rule {chain} {side} \"{VETH_PREFIX}*\" accept"));
    format!("let pods through with `nft '{from}; {to}'`")
}

/// What kube-proxy, in its iptables mode, has for the address.
pub fn service(address: IpAddr) -> Result<Option<Service>> {
    const CHAIN: &str = "KUBE-SERVICES";
    let family = Family::of(address);
    for (table, service) in [("filter", Service::LacksEndpoints), ("nat", Service::Known)] {
        let mut rules = nft::Table::iptables(family, table).rules(CHAIN)?;
        rules.extend(legacy::read_if_visible(family, table)?.iter().flat_map(|table| table.chain(CHAIN)));
        if rules.iter().any(|rule| rule.tests.contains(&Test::To(address.into()))) {
            return Ok(Some(service));
        }
    }
    Ok(None)
}
