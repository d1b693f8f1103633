//! The faults that only the whole cluster shows. Pure.

use berth_api::{
    crd::IPPool,
    names::{CONFIG, NAMESPACE, NAMESPACE_CLASS},
    objects::Node,
};
use berth_policy::masquerade::is_like_config_name;
use berth_proto::{
    condition::NEARLY_FULL,
    findings::{Finding, MISNAMED_KEY, RENAME_KEY, Severity},
    list,
    reason::Reason,
};
use ipnet::IpNet;

use super::{autoscalers, egress::PolicyRow, kube_proxy, objects::Object};

const MAX_OVERLAPS: usize = 20;

#[derive(Default)]
pub struct Facts {
    pub nodes: Vec<Node>,
    pub services: Vec<Object>,
    pub pools: Vec<IPPool>,
    /// Namespaces and names.
    pub config_maps: Vec<(String, String)>,
    /// The keys of the ConfigMap that berth reads.
    pub config_keys: Vec<String>,
    /// The controller's Deployment, if it is installed.
    pub controllers: Vec<Object>,
    pub autoscalers: autoscalers::Facts,
    pub kube_proxy: Option<kube_proxy::Settings>,
    pub egress: Vec<PolicyRow>,
    /// The namespaces that name a default class, while no admission policy applies it.
    pub ignored_defaults: Vec<String>,
    pub read_errors: Vec<String>,
}

pub fn findings(facts: &Facts) -> Vec<Finding> {
    let cure = "run the doctor as someone who may list that kind";
    let unread = facts.read_errors.iter().map(|error| Finding::new(Severity::Warning, error, cure).of("cluster"));
    let pools = facts.pools.iter().filter_map(pool).chain(facts.pools.iter().filter_map(nearly_full));
    let pools = pools.chain(controller(facts)).chain(facts.kube_proxy.as_ref().and_then(|it| it.finding(&facts.pools)));
    let autoscalers = autoscalers::findings(&facts.autoscalers, &facts.controllers);
    let egress = facts.egress.iter().filter_map(PolicyRow::finding);
    let config = config_maps(facts).chain(config_key(facts));
    config
        .chain(overlaps(facts))
        .chain(pools)
        .chain(egress)
        .chain(ignored_defaults(facts))
        .chain(autoscalers)
        .chain(unread)
        .collect()
}

fn config_maps(facts: &Facts) -> impl Iterator<Item = Finding> {
    let is_real = |(namespace, name): &&(String, String)| namespace == NAMESPACE && name == CONFIG;
    let has_real = facts.config_maps.iter().any(|map| is_real(&map));
    let alike = facts.config_maps.iter().filter(move |map| !is_real(map) && is_like_config_name(&map.1));
    // Other namespaces belong to other people, who may call a ConfigMap what they like.
    let is_meant =
        |(namespace, name): &&(String, String)| namespace == NAMESPACE || name.replace('-', "").contains("ipmasq");
    alike.filter(is_meant).map(move |(namespace, name)| {
        let (effect, cure) = match has_real {
            true => ("has no effect", "merge it into the ConfigMap that berth reads, and delete it"),
            false => (
                "has no effect and the defaults apply",
                "create it again under that name and namespace, with the key config",
            ),
        };
        let cause = format!("berth reads only {NAMESPACE}/{CONFIG}, so the ConfigMap {namespace}/{name} {effect}");
        Finding::new(Severity::fault_if(!has_real), cause, cure).of("config")
    })
}

/// An agent that reads the ConfigMap from a volume cannot see this.
fn config_key(Facts { config_keys: keys, .. }: &Facts) -> Option<Finding> {
    let cause = format!("{MISNAMED_KEY}, only {}, so the defaults apply", list(keys.iter().take(5)));
    let is_misnamed = !keys.is_empty() && !keys.iter().any(|key| key == "config" || key.starts_with("ip-masq"));
    is_misnamed.then(|| Finding::new(Severity::Fault, cause, RENAME_KEY).of("config"))
}

fn ignored_defaults(Facts { ignored_defaults: names, .. }: &Facts) -> Option<Finding> {
    let cause =
        format!("{NAMESPACE_CLASS} has no effect, so pods get ordinary addresses in {}", list(names.iter().take(5)));
    let cure = "apply this release's deploy/scheduling.yaml, or annotate the pods with berth.dev/class";
    (!names.is_empty()).then(|| Finding::new(Severity::Fault, cause, cure).of("pools"))
}

fn controller(facts: &Facts) -> Option<Finding> {
    let idle = facts.controllers.iter().find(|it| it.status["availableReplicas"].as_u64().unwrap_or(0) == 0)?;
    let namespace = &idle.metadata.namespace;
    let cause = "berth-controller is not running, so no claim is bound and no node gets another block";
    let cure = format!("see `kubectl -n {namespace} describe deploy/berth-controller` and its pods' logs");
    // Without pools it has no work.
    Some(Finding::new(Severity::fault_if(!facts.pools.is_empty()), cause, cure).of("pools"))
}

