//! Writes conditions on the Node and its Pods, only where the API's differ from the agent's.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use berth_api::names::MIRROR;
use berth_proto::{
    attachment::PodRef,
    condition::{ALLOCATED, Condition, Conditions, PROGRAMMED},
    reason::Reason,
};
use kube::{
    Api, Client,
    api::{ObjectMeta, Patch, PatchParams},
    runtime::watcher::Event,
};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc::UnboundedReceiver};

use super::{
    Listener,
    events::{Events, Subject},
    objects::{Node, ObjectCondition, Pod},
};
use crate::{holds::model::Order, report::Report};

/// A repair takes less, so most never reach the API.
const GATHER: Duration = Duration::from_millis(100);
const REQUEST_PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const MAX_FAILURES: usize = 256;

/// A namespace and a name. The Node's namespace is empty.
type Name = (String, String);

/// An object as the API has it.
struct Seen {
    metadata: ObjectMeta,
    pod_ip: Option<IpAddr>,
    conditions: Vec<ObjectCondition>,
}

#[derive(Default)]
struct Ledger {
    seen: BTreeMap<Name, Seen>,
    relisted: BTreeSet<Name>,
    node: Conditions,
    /// By pod, then by the attachment's UID and addresses. No addresses stands for a failure.
    pods: BTreeMap<Name, BTreeMap<(String, Vec<IpAddr>), Conditions>>,
    failures: std::collections::VecDeque<(Name, String)>,
    dirty: BTreeSet<Name>,
    events: Events,
}

pub struct Reporter {
    client: Client,
    node: Name,
    routes: bool,
    ledger: RefCell<Ledger>,
    wake: Notify,
}

