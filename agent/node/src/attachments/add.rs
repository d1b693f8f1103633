//! ADD: probe the namespace, wait for addresses, store them, build the veth, and answer once the disk has synced.

use std::time::Duration;

use berth_proto::{
    attachment::{Attachment, Key},
    condition::State,
    list,
    reason::Reason,
    wire::{Add, Attached, Code, Failure},
};

use super::{
    Attachments, PendingAdd, Phase,
    messages::{CallId, NotAdmitted, Probe, VethJob, Wait},
};
use crate::{
    health::update::Update,
    history,
    state::{
        context::{Context, Signal, Timer},
        effect::Effect,
    },
    store::messages::StoreEvent,
};

/// How long an ADD waits for its addresses before it answers "try later".
const ADD_TIMEOUT: Duration = Duration::from_secs(10);
const SECOND_CHECK: Duration = Duration::from_millis(300);

impl Attachments {
    pub fn add(&mut self, call: CallId, add: Add, cx: &mut Context) {
        let (key, deadline) = (add.key.clone(), cx.now + ADD_TIMEOUT);
        self.adds.insert(
            call,
            PendingAdd {
                add,
                deadline,
                wait: Wait::EarlierCall,
                batch: None,
                is_written: false,
                lacks_rules: false,
                synced: None,
            },
        );
        if let Err(why) = key.check() {
            return self.fail(call, Code::ENVIRONMENT.because(why), cx);
        }
        match self.entries.get(&key).map(|entry| &entry.phase) {
            None | Some(Phase::Live) => _ = self.start_next_add(&key, cx),
            Some(_) => self.wait(call, Wait::EarlierCall, cx),
        }
    }

    /// Returns whether an ADD was queued for this attachment.
    pub(super) fn start_next_add(&mut self, key: &Key, cx: &mut Context) -> bool {
        let Some((&call, pending)) = self.adds.iter().find(|(_, pending)| pending.add.key == *key) else {
            return false;
        };
        let (index, netns) = (self.entries.get(key).and_then(|it| it.index), pending.add.sandbox.netns.clone());
        cx.emit(Effect::Veth(VethJob::Probe { call, key: key.clone(), index, netns }));
        self.set_phase(key, Phase::Probing(call));
        self.wait(call, Wait::Kernel, cx);
        true
    }

    pub(super) fn probed(&mut self, key: &Key, probe: Result<Probe, Failure>, cx: &mut Context) {
        let Some(&Phase::Probing(call)) = self.entries.get(key).map(|entry| &entry.phase) else { return };
        if let Ok(probe) = &probe {
            self.obey_tombstones(probe.tombstones.clone(), cx);
            if !probe.has_veth {
                self.forget(key, cx);
            }
        }
        // A DEL or a tombstone may have cancelled this ADD, or have doomed an earlier attachment.
        let Some(pending) = self.adds.get(&call).filter(|_| !self.doomed.contains(key)) else {
            self.wait(call, Wait::EarlierCall, cx);
            return self.start_next(key, cx);
        };
        let (sandbox, exists) = (&pending.add.sandbox, |what: String| Code::EXISTS.because(what));
        let failure = match (probe, cx.ledger.get(key)) {
            (Err(failure), _) => failure,
            // The agent restarted before it could answer, and the plugin asks again.
            (Ok(probe), Some(begun)) if !sandbox.attempt.is_empty() && begun.sandbox.attempt == sandbox.attempt => {
                let Err(failure) = probe.has_interface else { return self.resume(call, begun.clone(), cx) };
                self.doomed.insert(key.clone());
                failure
            }
            (_, Some(other)) => exists(format!("{other} is attached already; DEL it first")),
            (Ok(Probe { has_veth: true, .. }), _) => exists(format!("the link {} exists", key.host_interface())),
            (Ok(Probe { has_interface: Err(failure), .. }), _) => failure,
            (Ok(Probe { has_interface: Ok(true), .. }), _) => {
                exists(format!("{} exists already in {}", key.ifname, sandbox.netns))
            }
            (Ok(_), None) => {
                self.woken.insert(call);
                return self.set_phase(key, Phase::Waiting(call));
            }
        };
        self.fail(call, failure, cx);
        self.start_next(key, cx);
    }

