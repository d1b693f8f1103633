//! A plan as JSON. Counts of addresses are strings, as everywhere in berth.

use berth_ipam::sizing::{Plan, Space, size};
use serde_json::{Value, json};

pub fn render(plan: &Plan, pods_per_node: u64) -> Value {
    let ranges = plan.ranges.map(|range| {
        let space = Space::of(range.cidr);
        let fields = json!({
            "cidr": range.cidr, "addresses": size(range.cidr.prefix_len()).to_string(), "serves": range.serves,
            "bands": range.bands, "space": space, "caveats": space.caveats(),
        });
        (range.purpose.key().to_owned(), fields)
    });
    let comparison = plan.schemes.map(|scheme| {
        json!({
            "blocks": scheme.blocks, "blockLength": scheme.block_length, "held": (scheme.held * plan.nodes).to_string(),
            "percentInUse": plan.percent_in_use(scheme), "podRangeLength": plan.pod_range_length(scheme),
        })
    });
    let offers = plan
        .offers
        .iter()
        .map(|it| json!({"within": it.within, "cidr": it.cidr, "caveats": Space::of(it.within).caveats()}));
    json!({
        "nodes": plan.nodes, "podsPerNode": pods_per_node, "meanPods": plan.mean_pods, "services": plan.services,
        "workload": plan.fit, "blocks": plan.chosen.blocks, "blockLength": plan.chosen.block_length,
        "ranges": Value::from_iter(ranges), "comparison": comparison, "offers": Value::from_iter(offers),
    })
}
