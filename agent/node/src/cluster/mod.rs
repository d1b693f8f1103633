//! The Kubernetes API: what the agent watches there, and what it reports.
//!
//! Nothing here is on a pod's way to its address, so the API server may be away at any time.

mod amounts;
mod blocks;
mod events;
mod holds;
mod objects;
mod report;

use std::{collections::BTreeMap, fmt::Debug, pin::pin, time::Duration};

use anyhow::Result;
use berth_api::{
    client,
    names::{CONFIG, NAMESPACE},
};
use blocks::Blocks;
use futures::{FutureExt, StreamExt};
use holds::Holds;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, Resource,
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use objects::{Node, Pod};
use report::Reporter;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{
    blocks::model::News as BlockNews,
    holds::model::{News, NodeId},
    report::Report,
    routing::peers::View,
};

/// A page is held whole in memory, and a real Node is tens of kilobytes.
const PAGE: u32 = 100;
/// A watch resumes without an event. One that has not failed again for this long has done so.
const QUIET: Duration = Duration::from_secs(70);
/// Between attempts at a write that keeps failing.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Takes what the watches learn.
pub trait Listener {
    fn see(&self, view: View);
    /// The config's files, by name; none if the ConfigMap is missing.
    fn configure(&self, files: Vec<(String, Vec<u8>)>, version: String);
    /// What is wrong with one use of the API, or None once it works again.
    fn trouble(&self, source: &'static str, what: Option<String>);
}

pub struct Cluster {
    client: Client,
    node_name: String,
    /// Whether berth routes between nodes, and so may clear `NetworkUnavailable`.
    routes: bool,
}

impl Cluster {
    /// Reads the client's settings. It sends nothing yet.
    pub async fn new(node_name: String, routes: bool) -> Result<Self> {
        let cure = "run in a pod, set KUBECONFIG, or give --pod-cidr to run without a cluster";
        // Watches and writes back off by themselves and say so in the status. The client's retries would hide a throttle for minutes.
        let (client, _) = client::new(client::Options { context: None, retries: false, cure }).await?;
        Ok(Self { client, node_name, routes })
    }

    /// Runs for ever.
    pub async fn run(self, listener: &impl Listener, reports: UnboundedReceiver<Report>) {
        let reporter = Reporter::new(self.client.clone(), &self.node_name, self.routes);
        let blocks = Blocks::new(self.client.clone(), &self.node_name);
        let (holds, orders) = Holds::new(self.client.clone(), &self.node_name);
        tokio::join!(
            holds.run(orders, &blocks, listener),
            blocks.run(listener),
            holds.first_look().then(|()| self.watch_nodes(listener, &reporter, &blocks)),
            self.watch_config(listener),
            self.watch_pods(listener, &reporter),
            reporter.run(reports, listener, |order| holds.order(order))
        );
    }

    async fn watch_pods(&self, listener: &impl Listener, reporter: &Reporter) {
        let mut listed = BTreeMap::new();
        let tell = |news| listener.see(View::Blocks(news));
        let each = |event: Event<Pod>| {
            match &event {
                Event::Init => listed.clear(),
                Event::InitApply(pod) => listed.extend(pod.need().map(|need| (pod.full_name(), need))),
                Event::InitDone => tell(BlockNews::Pods(std::mem::take(&mut listed))),
                Event::Apply(pod) => tell(BlockNews::Pod(pod.full_name(), pod.need())),
                Event::Delete(pod) => tell(BlockNews::Pod(pod.full_name(), None)),
            }
            reporter.see_pod(event);
        };
        let own = watcher::Config::default().fields(&format!("spec.nodeName={}", self.node_name));
        watch("Pods", Api::all(self.client.clone()), own, listener, each).await;
    }

