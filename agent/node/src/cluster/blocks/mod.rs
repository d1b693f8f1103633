//! The node's side of its blocks in the API: it watches their classes, advertises the capacity and runs errands.

pub(super) mod claims;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use berth_api::{
    crd::IPClass,
    names::{IP_RESOURCE, RETIRED_POD_CIDRS},
};
use berth_proto::net::Family;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
    runtime::watcher::{Config, Event},
};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    LONGEST_PAUSE, Listener, next_pause,
    objects::{Node, Pod},
    watch_if_served,
};
use crate::{
    blocks::model::{BlockClass, Errand, News, Offer, OwnNode},
    routing::peers::View,
};

const REQUEST_PATIENCE: Duration = Duration::from_secs(15);
/// Between rounds of writes, so that a fight with another writer stays cheap.
const FIRST_PAUSE: Duration = Duration::from_millis(100);

pub struct Blocks {
    client: Client,
    node_name: String,
    /// What the Node should say, and what it says.
    node: watch::Sender<(Option<Offer>, OwnNode)>,
    errands: watch::Sender<Vec<Errand>>,
}

/// An object that has gone, or has changed, is for the watch to bring and the owner to decide on again.
async fn request(call: impl Future<Output = kube::Result<()>>) -> Result<()> {
    match timeout(REQUEST_PATIENCE, call).await? {
        Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => Ok(()),
        outcome => Ok(outcome?),
    }
}

impl Blocks {
    pub fn new(client: Client, node_name: &str) -> Self {
        Self { client, node_name: node_name.into(), node: watch::Sender::default(), errands: watch::Sender::default() }
    }

    pub fn see_node(&self, node: OwnNode) {
        self.node.send_if_modified(|(_, seen)| std::mem::replace(seen, node) != *seen);
    }

    pub fn offer(&self, offer: Offer) {
        self.node.send_modify(|(wanted, _)| *wanted = Some(offer));
    }

    pub fn set_errands(&self, errands: Vec<Errand>) {
        self.errands.send_replace(errands);
    }

    /// Runs for ever.
    pub async fn run(&self, listener: &impl Listener) {
        tokio::join!(self.watch_classes(listener), self.advertise(listener), self.run_errands(listener));
    }

    async fn watch_classes(&self, listener: &impl Listener) {
        let mut marked = BTreeMap::new();
        let each = |event: Option<Event<IPClass>>| {
            let is_whole = matches!(event, Some(Event::InitDone | Event::Apply(_) | Event::Delete(_)));
            match event {
                Some(Event::Init) => marked.clear(),
                Some(Event::InitApply(class) | Event::Apply(class)) => {
                    marked.remove(&class.name_any());
                    marked.extend(block_class(&class).map(|it| (class.name_any(), (class.creation_timestamp(), it))));
                }
                Some(Event::Delete(class)) => _ = marked.remove(&class.name_any()),
                None | Some(Event::InitDone) => {}
            }
            if is_whole {
                let mut oldest_first: Vec<_> = marked.values().collect();
                oldest_first.sort_by_key(|(created, _)| created);
                listener.see(View::Blocks(News::Classes(oldest_first.iter().map(|(_, it)| it.clone()).collect())));
            }
        };
        watch_if_served("IPClasses", Api::all(self.client.clone()), Config::default(), listener, each).await;
    }

    /// Writes at once, without asking the owner: a kubelet that has just wiped the figure is about to admit its pods.
    async fn advertise(&self, listener: &impl Listener) {
        let (mut state, mut pause) = (self.node.subscribe(), FIRST_PAUSE);
        loop {
            let (offer, seen) = state.borrow_and_update().clone();
            let patch = offer.and_then(|offer| patch_for(&offer, &seen)).map(Patch::Merge);
            let mut failure = None;
            if let Some(patch) = patch {
                let (nodes, parameters) = (Api::<Node>::all(self.client.clone()), PatchParams::default());
                let write = async { nodes.patch_status(&self.node_name, &parameters, &patch).await.map(drop) };
                failure = request(write).await.err();
                pause = next_pause(pause, FIRST_PAUSE, failure.is_some());
                sleep(pause).await;
            }
            let has_failed = failure.is_some();
            let trouble = failure.map(|error| format!("cannot advertise {IP_RESOURCE}, and will try again: {error}"));
            listener.trouble("capacity", trouble);
            if !has_failed {
                // A write that is undone at once may leave no change for the watch to show.
                _ = timeout(LONGEST_PAUSE, state.changed()).await;
            }
        }
    }

