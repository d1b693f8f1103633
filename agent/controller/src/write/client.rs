//! The controller's requests to the API server, other than its watches.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use berth_api::{
    client,
    crd::IPAMClaim,
    events::{EventWriter, Warning},
    lenient,
    names::{ADDRESS_POLICY, CONTROLLER},
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{
    Client, CustomResourceExt,
    api::{ApiResource, DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};

use super::planned::{Operation, PlannedWrite};
use crate::kind::Key;

const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Api(pub Client);

/// Turns the answers that mean "someone else was first" into None.
pub(crate) fn unless_beaten<T>(answer: kube::Result<T>) -> kube::Result<Option<T>> {
    match answer {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(None),
        answer => answer.map(Some),
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.context("the API server did not answer")?
}

/// Builds requests to the collection that holds an object.
fn collection(key: &Key) -> Request {
    let (ApiResource { group, api_version, plural, .. }, namespace) = (key.kind.resource(), &key.name.namespace);
    let root = if group.is_empty() { "api" } else { "apis" };
    match namespace.is_empty() {
        true => Request::new(format!("/{root}/{api_version}/{plural}")),
        false => Request::new(format!("/{root}/{api_version}/namespaces/{namespace}/{plural}")),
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

    /// The object's JSON, if it exists.
    async fn get(&self, collection: &Request, name: &str) -> Result<Option<String>> {
        Ok(unless_beaten(self.0.request_text(collection.get(name, &GetParams::default())?).await)?)
    }

    /// Returns the JSON of the object as written. None after a deletion, or if the plan was based on stale objects.
    pub(crate) async fn send(&self, write: &PlannedWrite) -> Result<Option<String>> {
        in_time(async {
            if let Some((key, precondition)) = &write.precondition
                && !precondition.is_met_by(self.get(&collection(key), &key.name.name).await?.as_deref())?
            {
                return Ok(None);
            }
            let Some(answer) = self.request(write).await? else { return Ok(None) };
            tracing::debug!("did {write}");
            for warning in &write.warnings {
                let (namespace, name) = (&warning.about.namespace, &warning.about.name);
                tracing::info!(reason = warning.reason.as_str(), namespace, name, "{}", warning.message);
                self.raise(warning).await;
            }
            Ok(Some(answer).filter(|_| !matches!(write.operation, Operation::Delete { .. })))
        })
        .await
    }

    async fn request(&self, PlannedWrite { key, version, operation, .. }: &PlannedWrite) -> Result<Option<String>> {
        let (collection, name) = (collection(key), &key.name.name);
        let post = PostParams { field_manager: Some(CONTROLLER.into()), dry_run: false };
        let request = match operation {
            Operation::Create(object) => collection.create(&post, serde_json::to_vec(object)?),
            Operation::Status(object) => {
                collection.replace_subresource("status", name, &post, serde_json::to_vec(object)?)
            }
            Operation::Patch(patch) => collection.patch(name, &PatchParams::apply(CONTROLLER), &Patch::Merge(patch)),
            Operation::Delete { uid } => {
                let preconditions = Preconditions { uid: Some(uid.clone()), resource_version: version.clone() };
                collection.delete(name, &DeleteParams::default().preconditions(preconditions))
            }
        };
        Ok(unless_beaten(self.0.request_text(request?).await)?)
    }

    pub(crate) async fn raise(&self, warning: &Warning) {
        let events = EventWriter::for_controller(self.0.clone());
        if let Err(error) = in_time(async { Ok(events.write(warning).await?) }).await {
            tracing::warn!("cannot raise an Event: {error:#}");
        }
    }

    /// Whether the admission policy and its binding are both there. An API that is off answers as for a missing object.
    pub(crate) async fn has_policy(&self) -> Result<bool> {
        let has = async |version, plural| {
            let collection = Request::new(format!("/apis/admissionregistration.k8s.io/{version}/{plural}"));
            anyhow::Ok(in_time(self.get(&collection, ADDRESS_POLICY)).await?.is_some())
        };
        for version in ["v1", "v1beta1"] {
            if has(version, "mutatingadmissionpolicies").await? {
                return has(version, "mutatingadmissionpolicybindings").await;
            }
        }
        Ok(false)
    }

    /// The addresses behind the Service `kubernetes`. None if they cannot be read.
    pub(crate) async fn server_addresses(&self) -> Option<BTreeSet<IpAddr>> {
        let slices = lenient::Api::<EndpointSlice>::namespaced(self.0.clone(), "default");
        let slice = in_time(async { Ok(slices.get_opt("kubernetes").await?) }).await.inspect_err(|error| {
            let harm = "so a pool could give out the API server's address";
            tracing::warn!("cannot get the EndpointSlice default/kubernetes, {harm}: {error:#}");
        });
        let addresses = slice.ok()??.0.endpoints.into_iter().flat_map(|endpoint| endpoint.addresses);
        Some(addresses.filter_map(|address| address.parse().ok()).collect())
    }

    /// Installs IPAMClaim's CRD if there is none.
    pub(crate) async fn install_ipam_claims(&self) {
        let (crds, name) =
            (Request::new("/apis/apiextensions.k8s.io/v1/customresourcedefinitions"), IPAMClaim::crd_name());
        let work = async {
            if self.get(&crds, name).await?.is_none() {
                // Unlike a creation, RBAC can limit this to one name. Unforced, it overwrites no one else's fields.
                let apply = crds.patch(name, &PatchParams::apply(CONTROLLER), &Patch::Apply(IPAMClaim::crd()))?;
                unless_beaten(self.0.request_text(apply).await)?;
                tracing::info!("installed the CRD {name}");
            }
            Ok(())
        };
        if let Err(error) = in_time(work).await {
            tracing::warn!("cannot install the CRD {name}: {error:#}");
        }
    }
}
