//! The kernel's route, in words.

use berth_proto::{
    kernel::{BERTH_ID, CLAIM_METRIC, MAIN_TABLE, TUNNEL, UNHELD_METRIC},
    net::{Family, is_host},
};

use super::facts::{EgressVerdict, Facts, Gateway, Hop, Matched};

pub fn describe(facts: &Facts, Hop { device, via, route, .. }: &Hop) -> String {
    if let Some(pod) = facts.receiver.as_ref().filter(|pod| pod.device == *device) {
        return format!("{} is {} on this node, behind {device}", facts.target, pod.name);
    }
    if let Some(EgressVerdict { gateway: Gateway::Node(name), .. }) = &facts.egress {
        return format!("through the tunnel to the gateway {name}, whose routes decide from there");
    }
    let next = via.map_or_else(|| format!("on the link of {device}"), |via| format!("via {via} on {device}"));
    let Some(Matched { to, table, metric, ours }) = *route else { return next };
    if !ours {
        let route = if to.prefix_len() == 0 { "the default route".into() } else { format!("the route to {to}") };
        let table = if table == MAIN_TABLE { String::new() } else { format!(" in table {table}") };
        return format!("{next}, by {route}{table}");
    }
    let what = match (table, metric) {
        (BERTH_ID, _) => format!("{} is another node's own address", facts.target),
        // The kernel's route does not say whether a prefix is a node's block or a pod's.
        (_, CLAIM_METRIC) if !is_host(&to) => {
            format!("{to} is a growing block or a claimed prefix that another node holds")
        }
        (_, CLAIM_METRIC) => format!("{to} is a claimed address that another node holds"),
        _ if via.is_none() => return format!("{to} is routed to a pod on this node, behind {device}"),
        _ => format!("{to} is another node's block"),
    };
    match device == TUNNEL {
        true => format!("{what}, reached through the VXLAN tunnel {TUNNEL}"),
        false => format!("{what}, reached directly {next}"),
    }
}

/// The cause, and what to do about it.
pub fn refusal(facts: &Facts, route: Option<&Matched>) -> (String, String) {
    let target = facts.target;
    let ip = Family::of(target).pick("ip", "ip -6");
    match (&facts.receiver, route) {
        (Some(pod), _) => (
            format!("the node has no route to {}, whose address is {target}", pod.name),
            format!("{} is down or its route is gone; `berth doctor` says why it is not repaired", pod.device),
        ),
        (_, Some(Matched { ours: true, metric: UNHELD_METRIC, to, .. })) if !is_host(to) => (
            format!("{target} is in {to}, a growing block or a claimed prefix that nothing holds"),
            format!("`berth inventory --address {target}` names its claim"),
        ),
        (_, Some(Matched { ours: true, metric: UNHELD_METRIC, .. })) => (
            format!("{target} is a claimed address that no pod holds"),
            format!("`berth inventory --address {target}` names its claim"),
        ),
        (_, Some(Matched { ours: true, to, .. })) => (
            format!("{target} is a free address in this node's block {to}"),
            "no pod has it, so the record that you got this address from is stale".into(),
        ),
        (_, Some(Matched { to, table, .. })) => (
            format!("another program's route to {to} refuses it"),
            format!("if that is not intended, run `{ip} route del {to} table {table}`"),
        ),
        (_, None) => (
            format!("the node has no route to {target}"),
            format!("add one or a default route, and look at `{ip} rule` and `{ip} route`"),
        ),
    }
}
