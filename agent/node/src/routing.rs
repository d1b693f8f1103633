//! The node's own network: its sysctls, its tunnel, and the routes for its blocks and for other nodes.

mod claimed;
pub mod ip_rules;
pub mod mesh;
pub mod peers;
pub mod placement;
mod tunnel;
pub mod tunnel_health;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use berth_dataplane::{
    netlink::{Netlink, survey::Survey, tunnel::Tunnel},
    process, sysctl,
};
use berth_proto::{
    condition::State,
    kernel::{Element, Item, MAIN_TABLE, NODE_METRIC, POD_METRIC, Route, Set, UNHELD_METRIC, UNREACHABLE_METRIC},
    net::Family,
    reason::Reason,
    status::Drift,
};
use ipnet::IpNet;

use crate::{
    Board, Part, Pods,
    damper::Damper,
    mender::{Mended, Mender, Sysctls},
    owner::Task,
    routing::{
        ip_rules::RulePlan,
        mesh::{Delta, Mesh, claimed::is_for_a_claim},
        peers::{NodeFacts, TunnelMode, Underlay},
        tunnel_health::TunnelHealth,
    },
    rules,
};

pub struct Routing {
    board: Board,
    keeper: rules::Handle,
    mode: Option<TunnelMode>,
    port: u16,
    mark: u32,
    prepares_rollback: bool,
    fixed_mtu: Option<u32>,
    pub local: NodeFacts,
    /// The families of the node's blocks.
    families: BTreeSet<Family>,
    pub survey: Survey,
    /// Whether `survey` covers the present blocks.
    pub is_surveyed: bool,
    pub mesh: Mesh,
    tunnel: Option<(Tunnel, u32)>,
    /// Whether every other node is known. Until then nothing is removed.
    is_complete: bool,
    /// The same for claims, whose kinds may not be installed.
    knows_claims: bool,
    /// Whether the kernel has matched the mesh since it last changed, so that a difference is drift.
    is_settled: bool,
    /// Whether the kernel routes to some node through the tunnel.
    uses_tunnel: bool,
    sysctls: Sysctls,
    /// Why the device cannot be made.
    tunnel_failure: Option<String>,
    tunnel_health: TunnelHealth,
    tunnel_damper: Damper,
    route_damper: Damper,
}

impl Routing {
    pub fn new(pods: &Pods, board: Board, keeper: rules::Handle) -> Self {
        Self {
            board,
            keeper,
            mode: pods.tunnel_mode,
            port: pods.tunnel_port,
            mark: pods.fast_path.mark,
            prepares_rollback: pods.prepares_rollback,
            fixed_mtu: pods.mtu,
            local: NodeFacts::default(),
            families: BTreeSet::new(),
            survey: Survey::default(),
            is_surveyed: false,
            mesh: Mesh::default(),
            tunnel: None,
            is_complete: false,
            knows_claims: false,
            is_settled: false,
            uses_tunnel: false,
            sysctls: Sysctls::default(),
            tunnel_failure: None,
            tunnel_health: TunnelHealth::default(),
            tunnel_damper: Damper::default(),
            route_damper: Damper::default(),
        }
    }

    /// With neither a store nor an API server, the blocks' unreachable routes still name them.
    /// The pooled blocks, which have a claim's route as well, come second.
    pub fn facts_from_kernel(&self, host: &mut Netlink) -> Result<(NodeFacts, Vec<IpNet>)> {
        let routes =
            host.routes(|found| found.ours && [UNREACHABLE_METRIC, UNHELD_METRIC].contains(&found.route.metric))?;
        let with = |metric| routes.iter().filter(move |found| found.route.metric == metric).map(|found| found.route.to);
        let (pooled, blocks) = with(UNREACHABLE_METRIC).partition(|block| with(UNHELD_METRIC).any(|it| it == *block));
        let addresses = Tunnel::endpoint_of(host)?.into_iter().collect();
        Ok((NodeFacts { addresses, blocks }, pooled))
    }

    /// Reads the host again and adapts to it. Returns what must be tried again, and when.
    pub(crate) fn survey(
        &mut self,
        host: &mut Netlink,
        blocks: &[IpNet],
        pooled: Vec<Family>,
    ) -> Result<Vec<(Task, Instant)>> {
        self.families = blocks.iter().map(|block| Family::of(block.addr())).collect();
        self.is_surveyed = false;
        self.survey = Survey::take(host, blocks)?;
        self.is_surveyed = true;
        self.keeper.send(rules::Command::Replace(Set::Local, blocks.iter().copied().map(Element::from).collect()));

        let routed = self.mode.map(|_| self.own_addresses()).unwrap_or_default();
        self.keeper.send(rules::Command::OwnAddresses(routed));

        let mut underlay = self.mode.map(|mode| self.underlay(mode, pooled));
        let rules = match self.prepares_rollback {
            true => RulePlan::of_first_release(),
            false => RulePlan::new(&self.survey.rules, self.mark),
        };
        let mut retry = Vec::new();
        let tunnel = self.keep_tunnel(host, underlay.as_ref(), &mut retry)?;
        underlay.iter_mut().for_each(|underlay| underlay.tunnel = tunnel.clone());
        self.keep_sysctls();
        if self.is_settled
            && let Some(delta) = self.mesh.reblock(blocks, &underlay, &rules)
        {
            retry.extend(self.apply(host, delta).err().map(|due| (Task::Routes, due)));
        } else if self.mesh.rebase(blocks, underlay, rules) {
            self.is_settled = false;
            self.share_members();
            retry.extend(self.resync(host).err().map(|due| (Task::Routes, due)));
        }
        Ok(retry)
    }

