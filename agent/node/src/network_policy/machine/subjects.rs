//! The pods of this node: who each is, and which rules it gets.

use std::{mem, net::IpAddr, sync::Arc};

use berth_api::watch::Name;
use berth_policy::network::{Enforcer, KnownPod, Needs, Owner, Subject};
use berth_proto::{attachment::PodRef, net::Family};

use super::Machine;
use crate::{
    network_policy::{
        addresses::name_of,
        messages::{Effect, Kind, PodEvent, PolicyEvent, Protection},
    },
    rules::PolicyUpdate,
};

pub struct Attached {
    serial: u64,
    pod: PodRef,
    interface: String,
    addresses: Vec<IpAddr>,
    /// The Pod's UID and what it last showed. This outlasts the Pod object, since the pod may.
    known: Option<(String, Arc<KnownPod>)>,
    /// Whether its ADD waits, so that it has no veth to protect yet.
    waits: bool,
    needs: Needs,
    protection: Option<Protection>,
    is_announced: bool,
}

impl Attached {
    fn is_named(&self, name: &Name) -> bool {
        self.pod.name == name.name && self.pod.namespace == name.namespace
    }

    pub fn is_unknown(&self) -> bool {
        self.known.is_none()
    }
}

impl Machine {
    pub(super) fn see_pod(&mut self, event: PodEvent) {
        match event {
            PodEvent::Attached { key, serial, pod, addresses, waits } => {
                addresses.iter().for_each(|address| self.enforcer.set_local(*address, Some(Owner::Nobody)));
                let (name, interface, needs) = (name_of(&pod), key.host_interface(), Needs::default());
                let (known, protection, is_announced) = (None, None, false);
                let attached =
                    Attached { serial, pod, interface, addresses, known, waits, needs, protection, is_announced };
                self.attached.insert(key.clone(), attached);
                self.unassigned.insert(key);
                self.identify(&name);
                self.addresses.check(name);
            }
            PodEvent::Detached { key, had_veth, cools } => {
                let Some(Attached { pod, interface, addresses, known, .. }) = self.attached.remove(&key) else {
                    return;
                };
                self.enforcer.remove(&interface);
                // An ADD that gave up waiting for its Pod has shown its addresses to no one.
                let (was_seen, profile) = (had_veth || known.is_some(), known.map(|(_, it)| it.profile.clone()));
                for address in addresses {
                    self.enforcer.set_local(address, (cools && was_seen).then_some(Owner::Nobody));
                    if cools && was_seen {
                        self.addresses.cool(address, key.clone(), name_of(&pod), profile.clone());
                    } else if cools {
                        self.effects.push(Effect::Node(PolicyEvent::Cooled(key.clone(), address)));
                    }
                }
                self.addresses.check(name_of(&pod));
            }
        }
    }

    /// Gives the attachments of a pod what the watch shows of it.
    pub(super) fn identify(&mut self, name: &Name) {
        for (key, attached) in self.attached.iter_mut().filter(|(_, it)| it.is_named(name)) {
            let Some((own, shown)) = self.addresses.pod(&attached.pod).and_then(|it| Some((it, it.shown.as_ref()?)))
            else {
                continue;
            };
            // Where the runtime gave no UID, the first Pod of the name is the one. A static pod's mirror may be replaced.
            let old = attached.known.as_ref();
            if old.is_some_and(|(uid, it)| *uid != own.runtime_uid || it.profile == shown.profile) {
                continue;
            }
            self.may_forbid_flows |= old.is_some();
            let known = Arc::new(shown.clone());
            attached.addresses.iter().for_each(|it| self.enforcer.set_local(*it, Some(Owner::Pod(known.clone()))));
            attached.known = Some((own.runtime_uid.clone(), known));
            self.unassigned.insert(key.clone());
        }
    }

    /// Has the rules of these namespaces' pods made again, and every Pod's status checked.
    pub(super) fn review(&mut self, concerns: impl Fn(&str) -> bool) {
        self.unprepared.extend(self.addresses.names().filter(|it| concerns(&it.namespace)).cloned());
        self.unassigned
            .extend(self.attached.iter().filter(|(_, it)| concerns(&it.pod.namespace)).map(|(key, _)| key.clone()));
        self.addresses.check_all();
    }

