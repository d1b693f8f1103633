//! The status registry. The agent's threads write here, and `/status`, `/metrics` and the reporter read.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use berth_dataplane::{fastpath::Maps, nft::EgressRules};
use berth_policy::masquerade::Policy;
use berth_proto::{
    attachment::{Attachment, Hooking, Key, PodRef},
    clip,
    condition::{ALLOCATED, API_CONNECTED, Conditions, FAST_PATH, PROGRAMMED, State},
    network_policy::Isolation,
    notice::{Details, Notice, Part, Topic},
    reason::Reason,
    status::{AttachmentStatus, Drift, Event, Status},
    verdict::Verdict,
};
use ipnet::IpNet;
use jiff::Timestamp;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    api_connection::ApiConnection,
    meters::{Meters, Tally},
    report::Report,
    totals::Totals,
    update::Update,
};
use crate::network_policy;

const MAX_EVENTS: usize = 64;
/// Long enough for a slow disk or a large table, which a restart would not help.
const STUCK: Duration = Duration::from_secs(120);

struct Row {
    status: AttachmentStatus,
    pod: Option<PodRef>,
    ifindex: u32,
}

#[derive(Default)]
struct Inner {
    status: Status,
    rows: BTreeMap<Key, Row>,
    faults: BTreeMap<Part, State>,
    faulty_rows: BTreeMap<Key, State>,
    notices: BTreeMap<Topic, Vec<Notice>>,
    pending: BTreeMap<&'static str, String>,
    beats: BTreeMap<&'static str, Instant>,
    events: VecDeque<Event>,
    maps: Option<Arc<Maps>>,
    policy: Option<Arc<Policy>>,
    network_policy: Option<network_policy::Handle>,
    egress: Option<Arc<EgressRules>>,
    reports: Option<UnboundedSender<Report>>,
    tally: Tally,
    nat_failures: u64,
    api: ApiConnection,
}

struct Shared {
    inner: Mutex<Inner>,
    totals: Mutex<Totals>,
}

#[derive(Clone)]
pub struct StatusRegistry(Arc<Shared>);

