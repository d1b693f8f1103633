//! The life of an attachment, from ADD to DEL. Pure: `veths` does the work that this machine asks for.
//!
//! ```text
//! Probing -> Waiting -> Writing -> Building -> Syncing -> Live <-> Checking
//!                                                          |
//!                                                       Removing -> Lingering
//! ```

mod add;
mod check;
pub mod flushes;
pub mod isolation;
pub mod messages;
pub mod priority;
pub mod recovery;
mod remove;
pub mod veths;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use berth_proto::{
    attachment::Key,
    condition::State,
    reason::Reason,
    wire::{Add, Attached, Failure},
};

use self::{
    isolation::{PolicyAtBoot, PolicyGate},
    messages::{Answer, CallId, Stage, VethEvent, Wait},
};
use crate::{
    fast_path::command::FastPathCommand,
    health::update::Update,
    repair::RateLimiter,
    state::{
        context::{Context, Signal},
        effect::Effect,
    },
    store::messages::BatchId,
};

#[derive(Debug, Default)]
enum Phase {
    /// An ADD's namespace is being opened. The attachment has addresses only if an earlier ADD gave it some.
    Probing(CallId),
    /// The ADD waits for its addresses.
    Waiting(CallId),
    /// The ledger has the addresses, and the store and the pod's network policy are being written.
    Writing(CallId),
    /// The veth is being built, while the disk syncs.
    Building(CallId),
    /// The veth is built, with this result and index, and the answer waits for the disk.
    Syncing(CallId, Attached, u32),
    #[default]
    Live,
    /// The veth is being read back or repaired, for these CHECKs if any.
    Checking(Vec<CallId>),
    /// The veth is being deleted. The attachment keeps its addresses until it has gone.
    Removing,
    /// The veth has gone, but the call that deletes it still runs, and could take a new veth of the same name.
    Lingering,
}

#[derive(Default)]
struct Entry {
    phase: Phase,
    /// Where the veth was last seen.
    index: Option<u32>,
    /// None until the veth has been read back.
    programmed: Option<State>,
    repairs: RateLimiter,
    /// Until then the veth's notifications are mostly of its ADD's making, and one check serves for all.
    quiet_until: Option<Instant>,
    lost_neighbour: bool,
    /// A check that is to follow the present job, with the CHECKs that wait for it.
    next_check: Option<Vec<CallId>>,
}

/// An ADD that has no answer yet.
struct PendingAdd {
    add: Add,
    deadline: Instant,
    wait: Wait,
    /// The batch that stores its addresses.
    batch: Option<BatchId>,
    is_written: bool,
    /// Whether a network policy may select the pod, and the kernel does not have its rules yet.
    lacks_rules: bool,
    /// Whether that batch is durable, once the disk has said.
    synced: Option<Result<(), Failure>>,
}

/// A call that gets `answer` once none of `keys` is being removed.
struct PendingRemoval {
    call: CallId,
    keys: BTreeSet<Key>,
    answer: Answer,
}

#[derive(Default)]
pub struct Attachments {
    entries: BTreeMap<Key, Entry>,
    by_index: BTreeMap<u32, Key>,
    adds: BTreeMap<CallId, PendingAdd>,
    /// The waiting ADDs that should try again.
    woken: BTreeSet<CallId>,
    /// The attachments that are being removed, or will be as soon as their present job ends.
    doomed: BTreeSet<Key>,
    removals: Vec<PendingRemoval>,
    gate: PolicyGate,
}

impl Attachments {
    /// Checks every attachment of the ledger.
    pub fn start(policy: Option<PolicyAtBoot>, cx: &mut Context) -> Self {
        let mut attachments = Self { gate: PolicyGate::start(policy, cx), ..Self::default() };
        for key in cx.ledger.attachments().map(|it| it.key.clone()).collect::<Vec<_>>() {
            attachments.entries.insert(key.clone(), Entry::default());
            attachments.check_now(&key, cx);
        }
        cx.emit(Effect::Veth(messages::VethJob::ListTombstones));
        attachments
    }

