//! The pure state machine. [`Machine::handle`] takes inputs, and [`Machine::settle`] returns the effects of all since
//! its last call, so that a burst of changes makes one transaction.

mod cluster;
mod condition;
mod subjects;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    sync::Arc,
    time::Instant,
};

use berth_api::watch::Name;
use berth_dataplane::nft::PolicyRules;
use berth_policy::{
    explain::facts::PolicyVerdicts,
    network::{Coverage, Delta, Enforcer, Flow, Needs},
};
use berth_proto::{
    attachment::Key,
    condition::{NETWORK_POLICY, State},
    network_policy::{Direction, NetworkPolicyStatus},
};

use self::subjects::Attached;
use super::{
    addresses::Addresses,
    flow_log::FlowLog,
    lists::Lists,
    messages::{Effect, Input, Kind, PolicyEvent, Requests},
};
use crate::{health::update::Update, rules::PolicyUpdate};

/// What the kernel has been told.
#[derive(Clone, Copy, PartialEq)]
enum Told {
    /// Nothing, so that it keeps the last agent's rules. Those give way only to a complete set.
    Nothing,
    NoRules,
    Rules,
}

pub struct Machine {
    rules: PolicyRules,
    enforcer: Enforcer,
    lists: Lists,
    addresses: Addresses,
    flow_log: FlowLog,
    attached: BTreeMap<Key, Attached>,
    /// The attachments whose rules may have to change.
    unassigned: BTreeSet<Key>,
    /// The Pods that have yet to get a veth, with what their rules need.
    expected: BTreeMap<Name, Needs>,
    /// The Pods for which `expected` may be out of date.
    unprepared: BTreeSet<Name>,
    coverage: Option<Arc<Coverage>>,
    is_coverage_stale: bool,
    told: Told,
    /// Whether the table was missing at the start, so that running pods have no rules at all.
    has_lost_rules: bool,
    /// Whether a policy or a label has changed since the last update.
    may_forbid_flows: bool,
    last_ticket: u64,
    /// Of the update that last brought or removed the rules as a whole.
    whole_ticket: u64,
    /// What to tell the node once the kernel has the update with each ticket.
    unwritten: VecDeque<(u64, Vec<PolicyEvent>)>,
    table: State,
    has_ipvs: bool,
    has_new_denials: bool,
    /// The first policy that berth cannot enforce as written, and how many there are.
    flaws: Option<(String, usize)>,
    shown: (Option<State>, Option<usize>, Requests),
    effects: Vec<Effect>,
}

impl Machine {
    pub fn new(rules: PolicyRules, coverage: Option<Arc<Coverage>>, has_lost_rules: bool) -> Self {
        Self {
            rules,
            enforcer: Enforcer::default(),
            lists: Lists::default(),
            addresses: Addresses::default(),
            flow_log: FlowLog::default(),
            attached: BTreeMap::new(),
            unassigned: BTreeSet::new(),
            expected: BTreeMap::new(),
            unprepared: BTreeSet::new(),
            coverage,
            is_coverage_stale: true,
            told: Told::Nothing,
            has_lost_rules,
            may_forbid_flows: false,
            last_ticket: 0,
            whole_ticket: 0,
            unwritten: VecDeque::new(),
            table: State::in_sync(),
            has_ipvs: false,
            has_new_denials: false,
            flaws: None,
            shown: Default::default(),
            effects: Vec::new(),
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        match input {
            Input::Pod(event) => self.see_pod(event),
            Input::Seen(kind, run, seen) if self.lists.is_current(kind, run) => self.see(kind, seen, now),
            Input::Seen(..) => {}
            Input::AddressesWritten(serial) => self.addresses.see_written(serial),
            Input::Written(ticket) => {
                while let Some((_, events)) = self.unwritten.pop_front_if(|(it, _)| *it <= ticket) {
                    self.effects.extend(events.into_iter().map(Effect::Node));
                }
            }
            Input::Rules(state) => self.table = state,
            Input::Ipvs(has_ipvs) => self.has_ipvs = has_ipvs,
            Input::Denied(packets) => {
                let lines = packets.into_iter().filter_map(|packet| self.flow_log.note(packet, &self.enforcer, now));
                self.effects.extend(lines.map(Effect::Log));
                self.has_new_denials = true;
            }
        }
    }

    pub fn settle(&mut self, now: Instant) -> Vec<Effect> {
        let has_policies = self.enforcer.policies.count() > 0;
        self.demand(Kind::Namespaces, has_policies, false, now);
        let is_active = has_policies && !self.does_without(Kind::Namespaces, now);
        let is_informed = self.awaited(now).is_none();
        if self.has(Kind::NetworkPolicies, now) && self.has(Kind::ClusterNetworkPolicies, now) {
            self.update_coverage(is_active);
        }
        if is_informed {
            self.program(is_active);
        }
        if mem::take(&mut self.has_lost_rules) && self.told == Told::Nothing {
            self.close_covered_pods();
        }
        // A log of denied flows needs the names of the pods at the other end.
        let (needs, is_any_selected) = self.needs();
        let needs = self.expected.values().fold(needs, |all, it| all.and(*it));
        self.demand(Kind::Pods, is_active && (needs.pods || (self.rules.logs && is_any_selected)), is_active, now);
        self.demand(Kind::Nodes, is_active && needs.nodes, is_active, now);
        if is_informed {
            self.correct_addresses();
        }
        if is_informed && self.told != Told::Nothing && self.unwritten.is_empty() {
            let has_pod_peers = self.coverage.as_ref().is_some_and(|it| it.has_pod_peers);
            for (key, address) in self.addresses.take_cooled(&self.enforcer, has_pod_peers, now) {
                self.enforcer.set_local(address, None);
                self.effects.push(Effect::Node(PolicyEvent::Cooled(key, address)));
            }
            self.program(is_active);
        }
        self.show(now);
        mem::take(&mut self.effects)
    }

    /// When to call [`Self::settle`] even if nothing has happened.
    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        self.lists.next_timer(now).into_iter().chain(self.addresses.next_timer(now)).min()
    }