    /// Returns whether every running pod has the rules that it should have.
    pub(super) fn assign(&mut self, is_active: bool) -> bool {
        let listed = self.listed();
        for key in mem::take(&mut self.unassigned) {
            let Some(attached) = self.attached.get_mut(&key) else { continue };
            let (Enforcer { policies, .. }, namespace) = (&self.enforcer, &attached.pod.namespace);
            let covered = self.coverage.as_ref().map_or([false; 2], |it| it.directions(namespace));
            let is_placed =
                !policies.has_cluster_policies() || self.enforcer.directory().namespace(namespace).is_some();
            let (subject, is_closed) = match &attached.known {
                Some((_, pod)) if is_active && is_placed => {
                    (Subject::Known { profile: &pod.profile, addresses: &attached.addresses }, false)
                }
                _ => (Subject::Unknown(covered), covered.contains(&true)),
            };
            if is_closed && attached.waits {
                continue;
            }
            let (needs, isolation) = self.enforcer.assign(&attached.interface, subject, listed);
            let protection = isolation.map(|isolation| match isolation.directions() {
                Some(_) => Protection::Selected { isolation, audits: self.rules.audits },
                None if is_closed && !self.rules.audits => Protection::Closed,
                None => Protection::Open,
            });
            // The rules that it keeps meanwhile still draw on their lists.
            attached.needs = if protection.is_some() { needs } else { needs.and(attached.needs) };
            if protection.is_some() && protection != attached.protection {
                (attached.protection, attached.is_announced, attached.waits) = (protection, false, false);
                self.unprepared.insert(name_of(&attached.pod));
            }
        }
        self.attached.values().all(|it| it.waits || it.needs.and(listed) == listed)
    }

    /// A Pod is bound well before its ADD, which then has only to name its veth.
    pub(super) fn prepare(&mut self, is_active: bool) {
        let listed = self.listed();
        // The next pod most likely gets the same families as any other.
        let both = Family::BOTH.map(Family::far_away);
        let addresses = self.attached.values().next().map_or(&both[..], |it| &it.addresses);
        for name in mem::take(&mut self.unprepared) {
            let is_attached = || self.attached.values().any(|it| it.is_named(&name) && !it.waits);
            let pod = self.addresses.awaiting_addresses(&name).filter(|_| is_active && !is_attached());
            let subject = pod.map(|pod| Subject::Known { profile: &pod.profile, addresses });
            let needs = self.enforcer.expect(&name.to_string(), subject, listed);
            self.expected.remove(&name);
            self.expected.extend(subject.map(|_| (name, needs)));
        }
    }

    fn listed(&self) -> Needs {
        Needs { pods: self.lists.has(Kind::Pods), nodes: self.lists.has(Kind::Nodes) }
    }

    pub(super) fn take_protections(&mut self) -> Vec<PolicyEvent> {
        let news = self.attached.iter_mut().filter(|(_, it)| !it.is_announced).filter_map(|(key, it)| {
            let protection = it.protection.clone()?;
            it.is_announced = true;
            Some(PolicyEvent::Protected { key: key.clone(), serial: it.serial, protection })
        });
        news.collect()
    }

    /// The lists that the pods' rules draw on, and whether a policy selects any pod.
    pub(super) fn needs(&self) -> (Needs, bool) {
        let needs = self.attached.values().fold(Needs::default(), |all, it| all.and(it.needs));
        (needs, self.attached.values().any(|it| matches!(it.protection, Some(Protection::Selected { .. }))))
    }

    /// For running pods whose rules were lost while no agent ran. The API may not answer for a long time.
    pub(super) fn close_covered_pods(&mut self) {
        let Some(coverage) = self.coverage.clone() else { return };
        let mut stopgap = Enforcer::default();
        for Attached { interface, pod, .. } in self.attached.values() {
            stopgap.assign(interface, Subject::Unknown(coverage.directions(&pod.namespace)), Needs::default());
        }
        let delta = stopgap.take_delta();
        if !delta.interfaces.is_empty() {
            self.send(PolicyUpdate::Whole(self.rules, delta));
        }
    }

    pub(super) fn correct_addresses(&mut self) {
        self.addresses.correct(&self.enforcer, |pod| {
            let is_its = |it: &&Attached| it.known.as_ref().is_some_and(|(uid, _)| *uid == pod.runtime_uid);
            let mut addresses: Vec<_> =
                self.attached.values().filter(is_its).flat_map(|it| it.addresses.clone()).collect();
            addresses.sort_unstable();
            addresses
        });
    }
}
