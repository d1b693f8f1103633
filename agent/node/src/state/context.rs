//! What the features' machines share: the time, the ledger, and the ways to ask for something.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use berth_ipam::Ledger;
use berth_proto::{
    attachment::{Attachment, Key},
    reason::Reason,
};
use ipnet::IpNet;

use super::effect::Effect;
use crate::{
    attachments::messages::{CallId, Wait},
    delay_queue::DelayQueue,
    health::update::Update,
    store::outbox::StoreOutbox,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Tick,
    /// Check every attachment, in case a change sent no notification.
    Audit,
    Check(Key),
    AddTimeout(CallId),
    ReviewBlocks,
    Flush,
}

/// What one feature tells the others. [`NodeState`](super::NodeState) delivers it before `handle` returns.
#[derive(Debug)]
pub enum Signal {
    /// The ADDs that wait for this should try again.
    Wake(Wait),
    /// An attachment came, went, or changed its `Programmed`.
    AttachmentChanged(Key),
    /// The ADD for this attachment has ended, well or badly.
    AddEnded(Key),
    /// The node has lost its hold on the attachment's addresses, which are in this range.
    HoldLost(Key, IpNet),
    /// These addresses may have conntrack entries from an earlier user.
    Stale(IpNet),
    /// A block has come or gone, or the Node has other addresses.
    BlocksChanged,
}

pub struct Context {
    pub now: Instant,
    pub ledger: Ledger,
    pub store: StoreOutbox,
    pub timers: DelayQueue<Timer>,
    signals: VecDeque<Signal>,
    effects: Vec<Effect>,
}

impl Context {
    pub fn new(ledger: Ledger, now: Instant) -> Self {
        let (store, timers, signals, effects) = Default::default();
        Self { now, ledger, store, timers, signals, effects }
    }

    pub fn emit(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn signal(&mut self, signal: Signal) {
        self.signals.push_back(signal);
    }

    /// Keeps an earlier time that the timer already has.
    pub fn after(&mut self, delay: Duration, timer: Timer) {
        self.timers.schedule(timer, self.now + delay);
    }

    pub fn show(&mut self, update: Update) {
        self.emit(Effect::Status(update));
    }

    /// Raises an Event on the Node.
    pub fn warn(&mut self, reason: Reason, message: String) {
        self.show(Update::Warning { pod: None, reason, message });
    }

    /// Tells a pod that it has lost this attachment.
    pub fn fail_pod(&mut self, attachment: &Attachment, reason: Reason, message: String) {
        self.show(Update::PodFailed { pod: attachment.sandbox.pod.clone(), reason, message });
    }

    pub fn block_cidrs(&self) -> Vec<IpNet> {
        self.ledger.blocks().iter().map(|block| block.cidr()).collect()
    }

    pub(super) fn next_signal(&mut self) -> Option<Signal> {
        self.signals.pop_front()
    }

    /// Answers come last, so that a caller who has one finds the status up to date.
    pub fn take_effects(&mut self) -> Vec<Effect> {
        let mut effects = std::mem::take(&mut self.effects);
        effects.sort_by_key(|effect| matches!(effect, Effect::Answer(..) | Effect::Started));
        effects
    }
}