    pub fn is_enforcing(&self) -> bool {
        self.told == Told::Rules
    }

    /// None if there are no policies.
    pub fn explain(&self, flow: Flow) -> Option<PolicyVerdicts> {
        let judge = |direction| self.enforcer.policies.judge(self.enforcer.directory(), flow, direction);
        let verdicts = PolicyVerdicts { audits: self.rules.audits, port: flow.port, sides: Direction::BOTH.map(judge) };
        self.is_enforcing().then_some(verdicts)
    }

    fn has(&self, kind: Kind, now: Instant) -> bool {
        self.lists.has(kind) || self.does_without(kind, now)
    }

    fn does_without(&self, kind: Kind, now: Instant) -> bool {
        // The coverage is the last agent's only until this one knows better.
        let had_policies =
            self.told == Told::Nothing && self.coverage.as_ref().is_some_and(|it| **it != Coverage::default());
        self.lists.does_without(kind, had_policies, now)
    }

    /// A list without which no rule can be made.
    fn awaited(&self, now: Instant) -> Option<Kind> {
        let kinds = [Kind::NetworkPolicies, Kind::ClusterNetworkPolicies, Kind::Namespaces, Kind::OwnPods];
        let needed = if self.enforcer.policies.count() > 0 { &kinds[..] } else { &kinds[..2] };
        needed.iter().copied().find(|kind| !self.has(*kind, now))
    }

    fn update_coverage(&mut self, is_active: bool) {
        if !mem::take(&mut self.is_coverage_stale) && is_active {
            return;
        }
        let Self { enforcer, flaws, .. } = self;
        *flaws = enforcer.policies.flaws().next().map(|first| (first, enforcer.policies.flaws().count()));
        let coverage =
            if is_active { Coverage::of(&enforcer.policies, enforcer.directory()) } else { Coverage::default() };
        if self.coverage.as_deref() != Some(&coverage) {
            let coverage = self.coverage.insert(coverage.into()).clone();
            self.effects.push(Effect::Node(PolicyEvent::Coverage(coverage)));
            self.unassigned.extend(self.attached.iter().filter(|(_, it)| it.is_unknown()).map(|(key, _)| key.clone()));
        }
    }

    fn program(&mut self, is_active: bool) {
        let wanted = if is_active { Told::Rules } else { Told::NoRules };
        if self.told != wanted {
            self.review(|_| true);
        }
        let is_complete = self.assign(is_active);
        self.prepare(is_active);
        if self.told == Told::Nothing && !is_complete {
            return;
        }
        let (was, may_forbid_flows) = (mem::replace(&mut self.told, wanted), mem::take(&mut self.may_forbid_flows));
        if was != wanted {
            self.enforcer.start_afresh();
        }
        let update = match self.enforcer.take_delta() {
            _ if wanted == Told::NoRules => (was != wanted).then_some(PolicyUpdate::Off),
            delta if was != wanted => Some(PolicyUpdate::Whole(self.rules, delta)),
            delta => (delta != Delta::default()).then_some(PolicyUpdate::Change(delta, may_forbid_flows)),
        };
        update.into_iter().for_each(|update| self.send(update));
        let events = self.take_protections();
        match self.unwritten.back_mut() {
            Some((_, waiting)) => waiting.extend(events),
            None => self.effects.extend(events.into_iter().map(Effect::Node)),
        }
    }

    fn send(&mut self, update: PolicyUpdate) {
        self.last_ticket += 1;
        if !matches!(update, PolicyUpdate::Change(..)) {
            self.whole_ticket = self.last_ticket;
        }
        self.unwritten.push_back((self.last_ticket, Vec::new()));
        self.effects.push(Effect::Rules(self.last_ticket, update));
    }

    fn show(&mut self, now: Instant) {
        let (state, policies) = (self.condition(now), self.enforcer.policies.count());
        let requests = Requests { watches: self.lists.watches(), writes: self.addresses.writes() };
        let (old_state, old_policies, old_requests) = &mut self.shown;
        if *old_requests != requests {
            old_requests.clone_from(&requests);
            self.effects.push(Effect::Api(requests));
        }
        if mem::take(&mut self.has_new_denials) | (old_policies.replace(policies) != Some(policies)) {
            let status = NetworkPolicyStatus { audit: self.rules.audits, policies, denied: self.flow_log.flows() };
            self.effects.push(Effect::Status(Update::NetworkPolicy(status)));
        }
        if old_state.replace(state.clone()).as_ref() != Some(&state) {
            self.effects.push(Effect::Status(Update::Condition(NETWORK_POLICY, Some(state))));
        }
    }
}
