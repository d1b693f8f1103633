//! How a command reaches the API server.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use berth_api::{
    client,
    watch::{Listing, Watch},
};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Which cluster to use. The default is the current context of `KUBECONFIG`, or else the pod's own cluster.
#[derive(Clone, Debug, Default)]
pub struct Target {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
}

impl Target {
    /// Returns a client and the API server's URL. It sends nothing yet.
    pub async fn connect(&self) -> Result<(Client, String)> {
        self.client(true).await
    }

    /// For evictions, whose refusal the client would take for a throttle.
    pub(crate) async fn connect_without_retries(&self) -> Result<Client> {
        Ok(self.client(false).await?.0)
    }

    async fn client(&self, retries: bool) -> Result<(Client, String)> {
        let cure = "set KUBECONFIG, or run in a pod";
        let options = client::Options { context: self.context.clone(), retries, cure };
        client::with_kubeconfig(self.kubeconfig.as_deref(), options).await
    }
}

/// Runs a command's asynchronous part on this thread.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

/// Awaits one request. None if the object or its kind is missing, or if someone else wrote first.
pub(crate) async fn send<T>(what: String, request: impl Future<Output = kube::Result<T>>) -> Result<Option<T>> {
    let answer = tokio::time::timeout(TIMEOUT, request).await.context("the API server did not answer");
    unless_missing(what, answer.and_then(|answer| Ok(answer?)))
}

/// Every object of a kind, in all namespaces. None if the cluster does not have the kind.
pub(crate) async fn list<K>(client: &Client) -> Result<Option<Listing<K>>>
where
    K: Resource<DynamicType = ()> + DeserializeOwned,
{
    unless_missing(format!("list {}", K::plural(&())), Watch::all(client.clone()).list(Some).await)
}

fn unless_missing<T>(what: String, answer: Result<T>) -> Result<Option<T>> {
    match answer.as_ref().map_err(anyhow::Error::downcast_ref) {
        Err(Some(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => Ok(None),
        Err(Some(kube::Error::Api(status))) => Err(anyhow!("{}", status.message)),
        _ => answer.map(Some),
    }
    .with_context(|| format!("cannot {what}"))
}
