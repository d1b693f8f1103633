//! A whole list of one kind.

use std::collections::{BTreeMap, BTreeSet};

use berth_api::watch::{Listing, Name};

#[derive(Clone, Debug)]
pub struct Listed<K, V> {
    pub objects: BTreeMap<K, V>,
    /// These exist too, but could not be decoded. What is known of them stays as it is.
    pub unreadable: BTreeSet<K>,
}

impl<K, V> From<BTreeMap<K, V>> for Listed<K, V> {
    fn from(objects: BTreeMap<K, V>) -> Self {
        Self { objects, unreadable: BTreeSet::new() }
    }
}

impl<K: Ord + Clone, V> Listed<K, V> {
    pub fn of(listing: Listing<V>, rename: impl Fn(Name) -> K) -> Self {
        let (objects, unreadable) = listing.into_parts(rename);
        Self { objects, unreadable }
    }

    /// The removals of those `known` that have gone, and then every object.
    pub fn changes_from<'a>(self, known: impl Iterator<Item = &'a K>) -> Vec<(K, Option<V>)>
    where
        K: 'a,
    {
        let gone = known.filter(|name| !self.objects.contains_key(name) && !self.unreadable.contains(name));
        let mut changes: Vec<_> = gone.map(|name| (name.clone(), None)).collect();
        changes.extend(self.objects.into_iter().map(|(name, object)| (name, Some(object))));
        changes
    }

    pub fn replace(self, known: &mut BTreeMap<K, V>) {
        known.retain(|name, _| self.unreadable.contains(name));
        known.extend(self.objects);
    }
}