fn name_of(metadata: &ObjectMeta) -> Name {
    (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
}

impl Seen {
    /// Whether the runtime meant this Pod, and not an earlier or later one of the same name.
    fn is(&self, uid: &str, addresses: &[IpAddr]) -> bool {
        let mirror = self.metadata.annotations.as_ref().and_then(|annotations| annotations.get(MIRROR));
        match uid {
            "" => self.pod_ip.map_or(addresses.is_empty(), |address| addresses.contains(&address)),
            _ => self.metadata.uid.iter().chain(mirror).any(|own| own == uid),
        }
    }
}

impl Reporter {
    pub fn new(client: Client, node_name: &str, routes: bool) -> Self {
        Self {
            client,
            node: (String::new(), node_name.into()),
            routes,
            ledger: RefCell::default(),
            wake: Notify::new(),
        }
    }

    fn see(&self, metadata: ObjectMeta, pod_ip: &str, mut conditions: Vec<ObjectCondition>) {
        conditions.retain(|it| it.kind.starts_with("berth.dev/") || it.kind == "NetworkUnavailable");
        let (ledger, name) = (&mut *self.ledger.borrow_mut(), name_of(&metadata));
        ledger.seen.insert(name.clone(), Seen { metadata, pod_ip: pod_ip.parse().ok(), conditions });
        ledger.dirty.insert(name);
        self.wake.notify_one();
    }

    pub fn see_node(&self, node: Option<&Node>) {
        match node {
            Some(node) => self.see(node.metadata.clone(), "", node.status.conditions.clone()),
            None => _ = self.ledger.borrow_mut().seen.remove(&self.node),
        }
    }

    pub fn see_pod(&self, event: Event<Pod>) {
        if let Event::InitApply(pod) = &event {
            self.ledger.borrow_mut().relisted.insert(name_of(&pod.metadata));
        }
        match event {
            Event::Init => self.ledger.borrow_mut().relisted.clear(),
            Event::InitApply(pod) | Event::Apply(pod) => {
                self.see(pod.metadata, &pod.status.pod_ip, pod.status.conditions)
            }
            Event::InitDone => {
                let ledger = &mut *self.ledger.borrow_mut();
                let listed = std::mem::take(&mut ledger.relisted);
                ledger.seen.retain(|name, _| *name == self.node || listed.contains(name));
            }
            Event::Delete(pod) => _ = self.ledger.borrow_mut().seen.remove(&name_of(&pod.metadata)),
        }
    }

    pub async fn run(&self, mut reports: UnboundedReceiver<Report>, listener: &impl Listener, obey: impl Fn(Order)) {
        // Taken in even while a write hangs, so that the queue stays short.
        let take = async {
            while let Some(report) = reports.recv().await {
                self.ledger.borrow_mut().take(report, &self.node, &obey);
                self.wake.notify_one();
            }
        };
        let write = async {
            let mut pause = GATHER;
            loop {
                self.wake.notified().await;
                tokio::time::sleep(pause).await;
                let failure = self.write_all().await.err();
                pause = if failure.is_some() { (pause * 2).min(LONGEST_PAUSE) } else { GATHER };
                failure.iter().for_each(|_| self.wake.notify_one());
                listener.trouble(
                    "writes",
                    failure.map(|error| format!("cannot write to the API, and will try again: {error}")),
                );
            }
        };
        tokio::join!(take, write);
    }

    async fn write_all(&self) -> anyhow::Result<()> {
        let dirty = std::mem::take(&mut self.ledger.borrow_mut().dirty);
        let mut failure = None;
        for name in dirty {
            // After a failure other than a refusal of one object, the server is spared the rest for now.
            let is_halted = failure.as_ref().is_some_and(|error| !is_refusal(error));
            let outcome = if is_halted { Err(None) } else { self.write(&name).await.map_err(Some) };
            if let Err(error) = outcome {
                self.ledger.borrow_mut().dirty.insert(name);
                failure = error.or(failure);
            }
        }
        while failure.as_ref().is_none_or(is_refusal) {
            let Some(event) = self.next_event() else { break };
            let api: Api<k8s_openapi::api::core::v1::Event> =
                Api::namespaced(self.client.clone(), event.metadata.namespace.as_deref().unwrap_or_default());
            failure = request(api.create(&Default::default(), &event)).await.err().or(failure);
        }
        failure.map_or(Ok(()), Err)
    }

    fn next_event(&self) -> Option<k8s_openapi::api::core::v1::Event> {
        let Ledger { events, seen, .. } = &mut *self.ledger.borrow_mut();
        events.next(&self.node.1, |pod: &PodRef| {
            let own = seen
                .get(&(pod.namespace.clone(), pod.name.clone()))
                .filter(|it| pod.uid.is_empty() || it.is(&pod.uid, &[]));
            own.and_then(|it| it.metadata.uid.clone())
        })
    }

    async fn write(&self, name: &Name) -> anyhow::Result<()> {
        let Some((patch, written)) = self.ledger.borrow().patch(name, *name == self.node, self.routes) else {
            return Ok(());
        };
        // A strategic merge keeps the conditions that others own.
        let (parameters, patch) = (PatchParams::default(), Patch::Strategic(patch));
        if *name == self.node {
            request(Api::<Node>::all(self.client.clone()).patch_status(&name.1, &parameters, &patch)).await?;
        } else {
            request(Api::<Pod>::namespaced(self.client.clone(), &name.0).patch_status(&name.1, &parameters, &patch))
                .await?;
        }
        // The watch may lag, and the same write must not go twice meanwhile.
        if let Some(seen) = self.ledger.borrow_mut().seen.get_mut(name).filter(|seen| seen.metadata.uid == written.0) {
            seen.conditions.retain(|old| written.1.iter().all(|new| new.kind != old.kind));
            seen.conditions.extend(written.1);
        }
        Ok(())
    }
}

/// An object that has gone, or been replaced, needs no write.
pub(super) async fn request<T>(call: impl Future<Output = kube::Result<T>>) -> anyhow::Result<()> {
    match tokio::time::timeout(REQUEST_PATIENCE, call).await? {
        Err(kube::Error::Api(status)) if [404, 409, 422].contains(&status.code) => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if [400, 403].contains(&status.code))
}

type Written = (Option<String>, Vec<ObjectCondition>);

impl Ledger {
    fn take(&mut self, report: Report, node: &Name, obey: impl Fn(Order)) {
        match report {
            Report::Order(order) => obey(*order),
            Report::Node(conditions) => {
                self.node = conditions;
                self.dirty.insert(node.clone());
            }
            Report::Warning { pod, reason, message } => self.events.push(Subject { pod, reason, message }),
            Report::Pod { pod, addresses, conditions } => {
                let name = (pod.namespace, pod.name);
                if !addresses.is_empty() {
                    self.forget(&name, (pod.uid.clone(), Vec::new()));
                } else if !self.failures.contains(&(name.clone(), pod.uid.clone())) {
                    self.failures.push_back((name.clone(), pod.uid.clone()));
                }
                if conditions.0.is_empty() {
                    self.forget(&name, (pod.uid, addresses));
                } else {
                    self.pods.entry(name.clone()).or_default().insert((pod.uid, addresses), conditions);
                }
                self.dirty.extend(self.seen.contains_key(&name).then_some(name));
                // A pod that never got an attachment has no DEL to clear its failure.
                if let Some((name, uid)) =
                    (self.failures.len() > MAX_FAILURES).then(|| self.failures.pop_front()).flatten()
                {
                    self.forget(&name, (uid, Vec::new()));
                }
            }
        }
    }

    fn forget(&mut self, name: &Name, attachment: (String, Vec<IpAddr>)) {
        if self.pods.get_mut(name).is_some_and(|all| all.remove(&attachment).is_some() && all.is_empty()) {
            self.pods.remove(name);
        }
    }

    /// None if the API is right already, or berth has nothing to say of the object.
    fn patch(&self, name: &Name, is_node: bool, routes: bool) -> Option<(Value, Written)> {
        let seen = self.seen.get(name)?;
        let of_pod = self.pods.get(name).into_iter().flatten().filter(|((uid, addresses), _)| seen.is(uid, addresses));
        let sources: Vec<&Conditions> = if is_node { vec![&self.node] } else { of_pod.map(|(_, it)| it).collect() };
        // A restart would otherwise turn the Node's conditions False and True again for nothing.
        let is_news = |condition: &&Condition| condition.reason != Reason::Starting;
        let mut wanted = Vec::new();
        for kind in [ALLOCATED, PROGRAMMED] {
            let worst = sources.iter().filter_map(|conditions| conditions.get(kind)).min_by_key(|it| it.holds());
            wanted.extend(worst.filter(is_news).map(|it| (format!("berth.dev/{kind}"), it.holds(), it)));
        }
        // Clouds set it until something routes the node's pods, and it taints the node.
        let is_unavailable = seen.conditions.iter().any(|it| it.kind == "NetworkUnavailable" && it.status == "True");
        let programmed = self.node.get(PROGRAMMED).filter(|it| is_node && routes && is_unavailable && it.holds());
        wanted.extend(programmed.map(|it| ("NetworkUnavailable".into(), false, it)));

        let (mut entries, mut written) = (Vec::new(), Vec::new());
        for (kind, holds, Condition { reason, message, last_transition_time, .. }) in wanted {
            let status = if holds { "True" } else { "False" }.to_owned();
            let new = ObjectCondition { kind, status, reason: reason.clone(), message: message.clone() };
            let old = seen.conditions.iter().find(|old| old.kind == new.kind);
            if old == Some(&new) {
                continue;
            }
            let mut entry = json!({"type": new.kind, "status": new.status, "reason": reason, "message": message});
            if old.is_none_or(|old| old.status != new.status) {
                entry["lastTransitionTime"] = format!("{last_transition_time:.0}").into();
            }
            entries.push(entry);
            written.push(new);
        }
        // The UID keeps a late write off a successor of the same name.
        let patch = json!({"metadata": {"uid": seen.metadata.uid}, "status": {"conditions": entries}});
        (!written.is_empty()).then(|| (patch, (seen.metadata.uid.clone(), written)))
    }
}
