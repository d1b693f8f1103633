//! Loads the programs, and runs the fast path's machine against the kernel.

use std::{
    path::PathBuf,
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_dataplane::{
    conntrack,
    fastpath::{self, Device, Hook, Hooks, Maps},
    netlink::Netlink,
    nft::RESET_MARK,
    sysctl,
};
use berth_proto::{
    condition::State,
    kernel::{BERTH_ID, Element, Set},
    reason::Reason,
};

use super::{
    command::FastPathCommand,
    leases::Leases,
    machine::{FastPathEffect, FastPathEvent, Inspection, Programs},
};
use crate::{
    health::{StatusRegistry, update::Update},
    rules,
    settings::{FastPathMode, PodSettings},
    sysctls::Sysctls,
    thread::receive_until,
};

/// RSTs on devices without the programs are not counted, so their entries are swept this often regardless.
const SWEEP_ANYWAY: Duration = Duration::from_secs(60);
const PENDING: &str = "fast path";

pub struct FastPath {
    programs: Programs,
    status: StatusRegistry,
    rules: rules::Handle,
    host: Netlink,
    pins: PathBuf,
    mark: u32,
    /// None when the fast path is off.
    loaded: Option<(Hooks, Arc<Maps>)>,
    sysctls: Sysctls,
    /// The count of RSTs at the last sweep, and when the next may be.
    swept: (u64, Instant),
}

impl FastPath {
    pub fn load(settings: &PodSettings, status: StatusRegistry, rules: rules::Handle) -> Result<Self> {
        let mode = settings.fast_path_mode;
        let loaded = match (mode != FastPathMode::Off).then(|| fastpath::load(&settings.fast_path)) {
            None => Err(State::no(Reason::Disabled, "--fast-path is off")),
            Some(Err(error)) if mode == FastPathMode::On => return Err(error.context("--fast-path is on")),
            Some(Err(error)) => Err(State::no(Reason::Unsupported, format!("nftables carries all traffic: {error:#}"))),
            Some(Ok((hooks, maps))) => Ok((hooks, Arc::new(maps))),
        };
        status.apply(Update::FastPath(loaded.as_ref().err().cloned().unwrap_or(State::no(Reason::Starting, ""))));
        status.set_pending(PENDING, Some("not attached yet".into()));
        if let Ok((hooks, maps)) = &loaded {
            status.set_maps(maps.clone());
            status.edit(|status| status.fast_path.hook = if hooks.hook == Hook::Tcx { "tcx" } else { "clsact" }.into());
        }
        Ok(Self {
            programs: Programs::new(loaded.is_ok(), Instant::now()),
            status,
            rules,
            host: Netlink::open()?,
            pins: fastpath::pins(&settings.fast_path.bpffs),
            mark: settings.fast_path.mark,
            loaded: loaded.ok(),
            sysctls: Sysctls::default(),
            swept: (u64::MAX, Instant::now()),
        })
    }

    /// The mark bit, if the programs are loaded.
    pub fn mark(&self) -> Option<u32> {
        self.loaded.as_ref().map(|_| self.mark)
    }

    pub fn leases(&self) -> Leases {
        Leases(self.loaded.as_ref().map(|(_, maps)| maps.clone()))
    }

    pub fn hook(&self) -> Option<Hook> {
        self.loaded.as_ref().map(|(hooks, _)| hooks.hook)
    }

    /// The inbox must already name every device that the node had at the start.
    pub fn run(mut self, inbox: &Receiver<FastPathCommand>) -> Result<()> {
        inbox.try_iter().for_each(|command| self.handle(FastPathEvent::Command(command)));
        let leftovers = self.loaded.iter().flat_map(|(hooks, maps)| [hooks.pinned(), maps.counted()].concat());
        self.handle(FastPathEvent::Start { leftovers: leftovers.collect() });
        if self.loaded.is_none() {
            _ = std::fs::remove_dir_all(&self.pins);
        }
        self.status.set_pending(PENDING, None);
        loop {
            let first = receive_until(inbox, self.programs.next_timer())?;
            for command in first.into_iter().chain(inbox.try_iter().take(1000)) {
                self.handle(FastPathEvent::Command(command));
            }
            self.handle(FastPathEvent::Timer);
        }
    }

    fn handle(&mut self, event: FastPathEvent) {
        for effect in self.programs.handle(event, Instant::now()) {
            self.perform(effect).into_iter().for_each(|outcome| self.handle(outcome));
        }
    }

    fn perform(&mut self, effect: FastPathEffect) -> Option<FastPathEvent> {
        match effect {
            FastPathEffect::Inspect { index, is_pod } => {
                let found = self.inspect(index, is_pod);
                return Some(FastPathEvent::Inspected(index, self.unless_gone(index, found).map(Option::flatten)));
            }
            FastPathEffect::Attach(found, drift) => {
                let (index, attached) = (found.device.index, self.attach(found));
                return Some(FastPathEvent::Attached(index, drift, self.unless_gone(index, attached)));
            }
            FastPathEffect::Detach(found) => {
                let (index, detached) = (found.device.index, self.detach(&found));
                return self.unless_gone(index, detached).err().map(|error| FastPathEvent::DetachFailed(index, error));
            }
            FastPathEffect::Forget(index) => {
                if let Err(error) = fastpath::unhook(&mut self.host, &self.pins, index) {
                    tracing::warn!("cannot take the fast path off device {index}: {error:#}");
                }
                self.status.stop_counting(index);
            }
            FastPathEffect::Poll(devices) => {
                // clsact sends notifications, and TCX none.
                let (hooks, _) = self.loaded.as_ref().filter(|(hooks, _)| hooks.hook == Hook::Tcx)?;
                let lost = devices.iter().filter(|device| !hooks.is_attached(&mut self.host, device).unwrap_or(true));
                return Some(FastPathEvent::Lost(lost.map(|device| device.index).collect()));
            }
            FastPathEffect::KeepSysctls => return Some(FastPathEvent::SysctlsKept(self.keep_sysctls())),
            FastPathEffect::SweepResets => self.sweep_resets(),
            FastPathEffect::Uplinks(names) => {
                let elements = names.iter().map(|name| Element::Name(name.as_str().into())).collect();
                self.rules.send(rules::Command::Replace(Set::Uplinks, elements));
                self.status.edit(|status| status.fast_path.uplinks = names);
            }
            FastPathEffect::RevokeLeases => self.leases().revoke(),
            FastPathEffect::Status(update) => self.status.apply(update),
            FastPathEffect::Then(event) => return Some(event),
        }
        None
    }

    /// A failure on a device that has gone meanwhile is no fault.
    fn unless_gone<T>(&mut self, index: u32, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(_) if matches!(self.host.link_at(index), Ok(None)) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    fn inspect(&mut self, index: u32, is_pod: bool) -> Result<Option<Inspection>> {
        let Some(link) = self.host.link_at(index)? else { return Ok(None) };
        let device = Device { index, name: link.name.clone(), is_pod };
        let (mut is_shaped, mut is_attached) = (false, false);
        if let Some((hooks, _)) = &self.loaded {
            is_shaped = fastpath::is_shaped(&mut self.host, &link, is_pod)?;
            is_attached = hooks.is_attached(&mut self.host, &device)?;
        }
        Ok(Some(Inspection { device, is_in_group: link.group == BERTH_ID, is_shaped, is_attached }))
    }

    fn attach(&mut self, Inspection { device, is_in_group, .. }: Inspection) -> Result<Device> {
        let (hooks, maps) = self.loaded.as_mut().context("the fast path is off")?;
        if device.is_pod {
            maps.start_counting(device.index)?;
        }
        hooks.attach(&mut self.host, &device)?;
        ensure!(
            hooks.is_attached(&mut self.host, &device)?,
            "the fast path's programs did not stay attached to {}",
            device.name
        );
        // Only now may nftables mark packets for it, as only its egress program clears the mark.
        if device.is_pod && !is_in_group {
            self.host.set_group(device.index, BERTH_ID)?;
        }
        Ok(device)
    }

    fn detach(&mut self, Inspection { device, is_in_group, .. }: &Inspection) -> Result<()> {
        if *is_in_group {
            self.host.set_group(device.index, 0)?;
        }
        fastpath::unhook(&mut self.host, &self.pins, device.index)
    }

    fn keep_sysctls(&mut self) -> State {
        let mut last = State::in_sync();
        match sysctl::for_fast_path() {
            Ok(wanted) => self.sysctls.keep(&self.status, &wanted, |state| last = state),
            // conntrack loads with berth's first rule.
            Err(error) => last = State::no(Reason::Starting, format!("{error:#}")),
        }
        last
    }

    /// Gives reset connections the short life that conntrack would, had it seen all their packets.
    fn sweep_resets(&mut self) {
        let Some(resets) = self.loaded.as_ref().map(|(_, maps)| maps.resets()) else { return };
        let ((seen, not_before), started) = (self.swept, Instant::now());
        if started < not_before + if resets == seen { SWEEP_ANYWAY } else { Duration::ZERO } {
            return;
        }
        let seconds = sysctl::read("netfilter/nf_conntrack_tcp_timeout_close").ok().and_then(|it| it.parse().ok());
        if let Err(error) = conntrack::shorten(RESET_MARK, seconds.unwrap_or(10)) {
            tracing::warn!("cannot shorten the conntrack entries of reset connections: {error}");
        }
        // A sweep walks the whole table, so it may take a hundredth of one CPU at most.
        self.swept = (resets, Instant::now() + (started.elapsed() * 100).min(SWEEP_ANYWAY / 4));
    }
}
