//! Whether the cluster's node autoscalers know of berth's resource and taint. Pure.

use berth_api::{
    names::{ADDRESS_POLICY, FULL_TAINT, IP_RESOURCE},
    quantity,
};
use berth_proto::{
    findings::{Finding, Severity},
    list,
};
use serde_json::Value;

use super::objects::{Object, each};

/// The ConfigMap in which cluster-autoscaler reports, also where a cloud runs it out of sight.
pub const STATUS: &str = "cluster-autoscaler-status";
/// An operator's annotation on the scheduling policy. The tags are in the cloud, where the doctor cannot look.
const TAGGED: &str = "berth.dev/node-templates-tagged";
const MAX_NAMES: usize = 10;

#[derive(Default)]
pub struct Facts {
    /// The scheduling policy, if it is in force.
    pub policy: Option<Object>,
    pub node_pools: Vec<Object>,
    pub overlays: Vec<Object>,
    /// The namespace and the text of each [`STATUS`].
    pub statuses: Vec<(String, String)>,
    /// Those among which cluster-autoscaler would be.
    pub deployments: Vec<Object>,
}

impl Facts {
    pub fn has_autoscaler(&self) -> bool {
        !self.node_pools.is_empty() || !self.statuses.is_empty() || autoscalers(self).next().is_some()
    }
}

pub fn findings(facts: &Facts, controllers: &[Object]) -> Vec<Finding> {
    let found = match &facts.policy {
        Some(policy) => karpenter(facts).into_iter().chain(node_templates(facts, policy)).collect(),
        // Karpenter plans from its NodePools, so a taint on a running node does not mislead it.
        None if controllers.iter().flat_map(containers).any(taints_full_nodes) => status_taint(facts),
        None => Vec::new(),
    };
    found.into_iter().map(|(cause, cure)| Finding::new(Severity::Warning, cause, cure).of("autoscaler")).collect()
}

fn karpenter(facts: &Facts) -> Option<(String, String)> {
    let offers = |overlay: &&Object| {
        let amount = &overlay.spec["capacity"][IP_RESOURCE];
        amount.as_u64().or_else(|| quantity::parse(amount.as_str()?)).is_some_and(|amount| amount > 0)
    };
    let (ready, unready): (Vec<_>, Vec<_>) = facts.overlays.iter().filter(offers).partition(|it| is_ready(it));
    // A NodePool with `replicas` has a fixed size.
    let pools = facts.node_pools.iter().filter(|pool| pool.spec["replicas"].is_null());
    let lacking: Vec<_> = pools.filter(|pool| !ready.iter().any(|overlay| covers(overlay, pool))).collect();
    let cure = match unready.iter().find(|overlay| lacking.iter().any(|pool| covers(overlay, pool))) {
        Some(overlay) => format!(
            "the NodeOverlay {} is not Ready: turn on Karpenter's feature gate NodeOverlay, or see the overlay's conditions",
            overlay.metadata.name
        ),
        None => format!(
            "add a NodeOverlay with the capacity {IP_RESOURCE}, and turn on Karpenter's feature gate NodeOverlay"
        ),
    };
    let names = list(lacking.iter().take(MAX_NAMES).map(|pool| &pool.metadata.name));
    let cause =
        format!("pods request {IP_RESOURCE}, so Karpenter launches no node for them from these NodePools: {names}");
    (!lacking.is_empty()).then_some((cause, cure))
}

fn is_ready(overlay: &Object) -> bool {
    each(&overlay.status["conditions"]).any(|it| it["type"] == "Ready" && it["status"] == "True")
}

/// A requirement on a label that the NodePool does not fix, such as the instance type, may be met.
fn covers(overlay: &Object, pool: &Object) -> bool {
    each(&overlay.spec["requirements"]).all(|requirement| {
        let label = match requirement["key"].as_str().unwrap_or_default() {
            "karpenter.sh/nodepool" => Some(pool.metadata.name.as_str()),
            key => pool.spec["template"]["metadata"]["labels"][key].as_str(),
        };
        let Some(label) = label else { return true };
        let is_listed = each(&requirement["values"]).any(|value| value == label);
        match requirement["operator"].as_str() {
            Some("In") => is_listed,
            Some("NotIn") => !is_listed,
            operator => operator != Some("DoesNotExist"),
        }
    })
}

