//! Keeps the kernel and the ledger in agreement: at the start, and on every notification.

use std::time::{Duration, Instant};

use anyhow::Result;
use berth_dataplane::netlink::{
    Link,
    monitor::Change,
    veth::{self, Veth},
};
use berth_ipam::Ledger;
use berth_proto::{
    alias,
    attachment::{Attachment, Key, is_host_interface},
    condition::State,
    kernel::{Item, Neighbour, Route},
    net::is_host,
    reason::Reason,
    status::Drift,
    tombstones::Tombstone,
};

use crate::{
    Board, fast_path,
    mender::{Mender, RETRY},
    owner::{Owner, Task},
};

/// Another program's changes come in bursts, and a survey reads every link.
const SETTLE: Duration = Duration::from_millis(40);
/// How long another plugin may take to give a new veth its address.
const FOREIGN_SETUP: Duration = Duration::from_secs(5);

fn show(board: &Board, ledger: &Ledger, attachment: &Attachment, programmed: Option<State>) {
    let allocated = ledger.stranded(attachment).map_or(State::yes(Reason::Stored, ""), |address| {
        State::no(Reason::BlockWithdrawn, format!("{address} is outside this node's blocks now; replace the pod"))
    });
    board.set_attachment(attachment, &allocated, programmed);
}

impl Owner {
    pub(super) fn show(&self, attachment: &Attachment, programmed: Option<State>) {
        show(&self.board, &self.ledger, attachment, programmed);
    }

    /// Takes the kernel's word for which attachments are live.
    pub(super) fn recover(&mut self) -> Result<()> {
        let mut links = self.host.links()?;
        for link in &mut links {
            if let Some(recorded) =
                alias::decode(&link.alias, link.mtu).filter(|_| link.kind == "veth" && !is_host_interface(&link.name))
                && self.host.link(&recorded.key.host_interface())?.is_none()
            {
                veth::reclaim(&mut self.host, &recorded.key, Some(link.index))?;
                link.name = recorded.key.host_interface();
            }
        }
        links.retain(|link| is_host_interface(&link.name) && link.kind == "veth");
        let stored: std::collections::BTreeMap<String, &Attachment> =
            self.ledger.attachments().map(|attachment| (attachment.key.host_interface(), attachment)).collect();
        let (mut live, mut doomed) = (Vec::new(), Vec::new());
        for link in links {
            let recorded = alias::decode(&link.alias, link.mtu).filter(|it| it.key.host_interface() == link.name);
            match recorded.or_else(|| stored.get(&link.name).map(|stored| (*stored).clone())) {
                Some(attachment) => live.push(attachment),
                // An ADD that was cut short before it set the alias, and so before any address.
                None if link.alias.is_empty() && !link.running => doomed.push(link.name),
                None => self.board.warn(
                    None,
                    Reason::UnknownLink,
                    &format!("{} has no record, and is left alone", link.name),
                ),
            }
        }
        for (attachment, conflict) in self.ledger.recover(live) {
            self.board.pod_failed(
                attachment.sandbox.pod.as_ref(),
                Reason::LinkGone,
                &format!("cut off {attachment}: {conflict}"),
            );
            doomed.push(attachment.key.host_interface());
        }
        Ok(doomed.iter().try_for_each(|name| self.host.delete_link(name))?)
    }

    /// Takes over what an agent of another release or `--route-protocol` made. None of it counts as a repair.
    pub(super) fn adopt(&mut self) -> Result<()> {
        for (item, outcome) in self.host.adopt()? {
            match outcome {
                Ok(()) => tracing::debug!("adopted {item}"),
                Err(error) => tracing::warn!("cannot give {item} the present route protocol: {error}"),
            }
        }
        for attachment in self.ledger.attachments() {
            // What fails here shows as drift in a moment.
            if let Ok(Some(mut veth)) = Veth::open(&mut self.host, attachment) {
                _ = veth.upgrade();
            }
        }
        Ok(())
    }

    /// Starts the removals that the plugin asked for while the agent was away. Returns those requests.
    pub(super) fn obey_tombstones(&mut self) -> Vec<Tombstone> {
        let tombstones = self.tombstones.list();
        for tombstone in &tombstones {
            if self.ledger.get(&tombstone.key).is_some_and(|attachment| tombstone.covers(attachment)) {
                // The file stays until the veth has gone, in case of a crash meanwhile.
                self.remove(&tombstone.key);
            } else if let Err(error) = self.tombstones.remove(tombstone) {
                tracing::debug!("cannot remove the tombstone of {}: {error}", tombstone.key);
            }
        }
        tombstones
    }

    /// Reads one attachment back, and repairs or collects it.
    pub(super) fn reconcile(&mut self, key: &Key) {
        let Some(attachment) = self.ledger.get(key).filter(|_| !self.removing.contains(key)).cloned() else { return };
        let is_known = self.live.contains_key(key);
        let Self { host, board, ledger, live, .. } = self;
        let mut outcome = State::in_sync();
        let mut check = || -> Result<_> {
            let Some(mut veth) = Veth::open(host, &attachment)? else { return Ok(None) };
            veth.entries_were_deleted =
                live.get_mut(key).is_some_and(|it| std::mem::take(&mut it.entries_were_deleted));
            let Some(drift) = veth.drift()? else {
                veth.renew_entries()?;
                return Ok(Some((veth.link, Ok(()))));
            };
            // The last word waits until it is known whether the veth is merely on its way out.
            let mut publish = |state: State| match state.reason {
                Reason::Drifted => show(board, ledger, &attachment, Some(state)),
                _ => outcome = state,
            };
            let damper = &mut live.entry(key.clone()).or_default().damper;
            let mender = Mender { board, damper, pod: attachment.sandbox.pod.as_ref(), show: &mut publish };
            let mended = mender.mend(Some(&drift), || veth.repair());
            Ok(Some((veth.link, mended)))
        };
        let retry = match check() {
            Ok(Some((link, mended))) => {
                self.show(&attachment, None);
                self.track(&attachment, &link);
                mended.err()
            }
            Ok(None) if matches!(self.has_veth(key), Ok(false)) => return self.collect(&attachment, is_known),
            Ok(None) => return self.agenda.after(Task::Attachment(key.clone()), SETTLE),
            Err(error) => {
                outcome = State::refused(&error);
                Some(Instant::now() + RETRY)
            }
        };
        if let Some(due) = retry {
            if matches!(self.has_veth(key), Ok(false)) {
                return self.collect(&attachment, is_known);
            }
            self.agenda.at(Task::Attachment(key.clone()), due);
        }
        self.show(&attachment, Some(outcome));
    }

