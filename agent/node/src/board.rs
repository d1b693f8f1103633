//! What the agent has to say of itself. Its threads write here, and `/status` and the cluster read.

mod meters;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use berth_dataplane::fastpath::Maps;
use berth_policy::masquerade::Policy;
use berth_proto::{
    attachment::{Attachment, Hooking, Key, PodRef},
    clip,
    condition::{ALLOCATED, Conditions, FAST_PATH, PROGRAMMED, State},
    reason::Reason,
    status::{AttachmentStatus, Drift, Event, Status},
};
use jiff::Timestamp;
use tokio::sync::mpsc::UnboundedSender;

use crate::{holds::model::Order, meters::Tally, report::Report};

const MAX_EVENTS: usize = 64;
/// Long enough for a slow disk or a large table, which a restart would not help.
const STUCK: Duration = Duration::from_secs(120);

/// What the node's `Programmed` is made of. The first that fails gives the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Rules,
    Sysctls,
    Tunnel,
    Routes,
    Programs,
    Plugin,
    Peers,
    TunnelAddress,
    OldChain,
}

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
    notices: BTreeMap<&'static str, Vec<String>>,
    pending: BTreeMap<&'static str, String>,
    beats: BTreeMap<&'static str, Instant>,
    events: VecDeque<Event>,
    maps: Option<Arc<Maps>>,
    policy: Option<Arc<Policy>>,
    reports: Option<UnboundedSender<Report>>,
    tally: Tally,
}

struct Shared {
    inner: Mutex<Inner>,
    totals: Mutex<meters::Totals>,
}

#[derive(Clone)]
pub struct Board(Arc<Shared>);

impl Board {
    pub fn new(reports: Option<UnboundedSender<Report>>) -> Self {
        let status = Status { version: env!("CARGO_PKG_VERSION").into(), ..Status::default() };
        let inner = Mutex::new(Inner { status, reports, ..Inner::default() });
        let board = Self(Arc::new(Shared { inner, totals: Mutex::default() }));
        board.set_part(Part::Rules, State::no(Reason::Starting, "the rules are not loaded yet"));
        board.set_pending("rules", Some("not loaded yet".into()));
        board
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.0.inner.lock().unwrap_or_else(PoisonError::into_inner)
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
        status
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

    pub(super) fn beat(&self, name: &'static str) {
        self.lock().beats.insert(name, Instant::now());
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Status)) {
        edit(&mut self.lock().status);
    }

    pub(super) fn set_maps(&self, maps: Arc<Maps>) {
        self.totals().start(&maps);
        self.lock().maps = Some(maps);
    }

    pub(super) fn maps(&self) -> Option<Arc<Maps>> {
        self.lock().maps.clone()
    }

    /// The last good policy.
    pub fn policy(&self) -> Option<Arc<Policy>> {
        self.lock().policy.clone()
    }

    pub(super) fn set_policy(&self, policy: Arc<Policy>) {
        self.lock().policy = Some(policy);
    }

    /// Sends every flow's next packet through the stack, after a change that may concern it.
    pub(super) fn revoke_leases(&self) {
        self.maps().inspect(|maps| maps.revoke_leases());
    }

    pub(super) fn set_condition(&self, kind: &str, state: &State) {
        self.lock().set_condition(kind, state);
    }

