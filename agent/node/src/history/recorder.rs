//! The thread that writes the history. Its failures cost records and raise a notice, and nothing else.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::mpsc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use berth_proto::{
    attachment::{Attachment, Key},
    history::{Endpoint, Records},
    notice::{Notice, Topic},
};
use jiff::Timestamp;
use nix::sys::statvfs::statvfs;

use super::{
    Period, Settings,
    assignments::Assignments,
    database::{self, Database},
    flow_files::{self, Record},
    flow_log::FlowLog,
    lines, now,
};
use crate::{
    health::StatusRegistry,
    thread::{receive_until, spawn},
};

/// How often the periods are extended. After a crash, a gap seems longer by up to this much.
const HEARTBEAT: Duration = Duration::from_secs(10);
/// How often conntrack's events are read. Waking for each would cost more than the rest of the work.
const TICK: Duration = Duration::from_millis(100);
/// How long a change waits. The plugin's answer then has the CPU first, and a burst is saved in one transaction.
const GATHER: Duration = Duration::from_millis(10);
const RETRY: Duration = Duration::from_secs(2);
/// The most changes that wait in memory for a disk that refuses them.
const MAX_UNSAVED: usize = 4096;

#[derive(Debug)]
pub enum Change {
    Attached(Box<Attachment>),
    Detached(Key),
}

enum Input {
    Change(Change, Timestamp),
    Owner { uid: String, owner: String },
    Sync(Option<Endpoint>, mpsc::Sender<()>),
}

#[derive(Clone)]
pub struct Handle(mpsc::Sender<Input>);

impl Handle {
    pub fn record(&self, change: Change) {
        _ = self.0.send(Input::Change(change, now()));
    }

    pub fn see_owner(&self, uid: String, owner: String) {
        _ = self.0.send(Input::Owner { uid, owner });
    }

    /// Blocks until the files are up to date, or cannot be made so within `timeout`.
    pub fn sync(&self, about: Option<Endpoint>, timeout: Duration) {
        let (done, is_done) = mpsc::channel();
        _ = self.0.send(Input::Sync(about, done));
        _ = is_done.recv_timeout(timeout);
    }
}

/// `found` are the attachments that the node has already.
pub fn start(state_dir: &Path, settings: Settings, found: Vec<Attachment>, status: StatusRegistry) -> Result<Handle> {
    let ((sender, inbox), started, node) = (mpsc::channel(), now(), status.status().node);
    let mut recorder = Recorder {
        folder: super::folder(state_dir),
        settings,
        assignments: Assignments::new(node.clone()),
        node,
        status,
        database: None,
        began: started,
        has_saved: false,
        flows: None,
        failures: Default::default(),
        heartbeat: Instant::now(),
    };
    spawn("history", move || {
        if settings.logs_flows {
            lines::restart("historyStarted", &recorder.node, started);
        }
        found.into_iter().for_each(|it| recorder.apply(Change::Attached(it.into()), started, true));
        recorder.run(&inbox)
    })?;
    Ok(Handle(sender))
}

struct Failure {
    cause: String,
    retry: Instant,
}

struct Recorder {
    folder: PathBuf,
    settings: Settings,
    node: String,
    status: StatusRegistry,
    assignments: Assignments,
    /// None after a failure.
    database: Option<Database>,
    /// When the period of the addresses began.
    began: Timestamp,
    has_saved: bool,
    flows: Option<FlowLog>,
    /// By [`Records`].
    failures: [Option<Failure>; 2],
    heartbeat: Instant,
}

impl Recorder {
    fn run(mut self, inbox: &mpsc::Receiver<Input>) -> Result<()> {
        let mut askers = Vec::new();
        loop {
            let next = if askers.is_empty() { self.next_step() } else { Instant::now() };
            // The senders go only if the agent fails to start, and that error is the one to show.
            let Ok(first) = receive_until(inbox, Some(next)) else { return Ok(()) };
            if matches!(first, Some(Input::Change(..))) {
                std::thread::sleep(GATHER);
            }
            // Whoever has asked by now is answered by this step. A later one needs a later time.
            let (due, time) = (std::mem::take(&mut askers), now());
            // The events are read first, so that each pod that began one of them is known by the end of the inputs.
            let records = self.flows.as_mut().map(FlowLog::read).unwrap_or_default();
            for input in first.into_iter().chain(inbox.try_iter()) {
                match input {
                    Input::Change(change, at) => self.apply(change, at, false),
                    Input::Owner { uid, owner } => self.assignments.see_owner(uid, owner),
                    Input::Sync(about, done) => askers.push((about, done)),
                }
            }
            let about: Vec<Endpoint> = due.iter().filter_map(|(about, _)| *about).collect();
            self.step(&records, &about, !due.is_empty(), time);
            due.into_iter().for_each(|(_, done)| _ = done.send(()));
        }
    }

    fn apply(&mut self, change: Change, at: Timestamp, began_earlier: bool) {
        let changed = match change {
            Change::Attached(attachment) => self.assignments.attach(&attachment, at, began_earlier),
            Change::Detached(key) => self.assignments.detach(&key, at),
        };
        if self.settings.logs_flows {
            lines::addresses(changed);
        }
    }

    fn next_step(&self) -> Instant {
        let tick = self.flows.as_ref().map(|it| Instant::now() + if it.is_behind() { Duration::ZERO } else { TICK });
        self.failures.iter().flatten().map(|it| it.retry).chain(tick).fold(self.heartbeat, Instant::min)
    }

