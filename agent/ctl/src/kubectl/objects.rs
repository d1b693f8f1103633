//! The few fields of Nodes and Pods that the plugin reads, and how it finds a node's agent.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result, ensure};
use berth_proto::{list, names::is_plain};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::tool::Kubectl;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub annotations: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Object {
    pub metadata: Metadata,
    pub spec: Value,
    pub status: Value,
}

pub fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Object {
    pub fn name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    /// The CIDRs in a list of the spec.
    pub fn ranges(&self, key: &str) -> Vec<IpNet> {
        each(&self.spec[key]).filter_map(|cidr| cidr.as_str()?.parse().ok()).collect()
    }

    /// A Node's or a Pod's.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let of_node = each(&self.status["addresses"]).map(|it| &it["address"]);
        of_node
            .chain(each(&self.status["podIPs"]).map(|it| &it["ip"]))
            .filter_map(|it| it.as_str()?.parse().ok())
            .collect()
    }

    pub fn node(&self) -> Result<&str> {
        let hint = || format!("the pod {} is on no node yet; `kubectl describe pod` says why", self.name());
        self.spec["nodeName"].as_str().with_context(hint)
    }

    pub fn container(&self) -> &str {
        let names = || each(&self.spec["containers"]).filter_map(|container| container["name"].as_str());
        names().find(|name| *name == "agent").or(names().next()).unwrap_or_default()
    }

    /// Why a pod's container does not run.
    fn halted(&self) -> Option<&str> {
        let status = each(&self.status["containerStatuses"]).find(|it| it["name"] == self.container());
        let state = &status.unwrap_or(&Value::Null)["state"];
        let reasons = [&state["waiting"]["reason"], &state["terminated"]["reason"], &self.status["phase"]];
        state["running"].is_null().then(|| reasons.into_iter().find_map(Value::as_str).unwrap_or("Pending"))
    }
}

pub struct Agent {
    pub node: String,
    pub pod: Option<Object>,
}

impl Agent {
    /// Its pod, or else the cause and the cure.
    pub fn running(&self) -> Result<&Object, (String, String)> {
        let node = &self.node;
        let Some(pod) = &self.pod else {
            let cure = "see the DaemonSet's events and node selector, or give --agent-namespace or --agent-selector \
                if its pods are elsewhere or have other labels";
            return Err((format!("the node {node} has no berth pod"), cure.into()));
        };
        let Some(reason) = pod.halted() else { return Ok(pod) };
        let Metadata { name, namespace, .. } = &pod.metadata;
        let cure = format!(
            "see `kubectl -n {namespace} describe pod {name}` and `kubectl -n {namespace} logs --previous {name}`"
        );
        Err((format!("the agent on {node} is not running ({reason})"), cure))
    }
}

impl Kubectl {
    /// `text` is `NAMESPACE/POD`, or a name in the namespace of `-n` or of the context.
    pub fn pod(&self, text: &str) -> Result<Object> {
        let (namespace, name) = text.split_once('/').map_or((self.namespace.as_deref(), text), |(a, b)| (Some(a), b));
        ensure!(
            is_plain(name) && namespace.is_none_or(is_plain),
            "{:?} cannot be a pod; write NAMESPACE/POD",
            berth_proto::clip(text, 80)
        );
        let namespace = namespace.map(|it| format!("--namespace={it}"));
        let within: Vec<&str> = namespace.iter().map(String::as_str).chain(["pods"]).collect();
        self.get(&[&within[..], &["--", name]].concat()).map_err(|error| {
            let is_missing = error.to_string().contains("NotFound");
            let known =
                is_missing.then(|| self.text(&[&["get", "--output=name"], &within[..]].concat()).ok()).flatten();
            let names = known.iter().flat_map(|text| text.lines()).map(|line| line.trim_start_matches("pod/"));
            let near: Vec<_> =
                names.filter(|it| it.starts_with(name) || strsim::jaro_winkler(it, name) > 0.8).take(3).collect();
            if near.is_empty() { error } else { anyhow::anyhow!("{error}; did you mean {}?", list(near)) }
        })
    }

    /// The Nodes that can run berth.
    pub fn nodes(&self) -> Result<Vec<Object>> {
        self.list(&["nodes", "--selector=kubernetes.io/os!=windows"])
    }

    fn agent_pods(&self, more: &[&str]) -> Result<BTreeMap<String, Object>> {
        let selector = format!("--selector={}", self.agent_selector);
        let namespace = self.agent_namespace();
        let pods = self.list(&[&["pods", "--namespace", namespace, &selector], more].concat());
        let mut pods: Vec<Object> =
            pods.with_context(|| format!("cannot find the agents in {namespace}; --agent-namespace names another"))?;
        // Of two on one node during a rollout, the later replaces the earlier in the map.
        pods.sort_by_key(|pod| pod.halted().is_none());
        Ok(pods.into_iter().filter_map(|pod| Some((pod.node().ok()?.into(), pod))).collect())
    }

    pub fn agents(&self, nodes: &[Object]) -> Result<Vec<Agent>> {
        let mut pods = self.agent_pods(&[])?;
        let cure = "install berth, choose another --context, or give --agent-namespace or --agent-selector";
        ensure!(
            !pods.is_empty(),
            "no pod in {} has the labels `{}`; {cure}",
            self.agent_namespace(),
            self.agent_selector
        );
        Ok(nodes
            .iter()
            .map(|node| Agent { node: node.metadata.name.clone(), pod: pods.remove(&node.metadata.name) })
            .collect())
    }

    pub fn agent_on(&self, node: &str) -> Result<Agent> {
        let pod = self.agent_pods(&[&format!("--field-selector=spec.nodeName={node}")])?.remove(node);
        if pod.is_none() {
            self.get::<Object>(&["node", "--", node])?;
        }
        Ok(Agent { node: node.into(), pod })
    }
}
