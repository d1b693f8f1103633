//! What is kept of the objects of one kind.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::watch::{Listing, Name};
use kube::api::ObjectMeta;

/// An item, after the version of the object that it was read from.
pub type Versioned<T> = (u64, T);

pub struct Store<T> {
    /// By namespace and name.
    items: BTreeMap<String, BTreeMap<String, Versioned<T>>>,
    /// Objects that exist but cannot be decoded. Their items, if any, are from before that.
    pub unreadable: BTreeSet<Name>,
    /// The latest version that the watch has passed. None before the first list.
    watched: Option<u64>,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), unreadable: BTreeSet::new(), watched: None }
    }
}

impl<T> Store<T> {
    fn entry(&self, namespace: &str, name: &str) -> Option<&Versioned<T>> {
        self.items.get(namespace)?.get(name)
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<&T> {
        self.entry(namespace, name).map(|(_, item)| item)
    }

    pub fn at(&self, name: &Name) -> Option<&T> {
        self.get(&name.namespace, &name.name)
    }

    /// For a kind with no namespace.
    pub fn named(&self, name: &str) -> Option<&T> {
        self.get("", name)
    }

    /// For a kind with no namespace.
    pub fn is_unreadable(&self, name: &str) -> bool {
        self.unreadable.iter().any(|it| it.name == name)
    }

    /// What a write to the object must compare. Its version moves on even while its item stays the same.
    pub fn metadata(&self, namespace: &str, name: &str) -> Option<ObjectMeta> {
        let (version, _) = self.entry(namespace, name)?;
        let (name, namespace) = (Some(name.into()), Some(namespace.into()));
        Some(ObjectMeta { name, namespace, resource_version: Some(version.to_string()), ..ObjectMeta::default() })
    }

    pub fn entries(&self) -> impl Iterator<Item = (Name, &T)> {
        let spaces = self.items.iter();
        spaces.flat_map(|(namespace, items)| items.iter().map(|(name, (_, item))| (Name::new(namespace, name), item)))
    }

    /// For a kind with no namespace.
    pub fn by_name(&self) -> impl Iterator<Item = (&str, &T)> {
        self.items.values().flatten().map(|(name, (_, item))| (name.as_str(), item))
    }

    /// The items of a namespace whose names start with `prefix`.
    pub fn starting_with<'a>(&'a self, namespace: &str, prefix: &'a str) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let from_there = self.items.get(namespace).into_iter().flat_map(move |items| items.range(prefix.to_owned()..));
        from_there.take_while(move |(name, _)| name.starts_with(prefix)).map(|(_, (_, item))| item)
    }

    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.items.values().flatten().map(|(_, (_, item))| item)
    }

    /// Whether the list, or an object in it, is older than what the watch has already shown.
    pub fn is_rewound_by(&self, listing: &Listing<Versioned<T>>) -> bool {
        let is_older = |(name, (listed, _)): (&Name, &Versioned<T>)| {
            self.entry(&name.namespace, &name.name).is_some_and(|(known, _)| listed < known && self.has_watched(*known))
        };
        Some(listing.version) < self.watched || listing.objects.iter().any(is_older)
    }

    /// Whether the watch has passed this version, and so may have seen its object go.
    pub fn has_watched(&self, version: u64) -> bool {
        self.watched >= Some(version)
    }

    pub fn set_watched(&mut self, version: u64) {
        self.watched = self.watched.map(|watched| watched.max(version));
    }

    /// Whether it holds a later version, as it does when the answer to a write arrives ahead of the watch.
    pub fn is_ahead_of(&self, name: &Name, version: u64) -> bool {
        self.entry(&name.namespace, &name.name).is_some_and(|(known, _)| *known > version)
    }

    /// Sets or removes one item, and returns the old one.
    pub fn replace(&mut self, name: &Name, new: Option<Versioned<T>>) -> Option<Versioned<T>> {
        if let Some(new) = new {
            return self.items.entry(name.namespace.clone()).or_default().insert(name.name.clone(), new);
        }
        let items = self.items.get_mut(&name.namespace)?;
        let old = items.remove(&name.name);
        if items.is_empty() {
            self.items.remove(&name.namespace);
        }
        old
    }

    /// Takes a list in the place of all that it holds, and returns the items of the objects that have gone.
    pub fn relist(&mut self, listing: Listing<Versioned<T>>) -> Vec<T> {
        let mut old = std::mem::take(self);
        self.watched = Some(listing.version);
        for (name, item) in listing.objects {
            old.replace(&name, None);
            self.replace(&name, Some(item));
        }
        for name in listing.unreadable.into_keys() {
            self.replace(&name, old.replace(&name, None));
            self.unreadable.insert(name);
        }
        old.items.into_values().flatten().map(|(_, (_, item))| item).collect()
    }
}