    /// Completes an ADD that the last agent may have left half done. Opening the store has synced its record.
    fn resume(&mut self, call: CallId, attachment: Attachment, cx: &mut Context) {
        self.adds.entry(call).and_modify(|pending| pending.synced = Some(Ok(())));
        self.set_phase(&attachment.key, Phase::Building(call));
        cx.emit(Effect::Veth(VethJob::Build { call, attachment, resume: true }));
    }

    pub fn wake(&mut self, wait: Wait) {
        self.woken.extend(self.adds.iter().filter(|(_, pending)| pending.wait == wait).map(|(call, _)| call));
    }

    /// Lets the oldest woken ADD ask `admit` for its attachment. Returns whether there was one.
    pub fn admit_next(
        &mut self,
        cx: &mut Context,
        admit: impl FnOnce(&mut Add, &mut Context) -> Result<Attachment, NotAdmitted>,
    ) -> bool {
        let Some(call) = self.woken.pop_first() else { return false };
        let Some(pending) = self.adds.get_mut(&call) else { return true };
        let key = pending.add.key.clone();
        match admit(&mut pending.add, cx).and_then(|attachment| Ok(cx.ledger.attach(attachment)?)) {
            Ok(()) => {
                pending.batch = Some(cx.store.sync());
                pending.lacks_rules = cx.ledger.get(&key).cloned().is_some_and(|it| self.gate.attach(&it, true, cx));
                self.set_phase(&key, Phase::Writing(call));
                self.wait(call, Wait::Disk, cx);
            }
            Err(NotAdmitted::Waits(wait)) => self.wait(call, wait, cx),
            Err(NotAdmitted::Fails(failure)) => self.cancel(call, failure, cx),
        }
        true
    }

    pub fn see_store(&mut self, event: &StoreEvent, cx: &mut Context) {
        let (StoreEvent::Written(batch, outcome) | StoreEvent::Synced(batch, outcome)) = event;
        let outcome = outcome.clone().map_err(|why| Code::IO.because(why));
        let stored = self.adds.iter().filter(|(_, it)| it.synced.is_none() && it.batch.is_some_and(|it| it <= *batch));
        for (call, key) in stored.map(|(call, pending)| (*call, pending.add.key.clone())).collect::<Vec<_>>() {
            let is_writing = matches!(self.entries.get(&key).map(|entry| &entry.phase), Some(Phase::Writing(_)));
            match (event, &outcome) {
                // The record comes before the veth, so that the next agent knows whose ADD a half-built veth is.
                // The disk can sync meanwhile, since a power cut would take the veth too.
                (StoreEvent::Written(..), Ok(())) if is_writing => {
                    self.adds.entry(call).and_modify(|pending| pending.is_written = true);
                    self.build_if_ready(call, cx);
                }
                (StoreEvent::Written(..), Err(failure)) if is_writing => self.cancel(call, failure.clone(), cx),
                (StoreEvent::Written(..), ..) => {}
                (StoreEvent::Synced(..), ..) => {
                    self.adds.entry(call).and_modify(|pending| pending.synced = Some(outcome.clone()));
                    self.answer_if_synced(&key, cx);
                }
            }
        }
    }

    pub(super) fn build_if_ready(&mut self, call: CallId, cx: &mut Context) {
        let Some(pending) = self.adds.get(&call).filter(|pending| pending.is_written) else { return };
        if pending.lacks_rules {
            return self.wait(call, Wait::NetworkPolicy, cx);
        }
        let Some(attachment) = cx.ledger.get(&pending.add.key).cloned() else { return };
        self.set_phase(&attachment.key, Phase::Building(call));
        cx.emit(Effect::Veth(VethJob::Build { call, attachment, resume: false }));
        self.wait(call, Wait::Kernel, cx);
    }

    pub(super) fn built(&mut self, key: &Key, outcome: Result<(Attached, u32), Failure>, cx: &mut Context) {
        let Some(&Phase::Building(call)) = self.entries.get(key).map(|entry| &entry.phase) else { return };
        match outcome {
            Ok((attached, index)) if !self.doomed.contains(key) => {
                self.set_phase(key, Phase::Syncing(call, attached, index));
                self.answer_if_synced(key, cx);
            }
            outcome => {
                self.doomed.insert(key.clone());
                self.fail(call, outcome.err().unwrap_or_else(overtaken), cx);
                self.start_next(key, cx);
            }
        }
    }

