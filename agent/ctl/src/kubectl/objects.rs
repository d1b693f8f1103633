//! Objects as kubectl prints them, for the kinds and fields that only the plugin reads.

use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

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

    /// A Pod's.
    pub fn addresses(&self) -> Vec<IpAddr> {
        each(&self.status["podIPs"]).filter_map(|it| it["ip"].as_str()?.parse().ok()).collect()
    }

    pub fn node(&self) -> Result<&str> {
        let hint =
            || format!("the pod {} is not scheduled to a node yet; `kubectl describe pod` says why", self.name());
        self.spec["nodeName"].as_str().with_context(hint)
    }

    pub fn container(&self) -> &str {
        let names = || each(&self.spec["containers"]).filter_map(|container| container["name"].as_str());
        names().find(|name| *name == "agent").or(names().next()).unwrap_or_default()
    }

    /// Why a pod's container does not run.
    pub fn halted(&self) -> Option<&str> {
        let status = each(&self.status["containerStatuses"]).find(|it| it["name"] == self.container());
        let state = &status.unwrap_or(&Value::Null)["state"];
        let reasons = [&state["waiting"]["reason"], &state["terminated"]["reason"], &self.status["phase"]];
        state["running"].is_null().then(|| reasons.into_iter().find_map(Value::as_str).unwrap_or("Pending"))
    }
}

/// A node, and the pod of its agent if it has one.
#[derive(Clone)]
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