    pub fn handle(&mut self, event: VethEvent, cx: &mut Context) {
        match event {
            VethEvent::Probed(key, probe) => self.probed(&key, probe, cx),
            VethEvent::Built(key, outcome) => self.built(&key, outcome, cx),
            VethEvent::Checked(key, outcome) => self.checked(&key, outcome, cx),
            VethEvent::Deleted(key, outcome) => self.deleted(&key, outcome, cx),
            VethEvent::Tombstones(tombstones) => self.obey_tombstones(tombstones, cx),
        }
    }

    pub fn are_all_checked(&self) -> bool {
        self.entries.iter().all(|(key, entry)| entry.programmed.is_some() || self.doomed.contains(key))
    }

    pub fn is_removing(&self) -> bool {
        !self.doomed.is_empty()
    }

    pub fn stage(&self, key: &Key) -> Stage {
        match self.entries.get(key) {
            _ if self.doomed.contains(key) => Stage::Removing,
            None | Some(Entry { phase: Phase::Lingering, .. }) => Stage::Absent,
            Some(Entry { phase: Phase::Live | Phase::Checking(_), programmed, .. }) => Stage::Live(programmed.clone()),
            Some(_) => Stage::Adding,
        }
    }

    /// Publishes every attachment's `Allocated` again, after a block has come or gone.
    pub fn show_all(&self, cx: &mut Context) {
        self.entries.keys().for_each(|key| self.show(key, cx));
    }

    fn show(&self, key: &Key, cx: &mut Context) {
        let veth = self.entries.get(key).and_then(|entry| entry.programmed.clone());
        let Some((attachment, veth)) = cx.ledger.get(key).cloned().zip(veth) else { return };
        let allocated = cx.ledger.stranded(&attachment).map_or(State::yes(Reason::Stored, ""), |address| {
            State::no(Reason::BlockWithdrawn, format!("{address} is outside this node's blocks now; replace the pod"))
        });
        let (programmed, isolation) = self.gate.describe(key, veth);
        cx.show(Update::Attachment { attachment: attachment.into(), allocated, programmed, isolation });
    }

    fn set_programmed(&mut self, key: &Key, programmed: State, cx: &mut Context) {
        let Some(entry) = self.entries.get_mut(key).filter(|_| cx.ledger.get(key).is_some()) else { return };
        if entry.programmed.replace(programmed.clone()).as_ref() != Some(&programmed) {
            self.show(key, cx);
        }
    }

    fn set_phase(&mut self, key: &Key, phase: Phase) {
        self.entries.entry(key.clone()).or_default().phase = phase;
    }

    /// Notes where the veth is, so that notifications lead to it, and has the fast path look at it.
    fn track(&mut self, key: &Key, index: u32, cx: &mut Context) {
        let Some((entry, attachment)) = self.entries.get_mut(key).zip(cx.ledger.get(key)) else { return };
        if let Some(old) = entry.index.replace(index) {
            self.by_index.remove(&old);
        }
        self.by_index.insert(index, key.clone());
        let barred = attachment.sandbox.barred();
        cx.emit(Effect::FastPath(FastPathCommand::Pod { index, key: key.clone(), barred }));
    }

    /// Call when an attachment's job has ended. Starts what was waiting for that: a removal, an ADD or a check.
    fn start_next(&mut self, key: &Key, cx: &mut Context) {
        self.set_phase(key, Phase::Live);
        cx.signal(Signal::AttachmentChanged(key.clone()));
        if cx.ledger.get(key).is_none() {
            self.drop_entry(key, cx);
        } else if self.doomed.contains(key) {
            return self.delete_veth(key, cx);
        }
        if !self.start_next_add(key, cx) && self.entries.get(key).is_some_and(|entry| entry.next_check.is_some()) {
            self.check_now(key, cx);
        }
    }
}