    /// An errand that is still wanted some time after it was run is run again.
    async fn run_errands(&self, listener: &impl Listener) {
        let (mut wanted, mut done, mut pause) = (self.errands.subscribe(), Vec::new(), FIRST_PAUSE);
        loop {
            let errands = wanted.borrow_and_update().clone();
            done.retain(|errand| errands.contains(errand));
            let mut failure = None;
            for errand in errands {
                if !done.contains(&errand) && self.errands.borrow().contains(&errand) {
                    match request(self.run_errand(&errand, listener)).await {
                        Ok(()) => done.push(errand),
                        Err(error) => failure = Some(error),
                    }
                }
            }
            pause = next_pause(pause, FIRST_PAUSE, failure.is_some());
            let trouble = failure.map(|error| format!("cannot get or return a block, and will try again: {error}"));
            let has_failed = trouble.is_some();
            listener.trouble("block claims", trouble);
            if has_failed {
                sleep(pause).await;
            } else if timeout(LONGEST_PAUSE, wanted.changed()).await.is_err() {
                done.clear();
            }
        }
    }

    async fn run_errand(&self, errand: &Errand, listener: &impl Listener) -> kube::Result<()> {
        match errand {
            Errand::Ask { name, class, node_uid } => self.ask(name, class, node_uid).await,
            Errand::Take { name, version, node_uid } => self.take(name, *version, node_uid).await,
            Errand::Show { name, version } => self.show(name, *version).await,
            Errand::Return { name, uid } => self.give_back(name, uid).await,
            Errand::Recount { ticket } => {
                // The Node first: a pod that was bound under a higher capacity is then in the list.
                let node = Api::<Node>::all(self.client.clone()).get(&self.node_name).await?.own();
                let own = ListParams::default().fields(&format!("spec.nodeName={}", self.node_name));
                let pods = Api::<Pod>::all(self.client.clone()).list(&own).await?;
                let pods = pods.iter().filter_map(|pod| Some((pod.full_name(), pod.need()?))).collect();
                listener.see(View::Blocks(News::Recounted { ticket: *ticket, node, pods }));
                Ok(())
            }
        }
    }
}

fn block_class(class: &IPClass) -> Option<(Family, BlockClass)> {
    let family = Family::from(class.spec.ip_family);
    let bits = family.pick(32_u8, 128).checked_sub(class.spec.prefix_length?)?;
    let size = 1_u64.checked_shl(bits.into()).unwrap_or(u64::MAX);
    let is_open = class.is_for_node_blocks() && class.metadata.deletion_timestamp.is_none();
    is_open.then(|| (family, BlockClass { name: class.name_any(), size }))
}

/// None if the Node is right already, or is not the one that the offer is for.
fn patch_for(offer: &Offer, seen: &OwnNode) -> Option<serde_json::Value> {
    let is_listed = offer.retired.iter().all(|cidr| seen.retired.contains(cidr));
    if offer.node_uid != seen.uid || (is_listed && [seen.capacity, seen.allocatable] == [Some(offer.capacity); 2]) {
        return None;
    }
    // The kubelet would take up to ten seconds to copy the capacity to where the scheduler looks.
    let amount = json!({IP_RESOURCE: offer.capacity.to_string()});
    let mut patch = json!({"metadata": {"uid": seen.uid}, "status": {"capacity": amount, "allocatable": amount}});
    if !is_listed {
        let retired: Vec<_> = offer.retired.iter().map(ToString::to_string).collect();
        patch["metadata"]["annotations"] = json!({RETIRED_POD_CIDRS: retired.join(",")});
    }
    Some(patch)
}
