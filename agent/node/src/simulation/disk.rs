//! A node's store. What is written outlasts a crash of the agent, and what is synced outlasts a power cut.

use std::collections::BTreeMap;

use berth_ipam::{Ledger, Record, RecordId};

use crate::store::messages::{Batch, Note, Notes};

#[derive(Clone, Default)]
struct Contents {
    records: BTreeMap<RecordId, Record>,
    notes: Notes,
}

#[derive(Default)]
pub struct Disk {
    written: Contents,
    synced: Contents,
}

impl Disk {
    pub fn write(&mut self, batch: Batch) {
        let Contents { records, notes } = &mut self.written;
        for (id, record) in batch.journal.0 {
            records.remove(&id);
            records.extend(record.map(|record| (id, record)));
        }
        for note in batch.notes {
            match note {
                Note::Node(node) => notes.node = Some(node),
                Note::Blocks(blocks) => notes.blocks = blocks,
                Note::Allocations(allocations) => notes.allocations = allocations,
                Note::Policy(_) | Note::Fallback(_) | Note::Coverage(_) | Note::EgressCoverage(_) => {}
            }
        }
    }

    pub fn sync(&mut self) {
        self.synced = self.written.clone();
    }

    pub fn lose_power(&mut self) {
        self.written = self.synced.clone();
    }

    pub fn ledger(&self) -> Ledger {
        Ledger::restore(&self.written.records.values().cloned().collect::<Vec<_>>())
    }

    pub fn notes(&self) -> Notes {
        self.written.notes.clone()
    }
}
