//! Keeps the Node saying how many pods its blocks serve.
//!
//! A kubelet can hear of a pod before it hears of the capacity that made room for it, and then fails the pod. So the
//! resource is taken off the Node for a moment before it rises. Meanwhile the scheduler binds no pod that requests it,
//! and a kubelet that still sees it missing admits any pod.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use berth_api::{lenient::Api, names::IP_RESOURCE, objects::Node};
use berth_ipam::{PodName, PodNeed};
use berth_proto::notice::{Notice, Topic};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{BACKOFF, REPEAT, writes};
use crate::{
    blocks::messages::{Offer, OwnNode},
    cluster::listener::{Listener, write},
};

/// How far a kubelet's view of its Node may lag behind its view of the Pods.
const KUBELET_LAG: Duration = Duration::from_secs(1);

pub struct Advertiser {
    nodes: Api<Node>,
    node_name: String,
    /// What the Node should say, and what it says.
    state: watch::Sender<(Option<Offer>, OwnNode)>,
    /// The node's pods that request the resource.
    requesters: RefCell<BTreeSet<PodName>>,
}

impl Advertiser {
    pub fn new(client: Client, node_name: &str) -> Self {
        let (state, requesters) = Default::default();
        Self { nodes: Api::all(client), node_name: node_name.into(), state, requesters }
    }

    pub fn see_node(&self, node: OwnNode) {
        self.state.send_if_modified(|(_, seen)| std::mem::replace(seen, node) != *seen);
    }

    pub fn see_pods<'a>(&self, all: impl Iterator<Item = (&'a PodName, &'a PodNeed)>) {
        self.requesters.borrow_mut().clear();
        all.for_each(|(name, need)| self.see_pod(name, Some(need)));
    }

    pub fn see_pod(&self, name: &PodName, need: Option<&PodNeed>) {
        match need.is_some_and(|need| need.request > 0) {
            true => self.requesters.borrow_mut().insert(name.clone()),
            false => self.requesters.borrow_mut().remove(name),
        };
    }

    pub fn offer(&self, offer: Offer) {
        self.state.send_modify(|(wanted, _)| *wanted = Some(offer));
    }

    /// Writes as soon as the Node differs, since a kubelet that has just wiped the figure is about to admit its pods.
    pub async fn run(&self, listener: &impl Listener) {
        let (mut state, mut backoff, mut open_until) = (self.state.subscribe(), BACKOFF, Instant::now());
        loop {
            let (offer, seen) = state.borrow_and_update().clone();
            let requested = self.requesters.borrow().len() as u64;
            let mut failure = None;
            if offer.as_ref().is_some_and(|offer| writes::may_outrun_kubelet(offer, &seen, requested)) {
                // Otherwise rise after rise could keep the scheduler from the room that there is.
                if Some(requested) < seen.allocatable && Instant::now() < open_until {
                    _ = timeout_at(open_until, state.changed()).await;
                    continue;
                }
                failure = self.raise(&seen).await.err();
                open_until = Instant::now() + KUBELET_LAG;
                sleep(backoff.pause_after(failure.is_some())).await;
            } else if let Some(patch) = offer.and_then(|offer| writes::node_patch(&offer, &seen)) {
                failure = self.patch(patch).await.err();
                sleep(backoff.pause_after(failure.is_some())).await;
            }
            let notice = failure.map(|error| format!("cannot advertise {IP_RESOURCE}, and will try again: {error}"));
            listener.notify(Topic::CapacityWrites, notice.clone().map(Notice::new));
            if notice.is_none() {
                // A write that is undone at once may leave no change for the watch to show.
                _ = timeout(REPEAT, state.changed()).await;
            }
        }
    }

    async fn raise(&self, seen: &OwnNode) -> anyhow::Result<()> {
        self.patch(writes::withdrawal(seen)).await?;
        sleep(KUBELET_LAG).await;
        let (offer, seen) = self.state.borrow().clone();
        let withdrawn = OwnNode { capacity: None, allocatable: None, ..seen };
        let Some(patch) = offer.and_then(|offer| writes::node_patch(&offer, &withdrawn)) else { return Ok(()) };
        self.patch(patch).await
    }

    async fn patch(&self, patch: Value) -> anyhow::Result<()> {
        write(self.nodes.patch_status(&self.node_name, &PatchParams::default(), &Patch::Merge(patch))).await
    }
}
