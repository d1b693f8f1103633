//! Decides what the node's network needs. Pure.
//!
//! A survey of the host leads to a look at the tunnel, and that to a new plan. A change of one node or claim alters
//! the plan in place, and writes only the difference.

mod claims;
mod egress;
mod export;
mod gateway;
mod host;
mod items;
mod probes;
#[cfg(test)]
mod tests;
mod tunnel;

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_dataplane::netlink::{foreign_routes::ForeignRoutes, survey::Survey, tunnel::Tunnel};
use berth_proto::net::Family;
use ipnet::IpNet;

use super::{
    effect::{RoutingEffect, RoutingEvent},
    fallback::Fallback,
    mesh::Mesh,
    messages::{PeerTraits, PodMtu, RoutingCommand, RoutingReport, RoutingSettings},
    tunnel_health::TunnelHealth,
};
use crate::{claims::messages::NodeId, delay_queue::DelayQueue, health::update::Update, repair::RateLimiter, rules};

const TICK: Duration = Duration::from_millis(500);
/// A safety net for changes that send no notification.
const AUDIT: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Survey the devices.
    Devices,
    /// Survey the devices and the other programs' routes.
    Routes,
    /// Compare all of berth's items with the kernel's.
    Resync,
    /// With the number of the announcement, from one.
    Announce(IpNet, u8),
    Probe,
    /// Read which egress addresses this node may serve.
    Grants,
    /// Renew other gateways' grants.
    Renew,
    Tick,
    Audit,
}

/// This node, as the node's state last described it.
#[derive(Default, PartialEq)]
struct Local {
    addresses: Vec<IpAddr>,
    blocks: Vec<IpNet>,
    pooled: Vec<Family>,
    are_confirmed: bool,
}

/// The host, as last surveyed.
struct Host {
    survey: Survey,
    routes: ForeignRoutes,
    /// The blocks that `routes` was read for. None before the first survey.
    blocks: Option<Vec<IpNet>>,
    /// Another plugin's new pod gets its address after its veth, and no notification says so.
    resurvey_until: Instant,
    /// When the next dump of the routes may start, if another program's change asks for it.
    next_dump: Instant,
}

#[derive(Default)]
struct TunnelState {
    /// With its index.
    device: Option<(Tunnel, u32)>,
    /// Why the device cannot be made.
    failure: Option<String>,
    /// Whether it is being made again, after someone removed or changed it.
    is_drifted: bool,
    /// Whether the kernel routes to some node through it.
    is_in_kernel_use: bool,
    health: TunnelHealth,
    repairs: RateLimiter,
}

pub struct Routing {
    settings: RoutingSettings,
    local: Local,
    host: Host,
    tunnel: TunnelState,
    mesh: Mesh,
    probes: probes::Probes,
    egress: egress::Egress,
    /// Only those that differ from the default.
    traits: BTreeMap<String, PeerTraits>,
    fallback: Fallback,
    /// Whether every other node is known. Until then nothing is removed.
    knows_peers: bool,
    /// None until every claim is known. Their kinds may not be installed.
    this_node: Option<NodeId>,
    /// Whether the kernel has matched the mesh since that was last made anew, so that a difference is drift.
    is_settled: bool,
    repairs: RateLimiter,
    reported_mtu: Option<PodMtu>,
    now: Instant,
    timers: DelayQueue<Timer>,
    effects: Vec<RoutingEffect>,
}

impl Routing {
    pub fn new(settings: RoutingSettings, now: Instant) -> Self {
        let (survey, routes) = Default::default();
        let mut routing = Self {
            settings,
            local: Local::default(),
            host: Host { survey, routes, blocks: None, resurvey_until: now, next_dump: now },
            tunnel: TunnelState::default(),
            mesh: Mesh::default(),
            probes: probes::Probes::default(),
            egress: egress::Egress::default(),
            traits: BTreeMap::new(),
            fallback: Fallback::default(),
            knows_peers: false,
            this_node: None,
            is_settled: false,
            repairs: RateLimiter::default(),
            reported_mtu: None,
            now,
            timers: DelayQueue::default(),
            effects: Vec::new(),
        };
        routing.after(TICK, Timer::Tick);
        routing.after(AUDIT, Timer::Audit);
        routing
    }

