//! Makes the Kubernetes client of every command and daemon.

mod proxy;
mod transport;

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use proxy::Proxy;
pub(crate) use transport::IDLE_CONNECTION_LIFETIME;

pub struct Options<'a> {
    /// The kubeconfig's context. Without one, its current context applies, or else the pod's service account.
    pub context: Option<String>,
    /// Whether the client repeats a request that the server throttles.
    pub retries: bool,
    /// What the user can do if there are no settings.
    pub cure: &'a str,
}

/// Reads the client's settings, and returns it with the API server's URL. It sends nothing yet.
pub async fn new(options: Options<'_>) -> Result<(Client, String)> {
    with_kubeconfig(None, options).await
}

/// [`new`], where a `file` takes the place of `KUBECONFIG` and of the pod's service account.
pub async fn with_kubeconfig(file: Option<&Path>, options: Options<'_>) -> Result<(Client, String)> {
    let Options { context, retries, cure } = options;
    let (mut config, proxy_url) = match (read_kubeconfig(file, context.clone()).await, context) {
        (Ok(found), _) => found,
        (Err(error), Some(_)) => return Err(error.context("cannot use that context of the kubeconfig")),
        (Err(error), None) if file.is_some() => return Err(error.context("cannot use that kubeconfig")),
        (Err(error), None) => {
            let config = Config::incluster().map_err(|in_pod| anyhow!("kubeconfig: {error}; in a pod: {in_pod}"));
            (config.with_context(|| format!("cannot find the Kubernetes API: {cure}"))?, None)
        }
    };
    config.apply_debug_overrides();
    config.default_retry = retries;
    let server = config.cluster_url.to_string();
    let client = match Proxy::choose(&config.cluster_url, proxy_url, |name| env::var(name).ok())? {
        Some(proxy) => transport::through(&proxy, &config),
        None => transport::direct(&config),
    };
    Ok((client.context("cannot make a Kubernetes client")?, server))
}

/// Merges the files in `KUBECONFIG`. As with kubectl, some of them may be missing.
fn usual_kubeconfig() -> Result<Kubeconfig> {
    let listed = env::var_os("KUBECONFIG").unwrap_or_default();
    let files: Vec<PathBuf> = env::split_paths(&listed).filter(|file| file.exists()).collect();
    if files.is_empty() {
        return Ok(Kubeconfig::read()?);
    }
    Ok(files.iter().try_fold(Kubeconfig::default(), |merged, file| merged.merge(Kubeconfig::read_from(file)?))?)
}

/// The settings without a proxy, and the cluster's `proxy-url`.
async fn read_kubeconfig(file: Option<&Path>, context: Option<String>) -> Result<(Config, Option<String>)> {
    let mut file = file.map_or_else(usual_kubeconfig, |file| Ok(Kubeconfig::read_from(file)?))?;
    if let Some(name) = &context {
        let is_known = file.contexts.iter().any(|it| it.name == *name);
        ensure!(is_known, "there is no context {name:?}; `kubectl config get-contexts` lists them");
    }
    let name = context.as_ref().or(file.current_context.as_ref());
    let chosen = file.contexts.iter().find(|it| Some(&it.name) == name).and_then(|it| it.context.as_ref());
    let cluster = file.clusters.iter_mut().find(|it| chosen.is_some_and(|chosen| chosen.cluster == it.name));
    // Without a `proxy-url`, kube reads HTTPS_PROXY, and fails on values that kubectl accepts or does not use.
    let proxy_url = cluster.and_then(|it| it.cluster.as_mut()?.proxy_url.replace(proxy::PLACEHOLDER.into()));
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..Default::default() }).await?;
    config.proxy_url = None;
    if let Some(told_to_plugin) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
        told_to_plugin.proxy_url.clone_from(&proxy_url);
    }
    Ok((config, proxy_url))
}
