//! Does the kernel's part of an attachment's life, on threads that the event loop never waits for.
//!
//! ADDs, routine checks and deletions each have threads of their own, so that none queues behind another.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, Mutex, PoisonError, mpsc},
};

use anyhow::{Context, Result};
use berth_dataplane::netlink::{
    Namespace, Netlink,
    veth::{self, Veth},
};
use berth_proto::{
    alias,
    attachment::{Attachment, Key, is_host_interface},
    tombstones::Tombstones,
    wire::{Attached, Code, Failure},
};

use super::{
    messages::{CallId, CheckOutcome, Probe, VethCheck, VethDeletion, VethEvent, VethJob},
    priority::Priority,
    recovery::FoundVeth,
};
use crate::{
    channels::{Channels, LoopInput},
    settings::PodSettings,
    state::event::Event,
    thread::spawn,
};

/// A deletion waits for RCU with the kernel's lock, and then without it. A second can have the lock meanwhile, and
/// more would only queue ahead of an ADD.
const DELETERS: usize = 2;

/// The open files of an ADD.
#[derive(Default)]
pub struct CallFiles {
    /// None if the plugin is older, or could not open the path.
    pub passed: Option<Arc<OwnedFd>>,
    /// Its probe opened this.
    pub namespace: Option<Namespace>,
}

pub struct Veths {
    calls: mpsc::Sender<(VethJob, CallFiles)>,
    checks: mpsc::Sender<(VethJob, CallFiles)>,
    deletions: mpsc::Sender<VethDeletion>,
    pub priority: Arc<Priority>,
}

impl Veths {
    /// `uses_clsact` says whether the fast path will need that qdisc on new veths.
    pub fn start(channels: &Channels, settings: &PodSettings, uses_clsact: bool) -> Result<Self> {
        let worker = |name| -> Result<_> {
            let (host, tombstones) = (settings.open_netlink()?, Tombstones::beside(&settings.socket));
            let (mut worker, (sender, jobs)) =
                (Worker { host, tombstones, uses_clsact, channels: channels.clone() }, mpsc::channel());
            spawn(name, move || {
                loop {
                    let (job, files) = jobs.recv()?;
                    worker.perform(job, files);
                }
            })?;
            Ok(sender)
        };
        let (deletions, queue) = mpsc::channel();
        let (queue, priority) = (Arc::new(Mutex::new(queue)), Arc::<Priority>::default());
        for _ in 0..DELETERS {
            let (host, queue, channels) = (settings.open_netlink()?, queue.clone(), channels.clone());
            let priority = priority.clone();
            spawn("veth-delete", move || delete_forever(host, &queue, &priority, &channels))?;
        }
        Ok(Self { calls: worker("veth-add")?, checks: worker("veth-check")?, deletions, priority })
    }

    pub fn submit(&self, job: VethJob, files: CallFiles) {
        match job {
            VethJob::Delete(deletion) => _ = self.deletions.send(deletion),
            VethJob::Check(VethCheck { is_urgent: false, .. }) => _ = self.checks.send((job, files)),
            // Tombstones are read on the thread of the probes, so that no listing is older than the last probe.
            _ => _ = self.calls.send((job, files)),
        }
    }
}

struct Worker {
    host: Netlink,
    tombstones: Tombstones,
    uses_clsact: bool,
    channels: Channels,
}

fn refused(error: anyhow::Error) -> Failure {
    Code::KERNEL.because(format!("{error:#}"))
}

impl Worker {
    fn perform(&mut self, job: VethJob, files: CallFiles) {
        let event = match job {
            VethJob::Probe { call, key, index, netns } => {
                let probe = self.probe(call, &key, index, &netns, files.passed.as_deref());
                VethEvent::Probed(key, probe.map_err(refused))
            }
            VethJob::Build { attachment, resume, .. } => {
                let built = self.build(&attachment, resume, files.namespace);
                VethEvent::Built(attachment.key, built.map_err(refused))
            }
            VethJob::Check(check) => {
                let outcome = self.check(&check);
                VethEvent::Checked(check.attachment.key, outcome)
            }
            VethJob::ListTombstones => match self.tombstones.list() {
                tombstones if tombstones.is_empty() => return,
                tombstones => VethEvent::Tombstones(tombstones),
            },
            VethJob::RemoveTombstone(tombstone) => return drop(self.tombstones.remove(&tombstone)),
            VethJob::Delete(_) => return,
        };
        self.channels.tell_state(Event::Veth(event));
    }