impl StatusRegistry {
    pub fn new(reports: Option<UnboundedSender<Report>>) -> Self {
        let status = Status { version: env!("CARGO_PKG_VERSION").into(), ..Status::default() };
        let inner = Mutex::new(Inner { status, reports, ..Inner::default() });
        let registry = Self(Arc::new(Shared { inner, totals: Mutex::default() }));
        registry.set_part(Part::Rules, State::no(Reason::Starting, "the rules are not loaded yet"));
        registry.set_pending("rules", Some("not loaded yet".into()));
        registry
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn apply(&self, update: Update) {
        match update {
            Update::Attachment { attachment, allocated, programmed, isolation } => {
                self.set_attachment(&attachment, &allocated, programmed, isolation);
            }
            Update::AttachmentGone(key) => self.remove_attachment(&key),
            Update::PodFailed { pod, reason, message } => self.pod_failed(pod.as_ref(), reason, &message),
            Update::Warning { pod, reason, message } => self.warn(pod.as_ref(), reason, &message),
            Update::Repaired { pod, drift } => self.repaired(pod.as_ref(), &drift),
            Update::Blocks { allocated, blocks } => {
                self.edit(|status| status.blocks = blocks);
                self.set_condition(ALLOCATED, &allocated);
            }
            Update::Capacity { advertised, grows } => self.edit(|it| (it.advertised, it.grows) = (advertised, grows)),
            Update::Network(network) => self.lock().report(Report::Network(network)),
            Update::Peers(counts) => self.edit(|status| status.peers = counts),
            Update::NetworkPolicy(policy) => self.edit(|status| status.network_policy = Some(policy)),
            Update::EgressRules(rules) => self.lock().egress = rules,
            Update::EgressAddresses(all) => self.edit(|status| status.egress_addresses = all),
            Update::Condition(kind, Some(state)) => self.set_condition(kind, &state),
            Update::Condition(kind, None) => self.lock().remove_condition(kind),
            Update::FastPath(state) => self.set_fast_path(&state),
            Update::Hooking { key, index, hooking } => self.set_hooking(&key, index, hooking),
            Update::Part(part, state) => self.set_part(part, state),
            Update::Notices(topic, notices) => self.set_notices(topic, notices),
            Update::Pending(name, why) => self.set_pending(name, why),
            Update::Alive(name) => self.beat(name),
        }
    }

    pub fn details(&self) -> Details {
        let (status, inner) = (self.status(), self.lock());
        let notices = inner.notices().map(|(topic, notice)| (topic, notice.clone()));
        Details { status, notices: notices.collect(), fault: inner.faults.keys().next().copied() }
    }

    /// Makes a system call for each pod.
    pub fn meters(&self) -> Meters {
        let (traffic, dropped) = self.totals().read(self.maps().as_deref());
        let denied = self.totals().denied;
        let egress_dropped = self.totals().egress_dropped.clone();
        let inner = self.lock();
        let rows = || inner.rows.values().map(|row| &row.status);
        Meters {
            status: inner.summary(),
            is_ready: inner.pending.is_empty(),
            attachments: inner.rows.len(),
            hooked: rows().filter(|it| it.fast_path == Hooking::Hooked).count(),
            faulty: rows().filter(|it| it.fault().is_some()).count(),
            tally: inner.tally.clone(),
            traffic,
            dropped,
            nat_failures: inner.nat_failures,
            denied,
            egress_dropped,
        }
    }

    pub fn count_nat_failures(&self, count: u64) {
        self.lock().nat_failures += count;
    }

    pub fn count(&self, count: impl FnOnce(&mut Tally)) {
        count(&mut self.lock().tally);
    }

    /// Takes a pod's counters out of the kernel, and keeps its traffic in the totals.
    pub fn stop_counting(&self, ifindex: u32) {
        self.maps().inspect(|maps| self.totals().stop_counting(maps, ifindex));
    }

    /// Saves the rules' counts, before they are written anew. The first reading only marks the start.
    pub fn read_drops(&self) {
        self.totals().read_rules();
    }

    pub fn status(&self) -> Status {
        let inner = self.lock();
        let mut status = inner.summary();
        status.events = inner.events.iter().cloned().collect();
        let rows: Vec<_> = inner.rows.values().map(|row| (row.status.clone(), row.ifindex)).collect();
        let maps = inner.maps.clone();
        drop(inner);
        let count = |(mut row, ifindex): (AttachmentStatus, u32)| {
            row.traffic =
                maps.as_ref().filter(|_| row.fast_path == Hooking::Hooked).and_then(|maps| maps.traffic(ifindex));
            row
        };
        status.attachments = rows.into_iter().map(count).collect();
        status.fast_path.map_bytes = maps.map_or(0, |maps| maps.bytes(status.attachments.len()));
        status.verdict = Some(Verdict::of(&status));
        status
    }

    pub fn blocks(&self) -> Vec<IpNet> {
        self.lock().status.blocks.iter().map(|block| block.cidr).collect()
    }

    /// What keeps the agent from being ready.
    pub fn pending(&self) -> Vec<String> {
        self.lock().pending.iter().map(|(name, why)| format!("{name}: {why}")).collect()
    }

    pub fn is_only_pending(&self, name: &str) -> bool {
        self.lock().pending.keys().all(|pending| *pending == name)
    }

    pub fn set_pending(&self, name: &'static str, why: Option<String>) {
        let pending = &mut self.lock().pending;
        match why {
            Some(why) => pending.insert(name, why),
            None => pending.remove(name),
        };
    }

    /// The loops that have stopped turning.
    pub fn stuck(&self) -> Vec<String> {
        let beats = &self.lock().beats;
        beats.iter().filter(|(_, beat)| beat.elapsed() > STUCK).map(|(name, _)| format!("{name}: stuck")).collect()
    }

    pub fn beat(&self, name: &'static str) {
        self.lock().beats.insert(name, Instant::now());
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Status)) {
        edit(&mut self.lock().status);
    }

    pub fn set_maps(&self, maps: Arc<Maps>) {
        self.totals().start(&maps);
        self.lock().maps = Some(maps);
    }

    pub fn maps(&self) -> Option<Arc<Maps>> {
        self.lock().maps.clone()
    }

    /// The last good policy.
    pub fn policy(&self) -> Option<Arc<Policy>> {
        self.lock().policy.clone()
    }

    pub fn set_policy(&self, policy: Arc<Policy>) {
        self.lock().policy = Some(policy);
    }

    pub fn egress(&self) -> Option<Arc<EgressRules>> {
        self.lock().egress.clone()
    }

    /// The way to ask for verdicts.
    pub(crate) fn network_policy(&self) -> Option<network_policy::Handle> {
        self.lock().network_policy.clone()
    }

