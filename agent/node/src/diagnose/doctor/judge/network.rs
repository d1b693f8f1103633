//! The node's devices, routes and sysctls.

use berth_policy::explain::facts::WayOut;
use berth_proto::{
    findings::{
        Finding, RENUMBER,
        Severity::{self, Fault, Warning},
    },
    kernel::{MAIN_TABLE, TUNNEL},
    list,
    net::{Family, is_host, overlap},
};
use ipnet::IpNet;

use crate::diagnose::doctor::facts::{Facts, PodInside};

const PODS_NAMED: usize = 3;

pub fn forwarding(facts: &Facts) -> Vec<Finding> {
    let found = facts.forwarding_off.iter().map(|sysctl| {
        // With --masquerade-only, forwarding is the other plugin's to turn on, which may wait for a pod.
        let severity = Severity::fault_if(!facts.masquerade_only);
        let cure = format!("run `sysctl -w {sysctl}=1`, and remove what turns it off from /etc/sysctl.d");
        Finding::new(severity, format!("forwarding is off ({sysctl} is 0), so pods' packets stop at the node"), cure)
    });
    found.collect()
}

/// What pods have done to themselves. Each may be meant, so none is a fault of the node.
pub fn pods(facts: &Facts) -> Vec<Finding> {
    let mut causes: Vec<(String, &str)> = Vec::new();
    for PodInside { pod, address, inside } in &facts.pods {
        let name = &inside.name;
        causes.push(match inside.way_out {
            _ if !inside.up => (format!("{name} is down inside {pod}, which cuts it off"), "if that is not intended"),
            _ if !inside.addresses.contains(address) => {
                (format!("{pod} has taken {address} off {name}"), "gVisor and KubeVirt do that; otherwise")
            }
            WayOut::NoRoute => (
                format!("{pod} has no {} default route", Family::of(*address)),
                "a VPN's kill switch does that; otherwise",
            ),
            _ => continue,
        });
    }
    causes.dedup();
    let finding = |(cause, unless)| {
        Finding::new(
            Warning,
            cause,
            format!("{unless}, replace the pod, since berth does not repair changes made inside a pod"),
        )
    };
    causes.into_iter().map(finding).collect()
}

pub fn mtu(facts: &Facts) -> Vec<Finding> {
    let network = &facts.network;
    let is_tunnelling = network.routes.iter().any(|route| route.ours && route.device.as_deref() == Some(TUNNEL));
    let tunnel = network.devices.iter().find(|device| is_tunnelling && device.name == TUNNEL).map(|device| device.mtu);
    let fitting = tunnel.unwrap_or(network.mtu).min(network.mtu);
    let over = |limit: u32| {
        let pods: Vec<_> = network
            .devices
            .iter()
            .filter(|it| it.mtu > limit)
            .filter_map(|it| Some((it.pod.as_ref()?, it.mtu)))
            .collect();
        let more =
            if pods.len() > PODS_NAMED { format!(" and {} more", pods.len() - PODS_NAMED) } else { String::new() };
        let largest = pods.iter().map(|(_, mtu)| *mtu).max()?;
        Some(format!("the MTU of {}{more} is {largest}", list(pods.iter().take(PODS_NAMED).map(|(name, _)| name))))
    };
    let cure = format!("remove any --mtu above {fitting} and replace those pods, or raise the uplink's MTU");
    let found = match (over(network.mtu), over(fitting)) {
        (Some(pods), _) => Finding::new(
            Fault,
            format!("{pods}, over the uplink's {}, so large packets can be lost", network.mtu),
            cure,
        ),
        // Each node tells its own pods, so no ICMP has to cross the network.
        (_, Some(pods)) => Finding::new(
            Warning,
            format!("{pods}, over the tunnel's {fitting}, so they depend on path MTU discovery"),
            cure,
        ),
        (None, None) => return Vec::new(),
    };
    vec![found]
}

pub fn overlaps(facts: &Facts) -> Vec<Finding> {
    let is_bridge = |name: &str| facts.network.devices.iter().any(|it| it.name == name && it.kind == "bridge");
    let holds_peers = |net: &IpNet| {
        let range = facts.peers.get(facts.peers.partition_point(|(_, last)| *last < net.network()));
        range.filter(|(first, _)| *first <= net.broadcast())
    };
    let mut found = Vec::new();
    // A route to one address leads to another plugin's pod, whose address berth leaves alone.
    let foreign = facts.network.routes.iter().filter(|it| !it.ours && it.table == MAIN_TABLE && !is_host(&it.to));
    for route in foreign.filter(|route| route.to.prefix_len() > 0) {
        let (to, Some(device)) = (route.to, &route.device) else { continue };
        let cure = RENUMBER;
        match (facts.blocks.iter().find(|block| overlap(block, &to)), route.via) {
            (Some(block), None) if *block == to && is_bridge(device) => {
                let cause = format!("the bridge {device} of an earlier plugin still has this node's block {block}");
                found.push(Finding::new(
                    Warning,
                    cause,
                    format!("once its pods are replaced, run `ip link del {device}`"),
                ));
            }
            (Some(block), None) => {
                found.push(Finding::new(
                    Fault,
                    format!("the block {block} overlaps the network {to} on {device}"),
                    cure,
                ));
            }
            // A wider route through a gateway is a summary, and berth's own are more specific.
            (Some(block), Some(via)) if block.contains(&to) => {
                let cause = format!("the block {block} overlaps the route to {to} via {via}");
                found.push(Finding::new(
                    Fault,
                    cause,
                    format!("run `ip route del {to}` if it is stale, or renumber the pods"),
                ));
            }
            (None, None) => found.extend(holds_peers(&to).map(|(first, last)| {
                let cause = format!("another node's pods, {first} to {last}, overlap the network {to} on {device}");
                Finding::new(
                    Severity::fault_if(facts.network.routes.iter().any(|it| it.ours && overlap(&it.to, &to))),
                    cause,
                    cure,
                )
            })),
            _ => {}
        }
    }
    found
}
