//! The containers of the indexes. Each takes back exactly what it was given, so one function can do both.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    ops::RangeBounds,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Add,
    Remove,
}

impl Edit {
    pub fn apply<T: Ord>(self, set: &mut BTreeSet<T>, value: T) {
        match self {
            Self::Add => set.insert(value),
            Self::Remove => set.remove(&value),
        };
    }
}

/// A few values under each key, sorted. A value may be there more than once.
#[derive(Debug, PartialEq)]
pub struct MultiMap<K, V>(BTreeMap<K, Vec<V>>);

impl<K, V> Default for MultiMap<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Ord> MultiMap<K, V> {
    pub fn edit(&mut self, edit: Edit, key: K, value: V) {
        match (edit, self.0.entry(key)) {
            (Edit::Add, Entry::Vacant(entry)) => _ = entry.insert(vec![value]),
            (Edit::Add, Entry::Occupied(entry)) => {
                let values = entry.into_mut();
                values.insert(values.partition_point(|it| *it < value), value);
            }
            (Edit::Remove, Entry::Vacant(_)) => {}
            (Edit::Remove, Entry::Occupied(mut entry)) => {
                if let Ok(at) = entry.get().binary_search(&value) {
                    entry.get_mut().remove(at);
                }
                if entry.get().is_empty() {
                    entry.remove();
                }
            }
        }
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> &[V]
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map_or(&[], Vec::as_slice)
    }

    pub fn range(&self, keys: impl RangeBounds<K>) -> impl Iterator<Item = (&K, &V)> {
        self.0.range(keys).flat_map(|(key, values)| values.iter().map(move |value| (key, value)))
    }
}

/// How often each key has been added.
#[derive(Debug, PartialEq)]
pub struct Counter<K>(BTreeMap<K, usize>);

impl<K> Default for Counter<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Counter<K> {
    /// Returns whether the key has appeared or disappeared.
    pub fn edit<Q: Ord + ToOwned<Owned = K> + ?Sized>(&mut self, edit: Edit, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        match (edit, self.0.get_mut(key)) {
            (Edit::Add, None) => return self.0.insert(key.to_owned(), 1).is_none(),
            (Edit::Remove, Some(1)) => return self.0.remove(key).is_some(),
            (Edit::Add, Some(count)) => *count += 1,
            (Edit::Remove, Some(count)) => *count -= 1,
            (Edit::Remove, None) => {}
        }
        false
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        self.0.get(key).copied().unwrap_or(0)
    }

    pub fn keys_from(&self, first: K) -> impl Iterator<Item = &K> {
        self.0.range(first..).map(|(key, _)| key)
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.0.keys()
    }
}

/// The units of a pool that are taken. It finds a free one without a scan.
#[derive(Debug, Default, PartialEq)]
pub struct UnitSet {
    /// A unit is added for its allocation, and again for its claim.
    counts: Counter<u128>,
    /// From the first unit of each run of taken ones to the free unit after it.
    runs: BTreeMap<u128, u128>,
}

impl UnitSet {
    pub fn edit(&mut self, edit: Edit, unit: u128) {
        if !self.counts.edit(edit, &unit) {
            return;
        }
        let before = self.runs.range(..=unit).next_back().map(|(start, end)| (*start, *end));
        match (edit, before) {
            (Edit::Add, _) => {
                let start = before.filter(|(_, end)| *end == unit).map_or(unit, |(start, _)| start);
                let end = self.runs.remove(&(unit + 1)).unwrap_or(unit + 1);
                self.runs.insert(start, end);
            }
            (Edit::Remove, Some((start, end))) => {
                self.runs.remove(&start);
                self.runs.extend([(start, unit), (unit + 1, end)].into_iter().filter(|(start, end)| start < end));
            }
            (Edit::Remove, None) => {}
        }
    }

    pub fn count(&self) -> usize {
        self.counts.keys().len()
    }

    /// The first unit from `unit` on that is not in the set.
    pub fn first_free(&self, unit: u128) -> u128 {
        self.runs.range(..=unit).next_back().map_or(unit, |(_, end)| unit.max(*end))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(berth_proto::seeded())]

        #[test]
        fn a_unit_set_finds_what_a_scan_finds(edits in vec((any::<bool>(), 0..12_u128), 0..80)) {
            let (mut set, mut counts) = (UnitSet::default(), [0_u8; 13]);
            for (is_added, unit) in edits {
                set.edit(if is_added { Edit::Add } else { Edit::Remove }, unit);
                counts[unit as usize] = counts[unit as usize].saturating_add_signed(if is_added { 1 } else { -1 });
                prop_assert_eq!(set.count(), counts.iter().filter(|count| **count > 0).count());
                for from in 0..13 {
                    prop_assert_eq!(Some(set.first_free(from)), (from..13).find(|at| counts[*at as usize] == 0));
                }
            }
        }
    }
}
