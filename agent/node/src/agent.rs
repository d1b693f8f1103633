//! Runs the whole agent: the node, its listeners and its side of the cluster.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use berth_dataplane::process;
use berth_proto::{
    notice::{Notice, Topic},
    status::Settings,
};
use futures::future::OptionFuture;
use tokio::{
    net::TcpListener,
    runtime::Handle,
    sync::{mpsc, oneshot, watch},
};

use crate::{
    cluster::{Cluster, event::ClusterEvent, listener::Listener},
    cni_install::{Installer, keep::keep_installed},
    egress::{self, messages::EgressEvent},
    health::StatusRegistry,
    history,
    http::{
        connections::{Reprieve, accept_all},
        listeners,
    },
    network_policy::messages::Seen,
    routing::messages::PeerTraits,
    rules, server,
    settings::{MetricsAddress, PodSettings},
    start::NodeHandle,
    thread::spawn,
};

const MAX_SOCKET_CLIENTS: usize = 512;

pub struct Agent {
    pub node_name: String,
    pub masquerade: rules::Config,
    /// None if the agent only masquerades.
    pub pods: Option<PodSettings>,
    pub cluster: Option<Cluster>,
    pub socket: PathBuf,
    pub listen: SocketAddr,
    pub metrics: Option<MetricsAddress>,
    pub cni_bin_dir: Option<PathBuf>,
    pub cni_conf_dir: Option<PathBuf>,
}

impl Agent {
    /// Returns only with an error.
    pub async fn run(self) -> Result<()> {
        let _claim = process::claim_node()?;
        let masquerade_only = self.pods.is_none();
        tracing::info!(version = env!("CARGO_PKG_VERSION"), masquerade_only, "starting");
        let ((to_reporter, reports), (to_api, commands)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let status = StatusRegistry::new(self.cluster.is_some().then_some(to_reporter));
        status.edit(|status| (status.node, status.settings) = (self.node_name.clone(), self.shown_settings()));
        if self.cluster.is_some() {
            status.expect_api();
        }
        status.read_drops();
        status.set_pending("start-up", Some("reconciling the store with the kernel".into()));

        let http = TcpListener::bind(self.listen).await.with_context(|| format!("cannot listen on {}", self.listen));
        if let Some(listener) = required_unless(masquerade_only, http)? {
            tokio::spawn(listeners::serve_status(listener, status.clone()));
        }
        let node_address = self.serve_metrics(&status);
        let (started, node) = oneshot::channel();
        let (api, shared, runtime) = (self.cluster.is_some().then_some(to_api), status.clone(), Handle::current());
        spawn("start-up", move || {
            Ok(_ = started.send(NodeHandle::start(shared, self.masquerade, self.pods, api, runtime)))
        })?;
        let node = node.await??;
        let _history = node.history.clone().map(SyncAtStop);
        if let Some(listener) = required_unless(masquerade_only, server::bind(&self.socket))? {
            let node = node.clone();
            let serve = move |stream, reprieve: Reprieve| server::serve(node.clone(), stream, move || reprieve.grant());
            tokio::spawn(accept_all(MAX_SOCKET_CLIENTS, listener, serve));
        }
        if self.cni_bin_dir.is_some() || self.cni_conf_dir.is_some() {
            status.set_pending("plugin", Some("not installed yet".into()));
            let (installer, status) =
                (Installer::new(self.cni_bin_dir, self.cni_conf_dir, self.socket), status.clone());
            spawn("installer", move || keep_installed(installer, &status))?;
        }
        status.set_pending("start-up", None);
        if let Some(cluster) = self.cluster {
            let (listener, client) = (NodeListener { node, node_address }, cluster.client());
            let policies = OptionFuture::from(listener.node.policy_api.as_ref().map(|api| api.run(client, &listener)));
            let egress = listener.node.has_egress.then(|| egress::watches::run(cluster.client(), &listener));
            tokio::join!(cluster.run(&listener, commands, reports), policies, OptionFuture::from(egress));
        }
        std::future::pending().await
    }

    fn shown_settings(&self) -> Settings {
        // JSON has no place for a path that is not UTF-8.
        let shown =
            |path: &PathBuf| std::path::absolute(path).unwrap_or_default().to_string_lossy().into_owned().into();
        Settings {
            masquerade_only: self.pods.is_none(),
            masq_config: self.masquerade.file.as_ref().map(shown),
            masq_chain: self.masquerade.old_chain.clone(),
            cni_conf_dir: self.cni_conf_dir.as_ref().map(shown),
        }
    }

    /// Returns where to tell the metrics of the Node's address.
    fn serve_metrics(&self, status: &StatusRegistry) -> watch::Sender<Option<IpAddr>> {
        let standalone = self.pods.as_ref().and_then(|pods| pods.standalone.as_ref());
        let address = watch::Sender::new(standalone.and_then(|it| it.node.addresses.first().copied()));
        let cure = match self.cluster {
            Some(_) => "wait for the cloud provider to give the Node an address, or give --metrics-listen an address",
            None => {
                "this agent reads no Node, so restart its pod once the Node has an address, or give --metrics-listen \
                 an address"
            }
        };
        match self.metrics {
            None => {}
            Some(MetricsAddress::Fixed(fixed)) => _ = tokio::spawn(listeners::serve_metrics(fixed, status.clone())),
            Some(MetricsAddress::OfNode(port)) => {
                tokio::spawn(listeners::serve_metrics_on_node(address.subscribe(), port, cure, status.clone()));
            }
        }
        address
    }
}

/// Keeps the history's gap over a restart as short as it really is.
struct SyncAtStop(history::Handle);

impl Drop for SyncAtStop {
    fn drop(&mut self) {
        self.0.sync(None, Duration::from_secs(1));
    }
}

/// In ip-masq-agent's place there may be no writable folder and no free port, and masquerading needs neither.
fn required_unless<T>(masquerade_only: bool, listener: Result<T>) -> Result<Option<T>> {
    match listener {
        Err(error) if masquerade_only => {
            tracing::warn!("{error:#}; carrying on without it");
            Ok(None)
        }
        listener => listener.map(Some),
    }
}

/// Passes what the watches learn to the node, and the Node's address to the metrics port.
struct NodeListener {
    node: NodeHandle,
    node_address: watch::Sender<Option<IpAddr>>,
}

impl Listener for NodeListener {
    fn see(&self, event: ClusterEvent) {
        if let ClusterEvent::Local(facts) = &event
            && let Some(&address) = facts.addresses.first()
        {
            self.node_address.send_if_modified(|known| known.replace(address) != Some(address));
        }
        if let ClusterEvent::Local(_) = event {
            self.node.status.set_api_answered();
        }
        self.node.see(event);
    }

    fn see_traits(&self, name: &str, traits: Option<PeerTraits>) {
        self.node.see_traits(name.into(), traits);
    }

    fn see_own_pods(&self, seen: Seen) {
        if let Some(api) = &self.node.policy_api {
            api.see_own_pods(seen);
        }
    }

    fn see_owner(&self, pod_uid: String, owner: String) {
        if let Some(history) = &self.node.history {
            history.see_owner(pod_uid, owner);
        }
    }

    fn see_egress(&self, event: EgressEvent) {
        self.node.see_egress(event);
    }

    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String) {
        self.node.configure(files, version);
    }

    fn notify(&self, topic: Topic, notice: Option<Notice>) {
        self.node.status.set_notices(topic, notice.into_iter().collect());
    }
}
