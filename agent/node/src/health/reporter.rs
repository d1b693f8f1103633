//! Writes conditions on the Node and its Pods, only where the API's differ from the agent's.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_api::{
    backoff::Backoff,
    events::{self, EventWriter, Warning},
    lenient::Api,
    objects::{MetadataExt, Node, ObjectCondition, Pod},
};
use berth_proto::{
    condition::{
        ALLOCATED, Condition, Conditions, EGRESS_POLICY, NETWORK_POLICY, PEERS_REACHABLE, PROGRAMMED, State,
        TUNNEL_FALLBACK,
    },
    list,
    notice::{Notice, Topic},
    reason::Reason,
};
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc::UnboundedReceiver};

use super::{network::NetworkWriter, report::Report};
use crate::cluster::listener::{Listener, write_unless_replaced};

/// Its first pause also gathers changes. A repair takes less, so most never reach the API.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(15));
const MAX_FAILURES: usize = 256;

/// A namespace and a name. The Node's namespace is empty.
type Name = (String, String);

/// A Node or a Pod as the API has it.
pub struct SeenObject {
    uid: String,
    /// The UID by which the runtime knows it, which differs for a static pod.
    runtime_uid: String,
    pod_ip: Option<IpAddr>,
    /// Whether it has ended or is being deleted.
    is_leaving: bool,
    conditions: Vec<ObjectCondition>,
}

/// What the agent has to say, and what the API has.
#[derive(Default)]
struct Wanted {
    seen: BTreeMap<Name, SeenObject>,
    node: Conditions,
    /// By pod, then by the attachment's UID and addresses. No addresses stands for a failure.
    pods: BTreeMap<Name, BTreeMap<(String, Vec<IpAddr>), Conditions>>,
    failures: VecDeque<(Name, String)>,
    dirty: BTreeSet<Name>,
    warnings: events::Queue,
}

pub struct Reporter {
    client: Client,
    events: EventWriter,
    node: Name,
    routes: bool,
    state: RefCell<Wanted>,
    wake: Notify,
    network: NetworkWriter,
}

impl SeenObject {
    fn new(uid: &str, conditions: &[ObjectCondition]) -> Self {
        let is_ours = |it: &&ObjectCondition| it.kind.starts_with("berth.dev/") || it.kind == "NetworkUnavailable";
        let conditions = conditions.iter().filter(is_ours).cloned().collect();
        Self { uid: uid.into(), runtime_uid: uid.into(), pod_ip: None, is_leaving: false, conditions }
    }

    pub fn of_pod(pod: &Pod) -> Self {
        Self {
            runtime_uid: pod.identity().uid,
            pod_ip: pod.address(),
            is_leaving: pod.has_ended() || pod.metadata.is_deleting(),
            ..Self::new(pod.metadata.uid(), pod.conditions())
        }
    }

    /// Whether the runtime meant this Pod, and not an earlier or later one of the same name.
    fn is(&self, uid: &str, addresses: &[IpAddr]) -> bool {
        match uid {
            "" => self.pod_ip.map_or(addresses.is_empty(), |address| addresses.contains(&address)),
            _ => uid == self.uid || uid == self.runtime_uid,
        }
    }
}

impl Reporter {
    pub fn new(client: Client, node_name: &str, routes: bool) -> Self {
        let (events, node) = (EventWriter::for_agent(client.clone(), node_name), (String::new(), node_name.into()));
        let (state, wake, network) = Default::default();
        Self { client, events, node, routes, state, wake, network }
    }

    /// `object` is None if it has gone.
    pub fn see(&self, name: Name, object: Option<SeenObject>) {
        let state = &mut *self.state.borrow_mut();
        match object {
            Some(object) => {
                state.seen.insert(name.clone(), object);
                state.dirty.insert(name);
            }
            None => _ = state.seen.remove(&name),
        }
        self.wake.notify_one();
    }

    pub fn see_node(&self, node: Option<&Node>) {
        self.network.see(node);
        self.see(self.node.clone(), node.map(|node| SeenObject::new(node.metadata.uid(), node.conditions())));
    }

    /// Takes all of the node's Pods.
    pub fn see_pods(&self, pods: impl Iterator<Item = (Name, SeenObject)>) {
        self.state.borrow_mut().seen.retain(|name, _| *name == self.node);
        pods.for_each(|(name, pod)| self.see(name, Some(pod)));
    }

