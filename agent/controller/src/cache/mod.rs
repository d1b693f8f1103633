//! What the controller knows of the cluster: its watches, and the answers to its own writes.
//!
//! Each change updates the [`Objects`], their [`Index`], and the [`WorkQueue`] of what must be planned again.

mod collections;
pub mod facts;
mod index;
mod objects;
mod pool_usage;
mod queue;
mod ranges;
mod releases;
mod store;

use berth_api::{
    objects::MetadataExt,
    watch::{self, Event, Name},
};
use collections::Edit;
pub use index::{Foreign, Index};
use kube::Resource;
pub use objects::{Cached, ForKind, Objects};
pub use pool_usage::{PoolUsage, unreadable_class};
pub use queue::{Affected, WorkQueue};
pub use ranges::Ranges;
pub use releases::Releases;
pub use store::Versioned;

use crate::kind::Kind;

#[derive(Default)]
pub struct Cache {
    objects: Objects,
    releases: Releases,
    /// Whether the scheduler has nothing but the taint to go by. None until that is known.
    needs_taints: Option<bool>,
    /// None if the next plan must build the index again and look at every object.
    derived: Option<(Index, WorkQueue)>,
}

/// All that a plan reads.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    pub objects: &'a Objects,
    pub index: &'a Index,
    pub releases: &'a Releases,
    pub needs_taints: Option<bool>,
}

impl Cache {
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// What to plan from, and what to plan.
    pub fn prepare(&mut self) -> (Contents<'_>, &mut WorkQueue) {
        let Self { objects, releases, needs_taints, derived } = self;
        let (index, queue) = derived.get_or_insert_with(|| (Index::build(objects), WorkQueue::everything(objects)));
        (Contents { objects, index, releases, needs_taints: *needs_taints }, queue)
    }

    /// Makes the next plan a whole one.
    pub fn invalidate(&mut self) -> Affected {
        self.derived = None;
        Affected::BOTH
    }

    /// Returns whether this is a change.
    pub fn set_needs_taints(&mut self, is_needed: bool) -> bool {
        let has_changed = self.needs_taints.replace(is_needed) != Some(is_needed);
        if has_changed {
            self.invalidate();
        }
        has_changed
    }

    pub fn apply<T: Cached>(&mut self, event: Event<Versioned<T>>) -> Affected {
        let store = T::store_mut(&mut self.objects);
        // Of the unreadable objects, a plan reads only the names of classes and allocations.
        let plan_reads_unreadable = matches!(T::KIND, Kind::Class | Kind::Allocation);
        match event {
            Event::Listed(listing) => {
                for deleted in store.relist(listing) {
                    self.releases.note_deleted(&self.objects, deleted.as_item());
                }
                self.invalidate()
            }
            Event::Changed { name, version, object } => {
                store.set_watched(version);
                let was_unreadable = store.unreadable.remove(&name);
                let affected = self.replace(&name, version, object);
                if was_unreadable && plan_reads_unreadable { self.invalidate() } else { affected }
            }
            Event::Unreadable(object) => {
                store.set_watched(object.version);
                store.unreadable.insert(object.name);
                if plan_reads_unreadable { self.invalidate() } else { Affected::default() }
            }
            Event::Failed { .. } | Event::Notices(_) => Affected::default(),
        }
    }

    /// Takes the JSON with which the API server answered a write, so that the next plan need not wait for the watch.
    pub fn apply_answer(&mut self, kind: Kind, json: &str) -> Affected {
        struct Answer<'a>(&'a mut Cache, &'a str);

        impl ForKind for Answer<'_> {
            type Output = Affected;

            fn call<T: Cached>(self) -> Affected {
                // The watch reports an object that is unreadable.
                let Ok(Ok(object)) = watch::decode::<T::Source>(self.1) else { return Affected::default() };
                let (name, version) = (Name::of(object.meta()), object.meta().version());
                if T::store(&self.0.objects).has_watched(version) {
                    return Affected::default();
                }
                self.0.replace(&name, version, T::keep(object))
            }
        }
        kind.dispatch(Answer(self, json))
    }

    fn replace<T: Cached>(&mut self, name: &Name, version: u64, new: Option<Versioned<T>>) -> Affected {
        let store = T::store_mut(&mut self.objects);
        if store.is_ahead_of(name, version) {
            return Affected::default();
        }
        let old = store.replace(name, new).map(|(_, item)| item);
        let new = T::store(&self.objects).at(name);
        if old.as_ref() == new {
            return Affected::default();
        }
        let (old, new) = (old.as_ref().map(T::as_item), new.map(T::as_item));
        if let (Some(deleted), None) = (old, new) {
            self.releases.note_deleted(&self.objects, deleted);
        }
        let Some((index, queue)) = self.derived.as_mut().filter(|_| !Index::is_outdated_by(old, new)) else {
            return self.invalidate();
        };
        old.into_iter().for_each(|item| index.edit(Edit::Remove, name, item));
        new.into_iter().for_each(|item| index.edit(Edit::Add, name, item));
        queue.push_change(index, name, [old, new], self.needs_taints == Some(true))
    }
}

#[cfg(test)]
mod tests {
    use berth_api::names::IP_RESOURCE;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn heartbeats_and_ordinary_pods_cause_no_plan_of_the_addresses() {
        let node = |beat: usize, capacity: &str| {
            let conditions = json!([{"type": "Ready", "lastHeartbeatTime": beat}]);
            (Kind::Node, json!({"status": {"capacity": {IP_RESOURCE: capacity}, "conditions": conditions}}))
        };
        let pod =
            |node: Option<&str>, phase| (Kind::Pod, json!({"spec": {"nodeName": node}, "status": {"phase": phase}}));
        let (nothing, taints) = (Affected::default(), Affected { addresses: false, taints: true });
        for (needs_taints, on_binding) in [(true, taints), (false, nothing)] {
            let mut cache = Cache::default();
            cache.set_needs_taints(needs_taints);
            let changes: [((Kind, Value), _); _] = [
                (node(1, "8"), Affected::BOTH),
                (node(2, "8"), nothing),
                (node(3, "7"), taints),
                (pod(None, "Pending"), nothing),
                (pod(Some("n"), "Pending"), on_binding),
                (pod(Some("n"), "Running"), nothing),
                (pod(Some("n"), "Succeeded"), on_binding),
            ];
            for (version, ((kind, mut object), expected)) in changes.into_iter().enumerate() {
                object["metadata"] = json!({"name": "n", "uid": "n", "resourceVersion": version.to_string()});
                cache.prepare();
                assert_eq!(cache.apply_answer(kind, &object.to_string()), expected, "{object}");
            }
        }
    }
}
