//! Keeps the tunnel's device, says when its traffic shows a fault, and sizes pods' MTU to fit it.

use std::time::Duration;

use anyhow::Result;
use berth_dataplane::netlink::tunnel::Tunnel;
use berth_proto::{
    condition::State,
    kernel::{TUNNEL, TunnelCounts},
    net::{Family, IPV6_MIN_MTU},
    notice::{Notice, Part, Topic},
    reason::Reason,
    status::Drift,
    wire::Code,
};

use super::{Routing, Timer};
use crate::{
    health::update::Update,
    repair::RETRY,
    routing::{
        effect::RoutingEffect,
        messages::PodMtu,
        peers::{TunnelEnd, TunnelMode, tunnel_endpoint},
        tunnel_health::Symptom,
    },
};

const NAT_CURE: &str = "berth does not work through NAT between nodes, so give them addresses that reach each other, \
                        such as a VPN's, with the kubelet's --node-ip";

fn drift() -> Drift {
    Drift { kind: "link", what: format!("the device {TUNNEL}") }
}

impl Routing {
    pub(super) fn tunnel_index(&self) -> Option<u32> {
        self.tunnel.device.map(|(_, index)| index)
    }

    /// The device is made even while no node needs it, and with `--tunnel never`, since another node may send
    /// through its own.
    pub(super) fn keep_tunnel(&mut self) {
        self.tunnel.failure = None;
        let why_none = match (self.settings.tunnel_mode, tunnel_endpoint(&self.own_addresses())) {
            (Some(_), Some(endpoint)) => {
                let (port, underlay_mtu) = (self.settings.tunnel_port, self.host.survey.mtu(Some(endpoint)));
                return self.emit(RoutingEffect::FindTunnel(Tunnel { endpoint, port, underlay_mtu }));
            }
            (Some(_), None) => {
                let nat = if self.local.addresses.is_empty() { String::new() } else { format!("; {NAT_CURE}") };
                format!("that node is not on-link, and no device here has this Node's address for a tunnel{nat}")
            }
            (None, _) => {
                self.emit(RoutingEffect::DeleteTunnel);
                "routing between nodes is off".into()
            }
        };
        self.tunnel.device = None;
        self.replan(Err(why_none));
    }

    pub(super) fn see_tunnel(&mut self, tunnel: Tunnel, index: Option<u32>) {
        if let Some(index) = index {
            self.show(Update::Part(Part::Tunnel, State::in_sync()));
            return self.use_tunnel(tunnel, index);
        }
        self.tunnel.device.take_if(|(had, _)| *had != tunnel);
        self.tunnel.is_drifted = self.tunnel.device.is_some();
        self.after(Duration::ZERO, Timer::Resync);
        if self.tunnel.is_drifted {
            let (state, held_until) = self.tunnel.repairs.begin_repair(&drift(), self.now);
            self.show(Update::Part(Part::Tunnel, state.clone()));
            if let Some(due) = held_until {
                self.timers.schedule(Timer::Devices, due);
                return self.lack_tunnel(state.message);
            }
        }
        self.emit(RoutingEffect::MakeTunnel(tunnel));
    }

    pub(super) fn see_tunnel_made(&mut self, tunnel: Tunnel, outcome: Result<u32>) {
        // With no drift to report, a missing tunnel matters only to the nodes that need it.
        if self.tunnel.is_drifted {
            outcome.iter().for_each(|_| self.show(Update::Repaired { pod: None, drift: drift() }));
            self.show(Update::Part(Part::Tunnel, outcome.as_ref().map_or_else(State::refused, |_| State::in_sync())));
        }
        match outcome {
            Ok(index) => self.use_tunnel(tunnel, index),
            Err(error) => {
                self.after(RETRY, Timer::Devices);
                self.lack_tunnel(format!("{error:#}"));
            }
        }
    }

