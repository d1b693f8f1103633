//! Decides which devices get the programs. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::Result;
use berth_dataplane::fastpath::Device;
use berth_proto::{
    attachment::{Hooking, Key},
    condition::State,
    reason::Reason,
    status::Drift,
};

use super::command::FastPathCommand;
use crate::{
    delay_queue::DelayQueue,
    health::update::Update,
    repair::{RETRY, RateLimiter},
};

const TICK: Duration = Duration::from_millis(500);
/// New pods wait for a pause in the ADDs, which compete for the same kernel lock, but not for long.
const PAUSE: Duration = Duration::from_millis(30);
const LONGEST_WAIT: Duration = Duration::from_millis(400);

/// A device as the kernel has it.
pub struct Inspection {
    pub device: Device,
    /// Whether it is in the link group, for which nftables marks packets.
    pub is_in_group: bool,
    pub is_shaped: bool,
    pub is_attached: bool,
}

pub enum FastPathEvent {
    Command(FastPathCommand),
    /// Every device that the node had at the start has been named. The last agent left programs or counters on these.
    Start {
        leftovers: Vec<u32>,
    },
    Timer,
    /// None if the device has gone.
    Inspected(u32, Result<Option<Inspection>>),
    /// With whether that was a repair. None if the device has gone.
    Attached(u32, Option<Drift>, Result<Option<Device>>),
    DetachFailed(u32, anyhow::Error),
    /// These devices have lost their programs.
    Lost(Vec<u32>),
    SysctlsKept(State),
    UplinksChecked,
    AllChecked,
}

/// Each is carried out before the next, and so is what its outcome asks for.
pub enum FastPathEffect {
    Inspect {
        index: u32,
        is_pod: bool,
    },
    /// A pod's veth then joins the link group.
    Attach(Inspection, Option<Drift>),
    Detach(Inspection),
    /// Remove the programs and counters of a device that is no longer berth's concern.
    Forget(u32),
    /// Ask which of these have lost their programs.
    Poll(Vec<Device>),
    KeepSysctls,
    SweepResets,
    /// Tell nftables which uplinks have the programs.
    Uplinks(Vec<String>),
    RevokeLeases,
    Status(Update),
    /// Hand this back once the effects before it are done.
    Then(FastPathEvent),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Check the devices that are queued.
    Pass,
    Retry(u32),
    Tick,
}

#[derive(Default)]
struct Entry {
    /// With why it is barred, if it is. None for an uplink.
    pod: Option<(Key, Option<Hooking>)>,
    /// Set while this agent's programs should be on the device.
    attached: Option<Device>,
    fault: Option<State>,
    repairs: RateLimiter,
}

pub struct Programs {
    /// False when the fast path is off, and earlier programs are to be removed.
    is_loaded: bool,
    devices: BTreeMap<u32, Entry>,
    queued: BTreeSet<u32>,
    queued_since: Instant,
    sysctl_fault: Option<State>,
    now: Instant,
    timers: DelayQueue<Timer>,
    effects: Vec<FastPathEffect>,
}

impl Programs {
    pub fn new(is_loaded: bool, now: Instant) -> Self {
        let (devices, queued, timers, effects) = Default::default();
        Self { is_loaded, devices, queued, queued_since: now, sysctl_fault: None, now, timers, effects }
    }