    fn probe(
        &mut self,
        call: CallId,
        key: &Key,
        index: Option<u32>,
        path: &str,
        passed: Option<&OwnedFd>,
    ) -> Result<Probe> {
        let has_veth = veth::reclaim(&mut self.host, key, index)?;
        let mut tombstones = self.tombstones.list();
        tombstones.retain(|tombstone| tombstone.key == *key);
        // Left there, the tombstone of an earlier DEL would undo this ADD.
        tombstones.iter().filter(|_| !has_veth).for_each(|tombstone| _ = self.tombstones.remove(tombstone));
        let has_interface = match Namespace::open(path, passed) {
            Ok(mut namespace) => {
                let has_interface = namespace.has_link(&key.ifname)?;
                _ = self.channels.event_loop.send(LoopInput::Opened(call, namespace));
                Ok(has_interface)
            }
            Err(error) => Err(Code::ENVIRONMENT.because(format!("CNI_NETNS: {error:#}"))),
        };
        Ok(Probe { has_veth, has_interface, tombstones })
    }

    fn build(
        &mut self,
        attachment: &Attachment,
        resume: bool,
        namespace: Option<Namespace>,
    ) -> Result<(Attached, u32)> {
        let namespace = namespace.context("the ADD was cancelled")?;
        if !resume {
            let (attached, link) = Veth::create(&mut self.host, namespace, attachment, self.uses_clsact)?;
            return Ok((attached, link.index));
        }
        let mut veth = Veth::open(&mut self.host, attachment)?.context("the veth vanished")?;
        Ok((veth.build(namespace)?, veth.link.index))
    }

    fn check(&mut self, check: &VethCheck) -> CheckOutcome {
        let key = &check.attachment.key;
        match self.try_check(check) {
            Ok(outcome) => outcome,
            // A veth on its way out refuses everything.
            Err(_) if matches!(veth::reclaim(&mut self.host, key, check.index), Ok(false)) => CheckOutcome::Gone,
            Err(error) => CheckOutcome::Refused(format!("{error:#}")),
        }
    }

    fn try_check(&mut self, check: &VethCheck) -> Result<CheckOutcome> {
        if !veth::reclaim(&mut self.host, &check.attachment.key, check.index)? {
            return Ok(CheckOutcome::Gone);
        }
        let mut veth = Veth::open(&mut self.host, &check.attachment)?.context("the veth vanished")?;
        veth.entries_were_deleted = check.lost_neighbour;
        let index = veth.link.index;
        if check.repair {
            return Ok(CheckOutcome::InSync { index, repaired: veth.repair()? });
        }
        Ok(match veth.drift()? {
            Some(drift) => CheckOutcome::Drifted { index, drift },
            None => veth.renew_entries().map(|()| CheckOutcome::InSync { index, repaired: Vec::new() })?,
        })
    }
}

fn delete_forever(
    mut host: Netlink,
    queue: &Mutex<mpsc::Receiver<VethDeletion>>,
    priority: &Priority,
    channels: &Channels,
) -> Result<()> {
    loop {
        let VethDeletion { key, index, addresses } = queue.lock().unwrap_or_else(PoisonError::into_inner).recv()?;
        priority.give_way();
        let outcome = veth::delete(&mut host, &key, index, &addresses).map_err(|error| format!("{error:#}"));
        channels.tell_state(Event::Veth(VethEvent::Deleted(key, outcome)));
    }
}

/// berth's veths. One that was renamed gets its name back.
pub fn list(host: &mut Netlink) -> Result<Vec<FoundVeth>> {
    let mut found = Vec::new();
    for mut link in host.links()?.into_iter().filter(|link| link.kind == "veth") {
        if !is_host_interface(&link.name) {
            let Some(Attachment { key, .. }) = alias::decode(&link.alias, link.mtu) else { continue };
            if host.link(&key.host_interface())?.is_some() {
                continue;
            }
            veth::reclaim(host, &key, Some(link.index))?;
            link.name = key.host_interface();
        }
        found.push(FoundVeth { name: link.name, alias: link.alias, mtu: link.mtu, is_running: link.running });
    }
    Ok(found)
}
