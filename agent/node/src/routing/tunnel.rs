//! Keeps the tunnel's device, says when its traffic shows a fault, and sizes pods' MTU to fit it.

use std::time::Instant;

use anyhow::Result;
use berth_dataplane::netlink::{Netlink, tunnel::Tunnel};
use berth_proto::{
    condition::State,
    kernel::TUNNEL,
    net::{Family, IPV6_MIN_MTU},
    reason::Reason,
    status::Drift,
    wire::{Code, Failure},
};

use super::{
    Routing,
    peers::{TunnelEnd, TunnelMode, Underlay},
    tunnel_health::Symptom,
};
use crate::{
    Part,
    mender::{Mender, RETRY},
    owner::Task,
};

const NAT_CURE: &str = "berth does not work through NAT between nodes, so give them addresses that reach each other, \
                        such as a VPN's, with the kubelet's --node-ip";

impl Routing {
    /// The device is made even while no node needs it, and with `--tunnel never`, since
    /// another node may send through its own.
    pub(super) fn keep_tunnel(
        &mut self,
        host: &mut Netlink,
        underlay: Option<&Underlay>,
        retry: &mut Vec<(Task, Instant)>,
    ) -> Result<Result<TunnelEnd, String>> {
        let had = self.tunnel.take();
        self.tunnel_failure = None;
        let Some(underlay) = underlay else {
            host.delete_link(TUNNEL)?;
            return Ok(Err("routing between nodes is off".into()));
        };
        let Some(endpoint) = underlay.endpoint() else {
            let nat = if self.local.addresses.is_empty() { String::new() } else { format!("; {NAT_CURE}") };
            return Ok(Err(format!("it is not on-link, and no device here has this Node's address for a tunnel{nat}")));
        };
        let tunnel = Tunnel { endpoint, port: self.port, underlay_mtu: self.survey.mtu(Some(endpoint)) };
        let mut index = tunnel.find(host)?;
        let mut state = State::in_sync();
        if index.is_none() {
            let drift =
                had.filter(|had| had.0 == tunnel).map(|_| Drift { kind: "link", what: format!("the device {TUNNEL}") });
            let mut show = |shown: State| {
                // With no drift to report, a missing tunnel matters only to the nodes that need it.
                if drift.is_some() {
                    self.board.set_part(Part::Tunnel, shown.clone());
                }
                state = shown;
            };
            let mender = Mender { board: &self.board, damper: &mut self.tunnel_damper, pod: None, show: &mut show };
            let make = || tunnel.make(host).map(|made| index = Some(made)).map(|()| drift.iter().cloned().collect());
            retry.extend(
                mender.mend(drift.as_ref(), make).err().map(|due| (Task::Host, due.max(Instant::now() + RETRY))),
            );
            retry.push((Task::Routes, Instant::now()));
        } else {
            self.board.set_part(Part::Tunnel, State::in_sync());
        }
        self.tunnel = index.map(|index| (tunnel, index)).or(had.filter(|had| had.0 == tunnel));
        self.tunnel_failure = index.is_none().then(|| state.message.clone());
        let lacks_ipv6 = tunnel.shortfall().filter(|_| tunnel.mtu() < IPV6_MIN_MTU);
        Ok(index.map(|device| TunnelEnd { device, lacks_ipv6 }).ok_or(state.message))
    }

    /// Reports what the device's counts give away. Nothing else shows that nodes disagree on an address.
    pub fn watch_tunnel(&mut self, host: &mut Netlink) {
        let tunnel = self.tunnel_in_use();
        let counts = tunnel.and_then(|_| Tunnel::counts(host).ok().flatten());
        let symptom = counts.and_then(|counts| self.tunnel_health.observe(counts, Instant::now()));
        let (mut state, mut notices) = (State::in_sync(), Vec::new());
        match (symptom, tunnel) {
            (Some(Symptom::Misaddressed), Some(Tunnel { endpoint, .. })) => {
                let cause =
                    format!("another node sends through the tunnel to an address other than this node's {endpoint}");
                state = State::no(Reason::PeerUnreachable, format!("{cause}, as behind 1:1 NAT; {NAT_CURE}"));
            }
            (Some(Symptom::Unanswered), Some(Tunnel { port, .. })) if self.mesh.off_link > 0 => notices.push(format!(
                "the tunnel has sent packets and received none. If pods do not reach other nodes' pods, open UDP port \
                 {port} between the nodes, and check for NAT: {NAT_CURE}"
            )),
            _ => {}
        }
        let failure = self.tunnel_failure.as_ref().filter(|_| self.mesh.counts.direct > 0);
        notices.extend(failure.map(|why| format!("nodes that send through the tunnel cannot reach this one: {why}")));
        let splits = tunnel.filter(|it| it.mtu() >= IPV6_MIN_MTU && self.families.contains(&Family::V6));
        notices.extend(
            splits
                .and_then(|it| it.shortfall())
                .map(|why| format!("the tunnel sends large packets as fragments: {why}")),
        );
        self.board.set_part(Part::TunnelAddress, state);
        self.board.set_notices("tunnel", notices);
    }

    fn tunnel_in_use(&self) -> Option<Tunnel> {
        let is_used = self.mode == Some(TunnelMode::Always)
            || if self.is_complete { self.mesh.counts.tunnelled > 0 } else { self.uses_tunnel };
        self.tunnel.filter(|_| is_used).map(|(tunnel, _)| tunnel)
    }

    /// For a new pod.
    pub fn pod_mtu(&self, has_ipv6: bool) -> Result<u32, Failure> {
        let own = self.own_addresses();
        let (mtu, cure) = match (self.fixed_mtu, self.tunnel_in_use()) {
            (Some(mtu), _) => (mtu, "raise --mtu".to_owned()),
            (None, Some(it)) if has_ipv6 => (it.mtu(), it.shortfall().unwrap_or_default()),
            (None, Some(it)) => (it.payload_mtu(), String::new()),
            (None, None) => (self.survey.mtu(own.first().copied()), "raise the uplink's MTU".to_owned()),
        };
        match has_ipv6 && mtu < IPV6_MIN_MTU {
            true => {
                Err(Code::INVALID_CONFIG.because(format!("the pod's MTU would be {mtu}, too small for IPv6: {cure}")))
            }
            false => Ok(mtu),
        }
    }
}
