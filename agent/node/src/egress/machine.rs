//! Joins the policies with this node's pods, and holds an ADD back until the kernel has the pod's rules.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use berth_api::watch::Name;
use berth_dataplane::nft::EgressRules;
use berth_policy::{
    egress::{Coverage, Plan, Policies, Subject},
    network::Labels,
};
use berth_proto::{
    attachment::{Key, PodRef},
    condition::{EGRESS_POLICY, State},
    egress::{self, EgressAddress, NodeReport},
    reason::Reason,
    wire::Add,
};

use super::messages::{EgressEvent, KnownPolicy, LabelledPod, Routed};
use crate::{
    attachments::messages::Wait,
    health::update::Update,
    routing::messages::RoutingCommand,
    state::{
        context::{Context, Signal},
        effect::Effect,
    },
    store::messages::Note,
};

pub struct EgressAtBoot {
    /// None if it is not known whether the cluster has policies.
    pub coverage: Option<Arc<Coverage>>,
    /// Whether the kernel has the last agent's rules. They stay until this one knows enough to replace them.
    pub has_rules: bool,
}

struct Attached {
    pod: PodRef,
    /// These outlast the Pod object, since the pod may.
    labels: Option<Labels>,
    plan: Arc<Plan>,
    /// Of the update that brought its plan.
    ticket: u64,
}

/// What the kernel has, or will have after one update.
#[derive(Clone, Default, PartialEq)]
struct Progress {
    addresses: BTreeSet<EgressAddress>,
    /// None without policies.
    revision: Option<String>,
}

#[derive(Default)]
pub struct Egress {
    is_on: bool,
    /// Each of these three is None until it has been listed.
    known: Option<BTreeMap<String, KnownPolicy>>,
    namespaces: Option<BTreeMap<String, Labels>>,
    pods: Option<BTreeMap<Name, LabelledPod>>,
    policies: Policies,
    is_forbidden: bool,
    coverage: Option<Arc<Coverage>>,
    attached: BTreeMap<Key, Attached>,
    /// The last update. None before the first.
    sent: Option<(Arc<EgressRules>, Progress)>,
    last_ticket: u64,
    unwritten: VecDeque<(u64, Progress)>,
    written: Option<(u64, Progress)>,
    routed: Option<Routed>,
}

impl Egress {
    /// `boot` is None for an agent that leaves egress policy alone.
    pub fn start(boot: Option<EgressAtBoot>, cx: &mut Context) -> Self {
        let Some(EgressAtBoot { coverage, has_rules }) = boot else { return Self::default() };
        // Otherwise the next agent would take the store for an earlier release's, which had no policies.
        if coverage.is_none() {
            cx.store.note(Note::EgressCoverage(None));
        }
        let mut egress = Self { is_on: true, coverage, ..Self::default() };
        for attachment in cx.ledger.attachments() {
            attachment.sandbox.pod.iter().for_each(|pod| egress.track(&attachment.key, pod));
        }
        // The API server may not answer for a long time, and until then these pods would leave as the node.
        let covered = egress.attached.iter().filter(|(_, it)| !has_rules && egress.covers(&it.pod));
        let pods: BTreeMap<_, _> = covered.map(|(key, _)| (key.host_interface(), Plan::closed().into())).collect();
        if !pods.is_empty() && egress.coverage.is_some() {
            let rules = Some(EgressRules { pods, ..EgressRules::default() }.into());
            cx.emit(Effect::EgressRules { ticket: 0, rules, revokes_leases: true });
        }
        egress.show(cx);
        egress
    }

