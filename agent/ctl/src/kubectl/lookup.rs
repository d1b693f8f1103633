//! Finds the pods, nodes and agents that a command line names.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use berth_api::objects::Node;
use berth_proto::{clip, list, names::is_plain};
use clap::ArgMatches;

use super::{
    command::{NODE, POD},
    objects::{Agent, Object},
    tool::Kubectl,
};

impl Kubectl {
    /// The node that `--node` names, or the node and the full name of the pod that `--pod` names.
    pub fn chosen_node(&self, matches: &ArgMatches) -> Result<Option<(String, Option<String>)>> {
        if let Some(name) = matches.get_one::<String>(POD) {
            let pod = self.pod(name)?;
            return Ok(Some((pod.node()?.into(), Some(pod.name()))));
        }
        Ok(matches.get_one::<String>(NODE).map(|node| (node.clone(), None)))
    }

    /// `text` is `NAMESPACE/POD`, or a name in the namespace of `-n` or of the context.
    pub fn pod(&self, text: &str) -> Result<Object> {
        let (namespace, name) = text.split_once('/').map_or((self.namespace.as_deref(), text), |(a, b)| (Some(a), b));
        ensure!(
            is_plain(name) && namespace.is_none_or(is_plain),
            "{:?} cannot be a pod; write NAMESPACE/POD",
            clip(text, 80)
        );
        let namespace = namespace.map(|it| format!("--namespace={it}"));
        let within: Vec<&str> = namespace.iter().map(String::as_str).chain(["pods"]).collect();
        if let Some(pod) = self.get_if_exists(&[&within[..], &["--", name]].concat())? {
            return Ok(pod);
        }
        let known = self.text(&[&["get", "--output=name"], &within[..]].concat()).unwrap_or_default();
        let names = known.lines().map(|line| line.trim_start_matches("pod/"));
        let similarity = |other: &str| strsim::jaro_winkler(other, name);
        let mut near: Vec<_> = names.filter(|it| it.starts_with(name) || similarity(it) > 0.8).collect();
        near.sort_by(|one, other| similarity(other).total_cmp(&similarity(one)));
        let near = list(near.iter().take(3));
        let hint = if near.is_empty() { near } else { format!("; did you mean {near}?") };
        bail!("pod {text:?} not found{hint}")
    }

    /// The Nodes that can run berth.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        self.list(&["nodes", "--selector=kubernetes.io/os!=windows"])
    }

    fn agent_pods(&self, more: &[&str]) -> Result<BTreeMap<String, Object>> {
        let selector = format!("--selector={}", self.agent_selector);
        let namespace = self.agent_namespace();
        let pods = self.list(&[&["pods", "--namespace", namespace, &selector], more].concat());
        let mut pods: Vec<Object> = pods.with_context(|| {
            format!("cannot find the agents in {namespace}; if they run in another namespace, give --agent-namespace")
        })?;
        // Of two on one node during a rollout, the later replaces the earlier in the map.
        pods.sort_by_key(|pod| pod.halted().is_none());
        Ok(pods.into_iter().filter_map(|pod| Some((pod.node().ok()?.into(), pod))).collect())
    }

    pub fn agents(&self, nodes: &[Node]) -> Result<Vec<Agent>> {
        let mut pods = self.agent_pods(&[])?;
        let cure = "install berth, choose another --context, or give --agent-namespace or --agent-selector";
        ensure!(
            !pods.is_empty(),
            "no pod in {} has the labels `{}`; {cure}",
            self.agent_namespace(),
            self.agent_selector
        );
        Ok(nodes.iter().map(|node| Agent { node: node.name().into(), pod: pods.remove(node.name()) }).collect())
    }

    pub fn agent_on(&self, node: &str) -> Result<Agent> {
        let pod = self.agent_pods(&[&format!("--field-selector=spec.nodeName={node}")])?.remove(node);
        if pod.is_none() {
            self.get::<Node>(&["node", "--", node])?;
        }
        Ok(Agent { node: node.into(), pod })
    }
}
