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
mod restore;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use berth_api::{
    crd::IPAllocation,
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
use restore::Restore;
pub use store::Versioned;

use crate::kind::Kind;

/// While the watch of one of these is interrupted nothing is planned, as the kinds could be from either side of a
/// restore of etcd.
const ESSENTIAL: [Kind; 3] = [Kind::Pool, Kind::Claim, Kind::Allocation];

#[derive(Default)]
pub struct Cache {
    objects: Objects,
    releases: Releases,
    restore: Restore,
    observed: Observed,
    listed: BTreeSet<Kind>,
    /// Only essential kinds.
    interrupted: BTreeSet<Kind>,
    /// None if the next plan must build the index again and look at every object.
    derived: Option<(Index, WorkQueue)>,
}

/// What is found out by polling, or takes time to show.
#[derive(Default)]
pub struct Observed {
    /// Whether the scheduler has nothing but the taint to tell it of full nodes. None until that is known.
    pub needs_taints: Option<bool>,
    /// What is wrong with each agent that is down, by node. None until that is known.
    pub down_agents: Option<BTreeMap<String, &'static str>>,
    pub api_servers: BTreeSet<IpAddr>,
    /// The pools that will be full within a day.
    pub running_out: BTreeSet<String>,
}

/// All that a plan reads.
#[derive(Clone, Copy)]
pub struct Contents<'a> {
    pub objects: &'a Objects,
    pub index: &'a Index,
    pub releases: &'a Releases,
    pub observed: &'a Observed,
    /// The allocations that a restore of etcd has lost.
    pub lost: &'a BTreeMap<String, IPAllocation>,
}

impl Cache {
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn has_listed(&self, kind: Kind) -> bool {
        self.listed.contains(&kind)
    }

    /// Whether it may be planned from.
    pub fn is_current(&self) -> bool {
        self.listed.len() == Kind::ALL.len() && self.interrupted.is_empty()
    }

    /// For when the watches have stopped. The objects stay, to be compared with the next lists.
    pub fn suspend(&mut self) {
        (self.releases, self.observed, self.listed, self.interrupted, self.derived) = Default::default();
    }

    /// What to plan from, and what to plan.
    pub fn prepare(&mut self) -> (Contents<'_>, &mut WorkQueue) {
        let Self { objects, releases, restore, observed, derived, .. } = self;
        restore.conclude(objects);
        let (index, queue) = derived.get_or_insert_with(|| (Index::build(objects), WorkQueue::everything(objects)));
        (Contents { objects, index, releases, observed, lost: &restore.lost }, queue)
    }

    /// Makes the next plan a whole one.
    pub fn invalidate(&mut self) -> Affected {
        self.derived = None;
        Affected::BOTH
    }

    /// Returns whether this is a change.
    pub fn set_needs_taints(&mut self, is_needed: bool) -> bool {
        let has_changed = self.observed.needs_taints.replace(is_needed) != Some(is_needed);
        if has_changed {
            self.invalidate();
        }
        has_changed
    }

    pub fn set_down_agents(&mut self, down: BTreeMap<String, &'static str>) -> Affected {
        let Some(old) = self.observed.down_agents.replace(down.clone()) else { return self.invalidate() };
        let taints = old != down;
        if let Some((_, queue)) = self.derived.as_mut().filter(|_| taints) {
            queue.nodes.extend(old.into_keys().chain(down.into_keys()));
        }
        Affected { addresses: false, taints }
    }

    pub fn set_api_servers(&mut self, addresses: BTreeSet<IpAddr>) -> Affected {
        let old = std::mem::replace(&mut self.observed.api_servers, addresses);
        Affected { addresses: old != self.observed.api_servers, taints: false }
    }

    pub fn set_running_out(&mut self, pools: BTreeSet<String>) -> Affected {
        let old = std::mem::replace(&mut self.observed.running_out, pools);
        Affected { addresses: old != self.observed.running_out, taints: false }
    }

    pub fn apply<T: Cached>(&mut self, event: Event<Versioned<T>>) -> Affected {
        let store = T::store_mut(&mut self.objects);
        // Of the unreadable objects, a plan reads only the names of classes and allocations.
        let plan_reads_unreadable = matches!(T::KIND, Kind::Class | Kind::Allocation);
        match event {
            Event::Listed(listing) => {
                self.restore.is_rewound |= ESSENTIAL.contains(&T::KIND) && store.is_rewound_by(&listing);
                self.listed.insert(T::KIND);
                for deleted in store.relist(listing) {
                    self.restore.note_vanished(deleted.as_item());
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
            Event::Notices(notices) if ESSENTIAL.contains(&T::KIND) && notices.interruption.is_some() => {
                self.interrupted.insert(T::KIND);
                Affected::default()
            }
            Event::Notices(_) if self.interrupted.remove(&T::KIND) => Affected::BOTH,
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
        queue.push_change(index, name, [old, new], self.observed.needs_taints == Some(true))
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