    /// Programs that went missing are drift. Those that cannot run cost only speed, and leave `Programmed` alone.
    pub(super) fn set_fast_path(&self, state: &State) {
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

    pub fn set_notices(&self, source: &'static str, notices: Vec<String>) {
        let mut inner = self.lock();
        let old = inner.notices.insert(source, notices.clone()).unwrap_or_default();
        for notice in notices.iter().filter(|notice| !old.contains(notice)) {
            tracing::warn!("{notice}");
        }
    }

    pub(super) fn warn(&self, pod: Option<&PodRef>, reason: Reason, message: &str) {
        self.lock().warn(pod, reason, message);
    }

    pub fn repaired(&self, pod: Option<&PodRef>, drift: &Drift) {
        let mut inner = self.lock();
        *inner.status.repairs.entry(drift.kind.into()).or_default() += 1;
        inner.warn(pod, Reason::Repaired, &format!("put right {}", drift.what));
    }

    /// Shows an attachment. None leaves its `Programmed` as it is.
    pub(super) fn set_attachment(&self, attachment: &Attachment, allocated: &State, programmed: Option<State>) {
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
            },
            pod: sandbox.pod.clone(),
            ifindex: 0,
        });
        let conditions = &mut row.status.conditions;
        let reallocated = conditions.set(ALLOCATED, allocated, now);
        let reprogrammed = programmed.as_ref().is_some_and(|state| conditions.set(PROGRAMMED, state, now));
        let report = row.pod.clone().filter(|_| reallocated || reprogrammed);
        let report =
            report.map(|pod| Report::Pod { pod, addresses: addresses.clone(), conditions: conditions.clone() });
        report.into_iter().for_each(|report| inner.report(report));
        if reallocated && !allocated.holds {
            inner.warn(sandbox.pod.as_ref(), allocated.reason, &allocated.message);
        }
        match programmed.filter(|_| reprogrammed) {
            Some(state) if state.holds => _ = inner.faulty_rows.remove(key),
            Some(state) => {
                if state.reason != Reason::Drifted {
                    inner.warn(sandbox.pod.as_ref(), state.reason, &state.message);
                }
                let message = format!("{attachment}: {}", state.message);
                inner.faulty_rows.insert(key.clone(), State { message, ..state });
            }
            None => return,
        }
        inner.sum_up();
    }

    /// Why an attachment is not Programmed.
    pub(super) fn fault_of(&self, key: &Key) -> Option<State> {
        self.lock().faulty_rows.get(key).cloned()
    }

    pub(super) fn order(&self, order: Order) {
        self.lock().report(Report::Order(order.into()));
    }

    pub(super) fn set_hooking(&self, key: &Key, ifindex: u32, hooking: Hooking) {
        if let Some(row) = self.lock().rows.get_mut(key) {
            (row.ifindex, row.status.fast_path) = (ifindex, hooking);
        }
    }

    pub(super) fn remove_attachment(&self, key: &Key) {
        let mut inner = self.lock();
        if let Some(Row { pod: Some(pod), status, .. }) = inner.rows.remove(key) {
            inner.report(Report::Pod { pod, addresses: status.addresses, conditions: Conditions::default() });
        }
        inner.faulty_rows.remove(key);
        inner.sum_up();
    }

    /// Tells of a pod that was left with no attachment.
    pub(super) fn pod_failed(&self, pod: Option<&PodRef>, reason: Reason, message: &str) {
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
        Status { notices: self.notices.values().flatten().cloned().collect(), ..self.status.clone() }
    }

    fn report(&self, report: Report) {
        _ = self.reports.as_ref().map(|reports| reports.send(report));
    }

    fn sum_up(&mut self) {
        let fault = self.faults.values().chain(self.faulty_rows.values()).next();
        self.set_condition(PROGRAMMED, &fault.cloned().unwrap_or_else(State::in_sync));
    }

    fn set_condition(&mut self, kind: &str, state: &State) {
        if !self.status.conditions.set(kind, state, Timestamp::now()) {
            return;
        }
        // A repair has an event of its own, and the rest is no failure.
        if state.holds
            || [Reason::Starting, Reason::Disabled, Reason::Drifted, Reason::RulesMissing].contains(&state.reason)
        {
            tracing::info!(condition = kind, status = state.holds, reason = state.reason.as_str(), "{}", state.message);
        } else {
            self.warn(None, state.reason, &format!("{kind} is False: {}", state.message));
        }
        self.report(Report::Node(self.status.conditions.clone()));
    }

    fn warn(&mut self, pod: Option<&PodRef>, reason: Reason, message: &str) {
        let (message, name) = (clip(message, 1000).to_owned(), pod.map(ToString::to_string));
        tracing::warn!(reason = reason.as_str(), pod = name, "{message}");
        let (time, pod_name) = (Timestamp::now(), name.unwrap_or_default());
        // A failure that is retried would push out all that led to it.
        self.events.retain(|old| old.reason != reason || old.message != message || old.pod != pod_name);
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back(Event { time, reason: reason.to_string(), message: message.clone(), pod: pod_name });
        self.report(Report::Warning { pod: pod.cloned(), reason, message });
    }
}
