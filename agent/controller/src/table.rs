//! A cache of one kind, which keeps only what it is asked to read from each object.

use std::collections::{BTreeMap, BTreeSet};

use kube::{
    api::{DynamicObject, ObjectMeta},
    runtime::watcher::Event,
};
use serde::de::DeserializeOwned;

use crate::step::Meta;

/// The objects of one kind, by namespace and name.
pub struct Table<T> {
    read: fn(&DynamicObject) -> Option<T>,
    items: BTreeMap<String, BTreeMap<String, (u64, T)>>,
    /// The latest version that the watch has passed.
    watched: u64,
    /// During a list: what it has shown so far.
    listed: BTreeSet<(String, String)>,
    is_listed: bool,
    /// What the last event took away.
    pub removed: Vec<T>,
}

fn version(object: &DynamicObject) -> u64 {
    object.metadata.resource_version.as_ref().and_then(|text| text.parse().ok()).unwrap_or_default()
}

pub fn typed<T: DeserializeOwned>(object: &DynamicObject) -> Option<T> {
    let name = object.metadata.name();
    serde_json::to_value(object)
        .and_then(serde_json::from_value)
        .inspect_err(|error| tracing::warn!("ignoring {name}: {error}"))
        .ok()
}

impl<T> Table<T> {
    pub fn new(read: fn(&DynamicObject) -> Option<T>) -> Self {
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

    /// What a write to the object must compare. Its version moves on even while its item stays the same.
    pub fn meta(&self, namespace: &str, name: &str) -> Option<ObjectMeta> {
        let (version, _) = self.items.get(namespace)?.get(name)?;
        let (name, namespace) = (Some(name.into()), Some(namespace.into()));
        Some(ObjectMeta { name, namespace, resource_version: Some(version.to_string()), ..ObjectMeta::default() })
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

/// A [`Table`] of any kind.
pub trait Cache {
    /// Returns whether a plan could now differ.
    fn see(&mut self, event: &Event<DynamicObject>) -> bool;
    /// Takes the answer to a write, unless the watch is past it and so may have seen the object go.
    fn wrote(&mut self, object: &DynamicObject);
    fn is_listed(&self) -> bool;
}

impl<T: PartialEq> Table<T> {
    fn put(&mut self, object: &DynamicObject) -> bool {
        let (namespace, name) = (object.metadata.namespace().to_owned(), object.metadata.name().to_owned());
        let version = version(object);
        let old = self.items.get(&namespace).and_then(|items| items.get(&name));
        if old.is_some_and(|(known, _)| *known >= version) {
            return false;
        }
        let Some(item) = (self.read)(object) else { return self.remove(&namespace, &name) };
        let has_changed = old.is_none_or(|(_, old)| *old != item);
        self.items.entry(namespace).or_default().insert(name, (version, item));
        has_changed
    }
}

impl<T: PartialEq> Cache for Table<T> {
    fn see(&mut self, event: &Event<DynamicObject>) -> bool {
        self.removed.clear();
        if let Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) = event {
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
                known.is_some_and(|(known, _)| *known <= version(object)) && self.remove(namespace, name)
            }
        }
    }

    fn wrote(&mut self, object: &DynamicObject) {
        if version(object) > self.watched {
            self.put(object);
        }
    }

    fn is_listed(&self) -> bool {
        self.is_listed
    }
}
