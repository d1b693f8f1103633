//! Keeps the Node's annotation `berth.dev/node-network`, by which the controller spares the gateway and its like.

use std::time::Duration;

use berth_api::{
    backoff::Backoff,
    lenient::Api,
    names::NODE_NETWORK,
    node_network::NodeNetwork,
    objects::{MetadataExt, Node},
};
use berth_proto::notice::{Notice, Topic};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use crate::cluster::listener::{Listener, write};

/// The first release's admission policy refuses the write until the manifests are applied, which may be days.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(60));

/// Each is None until it is known.
#[derive(Clone, Default)]
struct Annotation {
    wanted: Option<String>,
    seen: Option<String>,
}

#[derive(Default)]
pub struct NetworkWriter(watch::Sender<Annotation>);

impl NetworkWriter {
    pub fn want(&self, network: &NodeNetwork) {
        self.0.send_if_modified(|it| it.wanted.replace(network.to_string()) != it.wanted);
    }

    pub fn see(&self, node: Option<&Node>) {
        let text = node.map(|node| node.metadata.annotation(NODE_NETWORK).unwrap_or_default().into());
        self.0.send_if_modified(|it| std::mem::replace(&mut it.seen, text) != it.seen);
    }

    /// Runs for ever.
    pub async fn run(&self, client: Client, node_name: &str, listener: &impl Listener) {
        let (nodes, mut texts, mut backoff) = (Api::<Node>::all(client), self.0.subscribe(), BACKOFF);
        loop {
            let Annotation { wanted, seen } = texts.borrow_and_update().clone();
            let Some((wanted, _)) = wanted.zip(seen).filter(|(wanted, seen)| wanted != seen) else {
                listener.notify(Topic::NetworkWrites, None);
                _ = texts.changed().await;
                continue;
            };
            let patch = Patch::Merge(json!({"metadata": {"annotations": {NODE_NETWORK: wanted}}}));
            let failure = write(nodes.patch_status(node_name, &PatchParams::default(), &patch)).await.err();
            let pause = backoff.pause_after(failure.is_some());
            let notice = failure.map(|error| {
                let cause = format!(
                    "cannot annotate the Node with {NODE_NETWORK}, so a pool could give out the node's default gateway"
                );
                Notice::with_cure(
                    format!("{cause}: {error}"),
                    "if the API server forbade the write, apply this release's manifests",
                )
            });
            listener.notify(Topic::NetworkWrites, notice);
            sleep(pause).await;
        }
    }
}
