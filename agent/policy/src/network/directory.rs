//! Who has each address, and the labels of namespaces and nodes.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use super::{
    labels::{Labels, Selector},
    model::{Namespaces, PodSelector, Profile, Workload},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownPod {
    /// `namespace/name`.
    pub name: Arc<str>,
    pub profile: Arc<Profile>,
    pub addresses: Box<[IpAddr]>,
    /// When it got them, in seconds. If two pods show one address, the later has it.
    pub since: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownNode {
    pub labels: Labels,
    pub addresses: Vec<IpAddr>,
}

/// What this node knows of one of its own addresses. That counts for more than what the API shows.
#[derive(Clone, Debug)]
pub enum Owner {
    Pod(Arc<KnownPod>),
    /// It has been freed, or its pod is unknown.
    Nobody,
}

/// An address, with the profile that it had and the one that it has now.
pub(super) type Handover = (IpAddr, [Option<Arc<Profile>>; 2]);

#[derive(Debug, Default)]
pub struct Directory {
    namespaces: BTreeMap<String, Labels>,
    pub(super) nodes: BTreeMap<String, KnownNode>,
    pods: BTreeMap<Arc<str>, Arc<KnownPod>>,
    /// Every pod that shows an address. The second part of the key tells them apart.
    shown: BTreeMap<(IpAddr, u32), Arc<KnownPod>>,
    local: BTreeMap<IpAddr, Owner>,
    /// The addresses of each profile, in order. Selectors are tried on these, of which there are far fewer than pods.
    by_profile: BTreeMap<Arc<Profile>, Vec<IpAddr>>,
}

impl Directory {
    pub fn namespace(&self, name: &str) -> Option<&Labels> {
        self.namespaces.get(name)
    }

    pub fn namespace_names(&self) -> impl Iterator<Item = &str> {
        self.namespaces.keys().map(String::as_str)
    }

    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.keys().map(String::as_str)
    }

    pub fn pod_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.pods.keys()
    }

    pub(super) fn pod(&self, name: &str) -> Option<&KnownPod> {
        self.pods.get(name).map(Arc::as_ref)
    }

    pub fn owner(&self, address: IpAddr) -> Option<&KnownPod> {
        match self.local.get(&address) {
            Some(Owner::Pod(pod)) => Some(pod),
            Some(Owner::Nobody) => None,
            None => self.showing(address).map(|(_, pod)| &**pod).max_by_key(|pod| (pod.since, &pod.name)),
        }
    }

    fn showing(&self, address: IpAddr) -> impl DoubleEndedIterator<Item = (&(IpAddr, u32), &Arc<KnownPod>)> {
        self.shown.range((address, 0)..=(address, u32::MAX))
    }

    pub(super) fn workload<'a>(&'a self, profile: &'a Profile) -> Workload<'a> {
        Workload { profile, namespace_labels: self.namespace(&profile.namespace) }
    }

    pub(super) fn node_addresses(&self, selector: &Selector) -> impl Iterator<Item = IpAddr> {
        self.nodes
            .values()
            .filter(|node| selector.matches(&node.labels))
            .flat_map(|node| node.addresses.iter().copied())
    }

    pub(super) fn in_namespace<'a>(&'a self, name: &str) -> impl Iterator<Item = (&'a Profile, &'a [IpAddr])> {
        let first = Profile { namespace: name.into(), ..Profile::default() };
        let from_there = self.by_profile.range::<Profile, _>(first..).map(|(profile, all)| (&**profile, &**all));
        from_there.take_while(move |(profile, _)| *profile.namespace == *name)
    }

    /// The profiles that the selector matches, each with its addresses.
    pub(super) fn selected(&self, selector: &PodSelector) -> Vec<(&Profile, &[IpAddr])> {
        let pods = |(profile, _): &(&Profile, _)| selector.pods.matches(&profile.labels);
        let names: Vec<&str> = match &selector.namespaces {
            Namespaces::One(name) => vec![name],
            Namespaces::Matching(any) if any.matches_all() => {
                return self.by_profile.iter().map(|(profile, all)| (&**profile, &**all)).filter(pods).collect();
            }
            Namespaces::Matching(some) => {
                self.namespaces.iter().filter(|(_, labels)| some.matches(labels)).map(|(name, _)| &**name).collect()
            }
        };
        names.into_iter().flat_map(|name| self.in_namespace(name)).filter(pods).collect()
    }

    /// Returns the labels that it had.
    pub(super) fn set_namespace(&mut self, name: &str, labels: Option<Labels>) -> Option<Labels> {
        match labels {
            Some(labels) => self.namespaces.insert(name.into(), labels),
            None => self.namespaces.remove(name),
        }
    }

    pub(super) fn set_pod(&mut self, name: &str, pod: Option<KnownPod>) -> Vec<Handover> {
        let mut addresses: Vec<_> =
            self.pod(name).into_iter().chain(&pod).flat_map(|it| it.addresses.clone()).collect();
        addresses.sort_unstable();
        addresses.dedup();
        self.hand_over(&addresses, |directory| {
            if let Some(old) = directory.pods.remove(name) {
                for &address in &old.addresses {
                    let key = directory.showing(address).find(|(_, it)| Arc::ptr_eq(it, &old)).map(|(key, _)| *key);
                    key.and_then(|key| directory.shown.remove(&key));
                }
            }
            let Some(pod) = pod else { return };
            let shared = directory.by_profile.get_key_value(&pod.profile).map(|(profile, _)| profile.clone());
            let pod = Arc::new(KnownPod { profile: shared.unwrap_or(pod.profile), ..pod });
            for &address in &pod.addresses {
                let place = directory.showing(address).next_back().map_or(0, |((_, last), _)| last.wrapping_add(1));
                directory.shown.insert((address, place), pod.clone());
            }
            directory.pods.insert(pod.name.clone(), pod);
        })
    }

    /// With None, the API decides again.
    pub(super) fn set_local(&mut self, address: IpAddr, owner: Option<Owner>) -> Vec<Handover> {
        self.hand_over(&[address], |directory| match owner {
            Some(owner) => _ = directory.local.insert(address, owner),
            None => _ = directory.local.remove(&address),
        })
    }

    fn hand_over(&mut self, addresses: &[IpAddr], change: impl FnOnce(&mut Self)) -> Vec<Handover> {
        let profile = |directory: &Self, address| directory.owner(address).map(|pod| pod.profile.clone());
        let before: Vec<_> = addresses.iter().map(|&address| (address, profile(self, address))).collect();
        change(self);
        let both = before.into_iter().map(|(address, old)| (address, [old, profile(self, address)]));
        let handovers: Vec<Handover> = both.filter(|(_, [old, new])| old != new).collect();
        for (address, [old, new]) in &handovers {
            if let Some((old, all)) = old.as_ref().and_then(|old| Some((old, self.by_profile.get_mut(old)?))) {
                _ = all.binary_search(address).map(|at| all.remove(at));
                if all.is_empty() {
                    self.by_profile.remove(old);
                }
            }
            if let Some(all) = new.clone().map(|new| self.by_profile.entry(new).or_default()) {
                all.insert(all.partition_point(|it| it < address), *address);
            }
        }
        handovers
    }
}