    pub async fn run(&self, mut reports: UnboundedReceiver<Report>, listener: &impl Listener) {
        // Taken in even while a write hangs, so that the queue stays short.
        let take = async {
            while let Some(report) = reports.recv().await {
                if let Report::Network(network) = &report {
                    self.network.want(network);
                }
                self.state.borrow_mut().take(report, &self.node);
                self.wake.notify_one();
            }
        };
        let write = async {
            let (mut backoff, mut has_failed) = (BACKOFF, false);
            loop {
                self.wake.notified().await;
                tokio::time::sleep(backoff.pause_after(has_failed)).await;
                let failure = self.write_all().await.err();
                has_failed = failure.is_some();
                failure.iter().for_each(|_| self.wake.notify_one());
                let notice = failure.map(|error| format!("cannot write to the API, and will try again: {error}"));
                listener.notify(Topic::StatusWrites, notice.map(Notice::new));
                listener.notify(Topic::CutOff, self.state.borrow().cut_off());
            }
        };
        tokio::join!(take, write, self.network.run(self.client.clone(), &self.node.1, listener));
    }

    async fn write_all(&self) -> anyhow::Result<()> {
        let dirty = std::mem::take(&mut self.state.borrow_mut().dirty);
        let mut failure = None;
        for name in dirty {
            // After a failure other than a refusal of one object, the server is spared the rest for now.
            let is_halted = failure.as_ref().is_some_and(|error| !is_refusal(error));
            let outcome = if is_halted { Err(None) } else { self.write(&name).await.map_err(Some) };
            if let Err(error) = outcome {
                self.state.borrow_mut().dirty.insert(name);
                failure = error.or(failure);
            }
        }
        while failure.as_ref().is_none_or(is_refusal) {
            let Some(warning) = self.next_warning() else { break };
            failure = write_unless_replaced(self.events.write(&warning)).await.err().or(failure);
        }
        failure.map_or(Ok(()), Err)
    }

    /// A warning about a pod gets the UID by which the API knows it.
    fn next_warning(&self) -> Option<Warning> {
        let Wanted { warnings, seen, .. } = &mut *self.state.borrow_mut();
        let mut warning = warnings.pop()?;
        let about = &mut warning.about;
        let uid = about.uid.clone().unwrap_or_default();
        let pod = about.namespace.clone().zip(about.name.clone()).and_then(|name| seen.get(&name));
        about.uid = Some(pod.filter(|pod| uid.is_empty() || pod.is(&uid, &[])).map_or(uid, |pod| pod.uid.clone()));
        Some(warning)
    }

    async fn write(&self, name: &Name) -> anyhow::Result<()> {
        let Some((patch, written)) = self.state.borrow().patch(name, *name == self.node, self.routes) else {
            return Ok(());
        };
        // A strategic merge keeps the conditions that others own.
        let (parameters, patch) = (PatchParams::default(), Patch::Strategic(patch));
        if *name == self.node {
            write_unless_replaced(Api::<Node>::all(self.client.clone()).patch_status(&name.1, &parameters, &patch))
                .await?;
        } else {
            write_unless_replaced(Api::<Pod>::namespaced(self.client.clone(), &name.0).patch_status(
                &name.1,
                &parameters,
                &patch,
            ))
            .await?;
        }
        // The watch may lag, and the same write must not go twice meanwhile.
        if let Some(seen) = self.state.borrow_mut().seen.get_mut(name).filter(|seen| seen.uid == written.0) {
            seen.conditions.retain(|old| written.1.iter().all(|new| new.kind != old.kind));
            seen.conditions.extend(written.1);
        }
        Ok(())
    }
}

fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if [400, 403].contains(&status.code))
}

type Written = (String, Vec<ObjectCondition>);