    async fn watch_nodes(&self, listener: &impl Listener, reporter: &Reporter, blocks: &Blocks) {
        let mut listed = BTreeMap::new();
        let mut is_listed = false;
        let see_own = |node: Option<&Node>| {
            listener.see(View::Local(node.map(Node::facts).unwrap_or_default()));
            let uid = node.and_then(|node| node.metadata.uid.clone()).unwrap_or_default();
            listener.see(View::Claims(News::ThisNode(NodeId { name: self.node_name.clone(), uid })));
            let own = node.map(Node::own).unwrap_or_default();
            listener.see(View::Blocks(BlockNews::Node(own.clone())));
            blocks.see_node(own);
            reporter.see_node(node);
        };
        let each = |event: Event<Node>| match event {
            Event::Init => (listed, is_listed) = (BTreeMap::new(), false),
            Event::InitApply(node) | Event::Apply(node) if node.name() == self.node_name => {
                is_listed = true;
                see_own(Some(&node));
            }
            Event::InitApply(node) => _ = listed.insert(node.name().to_owned(), node.facts()),
            Event::InitDone => {
                if !is_listed {
                    see_own(None);
                }
                listener.see(View::Peers(std::mem::take(&mut listed)));
            }
            Event::Apply(node) => listener.see(View::Peer(node.name().into(), Some(node.facts()))),
            Event::Delete(node) if node.name() == self.node_name => see_own(None),
            Event::Delete(node) => listener.see(View::Peer(node.name().into(), None)),
        };
        watch("Nodes", Api::all(self.client.clone()), watcher::Config::default(), listener, each).await;
    }

    async fn watch_config(&self, listener: &impl Listener) {
        let mut is_listed = false;
        let each = |event: Event<ConfigMap>| match event {
            Event::Init => is_listed = false,
            Event::InitApply(map) | Event::Apply(map) => {
                is_listed = true;
                let (files, misnamed) = objects::config_files(&map);
                listener.trouble("ConfigMap keys", misnamed);
                listener.configure(files, map.metadata.resource_version.unwrap_or_default());
            }
            Event::InitDone if is_listed => {}
            Event::InitDone | Event::Delete(_) => {
                listener.trouble("ConfigMap keys", None);
                listener.configure(Vec::new(), String::new());
            }
        };
        let config = watcher::Config::default().fields(&format!("metadata.name={CONFIG}"));
        watch("the ConfigMap", Api::namespaced(self.client.clone(), NAMESPACE), config, listener, each).await;
    }
}

fn next_pause(pause: Duration, first: Duration, has_failed: bool) -> Duration {
    if has_failed { (pause * 2).min(LONGEST_PAUSE) } else { first }
}

/// Lists and watches for ever, backing off while that fails.
async fn watch<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static>(
    what: &'static str,
    api: Api<K>,
    config: watcher::Config,
    listener: &impl Listener,
    mut each: impl FnMut(Event<K>),
) {
    watch_if_served(what, api, config, listener, |event| event.into_iter().for_each(&mut each)).await;
}

/// [`watch`], for which a kind that is not installed is no trouble. `each` gets None after every failure.
async fn watch_if_served<K: Resource + Clone + DeserializeOwned + Debug + Send + 'static>(
    what: &'static str,
    api: Api<K>,
    config: watcher::Config,
    listener: &impl Listener,
    mut each: impl FnMut(Option<Event<K>>),
) {
    let mut events = pin!(watcher::watcher(api, config.page_size(PAGE)).default_backoff());
    let mut is_troubled = false;
    loop {
        let trouble = match tokio::time::timeout(QUIET, events.next()).await {
            Ok(None) => return,
            Ok(Some(Err(error))) => {
                each(None);
                let is_absent =
                    matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(it)) if it.code == 404);
                (!is_absent).then(|| {
                    format!("the watch of {what} was interrupted, and berth works from what it last saw: {error}")
                })
            }
            // It comes before each attempt to list, so it shows nothing.
            Ok(Some(Ok(Event::Init))) => {
                each(Some(Event::Init));
                continue;
            }
            Ok(Some(Ok(event))) => {
                each(Some(event));
                None
            }
            Err(_) => None,
        };
        if std::mem::replace(&mut is_troubled, trouble.is_some()) || is_troubled {
            listener.trouble(what, trouble);
        }
    }
}
