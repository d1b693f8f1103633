//! A plan for people.

use std::net::Ipv4Addr;

use berth_ipam::sizing::{
    Blocks, Counts, Plan, Purpose, Range, Scheme, Space,
    ipv6::{Ipv6Plan, Ipv6Range, UNIQUE_LOCAL},
    size,
};
use berth_proto::{list, net::Family};
use ipnet::IpNet;

use super::Plans;
use crate::table::{Tone, table};

pub fn render(plans: &Plans, pods_per_node: u64) -> String {
    let mut sections = vec![summary(plans.counts, pods_per_node)];
    sections.extend(plans.ipv4.iter().flat_map(|plan| [ranges(plan), comparison(plan), caveats(plan), offers(plan)]));
    sections.extend(plans.ipv6.iter().map(ipv6_ranges).chain([next(plans)]));
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn summary(plan: Counts, pods_per_node: u64) -> String {
    let fit = plan.fit.map(|fit| {
        format!(
            "Workload: {} pods, {} a node (limited by {}), so {} nodes\n",
            fit.pods, fit.pods_per_node, fit.limited_by, fit.nodes
        )
    });
    let (fit, nodes, services) = (fit.unwrap_or_default(), plan.nodes, plan.services);
    format!(
        "{fit}Nodes: {nodes}    Pods a node: up to {pods_per_node}, {} on average    Services: {services}\n",
        plan.mean_pods
    )
}

fn ranges(plan: &Plan) -> String {
    let band = |[first, last]: [Ipv4Addr; 2]| format!("{first}-{last}");
    let row = |range: &Range| {
        [
            range.purpose.name().into(),
            range.cidr.to_string(),
            size(range.cidr.prefix_len()).to_string(),
            range.purpose.count(range.serves),
            range.bands.lower.map_or_else(|| "none".into(), band),
            band(range.bands.upper),
        ]
    };
    let rows =
        table(["RANGE", "CIDR", "ADDRESSES", "SERVES", "STATIC BAND", "DYNAMIC BAND"], plan.ranges.iter().map(row));
    format!(
        "{}The pod range's bands are those of its first /{} block.\n",
        rows.unwrap_or_default(),
        plan.chosen.block_length
    )
}

fn comparison(plan: &Plan) -> String {
    let row = |scheme: Scheme| {
        let kind = if scheme.blocks == Blocks::Fixed { "fixed" } else { "growing" };
        [
            format!("{kind} /{}{}", scheme.block_length, if scheme == plan.chosen { " (planned)" } else { "" }),
            (scheme.held * plan.nodes).to_string(),
            format!("{}%", plan.percent_in_use(scheme)),
            plan.pod_range_length(scheme).map_or_else(|| "too large".into(), |length| format!("/{length}")),
        ]
    };
    table(["BLOCKS", "ADDRESSES HELD", "IN USE", "POD RANGE"], plan.schemes.into_iter().map(row)).unwrap_or_default()
}

fn indented(space: Space) -> String {
    space.caveats().iter().map(|caveat| format!("  {caveat}\n")).collect()
}

fn caveats(plan: &Plan) -> String {
    let outside = plan.ranges.iter().filter(|range| Space::of(range.cidr) != Space::Private);
    let note = |range: &Range| {
        let title = format!("The {} range {} is outside RFC 1918:", range.purpose.name(), range.cidr);
        format!("{}\n{}", Tone::Warning.paint(&title), indented(Space::of(range.cidr)))
    };
    outside.map(note).collect()
}

fn offers(plan: &Plan) -> String {
    let with_room = plan.offers.iter().filter_map(|offer| Some((offer.within, offer.cidr?)));
    let note = |(within, cidr)| {
        format!(
            "With --pods-within {within}, pods get {cidr} and spend no private space:\n{}",
            indented(Space::of(within))
        )
    };
    with_room.map(note).collect()
}

fn ipv6_ranges(plan: &Ipv6Plan) -> String {
    let row = |range: Ipv6Range| {
        let count = u32::try_from(range.serves).map(|count| range.purpose.count(count.into()));
        [range.purpose.name().into(), range.cidr.to_string(), count.unwrap_or("any number".into())]
    };
    let mut text = table(["IPV6 RANGE", "CIDR", "SERVES"], plan.ranges.into_iter().map(row)).unwrap_or_default();
    text += &format!("Each node gets one /{} block.\n", plan.block_length);
    if plan.ranges.iter().any(|range| range.cidr.network().segments()[..2] == [0xfd00, 0]) {
        text +=
            "Other networks may use fd00:: too. Pick a random /48 in fd00::/8 (RFC 4193), and give it in --within.\n";
    }
    if !UNIQUE_LOCAL.contains(&plan.cidr(Purpose::Pods)) {
        text += "If the internet routes the pod range to the nodes, give --routed ::/0, so that pods are not masqueraded.\n";
    }
    text
}

fn next(plans: &Plans) -> String {
    /// kube-controller-manager cuts an IPv6 range into at most 2^16 podCIDRs.
    const MOST_BITS: u8 = 16;
    let [pods, services] =
        [Purpose::Pods, Purpose::Services].map(|purpose| list(plans.cidrs(purpose)).replace(' ', ""));
    let mut text = format!(
        "kube-apiserver:           --service-cluster-ip-range={services}\n\
         kube-controller-manager:  --allocate-node-cidrs=false, with the manifests that -o yaml prints\n"
    );
    let is_fixed = plans.ipv4.as_ref().is_none_or(|plan| plan.chosen.blocks == Blocks::Fixed);
    if is_fixed
        && plans.pod_ranges().all(|(pods, length)| pods.addr().is_ipv4() || length - pods.prefix_len() <= MOST_BITS)
    {
        let is_dual = plans.ipv4.is_some() && plans.ipv6.is_some();
        let suffix = |pods: IpNet| if is_dual { Family::of(pods.addr()).pick("-ipv4", "-ipv6") } else { "" };
        let masks = plans.pod_ranges().map(|(pods, length)| format!(" --node-cidr-mask-size{}={length}", suffix(pods)));
        text += &format!(
            "  or, with no pool:       --allocate-node-cidrs --cluster-cidr={pods}{}\n",
            String::from_iter(masks)
        );
    }
    text
}
