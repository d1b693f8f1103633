//! Gathers what one event changes into a batch for the store. Pure.

use berth_ipam::Journal;

use super::messages::{Batch, BatchId, Note, StoreEvent};

#[derive(Default)]
pub struct StoreOutbox {
    next: Batch,
    failure: Option<String>,
}

impl StoreOutbox {
    /// Asks for all changes so far to be made durable, and returns the batch that will do it.
    pub fn sync(&mut self) -> BatchId {
        self.next.sync = true;
        self.next.id
    }

    pub fn note(&mut self, note: Note) -> BatchId {
        self.next.notes.push(note);
        self.sync()
    }

    /// Tries the store again if it has failed.
    pub fn retry(&mut self) {
        self.next.sync |= self.failure.is_some();
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    pub fn see(&mut self, event: &StoreEvent) {
        match event {
            StoreEvent::Written(_, Ok(())) => {}
            StoreEvent::Written(_, outcome) | StoreEvent::Synced(_, outcome) => self.failure = outcome.clone().err(),
        }
    }

    /// None if nothing has changed.
    pub fn take_batch(&mut self, journal: &mut Journal) -> Option<Batch> {
        (self.next.sync || !journal.0.is_empty()).then(|| {
            let after = Batch { id: BatchId(self.next.id.0 + 1), ..Batch::default() };
            Batch { journal: std::mem::take(journal), ..std::mem::replace(&mut self.next, after) }
        })
    }
}