    fn underlay(&self, mode: TunnelMode, pooled: Vec<Family>) -> Underlay {
        let addresses = self.own_addresses();
        let home =
            addresses.iter().find(|it| it.is_ipv4()).and_then(|it| self.survey.device_of(*it)).map(|it| it.index);
        let routes = self.survey.routes.clone();
        // Only the devices that matter, so that another one's coming and going changes nothing.
        let devices: BTreeSet<u32> = routes.iter().filter_map(|route| route.device).chain(home).collect();
        let lacks_arp = |device: &u32| self.survey.links.get(device).is_some_and(|link| !link.has_arp);
        let point_to_point = devices.iter().copied().filter(lacks_arp).collect();
        let strict = if self.prepares_rollback { BTreeSet::new() } else { &self.survey.strict_devices() & &devices };
        Underlay { mode, addresses, home, routes, point_to_point, strict, tunnel: Err(String::new()), pooled }
    }

    fn own_addresses(&self) -> Vec<IpAddr> {
        self.local.addresses.iter().copied().filter(|address| self.survey.device_of(*address).is_some()).collect()
    }

    pub fn keep_sysctls(&mut self) {
        let mut wanted = Vec::new();
        for family in self.families.iter().copied() {
            wanted.push((sysctl::forwarding(family).to_owned(), "1"));
            wanted.extend(self.tunnel.iter().flat_map(|_| Tunnel::sysctls(family)));
            // A network manager may turn it off for the device that it manages.
            let defaults =
                self.survey.routes.iter().filter(|route| family == Family::V4 && route.to == family.everything());
            let own = self.local.addresses.iter().filter(|address| family == Family::V4 && address.is_ipv4());
            let devices = defaults.filter_map(|route| self.survey.links.get(&route.device?));
            let devices = devices.chain(own.filter_map(|address| self.survey.device_of(*address)));
            wanted.extend(devices.map(|link| (sysctl::of_device(family, &link.name, "forwarding"), "1")));
        }
        wanted.extend(self.claim_sysctls());
        // A device may have gone since the survey.
        wanted.retain(|(path, _)| !path.contains("/conf/") || path.contains("/all/") || sysctl::read(path).is_ok());
        self.sysctls.ensure(&self.board, &wanted, &mut |state| self.board.set_part(Part::Sysctls, state));
    }

    pub fn set_peers(&mut self, host: &mut Netlink, peers: BTreeMap<String, NodeFacts>) -> Mended {
        let gone: Vec<String> = self.mesh.names().filter(|name| !peers.contains_key(*name)).cloned().collect();
        let mut delta = Delta::default();
        for (name, facts) in
            gone.into_iter().map(|name| (name, None)).chain(peers.into_iter().map(|(name, it)| (name, Some(it))))
        {
            self.mesh.set(&name, facts, &mut delta);
        }
        if std::mem::replace(&mut self.is_complete, true) {
            return self.apply(host, delta);
        }
        drop(delta);
        self.is_settled = false;
        self.share_members();
        self.resync(host)
    }

    pub fn set_peer(&mut self, host: &mut Netlink, name: &str, facts: Option<NodeFacts>) -> Mended {
        let mut delta = Delta::default();
        self.mesh.set(name, facts, &mut delta);
        self.apply(host, delta)
    }

    fn share_members(&self) {
        let of_claims = [Set::Claims, Set::Stable].into_iter().filter(|_| self.knows_claims);
        for set in [Set::Pods, Set::Nodes].into_iter().filter(|_| self.is_complete).chain(of_claims) {
            self.keeper.send(rules::Command::Replace(set, self.mesh.members(set).collect()));
        }
    }

    fn apply(&mut self, host: &mut Netlink, Delta { items, members }: Delta) -> Mended {
        if !members.is_empty() {
            self.keeper.send(rules::Command::Change(members));
        }
        let with = |wanted: bool| items.iter().filter(move |(_, add)| **add == wanted).map(|(item, _)| item);
        let mut write = || -> Result<()> {
            with(true).try_for_each(|item| put(host, item))?;
            // A replaced item has gone already, and removing it could take its successor.
            with(false)
                .rev()
                .filter(|old| !with(true).any(|new| new.same_slot(old)))
                .try_for_each(|old| remove(host, old))?;
            with(true).try_for_each(|item| confirm(host, item))
        };
        let written = write();
        self.show_peers();
        if !items.is_empty() {
            self.board.revoke_leases();
        }
        if written.is_ok() {
            return Ok(());
        }
        self.is_settled = false;
        self.resync(host)
    }

