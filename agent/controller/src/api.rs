//! Sends steps to the API server, and watches it.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_api::{
    client,
    crd::IPAMClaim,
    names::{ADDRESS_POLICY, CONTROLLER, MIRROR_LABEL},
};
use berth_proto::clip;
use futures::Stream;
use jiff::Timestamp;
use kube::{
    Client, CustomResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

use crate::step::{Key, Kind, Step, Warning, Write};

const TIMEOUT: Duration = Duration::from_secs(15);
const PAGE: u32 = 250;

pub struct Api(pub(super) Client);

/// Turns the answers that mean "someone else was first" into None.
pub(super) fn unless_beaten<T>(answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
        answer => answer.map(Some),
    }
}

impl Api {
    /// Reads the client's settings. It sends nothing yet.
    pub async fn new() -> Result<Self> {
        let options = client::Options { context: None, retries: true, cure: "run in a pod, or set KUBECONFIG" };
        Ok(Self(client::new(options).await?.0))
    }

    pub fn default_namespace(&self) -> &str {
        self.0.default_namespace()
    }

    fn objects(&self, resource: &ApiResource, namespace: &str) -> kube::Api<DynamicObject> {
        match namespace {
            "" => kube::Api::all_with(self.0.clone(), resource),
            _ => kube::Api::namespaced_with(self.0.clone(), namespace, resource),
        }
    }

    pub(super) fn watch(&self, kind: Kind) -> impl Stream<Item = watcher::Result<watcher::Event<DynamicObject>>> {
        let mut config = watcher::Config::default().page_size(PAGE);
        if kind == Kind::Mirror {
            config = config.labels(&MIRROR_LABEL.join("="));
        }
        watcher(self.objects(&kind.resource(), ""), config).default_backoff()
    }

    /// Null if there is none.
    pub(super) async fn get(&self, key: &Key) -> Result<Value> {
        Ok(json!(self.objects(&key.kind.resource(), &key.namespace).get_opt(&key.name).await?))
    }

    /// The object as written. None after a deletion, or if the step was based on a stale view.
    pub(super) async fn perform(&self, step: &Step) -> Result<Option<DynamicObject>> {
        let answer = self.attempt(step).await?.filter(|_| !matches!(step.write, Write::Delete { .. }));
        Ok(answer.map(serde_json::from_value).transpose()?)
    }

    /// The API server's answer, or None if the step was based on a stale view.
    pub(super) async fn attempt(&self, step: &Step) -> Result<Option<Value>> {
        let work = async {
            if let Some((key, expect)) = &step.guard
                && !expect.is_met_by(&self.get(key).await?)
            {
                return Ok(None);
            }
            let Some(answer) = self.write(step).await? else { return Ok(None) };
            tracing::debug!("did {step}");
            for warning in &step.warnings {
                if let Err(error) = self.raise(warning).await {
                    tracing::warn!("cannot raise an Event: {error:#}");
                }
            }
            Ok(Some(answer))
        };
        tokio::time::timeout(TIMEOUT, work).await.context("the API server did not answer")?
    }

    async fn write(&self, Step { key, version, write, .. }: &Step) -> Result<Option<Value>> {
        let url = Request::new(self.objects(&key.kind.resource(), &key.namespace).resource_url());
        let post = PostParams { field_manager: Some(CONTROLLER.into()), dry_run: false };
        let request = match write {
            Write::Create(object) => url.create(&post, serde_json::to_vec(object)?),
            Write::Status(object) => url.replace_subresource("status", &key.name, &post, serde_json::to_vec(object)?),
            Write::Patch(patch) => url.patch(&key.name, &PatchParams::apply(CONTROLLER), &Patch::Merge(patch)),
            Write::Delete { uid } => {
                let preconditions = Preconditions { uid: Some(uid.clone()), resource_version: version.clone() };
                url.delete(&key.name, &DeleteParams::default().preconditions(preconditions))
            }
        };
        Ok(unless_beaten(self.0.request(request?).await)?)
    }

    async fn raise(&self, Warning { about, uid, reason, message }: &Warning) -> Result<()> {
        tracing::info!(reason = reason.as_str(), namespace = about.namespace, name = about.name, "{message}");
        let (resource, now) = (about.kind.resource(), Timestamp::now());
        let name = format!("{}.{:x}", clip(&about.name, 200).trim_end_matches(['.', '-']), now.as_nanosecond());
        let event = json!({
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": resource.api_version, "kind": resource.kind,
                "namespace": about.namespace, "name": about.name, "uid": uid,
            },
            "type": "Warning", "reason": reason.as_str(), "message": clip(message, 1024), "source": {"component": CONTROLLER},
            "count": 1, "firstTimestamp": now, "lastTimestamp": now,
        });
        let namespace = if about.namespace.is_empty() { "default" } else { &about.namespace };
        let url = Request::new(format!("/api/v1/namespaces/{namespace}/events"));
        self.0.request_text(url.create(&PostParams::default(), serde_json::to_vec(&event)?)?).await?;
        Ok(())
    }

    /// Whether the admission policy and its binding are both there. An API that is off answers as for a missing object.
    pub(super) async fn has_policy(&self) -> Result<bool> {
        let has = async |version, kind, plural| {
            let kind = GroupVersionKind::gvk("admissionregistration.k8s.io", version, kind);
            let objects = self.objects(&ApiResource::from_gvk_with_plural(&kind, plural), "");
            let answer = tokio::time::timeout(TIMEOUT, objects.get(ADDRESS_POLICY))
                .await
                .context("the API server did not answer")?;
            anyhow::Ok(unless_beaten(answer)?.is_some())
        };
        for version in ["v1", "v1beta1"] {
            if has(version, "MutatingAdmissionPolicy", "mutatingadmissionpolicies").await? {
                return has(version, "MutatingAdmissionPolicyBinding", "mutatingadmissionpolicybindings").await;
            }
        }
        Ok(false)
    }

    /// Installs IPAMClaim's CRD if there is none.
    pub(super) async fn install_ipam_claims(&self) {
        let kind = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
        let (crds, name) = (self.objects(&ApiResource::from_gvk(&kind), ""), IPAMClaim::crd_name());
        let work = async {
            if crds.get_opt(name).await?.is_none() {
                // Unlike a creation, RBAC can limit this to one name. Unforced, it overwrites no one else's fields.
                unless_beaten(
                    crds.patch(name, &PatchParams::apply(CONTROLLER), &Patch::Apply(IPAMClaim::crd())).await,
                )?;
                tracing::info!("installed the CRD {name}");
            }
            anyhow::Ok(())
        };
        if let Err(error) = tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(|late| Err(late.into())) {
            tracing::warn!("cannot install the CRD {name}: {error:#}");
        }
    }
}