    fn use_tunnel(&mut self, tunnel: Tunnel, device: u32) {
        self.tunnel.device = Some((tunnel, device));
        self.replan(Ok(TunnelEnd { device, lacks_ipv6: tunnel.shortfall().filter(|_| tunnel.mtu() < IPV6_MIN_MTU) }));
    }

    fn lack_tunnel(&mut self, why: String) {
        self.tunnel.failure = Some(why.clone());
        self.replan(Err(why));
    }

    pub(super) fn watch_tunnel(&mut self) {
        match self.tunnel_in_use() {
            Some(_) => self.emit(RoutingEffect::CountTunnel),
            None => self.judge_tunnel(None),
        }
    }

    /// Reports what the device's counts give away. Nothing else shows that nodes disagree on an address.
    pub(super) fn judge_tunnel(&mut self, counts: Option<TunnelCounts>) {
        let tunnel = self.tunnel_in_use();
        let symptom = counts.and_then(|counts| self.tunnel.health.observe(counts, self.now));
        let (mut state, mut notices) = (State::in_sync(), Vec::new());
        match (symptom, tunnel) {
            (Some(Symptom::Misaddressed), Some(Tunnel { endpoint, .. })) => {
                let cause =
                    format!("another node sends through the tunnel to an address other than this node's {endpoint}");
                state = State::no(Reason::PeerUnreachable, format!("{cause}, as behind 1:1 NAT; {NAT_CURE}"));
            }
            (Some(Symptom::Unanswered), Some(Tunnel { port, .. })) if self.mesh.off_link > 0 => {
                notices.push(Notice::with_cure(
                    "the tunnel has sent packets and received none",
                    format!(
                        "if pods do not reach other nodes' pods, open UDP port {port} between the nodes, and check \
                         for NAT: {NAT_CURE}"
                    ),
                ));
            }
            _ => {}
        }
        let failure = self.tunnel.failure.as_ref().filter(|_| self.mesh.counts.direct > 0);
        let failure = failure.map(|why| format!("nodes that send through the tunnel cannot reach this one: {why}"));
        let splits = tunnel.filter(|it| it.mtu() >= IPV6_MIN_MTU && self.has_block(Family::V6));
        let splits = splits.and_then(|it| it.shortfall());
        let splits = splits.map(|why| format!("the tunnel sends large packets as fragments: {why}"));
        notices.extend(failure.into_iter().chain(splits).map(Notice::new));
        self.show(Update::Part(Part::TunnelAddress, state));
        self.show(Update::Notices(Topic::Tunnel, notices));
    }

    fn tunnel_in_use(&self) -> Option<Tunnel> {
        let is_used = self.settings.tunnel_mode == Some(TunnelMode::Always)
            || self.fallback.is_for_all
            || if self.knows_peers { self.mesh.counts.tunnelled > 0 } else { self.tunnel.is_in_kernel_use };
        self.tunnel.device.filter(|_| is_used).map(|(tunnel, _)| tunnel)
    }

    pub(super) fn pod_mtu(&self) -> PodMtu {
        let (without_ipv6, with_ipv6, cure) = match (self.settings.mtu, self.tunnel_in_use()) {
            (Some(mtu), _) => (mtu, mtu, "raise --mtu".to_owned()),
            (None, Some(it)) => (it.payload_mtu(), it.mtu(), it.shortfall().unwrap_or_default()),
            (None, None) => {
                let mtu = self.host.survey.mtu(self.own_addresses().first().copied());
                (mtu, mtu, "raise the uplink's MTU".to_owned())
            }
        };
        let too_small = || format!("the pod's MTU would be {with_ipv6}, too small for IPv6: {cure}");
        let with_ipv6 = Some(with_ipv6).filter(|mtu| *mtu >= IPV6_MIN_MTU);
        PodMtu { without_ipv6, with_ipv6: with_ipv6.ok_or_else(|| Code::INVALID_CONFIG.because(too_small())) }
    }
}
