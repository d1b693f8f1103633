//! The API by path and as JSON, since an uninstall touches many kinds once.

use std::time::Duration;

use anyhow::{Context, Result};
use kube::{
    Client,
    api::{DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde_json::Value;

const PATIENCE: Duration = Duration::from_secs(30);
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
    /// None if the object or its kind is not there, or if someone else wrote first.
    async fn send(&self, what: String, call: impl Future<Output = kube::Result<Value>>) -> Result<Option<Value>> {
        match tokio::time::timeout(PATIENCE, call).await.context("the API server did not answer") {
            Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => Ok(None),
            Ok(Err(kube::Error::Api(status))) => Err(anyhow::anyhow!("{}", status.message)),
            answer => answer.and_then(|answer| Ok(Some(answer?))),
        }
        .with_context(|| format!("cannot {what}"))
    }

    /// The objects with these labels that `keep` accepts. None where the kind is not served.
    pub async fn list(&self, collection: &str, labels: &str, keep: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
        let (mut params, mut all) = (ListParams::default().labels(labels).limit(PAGE), Vec::new());
        loop {
            let call = self.0.request(Request::new(collection).list(&params)?);
            let Some(page) = self.send(format!("list {collection}"), call).await? else { return Ok(all) };
            all.extend(items(&page["items"]).iter().filter(|object| keep(object)).cloned());
            match text(&page["metadata"]["continue"]) {
                "" => return Ok(all),
                token => params.continue_token = Some(token.into()),
            }
        }
    }

    pub async fn get(&self, collection: &str, name: &str) -> Result<Option<Value>> {
        let call = self.0.request(Request::new(collection).get(name, &Default::default())?);
        self.send(format!("read {collection}/{name}"), call).await
    }

    pub async fn create(&self, collection: &str, object: &Value, dry_run: bool) -> Result<Option<Value>> {
        let params = PostParams { dry_run, field_manager: None };
        let call = self.0.request(Request::new(collection).create(&params, serde_json::to_vec(object)?)?);
        self.send(format!("create an object in {collection}"), call).await
    }

    pub async fn patch(&self, collection: &str, name: &str, patch: Patch<Value>) -> Result<()> {
        let call = self.0.request(Request::new(collection).patch(name, &PatchParams::default(), &patch)?);
        self.send(format!("patch {collection}/{name}"), call).await.map(drop)
    }

    pub async fn patch_status(&self, collection: &str, name: &str, patch: Patch<Value>) -> Result<()> {
        let params = PatchParams::default();
        let call = self.0.request(Request::new(collection).patch_subresource("status", name, &params, &patch)?);
        self.send(format!("patch the status of {collection}/{name}"), call).await.map(drop)
    }

    /// Its dependents go too.
    pub async fn delete(&self, collection: &str, name: &str) -> Result<()> {
        self.delete_if(collection, name, Preconditions::default()).await.map(drop)
    }

    /// Returns whether the conditions held.
    pub async fn delete_if(&self, collection: &str, name: &str, conditions: Preconditions) -> Result<bool> {
        let params = DeleteParams::background().preconditions(conditions);
        let call = self.0.request(Request::new(collection).delete(name, &params)?);
        Ok(self.send(format!("delete {collection}/{name}"), call).await?.is_some())
    }
}