    pub(crate) fn set_network_policy(&self, handle: network_policy::Handle) {
        self.lock().network_policy = Some(handle);
    }

    pub fn set_condition(&self, kind: &str, state: &State) {
        self.lock().set_condition(kind, state);
    }

    /// Programs that went missing are drift. Those that cannot run cost only speed, and leave `Programmed` alone.
    fn set_fast_path(&self, state: &State) {
        let is_drift = [Reason::Drifted, Reason::Contested].contains(&state.reason);
        self.set_part(Part::Programs, if is_drift { state.clone() } else { State::in_sync() });
        self.set_condition(FAST_PATH, state);
    }

    pub fn set_part(&self, part: Part, state: State) {
        let mut inner = self.lock();
        if state.holds {
            inner.faults.remove(&part);
        } else {
            inner.faults.insert(part, state);
        }
        inner.sum_up();
    }

    /// Gives the node the condition `APIConnected`.
    pub fn expect_api(&self) {
        self.lock().change_api(|_| {});
    }

    pub fn set_api_answered(&self) {
        self.lock().change_api(|api| api.has_answered = true);
    }

    pub fn set_notices(&self, topic: Topic, notices: Vec<Notice>) {
        let mut inner = self.lock();
        if let Topic::Watch(watch) = topic {
            return inner.change_api(|api| api.set(watch, notices.first().map(Notice::to_string)));
        }
        let old = inner.notices.insert(topic, notices.clone()).unwrap_or_default();
        for notice in notices.iter().filter(|notice| !old.contains(notice)) {
            tracing::warn!("{notice}");
        }
    }

    pub fn warn(&self, pod: Option<&PodRef>, reason: Reason, message: &str) {
        self.lock().warn(pod, reason, message);
    }

    pub fn repaired(&self, pod: Option<&PodRef>, drift: &Drift) {
        let mut inner = self.lock();
        *inner.status.repairs.entry(drift.kind.into()).or_default() += 1;
        inner.warn(pod, Reason::Repaired, &format!("repaired {}", drift.what));
    }

    fn set_attachment(
        &self,
        attachment: &Attachment,
        allocated: &State,
        programmed: State,
        isolation: Option<Isolation>,
    ) {
        let (mut inner, now) = (self.lock(), Timestamp::now());
        let Attachment { key, addresses, sandbox, .. } = attachment;
        let hooking = if inner.maps.is_some() { Hooking::Pending } else { Hooking::Off };
        let row = inner.rows.entry(key.clone()).or_insert_with(|| Row {
            status: AttachmentStatus {
                key: key.clone(),
                pod: sandbox.pod.as_ref().map(ToString::to_string).unwrap_or_default(),
                pod_uid: sandbox.pod.as_ref().map(|pod| pod.uid.clone()).unwrap_or_default(),
                addresses: addresses.clone(),
                host_interface: key.host_interface(),
                conditions: Conditions::default(),
                fast_path: sandbox.barred().unwrap_or(hooking),
                traffic: None,
                network_policy: None,
            },
            pod: sandbox.pod.clone(),
            ifindex: 0,
        });
        row.status.network_policy = isolation;
        let conditions = &mut row.status.conditions;
        let reallocated = conditions.set(ALLOCATED, allocated, now);
        let reprogrammed = conditions.set(PROGRAMMED, &programmed, now);
        let report = row.pod.clone().filter(|_| reallocated || reprogrammed);
        let report =
            report.map(|pod| Report::Pod { pod, addresses: addresses.clone(), conditions: conditions.clone() });
        report.into_iter().for_each(|report| inner.report(report));
        if reallocated && !allocated.holds {
            inner.warn(sandbox.pod.as_ref(), allocated.reason, &allocated.message);
        }
        if !reprogrammed {
            return;
        }
        inner.faulty_rows.remove(key);
        if !programmed.holds {
            // A repair has an Event of its own.
            if programmed.reason != Reason::Drifted {
                inner.warn(sandbox.pod.as_ref(), programmed.reason, &programmed.message);
            }
            let message = format!("{attachment}: {}", programmed.message);
            inner.faulty_rows.insert(key.clone(), State { message, ..programmed });
        }
        inner.sum_up();
    }

    fn set_hooking(&self, key: &Key, ifindex: u32, hooking: Hooking) {
        if let Some(row) = self.lock().rows.get_mut(key) {
            (row.ifindex, row.status.fast_path) = (ifindex, hooking);
        }
    }

