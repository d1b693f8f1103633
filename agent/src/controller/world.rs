//! What the controller knows of the cluster: its watches, and the answers to its own writes.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use kube::{api::DynamicObject, runtime::watcher::Event};
use serde::de::DeserializeOwned;

use super::{
    facts::{self, Mirror, NodeFacts, PodFacts, SetFacts},
    step::{Kind, Meta},
};
use crate::{
    cluster::api::{Address, IPAMClaim, IPAllocation, IPClaim, IPClass, IPPool, Purpose},
    ipam::scope::Scope,
};

/// Releases remembered per pool.
const MAX_RESTING: usize = 256;

/// The objects of one kind, by namespace and name.
pub struct Table<T> {
    read: fn(DynamicObject) -> Option<T>,
    items: BTreeMap<String, BTreeMap<String, (u64, T)>>,
    /// The latest version that the watch has passed.
    watched: u64,
    /// During a list: what it has shown so far.
    listed: BTreeSet<(String, String)>,
    is_listed: bool,
    /// What the last event took away.
    removed: Vec<T>,
}

fn version(object: &DynamicObject) -> u64 {
    object.metadata.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn typed<T: DeserializeOwned>(object: DynamicObject) -> Option<T> {
    let name = object.metadata.name().to_owned();
    serde_json::to_value(object)
        .and_then(serde_json::from_value)
        .inspect_err(|error| tracing::warn!("ignoring {name}: {error}"))
        .ok()
}

impl<T> Table<T> {
    fn new(read: fn(DynamicObject) -> Option<T>) -> Self {
        let (items, listed, removed) = Default::default();
        Self { read, items, watched: 0, listed, is_listed: false, removed }
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&T> {
        self.items.get(namespace)?.get(name).map(|(_, item)| item)
    }

    /// For a kind with no namespace.
    pub fn named(&self, name: &str) -> Option<&T> {
        self.get("", name)
    }

    /// Each with its name.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &T)> {
        self.items.values().flatten().map(|(name, (_, item))| (name.as_str(), item))
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.entries().map(|(_, item)| item)
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    fn remove(&mut self, namespace: &str, name: &str) -> bool {
        let Some(items) = self.items.get_mut(namespace) else { return false };
        let old = items.remove(name);
        if items.is_empty() {
            self.items.remove(namespace);
        }
        old.map(|(_, item)| self.removed.push(item)).is_some()
    }
}

/// A [`Table`] of any kind. Each method returns whether a plan could now differ.
trait Cache {
    fn put(&mut self, object: DynamicObject) -> bool;
    fn see(&mut self, event: Event<DynamicObject>) -> bool;
    fn watched(&self) -> u64;
    fn is_listed(&self) -> bool;
}

impl<T: PartialEq> Cache for Table<T> {
    fn put(&mut self, mut object: DynamicObject) -> bool {
        object.metadata.managed_fields = None;
        let (namespace, name) = (object.metadata.namespace().to_owned(), object.metadata.name().to_owned());
        let version = version(&object);
        let old = self.items.get(&namespace).and_then(|items| items.get(&name));
        if old.is_some_and(|(known, _)| *known >= version) {
            return false;
        }
        let Some(item) = (self.read)(object) else { return self.remove(&namespace, &name) };
        let has_changed = old.is_none_or(|(_, old)| *old != item);
        self.items.entry(namespace).or_default().insert(name, (version, item));
        has_changed
    }

    fn see(&mut self, event: Event<DynamicObject>) -> bool {
        self.removed.clear();
        if let Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) = &event {
            self.watched = self.watched.max(version(object));
        }
        match event {
            Event::Init => {
                self.listed.clear();
                false
            }
            Event::InitApply(object) => {
                self.listed.insert((object.metadata.namespace().into(), object.metadata.name().into()));
                self.put(object);
                false
            }
            Event::InitDone => {
                let ids =
                    self.items.iter().flat_map(|(space, items)| items.keys().map(|it| (space.clone(), it.clone())));
                let known: BTreeSet<_> = ids.collect();
                for (namespace, name) in known.difference(&std::mem::take(&mut self.listed)) {
                    self.remove(namespace, name);
                }
                self.is_listed = true;
                true
            }
            Event::Apply(object) => self.put(object),
            Event::Delete(object) => {
                let (namespace, name) = (object.metadata.namespace(), object.metadata.name());
                let known = self.items.get(namespace).and_then(|items| items.get(name));
                known.is_some_and(|(known, _)| *known <= version(&object)) && self.remove(namespace, name)
            }
        }
    }

    fn watched(&self) -> u64 {
        self.watched
    }

    fn is_listed(&self) -> bool {
        self.is_listed
    }
}

pub struct World {
    pub classes: Table<IPClass>,
    pub pools: Table<IPPool>,
    pub claims: Table<IPClaim>,
    pub allocations: Table<IPAllocation>,
    pub ipam_claims: Table<IPAMClaim>,
    pub mirrors: Table<Mirror>,
    pub service_ranges: Table<Vec<IpNet>>,
    /// Their labels.
    pub namespaces: Table<Scope>,
    pub nodes: Table<NodeFacts>,
    pub pods: Table<PodFacts>,
    pub sets: Table<SetFacts>,
    /// By pool, oldest first.
    released: BTreeMap<String, Vec<Address>>,
}

impl Default for World {
    fn default() -> Self {
        Self {
            classes: Table::new(typed),
            pools: Table::new(typed),
            claims: Table::new(typed),
            allocations: Table::new(typed),
            ipam_claims: Table::new(typed),
            mirrors: Table::new(Mirror::read),
            service_ranges: Table::new(facts::service_ranges),
            namespaces: Table::new(|object| Some(object.metadata.labels.unwrap_or_default())),
            nodes: Table::new(NodeFacts::read),
            pods: Table::new(PodFacts::read),
            sets: Table::new(SetFacts::read),
            released: BTreeMap::new(),
        }
    }
}

impl World {
    fn table(&mut self, kind: Kind) -> &mut dyn Cache {
        match kind {
            Kind::Class => &mut self.classes,
            Kind::Pool => &mut self.pools,
            Kind::Claim => &mut self.claims,
            Kind::Allocation => &mut self.allocations,
            Kind::IpamClaim => &mut self.ipam_claims,
            Kind::Mirror => &mut self.mirrors,
            Kind::ServiceRange => &mut self.service_ranges,
            Kind::Namespace => &mut self.namespaces,
            Kind::Node => &mut self.nodes,
            Kind::Pod => &mut self.pods,
            Kind::StatefulSet => &mut self.sets,
        }
    }

    /// Returns whether a plan could now differ.
    pub fn see(&mut self, kind: Kind, event: Event<DynamicObject>) -> bool {
        let has_changed = self.table(kind).see(event);
        for pool in std::mem::take(&mut self.pools.removed) {
            self.released.remove(pool.metadata.name());
        }
        for IPAllocation { spec, .. } in std::mem::take(&mut self.allocations.removed) {
            if let Some(pool) = self.pools.named(&spec.pool).filter(|_| spec.purpose != Purpose::Reservation) {
                let mut released = self.released(pool).to_vec();
                released.retain(|address| *address != spec.address);
                released.push(spec.address);
                released.drain(..released.len().saturating_sub(MAX_RESTING));
                self.released.insert(spec.pool, released);
            }
        }
        has_changed
    }

    /// Takes the answer to a write, unless the watch is past it and so may have seen the object go.
    pub fn wrote(&mut self, kind: Kind, object: DynamicObject) {
        let table = self.table(kind);
        if version(&object) > table.watched() {
            table.put(object);
        }
    }

    pub fn is_listed(&mut self) -> bool {
        Kind::ALL.into_iter().all(|kind| self.table(kind).is_listed())
    }

    /// A pool's latest releases, oldest first. Its status carries them from one controller to the next.
    pub fn released<'a>(&'a self, pool: &'a IPPool) -> &'a [Address] {
        let stored = pool.status.as_ref().map(|status| &status.resting);
        self.released.get(pool.metadata.name()).or(stored).map_or(&[], Vec::as_slice)
    }
}