    fn answer_if_synced(&mut self, key: &Key, cx: &mut Context) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let Phase::Syncing(call, ref attached, index) = entry.phase else { return };
        match self.adds.get(&call).and_then(|pending| pending.synced.clone()) {
            None => self.wait(call, Wait::Disk, cx),
            Some(Err(failure)) => self.cancel(call, failure, cx),
            Some(Ok(())) => {
                if let Some(attachment) = cx.ledger.get(key) {
                    tracing::info!(addresses = list(&attachment.addresses), "added {attachment}");
                    cx.emit(Effect::History(history::Change::Attached(attachment.clone().into())));
                }
                cx.emit(Effect::Answer(call, Ok(Some(attached.clone()))));
                // Check the veth again: its notifications so far arrived before it was tracked.
                entry.quiet_until = Some(cx.now + SECOND_CHECK);
                cx.after(SECOND_CHECK, Timer::Check(key.clone()));
                self.end_add(call, cx);
                self.set_programmed(key, State::in_sync(), cx);
                self.track(key, index, cx);
                self.start_next(key, cx);
            }
        }
    }

    fn wait(&mut self, call: CallId, wait: Wait, cx: &mut Context) {
        let Some(pending) = self.adds.get_mut(&call) else { return };
        pending.wait = wait;
        cx.emit(Effect::Waiting(call, wait));
        // Work that has begun is seen through. If it takes too long, the plugin gives up and leaves a tombstone.
        match wait {
            Wait::Kernel | Wait::Disk => cx.timers.cancel(&Timer::AddTimeout(call)),
            _ => cx.timers.schedule(Timer::AddTimeout(call), pending.deadline),
        }
    }

    pub fn time_out(&mut self, call: CallId, cx: &mut Context) {
        if let Some(PendingAdd { wait, .. }) = self.adds.get(&call) {
            self.cancel(call, Code::TRY_LATER.because(format!("still waiting for {wait}")), cx);
        }
    }

    /// Fails an ADD at any point, and undoes what it has done.
    pub(super) fn cancel(&mut self, call: CallId, failure: Failure, cx: &mut Context) {
        let Some(key) = self.adds.get(&call).map(|pending| pending.add.key.clone()) else { return };
        let is_idle = match self.entries.get(&key).map(|entry| &entry.phase) {
            Some(Phase::Waiting(own) | Phase::Writing(own)) if *own == call => {
                cx.ledger.detach(&key).inspect(|attachment| self.gate.detach(attachment, false, cx));
                true
            }
            Some(phase @ (Phase::Building(own) | Phase::Syncing(own, ..))) if *own == call => {
                self.doomed.insert(key.clone());
                matches!(phase, Phase::Syncing(..))
            }
            _ => false,
        };
        self.fail(call, failure, cx);
        if is_idle {
            self.start_next(&key, cx);
        }
    }

    fn fail(&mut self, call: CallId, failure: Failure, cx: &mut Context) {
        let Some(add) = self.end_add(call, cx) else { return };
        let (pod, message) = (add.sandbox.pod, failure.message.clone());
        let reason = if add.names_claims { Reason::ErrorAllocatingPod } else { Reason::AddFailed };
        match failure.code {
            // The sandbox is being removed, so the pod lacks nothing.
            _ if failure == overtaken() => {}
            // The pod has an attachment, and its conditions are that one's.
            Code::EXISTS => cx.show(Update::Warning { pod, reason: Reason::AddFailed, message }),
            _ => cx.show(Update::PodFailed { pod, reason, message }),
        }
        // Nothing may be left behind when the runtime hears of the failure.
        self.answer_after_removal(call, [add.key], Err(failure), cx);
    }

    fn end_add(&mut self, call: CallId, cx: &mut Context) -> Option<Add> {
        let PendingAdd { add, wait, .. } = self.adds.remove(&call)?;
        cx.timers.cancel(&Timer::AddTimeout(call));
        if wait != Wait::EarlierCall {
            cx.signal(Signal::AddEnded(add.key.clone()));
        }
        Some(add)
    }

    /// An ADD that went ahead after its own DEL would never be undone.
    pub(super) fn overtake(&mut self, key: &Key, cx: &mut Context) {
        let calls = self.adds.iter().filter(|(_, pending)| pending.add.key == *key).map(|(call, _)| *call);
        // The last first, so that none starts when the one before it ends.
        for call in calls.rev().collect::<Vec<_>>() {
            self.cancel(call, overtaken(), cx);
        }
    }
}

fn overtaken() -> Failure {
    Code::TRY_LATER.because("a DEL for the same interface overtook this ADD, and cancelled it")
}
