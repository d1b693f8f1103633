//! Writes batches to the store on a thread of its own, so that a slow disk holds up only those who need it.

use std::{collections::BTreeMap, sync::mpsc::Receiver};

use anyhow::Result;
use berth_ipam::Journal;
use berth_policy::{egress, masquerade::Policy, network::Coverage};
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{
    database::Store,
    messages::{Batch, Note, Notes, StoreEvent},
};
use crate::routing::fallback::Fallback;

const NODE: &str = "node";
const BLOCKS: &str = "blocks";
const ALLOCATIONS: &str = "allocations";
const POLICY: &str = "policy";
const COVERAGE: &str = "network-policy";
const EGRESS_COVERAGE: &str = "egress-policy";
const FALLBACK: &str = "tunnel-fallback";

pub struct StoreWriter {
    store: Store,
    /// What has not been written yet, as after a failure.
    journal: Journal,
    notes: BTreeMap<&'static str, Note>,
    must_sync: bool,
}

impl StoreWriter {
    pub fn new(store: Store) -> Self {
        Self { store, journal: Journal::default(), notes: BTreeMap::new(), must_sync: false }
    }

    pub fn read_notes(&self) -> Notes {
        Notes {
            node: self.store.recall(NODE),
            blocks: self.store.recall(BLOCKS).unwrap_or_default(),
            allocations: self.store.recall(ALLOCATIONS).unwrap_or_default(),
        }
    }

    /// The last good policy.
    pub fn read_policy(&self) -> Option<Policy> {
        self.store.recall(POLICY)
    }

    /// None if it is not known which pods a network policy could select. A store that has no such note, and has served
    /// a node, is from a release that let every pod start open. For a new store, `was_open` has the kernel's word.
    pub fn read_coverage(&self, was_open: impl FnOnce() -> bool) -> Option<Coverage> {
        self.read_any_coverage(COVERAGE, was_open)
    }

    /// The same for egress policy.
    pub fn read_egress_coverage(&self, was_open: impl FnOnce() -> bool) -> Option<egress::Coverage> {
        self.read_any_coverage(EGRESS_COVERAGE, was_open)
    }

    fn read_any_coverage<T: Default + DeserializeOwned>(
        &self,
        note: &str,
        was_open: impl FnOnce() -> bool,
    ) -> Option<T> {
        let has_served = || self.store.recall::<IgnoredAny>(NODE).is_some();
        self.store.recall(note).unwrap_or_else(|| (has_served() || was_open()).then(T::default))
    }

    pub fn read_fallback(&self) -> Fallback {
        self.store.recall(FALLBACK).unwrap_or_default()
    }

    /// Batches that arrive during one sync share the next.
    pub fn run(mut self, batches: &Receiver<Batch>, report: impl Fn(StoreEvent)) -> Result<()> {
        loop {
            self.save([batches.recv()?].into_iter().chain(batches.try_iter()), &report);
        }
    }

    pub fn save(&mut self, batches: impl IntoIterator<Item = Batch>, report: impl Fn(StoreEvent)) {
        let mut last = None;
        for Batch { id, journal, notes, sync } in batches {
            self.journal.0.extend(journal.0);
            self.notes.extend(notes.into_iter().map(|note| (name_of(&note), note)));
            (last, self.must_sync) = (Some(id), self.must_sync || sync);
        }
        let Some(id) = last else { return };
        let written = self.write().map_err(|error| error.to_string());
        let can_sync = written.is_ok();
        report(StoreEvent::Written(id, written));
        if can_sync && std::mem::take(&mut self.must_sync) {
            report(StoreEvent::Synced(id, self.store.syncer()().map_err(|error| error.to_string())));
        }
    }

    fn write(&mut self) -> Result<()> {
        let notes = self.notes.iter().map(|(name, note)| Ok((*name, encode(note)?))).collect::<Result<Vec<_>>>()?;
        self.store.write_with_notes(&mut self.journal, &notes)?;
        self.notes.clear();
        Ok(())
    }
}

fn name_of(note: &Note) -> &'static str {
    match note {
        Note::Node(_) => NODE,
        Note::Blocks(_) => BLOCKS,
        Note::Allocations(_) => ALLOCATIONS,
        Note::Policy(_) => POLICY,
        Note::Fallback(_) => FALLBACK,
        Note::Coverage(_) => COVERAGE,
        Note::EgressCoverage(_) => EGRESS_COVERAGE,
    }
}

fn encode(note: &Note) -> serde_json::Result<String> {
    match note {
        Note::Node(node) => serde_json::to_string(node),
        Note::Blocks(blocks) => serde_json::to_string(blocks),
        Note::Allocations(allocations) => serde_json::to_string(allocations),
        Note::Policy(policy) => serde_json::to_string(policy),
        Note::Fallback(fallback) => serde_json::to_string(fallback),
        Note::EgressCoverage(coverage) => serde_json::to_string(coverage),
        Note::Coverage(coverage) => serde_json::to_string(coverage),
    }
}
