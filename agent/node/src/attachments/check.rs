//! Reads a live attachment's veth back and repairs it: for CHECK, at the start, and after a notification.

use berth_dataplane::netlink::monitor::Change;
use berth_proto::{
    attachment::{Attachment, Key},
    condition::State,
    kernel::{Item, Neighbour, Route},
    net::is_host,
    reason::Reason,
    wire::{Attached, Code, Failure},
};

use super::{
    Attachments, Phase,
    messages::{CallId, CheckOutcome, VethCheck, VethJob},
};
use crate::{
    health::update::Update,
    repair::RETRY,
    state::{
        context::{Context, Timer},
        effect::Effect,
    },
};

impl Attachments {
    /// CNI's CHECK. It repairs what it can first, since CRI-O destroys a sandbox whose CHECK fails.
    pub fn check(&mut self, call: CallId, key: &Key, cx: &mut Context) {
        match self.entries.get_mut(key).filter(|_| cx.ledger.get(key).is_some() && !self.doomed.contains(key)) {
            Some(entry) => entry.next_check.get_or_insert_default().push(call),
            None => return cx.emit(Effect::Answer(call, Err(unknown(key)))),
        }
        self.check_now(key, cx);
    }

    pub fn check_all(&mut self, cx: &mut Context) {
        self.entries.keys().for_each(|key| cx.timers.schedule(Timer::Check(key.clone()), cx.now));
    }

    pub fn check_now(&mut self, key: &Key, cx: &mut Context) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let calls = entry.next_check.get_or_insert_default();
        if matches!(entry.phase, Phase::Live) {
            let calls = std::mem::take(calls);
            entry.next_check = None;
            self.ask_for_check(key, calls, false, cx);
        }
    }

    fn ask_for_check(&mut self, key: &Key, calls: Vec<CallId>, repair: bool, cx: &mut Context) {
        let Some((entry, attachment)) = self.entries.get_mut(key).zip(cx.ledger.get(key).cloned()) else { return };
        let (index, lost_neighbour, is_urgent) = (entry.index, entry.lost_neighbour, !calls.is_empty());
        entry.phase = Phase::Checking(calls);
        cx.emit(Effect::Veth(VethJob::Check(VethCheck { attachment, index, lost_neighbour, repair, is_urgent })));
    }

    pub(super) fn checked(&mut self, key: &Key, outcome: CheckOutcome, cx: &mut Context) {
        let Some((entry, attachment)) = self.entries.get_mut(key).zip(cx.ledger.get(key).cloned()) else { return };
        let Phase::Checking(calls) = std::mem::take(&mut entry.phase) else { return };
        let answer = match outcome {
            _ if self.doomed.contains(key) => Err(unknown(key)),
            CheckOutcome::Gone => {
                let was_known = entry.programmed.is_some();
                self.forget(key, cx);
                if was_known {
                    let message =
                        format!("the veth of {attachment} disappeared without a DEL, so its addresses are free again");
                    cx.fail_pod(&attachment, Reason::LinkGone, message);
                }
                Err(unknown(key))
            }
            CheckOutcome::InSync { index, repaired } => {
                entry.lost_neighbour &= entry.next_check.is_some();
                let pod = &attachment.sandbox.pod;
                repaired.into_iter().for_each(|drift| cx.show(Update::Repaired { pod: pod.clone(), drift }));
                self.set_programmed(key, State::in_sync(), cx);
                self.track(key, index, cx);
                Ok(Some(describe(attachment)))
            }
            CheckOutcome::Drifted { index, drift } => {
                let (state, held_until) = entry.repairs.begin_repair(&drift, cx.now);
                self.set_programmed(key, state, cx);
                self.track(key, index, cx);
                let Some(due) = held_until else { return self.ask_for_check(key, calls, true, cx) };
                cx.timers.schedule(Timer::Check(key.clone()), due);
                Err(Code::KERNEL.because(format!("{} is missing or changed", drift.what)))
            }
            CheckOutcome::Refused(error) => {
                self.set_programmed(key, State::no(Reason::KernelRefused, &error), cx);
                cx.after(RETRY, Timer::Check(key.clone()));
                Err(Code::KERNEL.because(error))
            }
        };
        calls.into_iter().for_each(|call| cx.emit(Effect::Answer(call, answer.clone())));
        self.start_next(key, cx);
    }

    /// Answers the CHECKs that are queued for an attachment that is going.
    pub(super) fn refuse_checks(&mut self, key: &Key, cx: &mut Context) {
        for call in self.entries.get_mut(key).and_then(|entry| entry.next_check.take()).unwrap_or_default() {
            cx.emit(Effect::Answer(call, Err(unknown(key))));
        }
    }

    /// Schedules a check of the attachment that the change may concern.
    pub fn see_kernel(&mut self, change: &Change, cx: &mut Context) {
        let key = match change {
            Change::Overflow | Change::ManyForeignRoutes => return self.check_all(cx),
            Change::ForeignRoute(found) if is_host(&found.to) => cx.ledger.holder(found.to.addr()),
            _ => device_of(change).and_then(|index| self.by_index.get(&index)),
        };
        let Some((key, entry)) = key.cloned().and_then(|key| Some((key.clone(), self.entries.get_mut(&key)?))) else {
            return;
        };
        if matches!((change, &entry.phase), (Change::VethGone(_), Phase::Removing)) {
            return self.see_veth_go(&key, cx);
        }
        entry.lost_neighbour |= matches!(change, Change::EntryDeleted(..));
        cx.timers.schedule(Timer::Check(key), entry.quiet_until.map_or(cx.now, |until| until.max(cx.now)));
    }
}

/// The device that a change may have damaged.
fn device_of(change: &Change) -> Option<u32> {
    match *change {
        Change::VethGone(index) | Change::Link { index, .. } | Change::Address { index, present: false } => Some(index),
        Change::Sysctl(index) => index.try_into().ok(),
        Change::EntryDeleted(device, _) | Change::Item { item: Item::Neighbour(Neighbour { device, .. }), .. } => {
            Some(device)
        }
        Change::Item { item: Item::Route(Route { device, .. }), .. } => device,
        _ => None,
    }
}

fn describe(Attachment { key, addresses, mtu, .. }: Attachment) -> Attached {
    let (host_mac, pod_mac) = (key.host_mac().to_string(), key.pod_mac().to_string());
    Attached { addresses, host_interface: key.host_interface(), host_mac, pod_mac, mtu, gateways: Vec::new() }
}

fn unknown(key: &Key) -> Failure {
    Code::UNKNOWN_CONTAINER.because(format!("container {key} has no attachment"))
}
