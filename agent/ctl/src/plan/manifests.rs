//! A plan as manifests. Only addresses and numbers go into them, so nothing needs quoting.

use berth_api::names::IS_NODE_BLOCK_CLASS;
use berth_ipam::sizing::Purpose;
use berth_proto::net::Family;
use ipnet::IpNet;

use super::Plans;

/// Only the cluster and `routed` are exempt: any other network may have no route back to a pod.
pub fn render(plans: &Plans, routed: &[IpNet]) -> String {
    let own = [Purpose::Pods, Purpose::Nodes, Purpose::Services].map(|purpose| plans.cidrs(purpose)).concat();
    let exempt: String = own.iter().chain(routed).map(|net| format!("      - \"{net}\"\n")).collect();
    let blocks: String = plans.pod_ranges().map(|(pods, length)| class_and_pool(pods, length)).collect();
    format!(
        "\
{blocks}# The key `config` is left to you or to the Helm chart. berth joins the lists of both keys.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ip-masq-agent
  namespace: kube-system
data:
  ip-masq-plan: |
    nonMasqueradeCIDRs:
{exempt}"
    )
}

fn class_and_pool(pods: IpNet, length: u8) -> String {
    let family = Family::of(pods.addr());
    // A class's prefixLength and a pool's cidr are immutable, so a plan with others must not reuse the names.
    let class = format!("node-blocks-{}{length}", family.pick("", "ipv6-"));
    let pool = format!("pods-{}", pods.to_string().replace(['.', ':', '/'], "-"));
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
  ipFamily: {family}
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
"
    )
}