    /// When to send [`FastPathEvent::Timer`].
    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.next_due()
    }

    pub fn handle(&mut self, event: FastPathEvent, now: Instant) -> Vec<FastPathEffect> {
        self.now = now;
        match event {
            FastPathEvent::Command(command) => self.obey(command),
            FastPathEvent::Start { leftovers } => {
                if self.is_loaded {
                    self.effects.push(FastPathEffect::KeepSysctls);
                    self.timers.schedule(Timer::Tick, now);
                }
                self.pass();
                let unknown = leftovers.into_iter().filter(|index| !self.devices.contains_key(index));
                self.effects.extend(unknown.map(FastPathEffect::Forget));
            }
            FastPathEvent::Timer => match self.timers.pop_due(now) {
                Some(Timer::Pass) => self.pass(),
                Some(Timer::Retry(index)) => self.queue(index),
                Some(Timer::Tick) => self.tick(),
                None => {}
            },
            FastPathEvent::Inspected(index, Ok(Some(found))) => self.decide(index, found),
            FastPathEvent::Attached(index, drift, Ok(Some(device))) => {
                self.effects.extend(drift.map(|drift| FastPathEffect::Status(Update::Repaired { pod: None, drift })));
                self.devices.entry(index).and_modify(|entry| entry.attached = Some(device));
                self.show_pod(index, Hooking::Hooked);
            }
            FastPathEvent::Inspected(_, Ok(None)) | FastPathEvent::Attached(_, _, Ok(None)) => {}
            FastPathEvent::Inspected(index, Err(error))
            | FastPathEvent::Attached(index, _, Err(error))
            | FastPathEvent::DetachFailed(index, error) => self.fail(index, State::refused(&error), now + RETRY),
            FastPathEvent::Lost(indexes) => indexes.into_iter().for_each(|index| self.check(index)),
            FastPathEvent::SysctlsKept(state) => self.sysctl_fault = (!state.holds).then_some(state),
            FastPathEvent::UplinksChecked => {
                let attached = self.devices.values().filter_map(|entry| entry.attached.as_ref());
                let names = attached.filter(|device| !device.is_pod).map(|device| device.name.clone());
                self.effects.push(FastPathEffect::Uplinks(names.collect()));
            }
            FastPathEvent::AllChecked => self.show(),
        }
        std::mem::take(&mut self.effects)
    }

    fn obey(&mut self, command: FastPathCommand) {
        match command {
            FastPathCommand::Pod { index, key, barred } => {
                self.devices.entry(index).or_default().pod = Some((key, barred));
                self.queue(index);
            }
            FastPathCommand::Gone(index) => self.forget(index),
            FastPathCommand::Check(index) if self.devices.contains_key(&index) => self.queue(index),
            FastPathCommand::Check(_) => {}
            FastPathCommand::Uplinks(uplinks) => {
                let old = self.devices.iter().filter(|(index, entry)| entry.pod.is_none() && !uplinks.contains(index));
                old.map(|(index, _)| *index).collect::<Vec<_>>().into_iter().for_each(|index| self.forget(index));
                for index in uplinks {
                    self.devices.entry(index).or_default();
                    self.queue(index);
                }
                self.timers.schedule(Timer::Pass, self.now + PAUSE);
            }
        }
    }

    fn queue(&mut self, index: u32) {
        if self.queued.is_empty() {
            self.queued_since = self.now;
        }
        self.queued.insert(index);
        self.timers.reschedule(Timer::Pass, (self.now + PAUSE).min(self.queued_since + LONGEST_WAIT));
    }

    fn forget(&mut self, index: u32) {
        if self.devices.remove(&index).is_some_and(|entry| entry.fault.is_some()) {
            self.show();
        }
        self.effects.push(FastPathEffect::Forget(index));
    }

    fn pass(&mut self) {
        let is_pod = |index: &u32| self.devices.get(index).is_some_and(|entry| entry.pod.is_some());
        let (pods, uplinks): (Vec<u32>, Vec<u32>) = std::mem::take(&mut self.queued).into_iter().partition(is_pod);
        // The rules wait for the uplinks, so those go first.
        uplinks.into_iter().for_each(|index| self.check(index));
        self.effects.push(FastPathEffect::Then(FastPathEvent::UplinksChecked));
        pods.into_iter().for_each(|index| self.check(index));
        self.effects.push(FastPathEffect::Then(FastPathEvent::AllChecked));
    }

    fn tick(&mut self) {
        let sound = self.devices.values().filter(|entry| entry.fault.is_none());
        self.effects.extend([
            FastPathEffect::Poll(sound.filter_map(|entry| entry.attached.clone()).collect()),
            FastPathEffect::KeepSysctls,
            FastPathEffect::Then(FastPathEvent::AllChecked),
            FastPathEffect::SweepResets,
        ]);
        self.timers.schedule(Timer::Tick, self.now + TICK);
    }

    fn check(&mut self, index: u32) {
        if let Some(entry) = self.devices.get_mut(&index) {
            entry.fault = None;
            self.effects.push(FastPathEffect::Inspect { index, is_pod: entry.pod.is_some() });
        }
    }

    fn decide(&mut self, index: u32, found: Inspection) {
        let Some(entry) = self.devices.get_mut(&index) else { return };
        let barred = entry.pod.as_ref().and_then(|(_, barred)| *barred).or((!self.is_loaded).then_some(Hooking::Off));
        if let Some(barred) = barred.or(found.is_shaped.then_some(Hooking::Shaped)) {
            self.effects.push(FastPathEffect::Detach(found));
            self.effects.extend(entry.attached.take().map(|_| FastPathEffect::RevokeLeases));
            return self.show_pod(index, barred);
        }
        // The programs that the last agent left are swapped for this one's.
        if entry.attached.is_none() {
            return self.effects.push(FastPathEffect::Attach(found, None));
        }
        if found.is_attached && (found.is_in_group || !found.device.is_pod) {
            return entry.attached = Some(found.device);
        }
        let drift = Drift { kind: "program", what: format!("the fast path on {}", found.device.name) };
        match entry.repairs.begin_repair(&drift, self.now) {
            (contested, Some(due)) => self.fail(index, contested, due),
            (drifted, None) => {
                self.effects.push(FastPathEffect::Status(Update::FastPath(drifted)));
                self.effects.push(FastPathEffect::Attach(found, Some(drift)));
            }
        }
    }

    fn fail(&mut self, index: u32, fault: State, retry: Instant) {
        self.devices.entry(index).and_modify(|entry| entry.fault = Some(fault));
        self.timers.schedule(Timer::Retry(index), retry);
    }

    fn show_pod(&mut self, index: u32, hooking: Hooking) {
        if let Some((key, _)) = self.devices.get(&index).and_then(|entry| entry.pod.clone()) {
            self.effects.push(FastPathEffect::Status(Update::Hooking { key, index, hooking }));
        }
    }

    fn show(&mut self) {
        let fault =
            self.sysctl_fault.iter().chain(self.devices.values().filter_map(|entry| entry.fault.as_ref())).next();
        let state = fault.cloned().unwrap_or_else(|| State::yes(Reason::Attached, ""));
        self.effects.extend(self.is_loaded.then_some(FastPathEffect::Status(Update::FastPath(state))));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Names the kernel work that a pod's veth gets when it is found like this.
    fn work(programs: &mut Programs, is_shaped: bool, is_attached: bool) -> Vec<&'static str> {
        let device = Device { index: 7, name: "veth".into(), is_pod: true };
        let found = Inspection { device: device.clone(), is_in_group: is_attached, is_shaped, is_attached };
        let mut work = Vec::new();
        for effect in programs.handle(FastPathEvent::Inspected(7, Ok(Some(found))), programs.now) {
            match effect {
                FastPathEffect::Attach(_, drift) => {
                    work.push(if drift.is_some() { "repair" } else { "attach" });
                    programs.handle(FastPathEvent::Attached(7, drift, Ok(Some(device.clone()))), programs.now);
                }
                FastPathEffect::Detach(_) => work.push("detach"),
                FastPathEffect::RevokeLeases => work.push("revoke"),
                _ => {}
            }
        }
        work
    }

    #[test]
    fn a_pod_is_attached_once_repaired_until_that_is_contested_and_detached_when_it_is_shaped() {
        let mut programs = Programs::new(true, Instant::now());
        let key = Key { container_id: "c".into(), ifname: "eth0".into() };
        programs.obey(FastPathCommand::Pod { index: 7, key, barred: None });
        assert_eq!(work(&mut programs, false, true), ["attach"]);
        assert!(work(&mut programs, false, true).is_empty());
        assert_eq!((0..20).flat_map(|_| work(&mut programs, false, false)).collect::<Vec<_>>(), ["repair"; 10]);
        assert_eq!(programs.devices[&7].fault.as_ref().map(|fault| fault.reason), Some(Reason::Contested));
        assert_eq!(work(&mut programs, true, true), ["detach", "revoke"]);
    }
}
