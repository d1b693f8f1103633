//! How many nodes a workload needs.

use super::amount::Milli;

#[derive(Clone, Debug)]
pub struct Workload {
    pub pods: u64,
    pub pod_cpu: Milli,
    pub pod_memory: Milli,
    pub node_cpu: Milli,
    pub node_memory: Milli,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Fit {
    pub pods: u64,
    pub pods_per_node: u64,
    /// `cpu`, `memory` or `pods-per-node`.
    pub limited_by: &'static str,
    pub nodes: u64,
}

impl Workload {
    /// A pod cannot straddle two nodes, so this can be more than the totals suggest.
    pub fn fit(&self, most: u64) -> Result<Fit, String> {
        let limits = [
            (self.node_cpu.holds(self.pod_cpu), "cpu"),
            (self.node_memory.holds(self.pod_memory), "memory"),
            (most, "pods-per-node"),
        ];
        let (pods_per_node, limited_by) = limits.into_iter().min_by_key(|(count, _)| *count).unwrap_or_default();
        if pods_per_node == 0 {
            return Err(format!(
                "no pod fits a node: --pod-{limited_by} is above --node-{limited_by}; give a larger node"
            ));
        }
        Ok(Fit { pods: self.pods, pods_per_node, limited_by, nodes: self.pods.div_ceil(pods_per_node) })
    }
}
