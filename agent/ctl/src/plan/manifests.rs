//! A plan as manifests. Only addresses and numbers go into them, so nothing needs quoting.

use berth_api::names::IS_NODE_BLOCK_CLASS;
use berth_ipam::sizing::{Plan, Purpose};
use ipnet::IpNet;

/// Only the cluster and `routed` are exempt: any other network may have no route back to a pod.
pub fn render(plan: &Plan, routed: &[IpNet]) -> String {
    let (pods, length) = (plan.cidr(Purpose::Pods), plan.chosen.block_length);
    let own = [Purpose::Pods, Purpose::Nodes, Purpose::Services].map(|purpose| IpNet::from(plan.cidr(purpose)));
    let exempt: String = own.iter().chain(routed).map(|net| format!("      - \"{net}\"\n")).collect();
    // A class's prefixLength and a pool's cidr are immutable, so a plan with others must not reuse the names.
    let (class, pool) =
        (format!("node-blocks-{length}"), format!("pods-{}", pods.to_string().replace(['.', '/'], "-")));
    format!(
        "\
# The pool is not used while a node has a podCIDR within it.
apiVersion: berth.dev/v1alpha1
kind: IPClass
metadata:
  name: {class}
  annotations:
    {IS_NODE_BLOCK_CLASS}: \"true\"
spec:
  ipFamily: IPv4
  prefixLength: {length}
---
apiVersion: berth.dev/v1alpha1
kind: IPPool
metadata:
  name: {pool}
spec:
  cidr: {pods}
  classNames: [{class}]
---
# This replaces any masquerade config that the cluster has.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ip-masq-agent
  namespace: kube-system
data:
  config: |
    nonMasqueradeCIDRs:
{exempt}"
    )
}