    fn remove_attachment(&self, key: &Key) {
        let mut inner = self.lock();
        if let Some(Row { pod: Some(pod), status, .. }) = inner.rows.remove(key) {
            inner.report(Report::Pod { pod, addresses: status.addresses, conditions: Conditions::default() });
        }
        inner.faulty_rows.remove(key);
        inner.sum_up();
    }

    /// Tells of a pod that was left with no attachment.
    fn pod_failed(&self, pod: Option<&PodRef>, reason: Reason, message: &str) {
        let mut inner = self.lock();
        inner.warn(pod, reason, message);
        let mut conditions = Conditions::default();
        for kind in [ALLOCATED, PROGRAMMED] {
            conditions.set(kind, &State::no(reason, message), Timestamp::now());
        }
        if let Some(pod) = pod {
            inner.report(Report::Pod { pod: pod.clone(), addresses: Vec::new(), conditions });
        }
    }
}

impl Inner {
    fn summary(&self) -> Status {
        let texts =
            |wanted: fn(&Notice) -> bool| self.notices().filter(|it| wanted(it.1)).map(|it| it.1.to_string()).collect();
        Status { notices: texts(|_| true), faults: texts(|it| it.is_fault), ..self.status.clone() }
    }

    /// Without the failed writes while `APIConnected` gives their cause.
    fn notices(&self) -> impl Iterator<Item = (Topic, &Notice)> {
        use Topic::{AddressWrites, BlockWrites, CapacityWrites, ClaimWrites, StatusWrites};
        let is_told = |topic: &Topic| {
            self.api.is_lost()
                && matches!(topic, StatusWrites | ClaimWrites | BlockWrites | CapacityWrites | AddressWrites)
        };
        let shown = self.notices.iter().filter(move |(topic, _)| !is_told(topic));
        shown.flat_map(|(topic, all)| all.iter().map(|notice| (*topic, notice)))
    }

    fn change_api(&mut self, change: impl FnOnce(&mut ApiConnection)) {
        change(&mut self.api);
        self.set_condition(API_CONNECTED, &self.api.state());
    }

    fn remove_condition(&mut self, kind: &str) {
        if self.status.conditions.0.extract_if(.., |condition| condition.kind == kind).count() > 0 {
            self.report(Report::Node(self.status.conditions.clone()));
        }
    }

    fn report(&self, report: Report) {
        _ = self.reports.as_ref().map(|reports| reports.send(report));
    }

    fn sum_up(&mut self) {
        let fault = self.faults.values().chain(self.faulty_rows.values()).next();
        self.set_condition(PROGRAMMED, &fault.cloned().unwrap_or_else(State::in_sync));
    }

    fn set_condition(&mut self, kind: &str, state: &State) {
        // A repair has an event of its own, and the rest is no failure.
        const QUIET: [Reason; 4] = [Reason::Starting, Reason::Disabled, Reason::Drifted, Reason::RulesMissing];
        let had_failed = self
            .status
            .conditions
            .get(kind)
            .is_some_and(|it| !it.holds() && QUIET.iter().all(|quiet| it.reason != *quiet));
        if !self.status.conditions.set(kind, state, Timestamp::now()) {
            return;
        }
        if state.holds && had_failed {
            self.record(Reason::Recovered, format!("{kind} is True again"), String::new());
        }
        if state.holds || QUIET.contains(&state.reason) {
            tracing::info!(condition = kind, status = state.holds, reason = state.reason.as_str(), "{}", state.message);
        } else {
            self.warn(None, state.reason, &format!("{kind} is False: {}", state.message));
        }
        self.report(Report::Node(self.status.conditions.clone()));
    }

    fn warn(&mut self, pod: Option<&PodRef>, reason: Reason, message: &str) {
        let (message, name) = (clip(message, 1000).to_owned(), pod.map(ToString::to_string));
        tracing::warn!(reason = reason.as_str(), pod = name, "{message}");
        self.record(reason, message.clone(), name.unwrap_or_default());
        // It would reach the API only once it is over, and then from every node at once.
        if reason != Reason::Disconnected {
            self.report(Report::Warning { pod: pod.cloned(), reason, message });
        }
    }

    fn record(&mut self, reason: Reason, message: String, pod: String) {
        // A failure that is retried would push out all that led to it.
        self.events.retain(|old| old.reason != reason || old.message != message || old.pod != pod);
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Event { time: Timestamp::now(), reason: reason.to_string(), message, pod });
    }
}