    pub fn handle(&mut self, event: EgressEvent, cx: &mut Context) {
        if !self.is_on {
            return;
        }
        match event {
            EgressEvent::Policies(listed) => {
                listed.replace(self.known.get_or_insert_default());
                self.see_policies(cx);
            }
            EgressEvent::Policy(name, policy) => {
                if set(&mut self.known, name, policy) {
                    self.see_policies(cx);
                }
            }
            EgressEvent::Forbidden(is_forbidden) => {
                self.is_forbidden = is_forbidden;
                // Earlier manifests lack the right and the kind too. But a refusal must not end policies that are in force.
                if is_forbidden
                    && self.known.is_none()
                    && self.coverage.as_deref().is_none_or(|it| *it == Coverage::Nowhere)
                {
                    self.known = Some(BTreeMap::new());
                    self.see_policies(cx);
                }
                self.show(cx);
            }
            EgressEvent::Namespaces(None) => self.namespaces = None,
            EgressEvent::Namespaces(Some(listed)) => {
                listed.replace(self.namespaces.get_or_insert_default());
                self.update_coverage(cx);
                self.replan(|_| true, cx);
            }
            EgressEvent::Namespace(name, labels) => {
                if set(&mut self.namespaces, name.clone(), labels) {
                    self.update_coverage(cx);
                    self.replan(|pod| pod.namespace == name, cx);
                }
            }
            EgressEvent::Pods(listed) => {
                listed.replace(self.pods.get_or_insert_default());
                self.replan(|_| true, cx);
            }
            EgressEvent::Pod(name, pod) => {
                if set(&mut self.pods, name.clone(), pod) {
                    self.replan(|pod| pod.name == name.name && pod.namespace == name.namespace, cx);
                }
            }
        }
    }

    /// An ADD that is told to wait asks again when it is woken.
    pub fn admit(&mut self, add: &Add, cx: &mut Context) -> Result<(), Wait> {
        let Some(pod) = add.sandbox.pod.as_ref().filter(|_| self.is_on) else { return Ok(()) };
        if self.attached.get(&add.key).is_none_or(|it| it.pod != *pod) {
            self.track(&add.key, pod);
            self.replan(|it| it == pod, cx);
        }
        let is_ready = |it: &Attached| {
            it.plan.is_certain() && self.written.as_ref().is_some_and(|(ticket, _)| *ticket >= it.ticket)
        };
        let is_ready = self.is_informed() && self.attached.get(&add.key).is_some_and(is_ready);
        if is_ready || !self.covers(pod) { Ok(()) } else { Err(Wait::EgressPolicy) }
    }

    /// Call when an attachment has gone, or its ADD has failed.
    pub fn forget(&mut self, key: &Key, cx: &mut Context) {
        if self.attached.remove(key).is_some_and(|it| !it.plan.0.is_empty()) {
            self.send(false, cx);
        }
    }

    pub fn see_written(&mut self, ticket: u64, cx: &mut Context) {
        while let Some((ticket, progress)) = self.unwritten.pop_front_if(|(it, _)| *it <= ticket) {
            // After the rules, which keep others from the addresses' devices.
            if self.written.as_ref().is_none_or(|(_, old)| old.addresses != progress.addresses) {
                cx.emit(Effect::Routing(RoutingCommand::Egress(progress.addresses.clone())));
            }
            self.written = Some((ticket, progress));
        }
        cx.signal(Signal::Wake(Wait::EgressPolicy));
        self.show(cx);
    }

    pub fn see_routed(&mut self, routed: Routed, cx: &mut Context) {
        self.routed = Some(routed);
        self.show(cx);
    }

    fn track(&mut self, key: &Key, pod: &PodRef) {
        self.attached.insert(key.clone(), Attached { pod: pod.clone(), labels: None, plan: Arc::default(), ticket: 0 });
    }

    fn covers(&self, pod: &PodRef) -> bool {
        self.coverage.as_ref().is_none_or(|coverage| coverage.covers(&pod.namespace))
    }

    fn is_informed(&self) -> bool {
        self.known.as_ref().is_some_and(|all| all.is_empty() || (self.namespaces.is_some() && self.pods.is_some()))
    }

    fn see_policies(&mut self, cx: &mut Context) {
        self.policies =
            Policies(self.known.iter().flatten().map(|(name, it)| (name.clone(), it.policy.clone())).collect());
        self.update_coverage(cx);
        self.replan(|_| true, cx);
    }

    fn update_coverage(&mut self, cx: &mut Context) {
        let coverage = match &self.known {
            None => return,
            Some(all) if all.is_empty() => Coverage::Nowhere,
            Some(_) => {
                let spared = self.namespaces.iter().flatten().filter(|(_, labels)| !self.policies.reach(labels));
                Coverage::AllNamespacesBut(spared.map(|(name, _)| name.clone()).collect())
            }
        };
        if self.coverage.as_deref() != Some(&coverage) {
            self.coverage = Some(coverage.into());
            cx.store.note(Note::EgressCoverage(self.coverage.clone()));
        }
    }

