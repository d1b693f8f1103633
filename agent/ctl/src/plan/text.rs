//! A plan for people.

use std::net::Ipv4Addr;

use berth_ipam::sizing::{Blocks, Plan, Purpose, Range, Scheme, Space, size};

use crate::table::{Tone, table};

pub fn render(plan: &Plan, pods_per_node: u64) -> String {
    let sections =
        [summary(plan, pods_per_node), ranges(plan), comparison(plan), caveats(plan), offers(plan), next(plan)];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn summary(plan: &Plan, pods_per_node: u64) -> String {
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

fn next(plan: &Plan) -> String {
    let [pods, services] = [Purpose::Pods, Purpose::Services].map(|purpose| plan.cidr(purpose));
    let mut text = format!(
        "kube-apiserver:           --service-cluster-ip-range={services}\n\
         kube-controller-manager:  --allocate-node-cidrs=false, with the manifests that -o yaml prints\n"
    );
    if plan.chosen.blocks == Blocks::Fixed {
        let length = plan.chosen.block_length;
        text += &format!(
            "  or, with no pool:       --allocate-node-cidrs --cluster-cidr={pods} --node-cidr-mask-size={length}\n"
        );
    }
    text
}
