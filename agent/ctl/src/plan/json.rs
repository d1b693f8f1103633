//! A plan as JSON. Counts of addresses are strings, as everywhere in berth.

use berth_ipam::sizing::{Counts, Plan, Space, ipv6::Ipv6Range, size};
use serde_json::{Value, json};

use super::Plans;

/// IPv4's figures are at the top level, and IPv6's under `ipv6`.
pub fn render(plans: &Plans, pods_per_node: u64) -> Value {
    let Counts { fit, nodes, services, mean_pods } = plans.counts;
    let mut all = plans.ipv4.as_ref().map_or(json!({}), ipv4);
    let counts = [("nodes", nodes), ("podsPerNode", pods_per_node), ("meanPods", mean_pods), ("services", services)];
    counts.into_iter().for_each(|(key, count)| all[key] = count.into());
    all["workload"] = json!(fit);
    if let Some(plan) = &plans.ipv6 {
        let fields = |it: Ipv6Range| (it.purpose.key(), json!({"cidr": it.cidr, "serves": it.serves.to_string()}));
        all["ipv6"] = json!({"blockLength": plan.block_length, "ranges": Value::from_iter(plan.ranges.map(fields))});
    }
    all
}

fn ipv4(plan: &Plan) -> Value {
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
        "blocks": plan.chosen.blocks, "blockLength": plan.chosen.block_length,
        "ranges": Value::from_iter(ranges), "comparison": comparison, "offers": Value::from_iter(offers),
    })
}