    /// Makes the plans of these pods again.
    fn replan(&mut self, concerns: impl Fn(&PodRef) -> bool, cx: &mut Context) {
        let (is_informed, mut has_changed) = (self.is_informed(), false);
        for attached in self.attached.values_mut().filter(|it| concerns(&it.pod)) {
            let PodRef { namespace, name, uid } = &attached.pod;
            let object = self.pods.as_ref().and_then(|all| all.get(&Name::new(namespace, name)));
            if let Some(object) = object.filter(|it| uid.is_empty() || it.uid == *uid) {
                attached.labels = Some(object.labels.clone());
            }
            let namespace_labels = self.namespaces.as_ref().and_then(|all| all.get(namespace));
            let subject =
                Subject { name: &attached.pod.to_string(), namespace_labels, labels: attached.labels.as_ref() };
            if let Some(plan) = is_informed.then(|| self.policies.plan(subject)).filter(|plan| *plan != *attached.plan)
            {
                // A pod that is still being added has no flows.
                has_changed |= cx.ledger.attachments().any(|it| it.sandbox.pod.as_ref() == Some(&attached.pod));
                (attached.plan, attached.ticket) = (plan.into(), self.last_ticket + 1);
            }
        }
        self.send(has_changed, cx);
        cx.signal(Signal::Wake(Wait::EgressPolicy));
    }

    /// Tells the rules thread of any change.
    fn send(&mut self, revokes_leases: bool, cx: &mut Context) {
        let Some(known) = self.known.as_ref().filter(|_| self.is_informed()) else { return };
        let revision =
            (!known.is_empty()).then(|| egress::revision(known.values().map(|it| (&*it.uid, it.generation))));
        let progress = Progress { addresses: self.policies.addresses(), revision };
        let selected = self.attached.iter().filter(|(_, it)| !it.plan.0.is_empty());
        let pods = selected.map(|(key, it)| (key.host_interface(), it.plan.clone())).collect();
        let update = (Arc::new(EgressRules { addresses: progress.addresses.clone(), pods }), progress);
        if self.sent.as_ref() == Some(&update) {
            return;
        }
        self.last_ticket += 1;
        let rules = update.1.revision.is_some().then(|| update.0.clone());
        cx.show(Update::EgressRules(rules.clone()));
        cx.emit(Effect::EgressRules { ticket: self.last_ticket, rules, revokes_leases });
        self.unwritten.push_back((self.last_ticket, update.1.clone()));
        self.sent = Some(update);
    }

    fn show(&self, cx: &mut Context) {
        let state = match (&self.written, &self.routed) {
            _ if !self.is_on => return,
            _ if self.is_forbidden => {
                let why = "the agent is not allowed to list and watch egresspolicies.berth.dev, so it cannot enforce \
                    the current policies";
                State::no(Reason::Forbidden, format!("{why}; apply this release's manifests"))
            }
            (None, _) => State::no(
                Reason::Starting,
                "waiting for the API server to list EgressPolicies; the rules stay as they are",
            ),
            (Some((_, Progress { revision: None, .. })), _) => State::yes(Reason::NoPolicies, ""),
            (Some((_, Progress { revision: Some(revision), addresses })), Some(routed))
                if routed.addresses == *addresses =>
            {
                match &routed.tunnel {
                    Err(why) if self.policies.translates() => {
                        State::no(Reason::Unsupported, format!("flows that need an egress address are dropped: {why}"))
                    }
                    tunnel => {
                        let report = NodeReport { revision: revision.clone(), tunnel: tunnel.clone().ok() };
                        State::yes(Reason::Enforced, report.to_string())
                    }
                }
            }
            // Routing is about to report.
            _ => return,
        };
        cx.show(Update::Condition(EGRESS_POLICY, Some(state)));
    }
}

/// Returns whether that is a change. Before the list has come, there is nothing to change.
fn set<K: Ord, V: Clone + PartialEq>(all: &mut Option<BTreeMap<K, V>>, name: K, object: Option<V>) -> bool {
    all.as_mut().is_some_and(|all| match object {
        Some(object) => all.insert(name, object.clone()) != Some(object),
        None => all.remove(&name).is_some(),
    })
}