    /// When to send [`RoutingEvent::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.next_due()
    }

    pub fn handle(&mut self, event: RoutingEvent, now: Instant) -> Vec<RoutingEffect> {
        let took = now.saturating_duration_since(std::mem::replace(&mut self.now, now));
        match event {
            RoutingEvent::Command(command) => self.obey(command),
            RoutingEvent::Kernel(change) => self.see_kernel(change),
            RoutingEvent::Timer => self.run_timer(),
            RoutingEvent::Surveyed(outcome) => self.see_survey(outcome.map(|found| *found), took),
            RoutingEvent::LookedUp(routes, changes) => self.change_peers(routes, changes),
            RoutingEvent::TunnelFound(tunnel, index) => self.see_tunnel(tunnel, index),
            RoutingEvent::TunnelMade(tunnel, outcome) => self.see_tunnel_made(tunnel, outcome),
            RoutingEvent::TunnelCounted(counts) => self.judge_tunnel(counts),
            RoutingEvent::ProbeDeviceKept(outcome) => self.see_probe_device(outcome),
            RoutingEvent::EgressDevicesKept(outcome) => self.see_egress_devices(outcome),
            RoutingEvent::ArpGuarded(outcome) => self.see_arp_guard(outcome),
            RoutingEvent::GrantsRead(outcome) => self.see_grants(outcome),
            RoutingEvent::Sighted(sighting) => self.see_sighting(sighting),
            RoutingEvent::Knocked(name, is_alive) => self.see_knock(&name, is_alive),
            RoutingEvent::ItemsRead(outcome) => self.compare(outcome),
            RoutingEvent::Written(purpose, outcome) => self.see_written(purpose, outcome),
        }
        // First, so that no pod gets a large MTU once a route leads through the tunnel.
        if let Some(mtu) = self.host.blocks.as_ref().map(|_| self.pod_mtu())
            && self.reported_mtu.replace(mtu.clone()).as_ref() != Some(&mtu)
        {
            self.effects.insert(0, RoutingEffect::Report(RoutingReport::Mtu(mtu)));
        }
        std::mem::take(&mut self.effects)
    }

    fn obey(&mut self, command: RoutingCommand) {
        match command {
            RoutingCommand::Start { fallback, probes } => self.start_probes(fallback, probes),
            RoutingCommand::RulesInForce(are_in_force) => self.probes.are_rules_in_force = are_in_force,
            RoutingCommand::Traits(name, traits) => self.see_traits(name, traits),
            RoutingCommand::Local { addresses, blocks, pooled, are_confirmed } => {
                self.local = Local { addresses, blocks, pooled, are_confirmed };
                self.survey(false);
            }
            RoutingCommand::Peers(peers) => self.set_peers(peers),
            RoutingCommand::Peer(name, facts) => self.look_up(vec![(name, facts)], false),
            RoutingCommand::Claims { moves, this_node } => self.place_claims(moves, this_node),
            RoutingCommand::Egress(addresses) => self.set_egress(addresses),
            RoutingCommand::Barrier { ticket, with_rules: false } => self.emit(RoutingEffect::BarrierPassed(ticket)),
            RoutingCommand::Barrier { ticket, .. } => self.emit(RoutingEffect::Rules(rules::Command::Barrier(ticket))),
        }
    }

    fn run_timer(&mut self) {
        match self.timers.pop_due(self.now) {
            Some(Timer::Devices) => self.survey(false),
            Some(Timer::Routes) => self.survey(true),
            Some(Timer::Resync) => self.resync(),
            Some(Timer::Announce(net, round)) => self.announce(net, round),
            Some(Timer::Probe) => self.probe(),
            Some(Timer::Grants) => self.read_grants(),
            Some(Timer::Renew) => self.renew_grants(),
            Some(Timer::Tick) => {
                self.show(Update::Alive("routing"));
                self.keep_sysctls();
                self.watch_tunnel();
                if self.now < self.host.resurvey_until {
                    self.after(Duration::ZERO, Timer::Devices);
                }
                self.after(TICK, Timer::Tick);
            }
            Some(Timer::Audit) => {
                self.after(Duration::ZERO, Timer::Routes);
                self.after(Duration::ZERO, Timer::Resync);
                self.after(AUDIT, Timer::Audit);
            }
            None => {}
        }
    }

    fn emit(&mut self, effect: RoutingEffect) {
        self.effects.push(effect);
    }

    fn show(&mut self, update: Update) {
        self.emit(RoutingEffect::Status(update));
    }

    fn after(&mut self, delay: Duration, timer: Timer) {
        self.timers.schedule(timer, self.now + delay);
    }
}
