//! An uninstall's settings, and how it finds berth's objects.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_api::{
    crd::Address,
    names::{AGENT, APP, NAMESPACE, agent_namespace, has_ended},
    objects::Node,
};
use kube::Resource;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::OnceCell;

use super::{
    agents::{AGENTS, Agents},
    nodes,
    pods::{self, Fate, Served},
};
use crate::{
    cluster::{self, Target},
    rest::{BINDINGS, CLAIMS, DAEMON_SETS, PODS, Rest, text, within},
};

pub struct Uninstall {
    pub(super) rest: Rest,
    pub(super) server: String,
    named_namespace: Option<String>,
    namespace: OnceCell<String>,
    /// How long each step may wait.
    pub(super) timeout: Duration,
    /// Whether to go on after a wait that timed out. None for a command that has no `--force`.
    pub(super) force: Option<bool>,
    /// Reports progress.
    pub(super) say: fn(&str),
}

impl Uninstall {
    /// [`Uninstall::connect`] with the usual kubeconfig.
    pub async fn new(context: Option<String>, timeout: Duration, force: Option<bool>, say: fn(&str)) -> Result<Self> {
        Self::connect(&Target { kubeconfig: None, context }, timeout, force, say).await
    }

    /// Reads the client's settings. It sends nothing yet.
    pub async fn connect(target: &Target, timeout: Duration, force: Option<bool>, say: fn(&str)) -> Result<Self> {
        let (client, server) = target.connect().await?;
        Ok(Self { rest: Rest(client), server, named_namespace: None, namespace: OnceCell::new(), timeout, force, say })
    }

    /// Names the namespace of berth's pods, for a cluster that has lost the ClusterRoleBinding.
    pub fn with_agent_namespace(self, named_namespace: Option<String>) -> Self {
        Self { named_namespace, ..self }
    }

    /// The namespace of berth's pods. It is read once, since the last step deletes the binding.
    pub(super) async fn namespace(&self) -> Result<&str> {
        let find = async || {
            let binding = self.rest.get(BINDINGS, AGENT).await?;
            match (self.named_namespace.as_deref(), binding.as_ref().and_then(agent_namespace)) {
                // It would take the CRDs and the rights away from agents that it had not stopped.
                (Some(named), Some(bound)) if named != bound => bail!(
                    "the ClusterRoleBinding {AGENT} says that berth runs in {bound}, not in {named}; leave out --agent-namespace"
                ),
                (named, bound) => Ok(named.or(bound).unwrap_or(NAMESPACE).to_owned()),
            }
        };
        Ok(self.namespace.get_or_try_init(find).await?)
    }

    /// The collection in that namespace and in kube-system, where agents that only masquerade always run.
    async fn own_collections(&self, collection: &str) -> Result<Vec<String>> {
        let mut collections = vec![within(collection, self.namespace().await?), within(collection, NAMESPACE)];
        collections.dedup();
        Ok(collections)
    }

    pub(super) async fn get_own(&self, collection: &str, name: &str) -> Result<Vec<Value>> {
        let mut found = Vec::new();
        for collection in self.own_collections(collection).await? {
            found.extend(self.rest.get(&collection, name).await?);
        }
        Ok(found)
    }

    pub(super) async fn list_own(
        &self,
        collection: &str,
        labels: &str,
        keep: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>> {
        let mut found = Vec::new();
        for collection in self.own_collections(collection).await? {
            found.extend(self.rest.list(&collection, labels, &keep).await?);
        }
        Ok(found)
    }

    pub(super) async fn delete_own(&self, collection: &str, name: &str) -> Result<()> {
        for collection in self.own_collections(collection).await? {
            self.rest.delete(&collection, name).await?;
        }
        Ok(())
    }

    pub(super) async fn agents(&self) -> Result<Agents> {
        let mut sets = Vec::new();
        for name in AGENTS {
            sets.extend(self.get_own(DAEMON_SETS, name).await?);
        }
        let labels = format!("{APP} in ({})", AGENTS.join(","));
        let pods = self.list_own(PODS, &labels, |pod| !has_ended(text(&pod["status"]["phase"]))).await?;
        Ok(Agents { sets, pods })
    }

    /// The pods that depend on berth.
    pub(super) async fn pods(&self) -> Result<Vec<(Fate, Value)>> {
        let marked = self.nodes().await?.into_iter().filter(nodes::is_marked);
        let mut served: Served = marked.map(|node| (node.name().into(), node.pod_cidrs())).collect();
        for claim in self.rest.list(CLAIMS, "", |claim| claim["status"]["holder"].is_object()).await? {
            let address = text(&claim["status"]["address"]).parse().map(|Address(net)| net);
            served.entry(text(&claim["status"]["holder"]["nodeName"]).into()).or_default().extend(address);
        }
        let pods = self.rest.list(PODS, "", |pod| pods::fate(pod, &served).is_some()).await?;
        Ok(pods.into_iter().filter_map(|pod| Some((pods::fate(&pod, &served)?, pod))).collect())
    }

    pub(super) async fn nodes(&self) -> Result<Vec<Node>> {
        self.all().await
    }

    /// Every object of a kind. One that cannot be read is an error, since the uninstall would overlook it.
    pub(super) async fn all<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<Vec<K>> {
        let listing = cluster::list(&self.rest.0).await?.unwrap_or_default();
        if let Some(it) = listing.unreadable.values().next() {
            bail!("cannot read the {} {}: {}; correct or delete it", it.kind, it.name, it.cause);
        }
        Ok(listing.objects.into_values().collect())
    }
}