impl Wanted {
    fn take(&mut self, report: Report, node: &Name) {
        match report {
            Report::Node(conditions) => {
                let was_unsure = self.is_unsure_of_policy();
                self.node = conditions;
                if was_unsure && !self.is_unsure_of_policy() {
                    self.dirty.extend(self.seen.keys().cloned());
                }
                self.dirty.insert(node.clone());
            }
            Report::Network(_) => {}
            Report::Warning { pod, reason, message } => {
                let warning = match pod {
                    Some(pod) => Warning::about_pod(&pod, reason, message),
                    None => Warning::about_node(&node.1, reason, message),
                };
                self.warnings.push(warning, Instant::now());
            }
            Report::Pod { pod, addresses, conditions } => {
                let name = (pod.namespace, pod.name);
                // Only a working attachment ends a failure. The removal of one that was cut off must not.
                if conditions.get(PROGRAMMED).is_some_and(Condition::holds) {
                    self.forget(&name, (pod.uid.clone(), Vec::new()));
                } else if addresses.is_empty() && !self.failures.contains(&(name.clone(), pod.uid.clone())) {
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

    /// Until the agent has listed the policies, a pod's `Programmed` says nothing of them, though they are in force.
    fn is_unsure_of_policy(&self) -> bool {
        self.node.get(NETWORK_POLICY).is_some_and(|it| it.reason == Reason::Starting)
    }

    /// Such a pod has no attachment left to show it, but its own condition does, also after a restart of the agent.
    fn cut_off(&self) -> Option<Notice> {
        let is_cut_off = |pod: &SeenObject| !pod.is_leaving && pod.conditions.iter().any(ObjectCondition::says_cut_off);
        let pods = self.seen.iter().filter(|(_, pod)| is_cut_off(pod));
        let names = list(pods.take(5).map(|((namespace, name), _)| format!("{namespace}/{name}")));
        let cause = format!("these pods were cut off, and have no network: {names}");
        (!names.is_empty()).then(|| Notice::with_cure(cause, "delete them, so that new ones start").fault())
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
        for kind in [ALLOCATED, PROGRAMMED, PEERS_REACHABLE, TUNNEL_FALLBACK] {
            let worst = sources.iter().filter_map(|conditions| conditions.get(kind)).min_by_key(|it| it.holds());
            wanted.extend(worst.filter(is_news).map(|it| (format!("berth.dev/{kind}"), it.holds(), it)));
        }
        // The controller reads this one. A cluster that has never had an EgressPolicy is spared it.
        let kind = format!("berth.dev/{EGRESS_POLICY}");
        let is_of_use = |it: &&Condition| {
            matches!(it.reason(), Some(Reason::Enforced | Reason::Unsupported))
                || seen.conditions.iter().any(|it| it.kind == kind)
        };
        let egress = self.node.get(EGRESS_POLICY).filter(|_| is_node).filter(is_news).filter(is_of_use);
        wanted.extend(egress.map(|it| (kind, it.holds(), it)));
        // Other nodes act on this one, so it must not outlast the fallback. The node has said both by then.
        let (fallback, mut ended) = (format!("berth.dev/{TUNNEL_FALLBACK}"), Conditions::default());
        if self.node.get(PEERS_REACHABLE).is_some()
            && self.node.get(TUNNEL_FALLBACK).is_none()
            && seen.conditions.iter().any(|it| it.kind == fallback)
        {
            ended.set(TUNNEL_FALLBACK, &State::no(Reason::Disabled, ""), jiff::Timestamp::now());
        }
        wanted.extend(ended.0.first().map(|it| (fallback, false, it)));
        // Clouds set it until something routes the node's pods, and it taints the node.
        let is_unavailable = seen.conditions.iter().any(|it| it.kind == "NetworkUnavailable" && it.status == "True");
        let programmed = self.node.get(PROGRAMMED).filter(|it| is_node && routes && is_unavailable && it.holds());
        wanted.extend(programmed.map(|it| ("NetworkUnavailable".into(), false, it)));

        let (mut entries, mut written) = (Vec::new(), Vec::new());
        for (kind, holds, Condition { reason, message, last_transition_time, .. }) in wanted {
            let status = if holds { "True" } else { "False" }.to_owned();
            let new = ObjectCondition { kind, status, reason: reason.clone(), message: message.clone() };
            let old = seen.conditions.iter().find(|old| old.kind == new.kind);
            let says_less = |old: &ObjectCondition| old.reason == new.reason && new.message.is_empty() && !is_node;
            if old == Some(&new) || (self.is_unsure_of_policy() && old.is_some_and(says_less)) {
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
        let patch = json!({"metadata": {"uid": seen.uid}, "status": {"conditions": entries}});
        (!written.is_empty()).then(|| (patch, (seen.uid.clone(), written)))
    }
}
