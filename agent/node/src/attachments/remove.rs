//! DEL, GC and the other ends of an attachment. Its addresses are free only once its veth has gone.

use std::collections::BTreeSet;

use berth_proto::{
    attachment::{Key, Network},
    list,
    reason::Reason,
    tombstones::Tombstone,
    wire::Code,
};
use ipnet::IpNet;

use super::{
    Attachments, PendingRemoval, Phase,
    messages::{Answer, CallId, VethDeletion, VethJob, Wait},
};
use crate::{
    fast_path::command::FastPathCommand,
    health::update::Update,
    history,
    state::{
        context::{Context, Signal, Timer},
        effect::Effect,
    },
};

impl Attachments {
    pub fn del(&mut self, call: CallId, key: Key, cx: &mut Context) {
        self.overtake(&key, cx);
        self.remove(&key, cx);
        self.answer_after_removal(call, [key], Ok(None), cx);
    }

    /// Removes the network's attachments that are not `valid`.
    pub fn gc(&mut self, call: CallId, valid: Vec<Key>, network: &Network, cx: &mut Context) {
        let valid = BTreeSet::from_iter(valid);
        let stale = cx.ledger.attachments().filter(|it| it.sandbox.network == *network && !valid.contains(&it.key));
        let stale: Vec<Key> = stale.map(|attachment| attachment.key.clone()).collect();
        stale.iter().for_each(|key| self.remove(key, cx));
        self.answer_after_removal(call, stale, Ok(None), cx);
    }

    /// Removes an attachment whose addresses, in `range`, may be another node's by now.
    pub fn cut_off(&mut self, key: &Key, range: IpNet, cx: &mut Context) {
        if let Some(attachment) = cx.ledger.get(key).filter(|_| !self.doomed.contains(key)).cloned() {
            self.remove(key, cx);
            let message = format!("this node no longer holds {range}, so {attachment} is cut off; replace the pod");
            cx.fail_pod(&attachment, Reason::HoldLost, message);
        }
    }

    /// The plugin leaves a tombstone for a DEL that found no agent, and for an ADD on which it gave up.
    pub(super) fn obey_tombstones(&mut self, tombstones: Vec<Tombstone>, cx: &mut Context) {
        for tombstone in tombstones {
            let Tombstone { key, attempt } = &tombstone;
            let given_up = self.adds.iter().filter(|(_, it)| it.add.key == *key && it.add.sandbox.attempt == *attempt);
            for call in given_up.filter(|_| !attempt.is_empty()).map(|(call, _)| *call).collect::<Vec<_>>() {
                self.cancel(call, Code::TRY_LATER.because("the plugin gave up on this ADD"), cx);
            }
            if cx.ledger.get(key).is_some_and(|attachment| tombstone.covers(attachment)) {
                // The file stays until the veth has gone, in case of a crash meanwhile.
                self.remove(key, cx);
            } else {
                cx.emit(Effect::Veth(VethJob::RemoveTombstone(tombstone)));
            }
        }
    }

    fn remove(&mut self, key: &Key, cx: &mut Context) {
        let Some(entry) = self.entries.get(key).filter(|_| cx.ledger.get(key).is_some()) else { return };
        match entry.phase {
            Phase::Writing(call) | Phase::Syncing(call, ..) => {
                self.cancel(call, Code::TRY_LATER.because("the attachment was removed during its ADD"), cx);
            }
            Phase::Live => self.delete_veth(key, cx),
            _ => _ = self.doomed.insert(key.clone()),
        }
    }

    pub(super) fn delete_veth(&mut self, key: &Key, cx: &mut Context) {
        self.doomed.insert(key.clone());
        self.set_phase(key, Phase::Removing);
        self.refuse_checks(key, cx);
        let addresses = cx.ledger.get(key).map(|attachment| attachment.addresses.clone()).unwrap_or_default();
        let deletion = VethDeletion { key: key.clone(), index: self.entries[key].index, addresses };
        cx.emit(Effect::Veth(VethJob::Delete(deletion)));
    }

    /// The kernel announces that a veth has gone long before the call that deletes it returns.
    pub(super) fn see_veth_go(&mut self, key: &Key, cx: &mut Context) {
        self.forget(key, cx);
        self.set_phase(key, Phase::Lingering);
    }

    pub(super) fn deleted(&mut self, key: &Key, outcome: Result<(), String>, cx: &mut Context) {
        match outcome {
            Err(error) if self.doomed.remove(key) => {
                // containerd takes an error that says "not found" for success.
                let message =
                    format!("cannot delete {}: {error}", key.host_interface()).replace("not found", "missing");
                for PendingRemoval { call, .. } in self.removals.extract_if(.., |it| it.keys.contains(key)) {
                    cx.emit(Effect::Answer(call, Err(Code::KERNEL.because(&message))));
                }
                cx.warn(Reason::DelFailed, message);
                cx.signal(Signal::Wake(Wait::Removal));
                // A lost hold would otherwise ask for the same deletion at once.
                self.set_phase(key, Phase::Live);
                cx.after(crate::repair::RETRY, Timer::Check(key.clone()));
                self.start_next_add(key, cx);
            }
            _ => {
                self.forget(key, cx);
                self.start_next(key, cx);
            }
        }
    }

    /// Frees the addresses of an attachment whose veth has gone.
    pub(super) fn forget(&mut self, key: &Key, cx: &mut Context) {
        let Some(attachment) = cx.ledger.detach(key) else { return };
        self.gate.detach(&attachment, true, cx);
        if let Some(entry) = self.entries.get_mut(key) {
            entry.programmed = None;
            if let Some(index) = entry.index.take() {
                self.by_index.remove(&index);
                cx.emit(Effect::FastPath(FastPathCommand::Gone(index)));
            }
        }
        self.doomed.remove(key);
        cx.show(Update::AttachmentGone(key.clone()));
        cx.emit(Effect::History(history::Change::Detached(key.clone())));
        for range in attachment.addresses.iter().copied().map(IpNet::from).chain(attachment.claimed.iter().copied()) {
            cx.signal(Signal::Stale(range));
        }
        cx.signal(Signal::AttachmentChanged(key.clone()));
        cx.signal(Signal::Wake(Wait::Removal));
        for removal in self.removals.extract_if(.., |removal| removal.keys.remove(key) && removal.keys.is_empty()) {
            cx.emit(Effect::Answer(removal.call, removal.answer));
        }
        tracing::info!(addresses = list(&attachment.addresses), "removed {attachment}");
    }

    pub(super) fn drop_entry(&mut self, key: &Key, cx: &mut Context) {
        self.refuse_checks(key, cx);
        self.entries.remove(key);
        cx.timers.cancel(&Timer::Check(key.clone()));
    }

    pub(super) fn answer_after_removal(
        &mut self,
        call: CallId,
        keys: impl IntoIterator<Item = Key>,
        answer: Answer,
        cx: &mut Context,
    ) {
        let keys: BTreeSet<Key> = keys.into_iter().filter(|key| self.doomed.contains(key)).collect();
        if keys.is_empty() {
            return cx.emit(Effect::Answer(call, answer));
        }
        self.removals.push(PendingRemoval { call, keys, answer });
    }
}
