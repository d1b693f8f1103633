//! Where an uninstall looks for berth's workloads.

use anyhow::{Result, bail};
use berth_api::names::{AGENT, NAMESPACE, agent_namespace};
use serde_json::Value;

use super::{Uninstall, rest::within};

pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";

impl Uninstall {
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
}