    fn step(&mut self, records: &[Record], about: &[Endpoint], is_asked: bool, time: Timestamp) {
        let is_heartbeat = Instant::now() >= self.heartbeat;
        if is_heartbeat {
            self.heartbeat = Instant::now() + HEARTBEAT;
        }
        let mut flow_period = None;
        if self.settings.logs_flows {
            lines::flows(records, &self.assignments, &self.node);
            match self.log_flows(records, about, is_heartbeat || is_asked) {
                Ok(period) => flow_period = period,
                Err(error) => self.report(Records::Flows, Err(error)),
            }
        }
        self.assignments.forget_before(self.flows.as_ref().map_or(Timestamp::MAX, FlowLog::drained));

        let has_changes = self.assignments.unsaved().next().is_some() || self.database.is_none();
        if is_asked || is_heartbeat || (self.may_try(Records::Addresses) && (has_changes || flow_period.is_some())) {
            let saved = self.save(flow_period, is_heartbeat, time);
            if saved.as_ref().is_err_and(database::is_damage) && database::move_aside(&self.folder).is_ok() {
                tracing::warn!("the history was damaged, and is kept as {}.damaged", database::FILE);
            }
            self.report(Records::Addresses, saved);
        }
        if self.assignments.unsaved().nth(MAX_UNSAVED).is_some() {
            self.assignments.forget_unsaved();
            self.began = now();
        }
    }

    /// Returns the flow log's period, if it `must_sync` or has just begun one.
    fn log_flows(&mut self, records: &[Record], about: &[Endpoint], must_sync: bool) -> Result<Option<Period>> {
        let may_resume = self.may_try(Records::Flows);
        let is_recording = self.flows.as_ref().is_some_and(FlowLog::is_recording);
        let mut oldest = None;
        if must_sync || !records.is_empty() || (may_resume && !is_recording) {
            oldest = self.make_room().inspect_err(|_| self.flows.iter_mut().for_each(FlowLog::pause))?;
        }
        let flows = match &mut self.flows {
            Some(flows) => flows,
            None if may_resume => self.flows.insert(FlowLog::open(self.folder.clone(), self.settings)?),
            None => return Ok(None),
        };
        flows.write(records)?;
        let resumes = may_resume && !flows.is_recording();
        ensure!(!resumes || !flows.is_behind(), "conntrack's events come faster than the agent can write them");
        if resumes {
            let from = flows.resume(|listed| lines::flows(listed, &self.assignments, &self.node))?;
            lines::restart("flowLogStarted", &self.node, from);
        }
        flows.list_if_due(about, oldest)?;
        let period = if must_sync || resumes { flows.sync()? } else { None };
        if flows.is_recording() {
            self.report(Records::Flows, Ok(()));
        }
        Ok(period)
    }

    fn save(&mut self, flow_period: Option<Period>, trims: bool, time: Timestamp) -> Result<()> {
        let database = self.database.take().filter(|it| !it.has_gone());
        self.make_room()?;
        let mut database = database.map_or_else(|| self.open(), Ok)?;
        let own = Period { until: time.max(self.began), ..Period::at(self.began) };
        let periods = [(Records::Addresses, own)].into_iter().chain(flow_period.map(|it| (Records::Flows, it)));
        database.save(self.assignments.unsaved(), periods)?;
        self.assignments.forget_unsaved();
        self.has_saved = true;
        if trims {
            database.trim(self.oldest(), self.settings.max_bytes / 4)?;
        }
        self.database = Some(database);
        Ok(())
    }

    fn open(&mut self) -> Result<Database> {
        let (database, is_new) = Database::open(&self.folder, &self.node)?;
        if is_new && self.has_saved {
            self.began = now();
        }
        let last_recorded = database.periods(Records::Addresses)?.iter().map(|period| period.until).max();
        self.assignments.resume(database.still_open()?, last_recorded.unwrap_or(Timestamp::MIN));
        Ok(database)
    }

    fn oldest(&self) -> Timestamp {
        now().checked_sub(self.settings.max_age).unwrap_or(Timestamp::MIN)
    }

    /// Trims the flow log to its limits. The last of the disk's room is the store's, so that history never fails an ADD.
    /// Returns when the oldest file of the flow log was begun.
    fn make_room(&self) -> Result<Option<Timestamp>> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder).context("cannot make its folder")?;
        let has_room = || {
            statvfs(&self.folder).is_ok_and(|disk| {
                let reserve = (disk.blocks() * disk.fragment_size() / 4).clamp(4 << 20, 64 << 20);
                disk.blocks_available() * disk.fragment_size() >= reserve
            })
        };
        let (max_bytes, oldest) = (self.settings.max_bytes / 4 * 3, self.oldest());
        let begun =
            flow_files::trim(&self.folder, |bytes, written| bytes <= max_bytes && written >= oldest && has_room())?;
        ensure!(has_room(), "its disk is nearly full, and the rest is left to the store; free some space");
        Ok(begun)
    }

    fn may_try(&self, records: Records) -> bool {
        self.failures[records as usize].as_ref().is_none_or(|failure| Instant::now() >= failure.retry)
    }

    fn report(&mut self, records: Records, outcome: Result<()>) {
        let what = ["address history", "flow log"][records as usize];
        let cause =
            outcome.err().map(|error| format!("the {what} in {} is incomplete: {error:#}", self.folder.display()));
        let failure = cause.clone().map(|cause| Failure { cause, retry: Instant::now() + RETRY });
        if std::mem::replace(&mut self.failures[records as usize], failure).map(|it| it.cause) != cause {
            self.status
                .set_notices(Topic::History, self.failures.iter().flatten().map(|it| Notice::new(&it.cause)).collect());
        }
    }
}
