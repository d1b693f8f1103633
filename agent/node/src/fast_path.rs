//! The thread that keeps the eBPF programs on the right devices. Attaching waits for RCU, so no ADD does it.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use berth_dataplane::{
    conntrack,
    fastpath::{self, Device, Hook, Hooks, Maps},
    netlink::{Link, Netlink},
    nft::RESET_MARK,
    sysctl,
};
use berth_proto::{
    attachment::{Hooking, Key},
    condition::State,
    kernel::{BERTH_ID, Element, Set},
    reason::Reason,
    status::Drift,
};

use crate::{
    Board, FastPathMode, Pods,
    agenda::Agenda,
    damper::Damper,
    mender::{Mender, RETRY, Sysctls},
    rules,
};

const TICK: Duration = Duration::from_millis(500);
/// New pods wait for a pause in the ADDs, which compete for the same kernel lock, but not for long.
const PAUSE: Duration = Duration::from_millis(30);
const LONGEST_WAIT: Duration = Duration::from_millis(400);
/// RSTs on devices without the programs are not counted.
const SWEEP_ANYWAY: Duration = Duration::from_secs(60);

pub enum Message {
    Pod(u32, Pod),
    Gone(u32),
    Uplinks(BTreeSet<u32>),
    Check(u32),
}

pub struct Pod {
    pub key: Key,
    pub barred: Option<Hooking>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    /// Look at the devices that are queued.
    Pass,
    Retry(u32),
    Tick,
}

#[derive(Default)]
struct Entry {
    /// None for an uplink.
    pod: Option<Pod>,
    /// Set while this agent's programs should be on the device.
    hooked: Option<Device>,
    damper: Damper,
}

pub struct Worker {
    board: Board,
    keeper: rules::Handle,
    host: Netlink,
    pins: PathBuf,
    mark: u32,
    /// None when the fast path is off, and earlier programs are to be removed.
    loaded: Option<(Hooks, Arc<Maps>)>,
    agenda: Agenda<Task>,
    devices: BTreeMap<u32, Entry>,
    queued: BTreeSet<u32>,
    queued_since: Instant,
    /// By device, or 0 for the sysctls.
    faults: BTreeMap<u32, State>,
    sysctls: Sysctls,
    swept: (u64, Instant),
}

impl Worker {
    pub fn load(pods: &Pods, board: Board, keeper: rules::Handle) -> Result<Self> {
        let loaded = match (pods.fast_path_mode != FastPathMode::Off).then(|| fastpath::load(&pods.fast_path)) {
            None => Err(State::no(Reason::Disabled, "--fast-path is off")),
            Some(Err(error)) if pods.fast_path_mode == FastPathMode::On => {
                return Err(error.context("--fast-path is on"));
            }
            Some(Err(error)) => Err(State::no(Reason::Unsupported, format!("nftables carries all traffic: {error:#}"))),
            Some(Ok((hooks, maps))) => Ok((hooks, Arc::new(maps))),
        };
        board.set_fast_path(loaded.as_ref().err().unwrap_or(&State::no(Reason::Starting, "")));
        board.set_pending("fast path", Some("not attached yet".into()));
        if let Ok((hooks, maps)) = &loaded {
            board.set_maps(maps.clone());
            board.edit(|status| status.fast_path.hook = if hooks.hook == Hook::Tcx { "tcx" } else { "clsact" }.into());
        }
        Ok(Self {
            board,
            keeper,
            host: Netlink::open()?,
            pins: fastpath::pins(&pods.fast_path.bpffs),
            mark: pods.fast_path.mark,
            loaded: loaded.ok(),
            agenda: Agenda::new(),
            devices: BTreeMap::new(),
            queued: BTreeSet::new(),
            queued_since: Instant::now(),
            faults: BTreeMap::new(),
            sysctls: Sysctls::default(),
            swept: (u64::MAX, Instant::now()),
        })
    }

    /// The mark bit, if the programs are loaded.
    pub fn mark(&self) -> Option<u32> {
        self.loaded.as_ref().map(|_| self.mark)
    }

