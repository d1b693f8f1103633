//! The API by path and as JSON. Commands touch many kinds once, and copy pods and claims, which must keep the
//! fields that berth's own types do not know.

use anyhow::Result;
use berth_api::names::MIRROR;
use kube::{
    Client,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::Value;

use crate::cluster::send;

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/pods";
pub const CLAIMS: &str = "/apis/berth.dev/v1alpha1/ipclaims";
pub const POOLS: &str = "/apis/berth.dev/v1alpha1/ippools";
pub const SERVICES: &str = "/api/v1/services";
pub const DAEMON_SETS: &str = "/apis/apps/v1/daemonsets";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/deployments";
pub const JOBS: &str = "/apis/batch/v1/jobs";
pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
const PAGE: u32 = 250;

pub struct Rest(pub Client);

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn full_name(object: &Value) -> String {
    format!("{}/{}", text(&object["metadata"]["namespace"]), name(object))
}

pub fn is_controlled(object: &Value) -> bool {
    items(&object["metadata"]["ownerReferences"]).iter().any(|owner| owner["controller"] == true)
}

/// Whether something makes another pod when this one is deleted. A static pod's mirror has its Node as controller.
pub fn would_be_replaced(pod: &Value) -> bool {
    is_controlled(pod) && pod["metadata"]["annotations"][MIRROR].is_null()
}

/// The collection that holds `object`, given the one for every namespace.
pub fn home(collection: &str, object: &Value) -> String {
    object["metadata"]["namespace"].as_str().map_or_else(|| collection.into(), |it| within(collection, it))
}

/// The collection in one namespace, given the one for every namespace.
pub fn within(collection: &str, namespace: &str) -> String {
    let (group, kind) = collection.rsplit_once('/').unwrap_or_default();
    format!("{group}/namespaces/{namespace}/{kind}")
}

impl Rest {
    /// The objects with these labels that `keep` accepts. Empty if the kind is not served.
    pub async fn list(&self, collection: &str, labels: &str, keep: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        let (mut params, mut all) = (ListParams::default().labels(labels).limit(PAGE), Vec::new());
        loop {
            let call = self.0.request::<Value>(Request::new(collection).list(&params)?);
            let Some(page) = send(format!("list {collection}"), call).await? else { return Ok(all) };
            all.extend(items(&page["items"]).iter().filter(|object| keep(object)).cloned());
            match text(&page["metadata"]["continue"]) {
                "" => return Ok(all),
                token => params.continue_token = Some(token.into()),
            }
        }
    }

    pub async fn get(&self, collection: &str, name: &str) -> Result<Option<Value>> {
        let call = self.0.request::<Value>(Request::new(collection).get(name, &Default::default())?);
        send(format!("read {collection}/{name}"), call).await
    }

    pub async fn create(&self, collection: &str, object: &Value, dry_run: bool) -> Result<Option<Value>> {
        let params = PostParams { dry_run, field_manager: None };
        let call = self.0.request::<Value>(Request::new(collection).create(&params, serde_json::to_vec(object)?)?);
        send(format!("create an object in {collection}"), call).await
    }

    pub async fn patch(&self, collection: &str, name: &str, patch: Patch<Value>) -> Result<()> {
        let call = self.0.request::<Value>(Request::new(collection).patch(name, &PatchParams::default(), &patch)?);
        send(format!("patch {collection}/{name}"), call).await.map(drop)
    }

    pub async fn patch_status(&self, collection: &str, name: &str, patch: Patch<Value>) -> Result<()> {
        let params = PatchParams::default();
        let call =
            self.0.request::<Value>(Request::new(collection).patch_subresource("status", name, &params, &patch)?);
        send(format!("patch the status of {collection}/{name}"), call).await.map(drop)
    }

    /// Its dependents go too.
    pub async fn delete(&self, collection: &str, name: &str) -> Result<()> {
        self.delete_if(collection, name, Preconditions::default()).await.map(drop)
    }

    /// Returns whether the conditions held.
    pub async fn delete_if(&self, collection: &str, name: &str, conditions: Preconditions) -> Result<bool> {
        let params = DeleteParams::background().preconditions(conditions);
        let call = self.0.request::<Value>(Request::new(collection).delete(name, &params)?);
        Ok(send(format!("delete {collection}/{name}"), call).await?.is_some())
    }
}