    fn show_peers(&self) {
        let trouble = self.mesh.trouble().map(|why| State::no(Reason::PeerUnreachable, why));
        self.board.set_part(Part::Peers, trouble.unwrap_or_else(State::in_sync));
        self.board.edit(|status| status.peers = self.mesh.counts);
    }

    /// Compares all of berth's routes, rules and tunnel entries with the mesh, and mends the difference.
    pub fn resync(&mut self, host: &mut Netlink) -> Mended {
        let (board, mesh, is_complete) = (&self.board, &self.mesh, self.is_complete);
        let tunnel = self.tunnel.map(|(_, index)| index);
        let extras = |present: &BTreeSet<Item>| -> Vec<Item> {
            let is_known = |item| is_complete && (self.knows_claims || !is_for_a_claim(item, present));
            present.iter().rev().filter(|item| !mesh.wants(item) && is_known(item)).copied().collect()
        };
        let present = read_items(host, tunnel);
        let (missing, extra): (Vec<Item>, Vec<Item>) = match &present {
            Ok(present) => (mesh.items().filter(|item| !present.contains(item)).copied().collect(), extras(present)),
            Err(_) => Default::default(),
        };
        self.uses_tunnel = present.iter().flatten().any(|item| matches!(item, Item::Remote(_)));
        let drift = missing.iter().chain(&extra).next().map(|item| Drift { kind: item.kind(), what: item.to_string() });
        let fix = || {
            present?;
            // One refusal must not keep the other nodes' routes out.
            let refusals: Vec<_> = missing.iter().filter_map(|item| put(host, item).err()).collect();
            if !extra.is_empty() {
                // Read again, since adding may have replaced some.
                extras(&read_items(host, tunnel)?).iter().try_for_each(|item| remove(host, item))?;
            }
            refusals.into_iter().next().map_or(Ok(()), Err)?;
            mesh.items().try_for_each(|item| confirm(host, item))?;
            Ok(drift.iter().cloned().collect())
        };
        let mut show = |state| board.set_part(Part::Routes, state);
        let mender = Mender { board, damper: &mut self.route_damper, pod: None, show: &mut show };
        let mended = mender.mend(drift.as_ref().filter(|_| self.is_settled), fix);
        self.is_settled |= mended.is_ok();
        if drift.is_some() {
            board.revoke_leases();
        }
        self.show_peers();
        process::release_memory();
        mended
    }

    /// Whether a notification shows the kernel to differ from the mesh.
    pub fn disagrees(&self, item: &Item, present: bool) -> bool {
        let is_ours = match item {
            Item::Route(route) => route.metric != POD_METRIC,
            Item::Neighbour(entry) | Item::Remote(entry) => self.is_tunnel(entry.device),
            Item::Address(..) | Item::NextHop(_) | Item::Group(_) | Item::Rule(_) | Item::Proxy(..) => true,
        };
        // The notice of a deleted neighbour has no MAC to match it by.
        let was_wanted = || match item {
            Item::Neighbour(entry) if !present => self.mesh.wants_neighbour(entry.device, entry.address),
            _ => self.mesh.wants(item),
        };
        is_ours && was_wanted() != present
    }

    /// Whether the device is the tunnel, or one that is not berth's.
    pub fn knows(&self, index: u32) -> bool {
        self.survey.links.contains_key(&index) || self.is_tunnel(index)
    }

    pub fn is_tunnel(&self, index: u32) -> bool {
        self.tunnel.is_some_and(|(_, tunnel)| tunnel == index)
    }

    pub fn uplinks(&self) -> BTreeSet<u32> {
        self.survey.uplinks.iter().copied().chain(self.tunnel.map(|(_, index)| index)).collect()
    }
}

fn read_items(host: &mut Netlink, tunnel: Option<u32>) -> Result<BTreeSet<Item>> {
    let routes = host.routes(|found| found.ours && found.route.metric != POD_METRIC)?;
    Ok(routes.into_iter().map(|found| Item::Route(found.route)).chain(host.other_items(tunnel)?).collect())
}

fn put(host: &mut Netlink, item: &Item) -> Result<()> {
    host.put(item).with_context(|| format!("cannot add {item}"))
}

fn remove(host: &mut Netlink, item: &Item) -> Result<()> {
    host.remove(item).with_context(|| format!("cannot remove {item}"))
}

/// Asks the kernel which way it would send a packet for another node's block.
fn confirm(host: &mut Netlink, item: &Item) -> Result<()> {
    let Item::Route(route @ Route { table: MAIN_TABLE, metric: NODE_METRIC, .. }) = item else { return Ok(()) };
    let chosen = host.route_to(route.to.network())?;
    let shadowed = chosen.is_some_and(|it| !it.ours && it.route.to == route.to && !it.route.same_hop(route));
    ensure!(!shadowed, "another program's route to {0} overrides berth's; remove it with `ip route del {0}`", route.to);
    Ok(())
}