    pub(super) fn has_veth(&mut self, key: &Key) -> Result<bool> {
        let index = self.index_of(key);
        veth::reclaim(&mut self.host, key, index)
    }

    pub(super) fn index_of(&self, key: &Key) -> Option<u32> {
        self.live.get(key).map(|live| live.index).filter(|index| *index != 0)
    }

    fn collect(&mut self, attachment: &Attachment, tell: bool) {
        self.forget(&attachment.key);
        if tell {
            let message = format!("the veth of {attachment} went without a DEL, so its addresses are free again");
            self.board.pod_failed(attachment.sandbox.pod.as_ref(), Reason::LinkGone, &message);
        }
    }

    /// Notes where the veth is, so that notifications lead to it, and has the fast path look at it.
    pub(super) fn track(&mut self, attachment: &Attachment, link: &Link) {
        let live = self.live.entry(attachment.key.clone()).or_default();
        self.by_index.remove(&live.index);
        live.index = link.index;
        self.by_index.insert(link.index, attachment.key.clone());
        let pod = fast_path::Pod { key: attachment.key.clone(), barred: attachment.sandbox.barred() };
        _ = self.out.fast_path.send(fast_path::Message::Pod(link.index, pod));
    }

    /// Returns whether the device is a pod's.
    fn check_device(&mut self, index: u32) -> bool {
        let Some(key) = self.by_index.get(&index) else { return false };
        let not_before = self.live.get(key).and_then(|live| live.quiet_until).unwrap_or_else(Instant::now);
        self.agenda.at(Task::Attachment(key.clone()), not_before.max(Instant::now()));
        true
    }

    /// Schedules a look at whatever the change may concern.
    pub(super) fn notice(&mut self, change: Change) {
        match change {
            Change::Overflow => {
                self.board
                    .repaired(None, &Drift { kind: "resync", what: "whatever lost notifications were about".into() });
                self.check_everything();
            }
            Change::VethGone(index) => match self.by_index.get(&index).filter(|key| self.removing.contains(key)) {
                Some(key) => self.finish_removal_early(key.clone()),
                None => _ = self.check_device(index),
            },
            Change::Link { index, is_pod } if is_pod || self.by_index.contains_key(&index) => {
                _ = self.check_device(index)
            }
            Change::Link { index, .. } => {
                if !self.routing.knows(index) {
                    self.resurvey_until = Instant::now() + FOREIGN_SETUP;
                }
                self.notice_device(index, true);
            }
            Change::Address { index, present } if self.routing.knows(index) => self.notice_device(index, !present),
            Change::Address { index, present: false } => _ = self.check_device(index),
            Change::Shaping(index) => _ = self.out.fast_path.send(fast_path::Message::Check(index)),
            Change::Sysctl(index) => {
                if !self.check_device(index as u32) && (index < 0 || self.routing.knows(index as u32)) {
                    self.routing.keep_sysctls();
                    // It may be the reverse-path filter, which the routes depend on.
                    self.agenda.after(Task::Host, SETTLE);
                }
            }
            Change::Item { item, present } if self.routing.disagrees(&item, present) => {
                self.agenda.after(Task::Routes, SETTLE)
            }
            Change::Item {
                item: Item::Neighbour(Neighbour { device, .. }) | Item::Route(Route { device: Some(device), .. }),
                ..
            } => {
                self.check_device(device);
            }
            Change::Resolved(device) | Change::EntryDeleted(device) if self.routing.is_tunnel(device) => {
                self.agenda.after(Task::Routes, SETTLE)
            }
            Change::EntryDeleted(device) => {
                if let Some(live) = self.by_index.get(&device).and_then(|key| self.live.get_mut(key)) {
                    live.entries_were_deleted = true;
                    self.check_device(device);
                }
            }
            Change::ForeignRoute(route) => {
                if let Some(key) = self.ledger.holder(route.to.addr()).filter(|_| is_host(&route.to)) {
                    self.agenda.soon(Task::Attachment(key.clone()));
                }
                if self.routing.mesh.covers(&route.to) {
                    self.agenda.after(Task::Routes, SETTLE);
                }
                self.board.revoke_leases();
                self.agenda.after(Task::Host, SETTLE);
            }
            Change::ForeignRule => {
                self.board.revoke_leases();
                self.agenda.after(Task::Host, SETTLE);
            }
            Change::Address { .. } | Change::Item { .. } | Change::Resolved(_) => {}
        }
    }

    /// IPv4 routes go without a notification when their device goes down or loses an address.
    fn notice_device(&mut self, index: u32, may_lose_routes: bool) {
        self.agenda.after(Task::Host, SETTLE);
        if may_lose_routes && self.routing.uplinks().contains(&index) {
            self.board.revoke_leases();
            self.agenda.after(Task::Routes, SETTLE);
        }
    }
}
