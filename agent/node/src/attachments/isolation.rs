//! An attachment's part in network policy: its veth is built only once its rules are in the kernel, and its addresses
//! are used again only once no node gives them its rights.

use std::{collections::BTreeMap, sync::Arc};

use berth_policy::network::Coverage;
use berth_proto::{
    attachment::{Attachment, Key},
    condition::State,
    network_policy::Isolation,
    reason::Reason,
};

use super::{Attachments, Phase, messages::Wait};
use crate::{
    network_policy::messages::{PodEvent, PolicyEvent, Protection},
    state::{
        context::{Context, Signal},
        effect::Effect,
    },
    store::messages::Note,
};

/// What an agent that deals with network policy starts from.
pub struct PolicyAtBoot {
    pub coverage: Option<Arc<Coverage>>,
    /// The stored attachments that the kernel no longer has, as after a reboot.
    pub lost: Vec<Attachment>,
}

#[derive(Default)]
pub(super) struct PolicyGate {
    is_on: bool,
    /// None until it is known, and then every pod waits.
    coverage: Option<Arc<Coverage>>,
    /// Each attachment's serial number, by which a late answer is told from one for its successor, and its protection.
    attached: BTreeMap<Key, (u64, Option<Protection>)>,
    last_serial: u64,
}

impl PolicyGate {
    pub fn start(boot: Option<PolicyAtBoot>, cx: &mut Context) -> Self {
        let Some(PolicyAtBoot { coverage, lost }) = boot else { return Self::default() };
        cx.store.note(Note::Coverage(coverage.clone()));
        let mut gate = Self { is_on: true, coverage, ..Self::default() };
        for attachment in lost {
            gate.attach(&attachment, false, cx);
            gate.detach(&attachment, true, cx);
        }
        for attachment in cx.ledger.attachments().cloned().collect::<Vec<_>>() {
            gate.attach(&attachment, false, cx);
        }
        gate
    }

    /// Returns whether the veth must wait for its rules.
    pub fn attach(&mut self, attachment: &Attachment, is_new: bool, cx: &mut Context) -> bool {
        let Some(pod) = attachment.sandbox.pod.clone().filter(|_| self.is_on) else { return false };
        let waits = is_new && self.coverage.as_ref().is_none_or(|coverage| coverage.covers(&pod.namespace));
        self.last_serial += 1;
        let (key, serial, addresses) = (attachment.key.clone(), self.last_serial, attachment.addresses.clone());
        self.attached.insert(key.clone(), (serial, None));
        cx.emit(Effect::NetworkPolicy(PodEvent::Attached { key, serial, pod, addresses, waits }));
        waits
    }

    pub fn detach(&mut self, attachment: &Attachment, had_veth: bool, cx: &mut Context) {
        if self.attached.remove(&attachment.key).is_some() {
            let cools = self.coverage.as_ref().is_some_and(|coverage| coverage.has_pod_peers);
            cx.ledger.cooling.extend(attachment.addresses.iter().filter(|_| cools));
            cx.emit(Effect::NetworkPolicy(PodEvent::Detached { key: attachment.key.clone(), had_veth, cools }));
        }
    }

    /// Adds the word on policy to the veth's `Programmed`.
    pub fn describe(&self, key: &Key, veth: State) -> (State, Option<Isolation>) {
        match self.attached.get(key).and_then(|(_, protection)| protection.as_ref()) {
            Some(Protection::Closed) if veth.holds => {
                let why =
                    "the pod's traffic is denied, because a network policy may select it and its Pod is not in the API";
                (State::no(Reason::PodUnknown, why), None)
            }
            Some(Protection::Selected { isolation, audits }) => {
                let verb = if *audits { "audited" } else { "in force" };
                let said = isolation
                    .directions()
                    .filter(|_| veth.holds)
                    .map(|it| format!("network policy is {verb} for {it}"));
                (State { message: said.unwrap_or(veth.message), ..veth }, Some(isolation.clone()))
            }
            _ => (veth, None),
        }
    }
}

impl Attachments {
    pub fn see_policy(&mut self, event: PolicyEvent, cx: &mut Context) {
        match event {
            PolicyEvent::Coverage(coverage) => {
                self.gate.coverage = Some(coverage.clone());
                cx.store.note(Note::Coverage(Some(coverage)));
            }
            PolicyEvent::Protected { key, serial, protection } => {
                let Some((_, known)) = self.gate.attached.get_mut(&key).filter(|(it, _)| *it == serial) else { return };
                *known = Some(protection);
                if let Some(&Phase::Writing(call)) = self.entries.get(&key).map(|entry| &entry.phase) {
                    self.adds.entry(call).and_modify(|pending| pending.lacks_rules = false);
                    self.build_if_ready(call, cx);
                }
                self.show(&key, cx);
            }
            PolicyEvent::Cooled(key, address) => {
                cx.ledger.cooling.remove(&address);
                cx.signal(Signal::Wake(Wait::Cooldown));
                // Its claim can now be given back.
                cx.signal(Signal::AttachmentChanged(key));
            }
        }
    }
}
