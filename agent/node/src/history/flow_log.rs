//! Turns conntrack's events into records, and keeps track of the period in which it has missed none.

use std::{collections::HashSet, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use berth_dataplane::conntrack::translated::{Connection, each_open, has_events};
use berth_proto::history::{Endpoint, Window};
use jiff::Timestamp;

use super::{
    Period, Settings,
    events::{BATCH, Batch, Batches},
    flow_files::{Kind, Record, Writer},
    now,
};

/// How often the connections that send no event at their end are looked for.
const POLL: Duration = Duration::from_secs(60);

pub struct FlowLog {
    events: Batches,
    folder: PathBuf,
    settings: Settings,
    drained: Timestamp,
    is_behind: bool,
    has_lost_events: bool,
    writer: Option<Writer>,
    /// When the period began. None while the files lack records.
    period: Option<Timestamp>,
    /// The connections that began before the agent listened. None until they have been listed.
    silent: Option<HashSet<Connection>>,
    /// When the silent connections were last all in the table.
    polled: Timestamp,
    /// When the table was last listed, and how many bytes of events have been written since.
    listed: (Timestamp, u64),
}

impl FlowLog {
    pub fn open(folder: PathBuf, settings: Settings) -> Result<Self> {
        let drained = now();
        let (events, listed) = (Batches::open(drained)?, (drained, 0));
        let (is_behind, has_lost_events) = (false, false);
        Ok(Self {
            events,
            folder,
            settings,
            drained,
            is_behind,
            has_lost_events,
            writer: None,
            period: None,
            silent: None,
            polled: drained,
            listed,
        })
    }

    /// Whether the last [`Self::read`] left events in the queue.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// No event that is still to be read is older.
    pub fn drained(&self) -> Timestamp {
        self.drained
    }

    pub fn is_recording(&self) -> bool {
        self.period.is_some()
    }

    /// The next batch of events.
    pub fn read(&mut self) -> Vec<Record> {
        let Batch { records, drained, has_more, has_lost_events } = self.events.take();
        (self.drained, self.is_behind) = (drained, has_more);
        self.has_lost_events |= has_lost_events;
        if let Some(silent) = self.silent.as_mut().filter(|silent| !silent.is_empty()) {
            records.iter().for_each(|record| _ = silent.remove(&record.connection));
        }
        records
    }

    /// An error ends the period.
    pub fn write(&mut self, records: &[Record]) -> Result<()> {
        let written = self.append(records).map(|bytes| self.listed.1 += bytes);
        if std::mem::take(&mut self.has_lost_events) {
            self.period = None;
            bail!("conntrack's events came faster than the agent could write them, so the flow log has a gap");
        }
        written
    }

    fn append(&mut self, records: &[Record]) -> Result<u64> {
        let Some(mut writer) = self.writer.take() else { return Ok(0) };
        let (Settings { max_bytes, max_age, .. }, period) = (self.settings, self.period.take());
        let written = writer.append(records)?;
        if writer.is_full(max_bytes, max_age, self.drained) {
            writer.sync()?;
            writer = Writer::create(&self.folder, now())?;
        }
        (self.writer, self.period) = (Some(writer), period);
        Ok(written)
    }

    pub fn pause(&mut self) {
        (self.writer, self.period) = (None, None);
    }

    /// Begins a period, with a record of each connection that is open. `show` gets those records too.
    pub fn resume(&mut self, show: impl FnMut(&[Record])) -> Result<Timestamp> {
        ensure!(
            has_events(),
            "the sysctl net.netfilter.nf_conntrack_events is 0, so there is no flow log; set it to 2"
        );
        let from = now();
        if self.writer.is_none() {
            self.writer = Some(Writer::create(&self.folder, from)?);
        }
        self.poll()?;
        self.list(from, show)?;
        self.period = Some(from);
        Ok(from)
    }

    /// Lists the table when silent connections must be looked for, as for a question `about` one. It also does so before
    /// the file with the start of a long connection is deleted, so that the log goes on showing that connection.
    pub fn list_if_due(&mut self, about: &[Endpoint], oldest_file: Option<Timestamp>) -> Result<()> {
        if self.period.is_none() {
            return Ok(());
        }
        let (age, bytes) = (now().duration_since(self.listed.0).unsigned_abs(), self.listed.1);
        // As when the disk was short of room. A table that is larger than the log must not be listed without pause.
        let is_deleted = Some(self.listed.0) < oldest_file && age > POLL;
        if is_deleted || bytes > self.settings.max_bytes / 4 || age > self.settings.max_age / 4 {
            self.list(now(), |_| {}).inspect_err(|_| self.pause())?;
        }
        let is_asked = |about: &Endpoint| self.silent.iter().flatten().any(|it| about.matches(it.translated));
        if now().duration_since(self.polled).unsigned_abs() > POLL || about.iter().any(is_asked) {
            self.poll()?;
        }
        Ok(())
    }

    fn list(&mut self, at: Timestamp, mut show: impl FnMut(&[Record])) -> Result<()> {
        let is_first = self.silent.is_none();
        let (mut silent, mut batch, mut written) = (self.silent.take().unwrap_or_default(), Vec::new(), Ok(0));
        let mut write = |batch: &mut Vec<Record>| {
            show(batch);
            written = std::mem::replace(&mut written, Ok(0)).and(self.append(batch));
            if batch.len() == BATCH {
                self.events.read_ahead();
            }
            batch.clear();
        };
        let listed = each_open(|connection| {
            if is_first {
                silent.insert(connection);
            }
            let kind = if silent.contains(&connection) { Kind::ListedSilent } else { Kind::Listed };
            batch.push(Record { kind, connection, when: Period::at(at).window() });
            if batch.len() == BATCH {
                write(&mut batch);
            }
        });
        write(&mut batch);
        (self.silent, self.listed) = ((listed.is_ok() || !is_first).then_some(silent), (at, 0));
        listed.context("cannot list conntrack's entries").and(written).map(drop)
    }

    /// Ends the silent connections that have left the table.
    fn poll(&mut self) -> Result<()> {
        let (started, mut gone) = (now(), Vec::new());
        if let Some(silent) = &mut self.silent {
            let mut missing = std::mem::take(silent);
            if !missing.is_empty() {
                let listed = each_open(|connection| silent.extend(missing.take(&connection)));
                listed.inspect_err(|_| silent.extend(&missing)).context("cannot list conntrack's entries")?;
            }
            let (kind, when) = (Kind::Vanished, Window { from: self.polled, until: now() });
            gone.extend(missing.into_iter().map(|connection| Record { kind, connection, when }));
        }
        self.polled = started;
        self.append(&gone).map(drop)
    }

    /// Makes the records durable, and returns the period that they then cover.
    pub fn sync(&mut self) -> Result<Option<Period>> {
        if let Some(Err(error)) = self.writer.as_mut().map(Writer::sync) {
            self.pause();
            return Err(error.into());
        }
        self.period = self.period.filter(|_| has_events());
        Ok(self.period.map(|from| Period {
            from,
            until: self.drained.max(from),
            polled: self.polled,
            listed: self.listed.0,
        }))
    }
}
