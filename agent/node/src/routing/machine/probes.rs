//! Joins the prober to the mesh: whom it can probe and by which way, and the move to the tunnel.

use berth_dataplane::{
    netlink::probe_device::ProbeDevice,
    probe::{Probe, Purpose, Sighting, Signal},
};
use berth_proto::{
    condition::{PEERS_REACHABLE, State, TUNNEL_FALLBACK},
    net::Family,
    reason::Reason,
};

use super::{Routing, Timer};
use crate::{
    health::update::Update,
    repair::RETRY,
    routing::{
        effect::RoutingEffect,
        fallback::Fallback,
        mesh::Delta,
        messages::{PeerTraits, RoutingReport},
        peers::TunnelMode,
        prober::{Action, Path, Peers, Prober, ROUND, Target},
    },
};

#[derive(Default)]
pub(super) struct Probes {
    prober: Prober,
    /// Whether the kernel and the flags allow probes.
    is_on: bool,
    pub(super) are_rules_in_force: bool,
    pub(super) device: Option<ProbeDevice>,
    /// Why the device cannot be made.
    failure: Option<String>,
    shown: Option<State>,
}

impl Peers for Routing {
    fn count(&self) -> usize {
        self.mesh.peer_count()
    }

    fn after(&self, name: &str) -> Option<&str> {
        self.mesh.peer_after(name)
    }

    fn target(&self, name: &str) -> Option<Target> {
        let facts = self.mesh.peer(name).filter(|_| self.traits.get(name).is_none_or(|it| it.takes_probes))?;
        let (mtu, mut paths) = (self.pod_mtu(), Vec::new());
        for family in Family::BOTH {
            let own = self.local.blocks.iter().find(|block| family.has(block.addr()));
            let Some((own, theirs)) = own.zip(self.mesh.blocks_of(name).find(|it| family.has(it.addr()))) else {
                continue;
            };
            // `Programmed` reports a node that there is no way to.
            let Some(is_tunnelled) = self.mesh.is_tunnelled(name, theirs) else { continue };
            let mtu = mtu.for_addresses(&[own.addr()]).unwrap_or(0).try_into().unwrap_or(u16::MAX);
            paths.push(Path { from: own.network(), to: theirs.network(), mtu, is_tunnelled });
        }
        let spare = self.tunnel.device.filter(|_| self.settings.tunnel_mode == Some(TunnelMode::Auto));
        let spare_endpoint = spare.and_then(|(tunnel, _)| facts.address(Family::of(tunnel.endpoint)));
        (!paths.is_empty() && !facts.addresses.is_empty()).then(|| Target {
            addresses: facts.addresses.clone(),
            paths,
            spare_endpoint,
        })
    }
}

impl Routing {
    /// `support` has the condition of a node that cannot probe.
    pub(super) fn start_probes(&mut self, stored: Fallback, support: Result<(), State>) {
        self.fallback = stored;
        // A run in another mode is how an operator has the direct way tried again.
        if self.settings.tunnel_mode != Some(TunnelMode::Auto) {
            self.change_fallback(|fallback| *fallback = Fallback::default());
        }
        self.show(Update::Condition(TUNNEL_FALLBACK, self.fallback.state()));
        self.follow_detours(self.fallback.peers.clone());
        match support {
            Ok(()) => {
                self.probes.is_on = true;
                self.probe();
            }
            Err(state) => {
                self.emit(RoutingEffect::DeleteProbeDevice);
                self.show(Update::Condition(PEERS_REACHABLE, Some(state)));
            }
        }
    }

    pub(super) fn start_sweep_after(&mut self, name: &str) {
        self.probes.prober.start_after(name);
    }

    /// A node with no peers needs no device.
    pub(super) fn keep_probe_device(&mut self) {
        if self.probes.is_on {
            self.emit(RoutingEffect::KeepProbeDevice { is_needed: self.mesh.peer_count() > 0 });
        }
    }

    pub(super) fn see_probe_device(&mut self, outcome: anyhow::Result<Option<ProbeDevice>>) {
        self.probes.failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if outcome.is_err() {
            self.after(RETRY, Timer::Devices);
        }
        let device = outcome.unwrap_or_default();
        if std::mem::replace(&mut self.probes.device, device) != device {
            self.keep_sysctls();
            let delta = self.mesh.set_probe_device(device.map(|it| it.index));
            self.write(delta);
        }
    }

