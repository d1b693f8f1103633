//! Joins the flow log's records into the times at which each connection is known to have been open. Pure.

use std::collections::HashMap;

use berth_dataplane::conntrack::translated::Connection;
use berth_proto::history::{MAX_ENTRIES, Window};
use jiff::Timestamp;

use super::{
    Period,
    flow_files::{Kind, Record},
};

/// Bounds the memory of a question that names no port.
const MAX_OPEN: usize = 50_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub connection: Connection,
    /// When it began. If that was not recorded, when it is first known to have been open.
    pub began: Window,
    pub began_earlier: bool,
    /// None if it is open.
    pub until: Option<Timestamp>,
    pub ended_later: bool,
}

pub struct Flows<'a> {
    periods: &'a [Period],
    wanted: Window,
    now: Timestamp,
    /// The first and the last record of each connection that has not ended.
    open: HashMap<Connection, [Record; 2]>,
    found: Vec<Flow>,
}

impl<'a> Flows<'a> {
    pub fn new(periods: &'a [Period], wanted: Window, now: Timestamp) -> Self {
        Self { periods, wanted, now, open: HashMap::new(), found: Vec::new() }
    }

    /// Takes the records in the order in which they were written.
    pub fn see(&mut self, record: Record) {
        if self.has_too_many() {
            return;
        }
        let first = match (self.open.remove(&record.connection), record.kind) {
            // The end of an earlier connection with the same ports was lost.
            (Some([first, last]), Kind::Started) if first.kind == Kind::Started => {
                self.conclude(first, last);
                record
            }
            // A listing can show a connection before its event is read.
            (None, _) | (_, Kind::Started) => record,
            (Some([first, _]), _) => first,
        };
        match record.kind {
            Kind::Ended | Kind::Vanished => self.conclude(first, record),
            _ => _ = self.open.insert(record.connection, [first, record]),
        }
    }

    fn has_too_many(&self) -> bool {
        self.found.len() > MAX_ENTRIES || self.open.len() > MAX_OPEN
    }

    /// The flows that were open at the wanted time, or ended at an unknown moment around it. None if there are too many.
    pub fn finish(mut self) -> Option<Vec<Flow>> {
        if !self.has_too_many() {
            std::mem::take(&mut self.open).into_values().for_each(|[first, last]| self.conclude(first, last));
        }
        (!self.has_too_many()).then_some(self.found)
    }

    /// Within a period no event is missing. So a connection with no start there is older, and one with no end outlasts it.
    fn conclude(&mut self, first: Record, last: Record) {
        let period_of = |record: Record| {
            let at = record.when.until;
            let after = self.periods.partition_point(|period| period.from <= at);
            self.periods[..after].last().copied().filter(|period| at <= period.until).unwrap_or(Period::at(at))
        };
        let began_earlier = first.kind != Kind::Started;
        let began = if began_earlier { Period::at(period_of(first).from).window() } else { first.when };
        // A silent connection may have been open for some time after it was last seen, which no gap shows.
        let (until, at_most, has_ended) = match last.kind {
            Kind::Ended => (last.when.until, last.when.until, true),
            Kind::Vanished => (last.when.from, last.when.until, true),
            Kind::ListedSilent => (period_of(last).polled.max(last.when.until), period_of(last).until, false),
            Kind::Started | Kind::Listed => (period_of(last).until, period_of(last).until, false),
        };
        let until = (has_ended || until < self.now).then_some(until.max(began.from));
        let window = Window { from: began.from, until: until.map_or(Timestamp::MAX, |until| until.max(at_most)) };
        if window.overlaps(self.wanted) {
            let ended_later = until.is_some() && last.kind != Kind::Ended;
            self.found.push(Flow { connection: first.connection, began, began_earlier, until, ended_later });
        }
    }
}