fn overlaps(facts: &Facts) -> Vec<Finding> {
    const ADDRESS: &str = "address of the node";
    const SERVICES: &str = "ServiceCIDR";
    let mut ranges: Vec<(IpNet, &str, &str)> = Vec::new();
    for node in &facts.nodes {
        let name = node.name();
        ranges.extend(node.pod_cidrs().into_iter().map(|net| (net, "podCIDR of the node", name)));
        ranges.extend(node.addresses().map(|address| (address.into(), ADDRESS, name)));
    }
    for service in &facts.services {
        ranges.extend(service.ranges("cidrs").into_iter().map(|net| (net.trunc(), SERVICES, &*service.metadata.name)));
    }
    // Each range comes after those that hold it.
    ranges.sort();
    ranges.dedup();
    let (mut open, mut found) = (Vec::<(IpNet, &str, &str)>::new(), Vec::new());
    for (net, kind, name) in ranges {
        open.retain(|(outer, ..)| outer.contains(&net));
        // Kubernetes lets ServiceCIDRs overlap, and nodes may share an external address.
        let clash = open.iter().rfind(|(_, other, _)| *other != kind || ![ADDRESS, SERVICES].contains(&kind));
        found.extend(clash.map(|(outer, other_kind, other)| {
            let cause = format!("{net} ({kind} {name}) overlaps {outer} ({other_kind} {other})");
            let cure = "keep --cluster-cidr, the Service ranges and the nodes' network apart; to give a Node a new \
                podCIDR, join it to the cluster again";
            Finding::new(Severity::Fault, cause, cure).of("ranges")
        }));
        open.push((net, kind, name));
    }
    found.truncate(MAX_OVERLAPS);
    found
}

fn nearly_full(IPPool { metadata, status, .. }: &IPPool) -> Option<Finding> {
    let status = status.as_ref()?;
    let (cause, cure) = status.conditions.get(NEARLY_FULL).filter(|it| it.holds())?.message.split_once("; ")?;
    let cause =
        format!("the IPPool {} has {} of {} in use: {cause}", metadata.name.as_deref()?, status.used, status.capacity);
    Some(Finding::new(Severity::Warning, cause, cure).of("pools"))
}

fn pool(pool: &IPPool) -> Option<Finding> {
    let (name, ready) = (pool.metadata.name.as_deref()?, pool.status.as_ref()?.conditions.get("Ready")?);
    if ready.reason == Reason::AddressInUse {
        let cure = "give that claim another address";
        return Some(Finding::new(Severity::Fault, format!("the IPPool {name}: {}", ready.message), cure).of("pools"));
    }
    let is_fault =
        !ready.holds() && !matches!(ready.reason(), Some(Reason::Preparing | Reason::Draining | Reason::Deleting));
    let cause = format!("the IPPool {name} is not ready ({}): {}", ready.reason, ready.message);
    let cure = format!("correct or delete it; see `kubectl describe ippool {name}`");
    is_fault.then(|| Finding::new(Severity::Fault, cause, cure).of("pools"))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_config_map_with_a_near_name_or_in_another_namespace_is_a_fault_until_the_real_one_exists() {
        let judge = |maps: &[(&str, &str)]| -> Vec<Severity> {
            let config_maps = maps.iter().map(|(namespace, name)| (namespace.to_string(), name.to_string())).collect();
            findings(&Facts { config_maps, ..Facts::default() }).iter().map(|it| it.severity).collect()
        };
        for map in [("default", CONFIG), (NAMESPACE, "ip-masq-agent-config"), (NAMESPACE, "ip-mask-agent")] {
            assert_eq!(judge(&[map]), [Severity::Fault]);
            assert_eq!(judge(&[map, (NAMESPACE, CONFIG)]), [Severity::Warning]);
        }
        assert_eq!(judge(&[(NAMESPACE, "dnsmasq"), (NAMESPACE, "coredns"), ("party", "masquerade-ball")]), []);
    }

    #[test]
    fn a_wrong_key_a_refused_pool_and_an_absent_controller_are_faults() {
        let pool = |reason: &str| {
            let ready = json!({"type": "Ready", "status": "False", "reason": reason, "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"});
            let spec = json!({"cidr": "10.0.0.0/24", "classNames": []});
            from_value(json!({"metadata": {"name": "p"}, "spec": spec, "status": {"conditions": [ready]}})).unwrap()
        };
        let facts = Facts {
            config_keys: vec!["config.yaml".into()],
            pools: vec![pool("Draining"), pool("Overlap")],
            controllers: vec![Object::default()],
            ..Facts::default()
        };
        let found = findings(&facts);
        assert!(found.len() == 3 && found.iter().all(|it| it.severity == Severity::Fault), "{found:?}");
        assert!(found[0].cause.contains("only config.yaml") && found[1].cause.contains("Overlap"), "{found:?}");
    }

    #[test]
    fn pod_ranges_may_overlap_nothing_and_service_ranges_only_each_other() {
        let judge = |blocks: [&str; 2], services: &[&str]| -> Vec<String> {
            let node = |name, block, address| {
                let status = json!({"addresses": [{"address": address}, {"address": "203.0.113.1"}]});
                from_value(json!({"metadata": {"name": name}, "spec": {"podCIDRs": [block]}, "status": status}))
                    .unwrap()
            };
            let nodes = vec![node("a", blocks[0], "10.0.0.1"), node("b", blocks[1], "10.0.0.2")];
            let services = vec![from_value(json!({"metadata": {"name": "s"}, "spec": {"cidrs": services}})).unwrap()];
            findings(&Facts { nodes, services, ..Facts::default() }).into_iter().map(|it| it.cause).collect()
        };
        assert_eq!(judge(["10.1.0.0/24", "10.1.1.0/24"], &["10.96.0.0/12", "10.96.0.0/16"]), [""; 0]);
        assert_eq!(
            judge(["10.1.0.0/24", "10.1.0.0/24"], &[]),
            ["10.1.0.0/24 (podCIDR of the node b) overlaps 10.1.0.0/24 (podCIDR of the node a)"]
        );
        assert_eq!(judge(["10.97.0.0/24", "10.1.1.0/24"], &["10.96.0.0/12"]).len(), 1);
        assert_eq!(judge(["10.0.0.0/24", "10.1.1.0/24"], &[]).len(), 2);
    }
}