    pub(super) fn probe(&mut self) {
        let mut prober = std::mem::take(&mut self.probes.prober);
        match self.probes.device.filter(|_| self.probes.are_rules_in_force) {
            Some(device) => prober.tick(self, self.now).into_iter().for_each(|action| self.act(device, action)),
            None => prober.pause(),
        }
        let state = match &self.probes.failure {
            Some(why) => State::no(Reason::Unsupported, format!("this node cannot probe other nodes: {why}")),
            None => prober.state(self.settings.tunnel_port, self.now),
        };
        self.probes.prober = prober;
        if self.probes.shown.replace(state.clone()).as_ref() != Some(&state) {
            self.show(Update::Condition(PEERS_REACHABLE, Some(state)));
        }
        self.after(ROUND, Timer::Probe);
    }

    fn act(&mut self, device: ProbeDevice, action: Action) {
        match action {
            Action::Send(probe) => self.emit(RoutingEffect::Probe(device, probe)),
            Action::SendThroughTunnel(remote, probe) => {
                self.effects
                    .extend(self.tunnel.device.map(|(it, _)| RoutingEffect::ProbeThroughTunnel(it, remote, probe)));
            }
            Action::Knock(name, address) => self.emit(RoutingEffect::Knock(name, address)),
            Action::MoveToTunnel(name) => {
                self.change_fallback(|fallback| fallback.add(name.clone()));
                let message = self.fallback.state().map(|state| state.message).unwrap_or_default();
                self.show(Update::Warning { pod: None, reason: Reason::PodAddressesDropped, message });
                if self.fallback.is_for_all { self.survey(false) } else { self.follow_detours([name]) }
            }
        }
    }

    pub(super) fn see_sighting(&mut self, sighting: Sighting) {
        let Sighting { signal, token, from, to, device } = sighting;
        if signal != Signal::Probe(Purpose::Trial) {
            let is_leaving = self.probes.device.is_some_and(|it| Some(it.index) == device);
            return self.probes.prober.see(sighting, is_leaving);
        }
        let Some((tunnel, _)) = self.tunnel.device.filter(|(_, index)| Some(*index) == device) else { return };
        let Some(name) = self.mesh.peer_with_block_at(from).map(String::from) else { return };
        let remote = self.mesh.peer(&name).and_then(|facts| facts.address(Family::of(tunnel.endpoint)));
        let answer = Probe { from: to, to: from, token, size: 0, purpose: Purpose::TrialAnswer };
        self.effects.extend(remote.map(|remote| RoutingEffect::ProbeThroughTunnel(tunnel, remote, answer)));
        // This node's answers need the tunnel too, and its sweep may not reach that node for an hour.
        self.probes.prober.suspect(&name, self.now);
    }

    pub(super) fn see_knock(&mut self, name: &str, is_alive: bool) {
        self.probes.prober.see_knock(name, is_alive);
    }

    /// None for a Node that has gone.
    pub(super) fn see_traits(&mut self, name: String, traits: Option<PeerTraits>) {
        let old = match traits.filter(|it| *it != PeerTraits::default()) {
            Some(traits) => self.traits.insert(name.clone(), traits),
            None => self.traits.remove(&name),
        };
        if old.unwrap_or_default().wants_tunnel != traits.unwrap_or_default().wants_tunnel {
            self.follow_detours([name]);
        }
    }

    /// Forgets what was found out about nodes that have gone.
    pub(super) fn prune_fallback(&mut self) {
        let gone: Vec<_> = self.fallback.peers.iter().filter(|name| self.mesh.peer(name).is_none()).cloned().collect();
        if self.knows_peers && !gone.is_empty() {
            self.change_fallback(|fallback| fallback.peers.retain(|name| !gone.contains(name)));
            self.follow_detours(gone);
        }
    }

    fn change_fallback(&mut self, change: impl FnOnce(&mut Fallback)) {
        let before = self.fallback.clone();
        change(&mut self.fallback);
        if self.fallback != before {
            self.emit(RoutingEffect::Report(RoutingReport::Fallback(self.fallback.clone())));
            self.show(Update::Condition(TUNNEL_FALLBACK, self.fallback.state()));
        }
    }

    fn follow_detours(&mut self, names: impl IntoIterator<Item = String>) {
        let mut delta = Delta::default();
        for name in names {
            let is_detoured =
                self.fallback.peers.contains(&name) || self.traits.get(&name).is_some_and(|it| it.wants_tunnel);
            self.mesh.set_detour(&name, is_detoured, &mut delta);
        }
        if delta != Delta::default() {
            self.write(delta);
        }
    }
}
