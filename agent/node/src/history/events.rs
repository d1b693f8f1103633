//! Reads conntrack's events in batches.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use berth_dataplane::conntrack::translated::{Event, Events};
use berth_proto::history::Window;
use jiff::Timestamp;

use super::{
    flow_files::{Kind, Record},
    now,
};

/// The most records that are handled at once.
pub const BATCH: usize = 8192;

pub struct Batch {
    pub records: Vec<Record>,
    /// No event of a later batch is older.
    pub drained: Timestamp,
    /// Whether more events wait already.
    pub has_more: bool,
    pub has_lost_events: bool,
}

pub struct Batches {
    events: Events,
    /// When the kernel's queue was last empty.
    drained: Timestamp,
    waiting: VecDeque<Batch>,
}

impl Batches {
    pub fn open(since: Timestamp) -> Result<Self> {
        let events = Events::open().context("cannot follow conntrack's events")?;
        Ok(Self { events, drained: since, waiting: VecDeque::new() })
    }

    pub fn take(&mut self) -> Batch {
        self.waiting.pop_front().unwrap_or_else(|| self.read())
    }

    /// Makes room in the kernel's queue during long work.
    pub fn read_ahead(&mut self) {
        let batch = Batch { has_more: true, ..self.read() };
        self.waiting.push_back(batch);
    }

    fn read(&mut self) -> Batch {
        let (started, mut events, mut has_more, mut has_lost_events) = (now(), Vec::new(), true, false);
        while has_more && events.len() < BATCH {
            match self.events.take() {
                Ok(Some(Event::Started(connection))) => events.push((Kind::Started, connection)),
                Ok(Some(Event::Ended(connection))) => events.push((Kind::Ended, connection)),
                Ok(Some(Event::Lost)) => has_lost_events = true,
                Ok(None) => has_more = false,
                Err(_) => (has_lost_events, has_more) = (true, false),
            }
        }
        let when = Window { from: self.drained, until: now() };
        self.drained = if has_more { self.drained } else { started };
        let records = events.into_iter().map(|(kind, connection)| Record { kind, connection, when }).collect();
        Batch { records, drained: self.drained, has_more, has_lost_events }
    }
}