    pub fn hook(&self) -> Option<Hook> {
        self.loaded.as_ref().map(|(hooks, _)| hooks.hook)
    }

    /// The inbox must already name every device that the node had at the start.
    pub fn run(mut self, inbox: &Receiver<Message>) -> Result<()> {
        inbox.try_iter().for_each(|message| self.handle(message));
        self.keep_sysctls();
        self.pass();
        let leftovers = self.loaded.iter().flat_map(|(hooks, maps)| [hooks.pinned(), maps.counted()].concat());
        for index in leftovers.filter(|index| !self.devices.contains_key(index)).collect::<Vec<_>>() {
            self.drop_device(index);
        }
        if self.loaded.is_none() {
            _ = std::fs::remove_dir_all(&self.pins);
        }
        self.board.set_pending("fast path", None);
        self.agenda.soon(Task::Tick);
        loop {
            for message in self.agenda.receive(inbox).into_iter().chain(inbox.try_iter().take(1000)) {
                self.handle(message);
            }
            match self.agenda.take_due() {
                Some(Task::Pass) => self.pass(),
                Some(Task::Retry(index)) => self.queue(index),
                Some(Task::Tick) => self.tick(),
                None => {}
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Pod(index, pod) => {
                self.devices.entry(index).or_default().pod = Some(pod);
                self.queue(index);
            }
            Message::Gone(index) => self.drop_device(index),
            Message::Check(index) => self.queue(index),
            Message::Uplinks(uplinks) => {
                let old = self.devices.iter().filter(|(index, entry)| entry.pod.is_none() && !uplinks.contains(index));
                old.map(|(index, _)| *index).collect::<Vec<_>>().into_iter().for_each(|index| self.drop_device(index));
                for index in uplinks {
                    self.devices.entry(index).or_default();
                    self.queue(index);
                }
                self.agenda.after(Task::Pass, PAUSE);
            }
        }
    }

    fn queue(&mut self, index: u32) {
        if self.queued.is_empty() {
            self.queued_since = Instant::now();
        }
        self.queued.insert(index);
        self.agenda.move_to(Task::Pass, (Instant::now() + PAUSE).min(self.queued_since + LONGEST_WAIT));
    }

    fn drop_device(&mut self, index: u32) {
        self.devices.remove(&index);
        if self.faults.remove(&index).is_some() {
            self.show();
        }
        if let Err(error) = fastpath::unhook(&mut self.host, &self.pins, index) {
            tracing::warn!("cannot take the fast path off device {index}: {error:#}");
        }
        self.board.stop_counting(index);
    }

    fn pass(&mut self) {
        let is_pod = |index: &u32| self.devices.get(index).is_some_and(|entry| entry.pod.is_some());
        let (pods, uplinks): (Vec<u32>, Vec<u32>) = std::mem::take(&mut self.queued).into_iter().partition(is_pod);
        // The rules wait for the uplinks, so those go first.
        uplinks.into_iter().for_each(|index| self.check(index));
        let hooked = self.devices.values().filter_map(|entry| entry.hooked.as_ref().filter(|device| !device.is_pod));
        let names: Vec<String> = hooked.map(|device| device.name.clone()).collect();
        self.keeper.send(rules::Command::Replace(
            Set::Uplinks,
            names.iter().map(|it| Element::Name(it.as_str().into())).collect(),
        ));
        self.board.edit(|status| status.fast_path.uplinks = names);
        pods.into_iter().for_each(|index| self.check(index));
        self.show();
    }

    fn check(&mut self, index: u32) {
        self.faults.remove(&index);
        let checked =
            self.host.link_at(index).map_err(Into::into).and_then(|it| it.map_or(Ok(()), |link| self.try_check(&link)));
        if let Err(error) = checked {
            self.faults.insert(index, State::refused(&error));
            self.agenda.after(Task::Retry(index), RETRY);
        }
        // A device that went meanwhile is no fault.
        if self.faults.contains_key(&index) && matches!(self.host.link_at(index), Ok(None)) {
            self.faults.remove(&index);
        }
    }

    fn try_check(&mut self, link: &Link) -> Result<()> {
        let Self { board, host, faults, .. } = self;
        let Some(Entry { pod, hooked, damper }) = self.devices.get_mut(&link.index) else { return Ok(()) };
        let device = Device { index: link.index, name: link.name.clone(), is_pod: pod.is_some() };
        let show_pod = |hooking| pod.iter().for_each(|pod| board.set_hooking(&pod.key, link.index, hooking));
        let mut barred = pod.as_ref().and_then(|pod| pod.barred).or(self.loaded.is_none().then_some(Hooking::Off));
        if barred.is_none() && fastpath::is_shaped(host, link, device.is_pod)? {
            barred = Some(Hooking::Shaped);
        }
        let (None, Some((hooks, maps))) = (barred, &mut self.loaded) else {
            if link.group == BERTH_ID {
                host.set_group(link.index, 0)?;
            }
            fastpath::unhook(host, &self.pins, link.index)?;
            if hooked.take().is_some() {
                board.revoke_leases();
            }
            show_pod(barred.unwrap_or(Hooking::Off));
            return Ok(());
        };
        let lacks_group = device.is_pod && link.group != BERTH_ID;
        if hooked.is_some() && !lacks_group && hooks.is_attached(host, &device)? {
            *hooked = Some(device);
            return Ok(());
        }
        let drift = hooked.as_ref().map(|_| Drift { kind: "program", what: format!("the fast path on {}", link.name) });
        let attach = || {
            if device.is_pod {
                maps.start_counting(link.index)?;
            }
            hooks.attach(host, &device)?;
            ensure!(hooks.is_attached(host, &device)?, "the programs did not stay on {}", link.name);
            // Only now may nftables mark packets for it, as only its egress program clears the mark.
            if lacks_group {
                host.set_group(link.index, BERTH_ID)?;
            }
            Ok(drift.iter().cloned().collect())
        };
        let mut show = |state: State| match state.reason {
            Reason::Drifted => board.set_fast_path(&state),
            _ => faults.extend((!state.holds).then_some((link.index, state))),
        };
        match (Mender { board, damper, pod: None, show: &mut show }).mend(drift.as_ref(), attach) {
            Ok(()) => {
                *hooked = Some(device);
                show_pod(Hooking::Hooked);
            }
            Err(due) => self.agenda.at(Task::Retry(link.index), due),
        }
        Ok(())
    }

    fn show(&self) {
        if self.loaded.is_some() {
            self.board.set_fast_path(self.faults.values().next().unwrap_or(&State::yes(Reason::Attached, "")));
        }
    }

    fn tick(&mut self) {
        let Some((hooks, maps)) = &self.loaded else { return };
        let resets = maps.resets();
        // clsact sends notifications, and TCX none.
        let polled =
            self.devices.values().filter(|_| hooks.hook == Hook::Tcx).filter_map(|entry| entry.hooked.as_ref());
        let lost = polled.filter(|it| {
            !self.faults.contains_key(&it.index) && !hooks.is_attached(&mut self.host, it).unwrap_or(true)
        });
        lost.map(|device| device.index).collect::<Vec<_>>().into_iter().for_each(|index| self.check(index));
        self.keep_sysctls();
        self.show();
        self.sweep_resets(resets);
        self.agenda.after(Task::Tick, TICK);
    }

    fn keep_sysctls(&mut self) {
        if self.loaded.is_none() {
            return;
        }
        self.faults.remove(&0);
        let mut last = State::in_sync();
        match sysctl::for_fast_path() {
            Ok(wanted) => self.sysctls.ensure(&self.board, &wanted, &mut |state| last = state),
            // conntrack loads with berth's first rule.
            Err(error) => last = State::no(Reason::Starting, format!("{error:#}")),
        }
        self.faults.extend((!last.holds).then_some((0, last)));
    }

    /// Gives reset connections the short life that conntrack would, had it seen all their packets.
    fn sweep_resets(&mut self, resets: u64) {
        let (seen, not_before) = self.swept;
        let started = Instant::now();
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