/// A group that has a node is judged by that node, which advertises the resource.
fn node_templates(facts: &Facts, policy: &Object) -> Option<(String, String)> {
    let may_start_from_zero = match facts.statuses.is_empty() {
        true => autoscalers(facts).next().is_some(),
        false => facts.statuses.iter().any(|(_, status)| may_have_empty_group(status)),
    };
    let cause = format!(
        "pods request {IP_RESOURCE}, so cluster-autoscaler grows a node group from zero only if its template has that resource"
    );
    let cure = format!(
        "tag each such group, on AWS with k8s.io/cluster-autoscaler/node-template/resources/{IP_RESOURCE}, \
        then run `kubectl annotate mutatingadmissionpolicy {ADDRESS_POLICY} {TAGGED}=true`"
    );
    let is_tagged = policy.metadata.annotations[TAGGED] == "true";
    (may_start_from_zero && !is_tagged).then_some((cause, cure))
}

/// The status is YAML. Older releases wrote prose, which leaves the question open.
fn may_have_empty_group(status: &str) -> bool {
    let status: Value = serde_saphyr::from_str(status).unwrap_or_default();
    let smallest = each(&status["nodeGroups"]).map(|group| group["health"]["minSize"].as_u64().unwrap_or(0)).min();
    smallest.is_none_or(|size| size == 0)
}

fn status_taint(facts: &Facts) -> Vec<(String, String)> {
    let effect = format!(
        "copies the taint {FULL_TAINT} from a full node to the new nodes that it simulates, and so adds no node"
    );
    if let (None, Some((namespace, _))) = (autoscalers(facts).next(), facts.statuses.first()) {
        let cure = format!(
            "the doctor cannot see cluster-autoscaler's flags; if you cannot give it --status-taint={FULL_TAINT}, set \
             the chart's controller.taintFullNodes to false"
        );
        return vec![(format!("cluster-autoscaler, which writes {namespace}/{STATUS}, by default {effect}"), cure)];
    }
    let unaware = autoscalers(facts).filter(|(_, it)| !values(it, "--status-taint").any(|taint| taint == FULL_TAINT));
    let cure = format!("give it --status-taint={FULL_TAINT}");
    unaware
        .map(|(it, _)| (format!("cluster-autoscaler (the Deployment {}) {effect}", it.name()), cure.clone()))
        .collect()
}

/// Each Deployment of cluster-autoscaler, with that container.
fn autoscalers(facts: &Facts) -> impl Iterator<Item = (&Object, &Value)> {
    let is_autoscaler = |container: &&Value| {
        let names = [&container["image"], &container["command"][0]].into_iter().filter_map(Value::as_str);
        names.filter_map(|path| path.rsplit('/').next()?.split([':', '@']).next()).any(|it| it == "cluster-autoscaler")
    };
    facts.deployments.iter().filter_map(move |it| Some((it, containers(it).find(is_autoscaler)?)))
}

fn taints_full_nodes(controller: &Value) -> bool {
    let variable = each(&controller["env"]).filter(|it| it["name"] == "BERTH_TAINT_FULL_NODES").last();
    values(controller, "--taint-full-nodes").last().or(variable.and_then(|it| it["value"].as_str())) != Some("false")
}

fn containers(deployment: &Object) -> impl Iterator<Item = &Value> {
    each(&deployment.spec["template"]["spec"]["containers"])
}

/// The values of a flag, written as `--flag=value` or `--flag value`.
fn values<'a>(container: &'a Value, flag: &'a str) -> impl Iterator<Item = &'a str> {
    let arguments = || each(&container["command"]).chain(each(&container["args"])).filter_map(Value::as_str);
    let words = || arguments().flat_map(|it| it.split(['=', ' ', '\n']));
    words().zip(words().skip(1)).filter(move |(word, _)| *word == flag).map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_minimum_is_read_from_any_layout_of_the_status() {
        for (status, expected) in [
            ("nodeGroups: [{health: {minSize: 1}}, {health: {minSize: 0}}]", true),
            ("nodeGroups:\n- health: {\"minSize\": 2}\n  message: |\n    minSize: 0\n", false),
            ("Health: Healthy (ready=1 (minSize=1, maxSize=3))\n  at: [", true),
            ("", true),
        ] {
            assert_eq!(may_have_empty_group(status), expected, "{status}");
        }
    }
}
