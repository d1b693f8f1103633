//! Tells other nodes which addresses this node's pods have, and holds back a freed one until they have heard.
//!
//! The kubelet reports a pod's addresses late, and leaves them in its status for ever. So where policies pick a pod as
//! a peer, the agent says in a condition when it gets its addresses and when it loses them.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_api::watch::Name;
use berth_policy::network::{Enforcer, KnownPod, Profile};
use berth_proto::attachment::{Key, PodRef};

use super::messages::{AddressWrite, OwnPod};

/// How long after this node has seen an address leave its Pod the other nodes are taken to have seen it too.
pub const COOLDOWN: Duration = Duration::from_secs(2);

struct Cooling {
    key: Key,
    pod: Name,
    /// Of its last pod, if that was known.
    profile: Option<Arc<Profile>>,
    /// Whether that pod had rights, once this has been judged.
    had_rights: Option<bool>,
    until: Option<Instant>,
}

#[derive(Default)]
pub struct Addresses {
    pods: BTreeMap<Name, OwnPod>,
    /// The writes that the watch has not shown yet, each with whether the API has taken it.
    writes: BTreeMap<Name, (AddressWrite, bool)>,
    last_serial: u64,
    /// The Pods whose status may be wrong.
    unchecked: BTreeSet<Name>,
    cooling: BTreeMap<IpAddr, Cooling>,
}

pub fn name_of(pod: &PodRef) -> Name {
    Name::new(&pod.namespace, &pod.name)
}

fn shown(pod: &OwnPod) -> &[IpAddr] {
    pod.shown.as_ref().map_or(&[], |it| &it.addresses)
}

impl Addresses {
    /// The Pod that the runtime means, and not an earlier or later one of that name.
    pub fn pod(&self, pod: &PodRef) -> Option<&OwnPod> {
        self.pods.get(&name_of(pod)).filter(|it| [&it.uid, &it.runtime_uid, ""].contains(&&*pod.uid))
    }

    /// The Pod, if it has never had an address.
    pub fn awaiting_addresses(&self, name: &Name) -> Option<&KnownPod> {
        let pod = self.pods.get(name).filter(|it| !it.has_ended && !it.has_condition)?;
        pod.shown.as_ref().filter(|it| it.addresses.is_empty())
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.pods.keys()
    }

    pub fn set_pod(&mut self, name: &Name, pod: Option<OwnPod>) {
        let is_open = |(write, is_taken): &(AddressWrite, bool)| {
            pod.as_ref()
                .is_some_and(|it| it.uid == write.uid && !it.has_ended && !(*is_taken && shown(it) == write.addresses))
        };
        if !self.writes.get(name).is_some_and(is_open) {
            self.writes.remove(name);
        }
        self.pods.remove(name);
        self.pods.extend(pod.map(|pod| (name.clone(), pod)));
        self.check(name.clone());
    }

    /// A new list shows every write that the API has taken, or what has undone it.
    pub fn see_list(&mut self) {
        self.writes.retain(|_, (_, is_taken)| !*is_taken);
    }

    pub fn see_written(&mut self, serial: u64) {
        self.writes.retain(|name, (write, is_taken)| {
            *is_taken |= write.serial == serial;
            !*is_taken || self.pods.get(name).is_some_and(|pod| shown(pod) != write.addresses)
        });
    }

    pub fn check(&mut self, name: Name) {
        self.unchecked.insert(name);
    }

    pub fn check_all(&mut self) {
        self.unchecked.extend(self.pods.keys().cloned());
    }

    pub fn cool(&mut self, address: IpAddr, key: Key, pod: Name, profile: Option<Arc<Profile>>) {
        self.cooling.insert(address, Cooling { key, pod, profile, had_rights: None, until: None });
    }

    /// Corrects the Pods' statuses. `attached` gives the addresses that a Pod really has, in order.
    pub fn correct(&mut self, enforcer: &Enforcer, attached: impl Fn(&OwnPod) -> Vec<IpAddr>) {
        for name in mem::take(&mut self.unchecked) {
            let Some(pod) = self.pods.get(&name).filter(|pod| !pod.has_ended) else { continue };
            let (wanted, written) = (attached(pod), self.writes.get(&name));
            let said = written.map_or(shown(pod), |(write, _)| &write.addresses);
            // A pod that berth never served may have its addresses from another plugin.
            let is_ours = || !wanted.is_empty() || said.iter().any(|address| self.cooling.contains_key(address));
            let is_peer = || pod.shown.as_ref().is_some_and(|it| enforcer.is_peer(&it.profile));
            if said != wanted && (pod.has_condition || written.is_some() || (is_ours() && is_peer())) {
                self.last_serial += 1;
                let write = AddressWrite { uid: pod.uid.clone(), addresses: wanted, serial: self.last_serial };
                self.writes.insert(name, (write, false));
            }
        }
    }

    pub fn writes(&self) -> BTreeMap<Name, AddressWrite> {
        let open = self.writes.iter().filter(|(_, (_, is_taken))| !is_taken);
        open.map(|(name, (write, _))| (name.clone(), write.clone())).collect()
    }

    /// The addresses that may be used again. Call this only while the kernel has every change so far.
    pub fn take_cooled(&mut self, enforcer: &Enforcer, has_pod_peers: bool, now: Instant) -> Vec<(Key, IpAddr)> {
        let has_cooled = |address: &IpAddr, it: &mut Cooling| {
            let judge = || it.profile.as_ref().is_none_or(|profile| enforcer.is_peer(profile));
            if !has_pod_peers || !*it.had_rights.get_or_insert_with(judge) {
                return true;
            }
            let has_rights = |pod: &OwnPod| pod.shown.as_ref().is_some_and(|it| enforcer.is_peer(&it.profile));
            let is_shown = self.pods.values().any(|pod| shown(pod).contains(address) && has_rights(pod))
                || self.writes.get(&it.pod).is_some_and(|(_, is_taken)| !is_taken);
            it.until = (!is_shown).then(|| it.until.unwrap_or(now + COOLDOWN));
            it.until.is_some_and(|until| until <= now)
        };
        self.cooling.extract_if(.., has_cooled).map(|(address, it)| (it.key, address)).collect()
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        self.cooling.values().filter_map(|it| it.until).filter(|until| *until > now).min()
    }
}
