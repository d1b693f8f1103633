//! Reads what the doctor's checks of the whole cluster need.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use berth_api::{
    crd::IPPool,
    lenient::Lenient,
    names::{ADDRESS_POLICY, CONFIG, NAMESPACE, NAMESPACE_CLASS},
    objects::{MetadataExt, Namespace, Node},
};
use serde_json::Value;

use super::{
    autoscalers::{self, STATUS},
    checks::Facts,
    egress, kube_proxy,
    objects::Object,
    tool::Kubectl,
};

/// Anyone may give a ConfigMap the name of cluster-autoscaler's, and each costs two requests.
const MAX_AUTOSCALERS: usize = 8;

pub fn gather(kubectl: &Kubectl, nodes: Vec<Node>) -> Facts {
    let mut facts = Facts { nodes, ..Facts::default() };
    let mut read = || -> [Result<()>; 9] {
        // As a table, the server sends names alone, and none of the ConfigMaps' data.
        let maps = kubectl.text(&["get", "configmaps", "--all-namespaces", "--no-headers"]).map(|table| {
            let row = |line: &str| {
                line.split_once(' ').and_then(|(a, b)| Some((a.into(), b.split_whitespace().next()?.into())))
            };
            facts.config_maps = table.lines().filter_map(row).collect();
        });
        let services = kubectl.list(&["servicecidrs.networking.k8s.io"]).map(|list| facts.services = list);
        let pools = kubectl.list::<Lenient<IPPool>>(&["ippools.berth.dev"]);
        let pools = pools.map(|list| facts.pools = list.into_iter().map(|Lenient(pool)| pool).collect());
        let name = format!("metadata.name={CONFIG}");
        let named = |kind, namespace, name| [kind, "--namespace", namespace, "--field-selector", name];
        let controllers =
            kubectl.list(&named("deployments", kubectl.agent_namespace(), "metadata.name=berth-controller"));
        let keys = kubectl.list::<Value>(&named("configmaps", NAMESPACE, &name)).map(|maps| {
            let data = maps.iter().flat_map(|map| [&map["data"], &map["binaryData"]]).filter_map(Value::as_object);
            facts.config_keys = data.flat_map(|data| data.keys().cloned()).collect();
        });
        // Without pools it does not matter, and the user needs no right to read it.
        let proxy = (!facts.pools.is_empty()).then(|| kube_proxy::Settings::gather(kubectl)).transpose();
        [
            proxy.context("cannot read kube-proxy's settings").map(|found| facts.kube_proxy = found),
            maps.context("cannot list configmaps"),
            keys,
            services,
            pools,
            egress::gather(kubectl).map(|found| facts.egress = found),
            (!facts.pools.is_empty())
                .then(|| ignored_defaults(kubectl))
                .transpose()
                .map(|found| facts.ignored_defaults = found.unwrap_or_default()),
            controllers.map(|list| facts.controllers = list),
            gather_autoscalers(kubectl, &facts.config_maps).map(|found| facts.autoscalers = found),
        ]
    };
    facts.read_errors = read().into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))).collect();
    facts
}

fn ignored_defaults(kubectl: &Kubectl) -> Result<Vec<String>> {
    let mut namespaces: Vec<Namespace> = kubectl.list(&["namespaces"])?;
    namespaces.retain(|it| it.metadata.annotation(NAMESPACE_CLASS).is_some());
    let name = format!("--field-selector=metadata.name={ADDRESS_POLICY}");
    let policies = || kubectl.list::<Value>(&["mutatingadmissionpolicies.admissionregistration.k8s.io", &name]);
    // An earlier release's policy does not know the annotation.
    if namespaces.is_empty() || policies()?.iter().any(|it| it["spec"].to_string().contains(NAMESPACE_CLASS)) {
        return Ok(Vec::new());
    }
    Ok(namespaces.iter().map(|it| it.metadata.name().into()).collect())
}

fn gather_autoscalers(kubectl: &Kubectl, config_maps: &[(String, String)]) -> Result<autoscalers::Facts> {
    let mut facts = autoscalers::Facts { node_pools: kubectl.list(&["nodepools.karpenter.sh"])?, ..Default::default() };
    let reporting = config_maps.iter().filter(|(_, name)| name == STATUS).map(|(namespace, _)| namespace.as_str());
    let named = |name| format!("--field-selector=metadata.name={name}");
    for namespace in reporting.take(MAX_AUTOSCALERS).chain([NAMESPACE]).collect::<BTreeSet<_>>() {
        let maps: Vec<Value> = kubectl.list(&["configmaps", "--namespace", namespace, &named(STATUS)])?;
        let texts = maps.iter().map(|map| map["data"]["status"].as_str().unwrap_or_default());
        facts.statuses.extend(texts.map(|text| (namespace.into(), text.into())));
        facts.deployments.extend(kubectl.list(&["deployments", "--namespace", namespace])?);
    }
    // Without an autoscaler the rest does not matter, and the user needs no right to read it.
    if !facts.has_autoscaler() {
        return Ok(facts);
    }
    facts.overlays = kubectl.list(&["nodeoverlays.karpenter.sh"])?;
    let policy = |kind| {
        let kind = format!("{kind}.admissionregistration.k8s.io");
        kubectl.list::<Object>(&[&kind, &named(ADDRESS_POLICY)]).map(|mut found| found.pop())
    };
    facts.policy = policy("mutatingadmissionpolicybindings")?.and(policy("mutatingadmissionpolicies")?);
    Ok(facts)
}
