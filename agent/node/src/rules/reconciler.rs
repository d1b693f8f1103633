//! The thread that keeps the nftables table as the policy and the cluster require.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::IpAddr,
    sync::{Arc, mpsc::Receiver},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use berth_dataplane::{
    config_watch::{ConfigWatch, Touch},
    nft::{self, Members, Rules, Scope, monitor},
    process,
};
use berth_policy::masquerade::Policy;
use berth_proto::{
    condition::State,
    kernel::{Element, Member, Set, note},
    reason::Reason,
    status::Drift,
};

use super::{
    host_firewall as rivals,
    messages::{Command, Config, Event, Inbox, Message},
    policy_source::{GRACE, PolicySource, Reading, policy_in},
};
use crate::{
    agenda::Agenda,
    board::{Board, Part},
    damper::{Damper, contested},
    mender::RETRY,
    thread::spawn,
};

/// A save raises several events.
const GATHER: Duration = Duration::from_millis(5);
/// For a writer that keeps the file open.
const WRITER_PATIENCE: Duration = Duration::from_secs(2);
const RIVALS_DELAY: Duration = Duration::from_millis(200);
const RIVALS_POLL: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Task {
    Read,
    Write,
    Rivals,
    Resync,
}

struct Keeper {
    board: Board,
    on_event: Box<dyn Fn(Event) + Send>,
    agenda: Agenda<Task>,
    source: PolicySource,
    watch: Option<ConfigWatch>,
    old_chain: String,
    resync_interval: Option<Duration>,
    rules: Rules,
    members: Members,
    /// Changes to `members` that single elements can make.
    changes: BTreeMap<Member, bool>,
    /// Whether `rules` or `members` changed in another way.
    is_stale: bool,
    /// Whether someone else may have touched the table.
    is_suspect: bool,
    /// The last generation at which the table is known to have been right, and its fingerprint.
    trusted: Option<(u32, [u8; 16])>,
    own_generations: VecDeque<u32>,
    fences: Vec<u64>,
    damper: Damper,
}

pub fn start(
    board: Board,
    config: Config,
    scope: Scope,
    stored: Option<Policy>,
    inbox: Inbox,
    on_event: impl Fn(Event) + Send + 'static,
) -> Result<()> {
    let Inbox { sender, receiver } = inbox;
    let Config { file, options, translation, old_chain, resync_interval } = config;
    let mut commits = monitor::Monitor::open().context("cannot follow nftables; berth needs NET_ADMIN")?;
    let listing = nft::read().unwrap_or_else(|error| {
        tracing::warn!("cannot read the table that is in force: {error:#}");
        None
    });
    let adopt = |set| Some((set, listing.as_ref()?.members(set)?));
    let retained = stored.or_else(|| policy_in(listing.as_ref()?));
    let to_keeper = sender.clone();
    let watch = file.as_ref().map(|file| ConfigWatch::new(file, move |touch| _ = to_keeper.send(Message::File(touch))));
    let watch = watch.transpose().unwrap_or_else(|error| {
        board.set_notices("watch", vec![format!("{error:#}, so edits apply only at each resyncInterval")]);
        None
    });
    let keeper = Keeper {
        board: board.clone(),
        on_event: Box::new(on_event),
        agenda: Agenda::new(),
        source: PolicySource::new(board.clone(), options, file, retained),
        watch,
        old_chain,
        resync_interval,
        rules: Rules { scope, translation, snat: Vec::new(), own_addresses: Vec::new() },
        members: [Set::Pods, Set::Nodes, Set::Claims, Set::Stable].into_iter().filter_map(adopt).collect(),
        changes: BTreeMap::new(),
        is_stale: true,
        is_suspect: true,
        trusted: None,
        own_generations: VecDeque::new(),
        fences: Vec::new(),
        damper: Damper::default(),
    };
    spawn("rules", move || keeper.run(&receiver))?;

    spawn("nftables", move || {
        loop {
            for commit in commits.wait()? {
                // A new firewall rule then holds at once, and not only when the leases end.
                board.revoke_leases();
                if commit.touched_ours || commit.touched_rivals {
                    sender.send(Message::Commit(commit)).ok().context("the rules thread has stopped")?;
                }
            }
        }
    })
}

impl Keeper {
    fn run(mut self, inbox: &Receiver<Message>) -> Result<()> {
        self.read();
        self.take_policy();
        self.agenda.after(Task::Resync, self.resync_interval());
        self.agenda.after(Task::Rivals, RIVALS_POLL);
        loop {
            for message in self.agenda.receive(inbox).into_iter().chain(inbox.try_iter().take(1000)) {
                self.handle(message);
            }
            self.board.beat("rules");
            match self.agenda.take_due() {
                Some(Task::Read) => self.read(),
                Some(Task::Write) => self.write(),
                Some(Task::Rivals) => self.look_for_rivals(),
                Some(Task::Resync) => {
                    self.read();
                    self.suspect(None);
                    self.agenda.after(Task::Resync, self.resync_interval());
                }
                None => {}
            }
            if !self.is_stale && self.changes.is_empty() {
                self.fences.drain(..).for_each(|fence| (self.on_event)(Event::BarrierPassed(fence)));
            }
        }
    }

    fn resync_interval(&self) -> Duration {
        let configured = self.source.policy.as_ref().map(|policy| policy.resync_interval);
        self.resync_interval.or(configured).unwrap_or(Duration::from_secs(60)).min(Duration::from_secs(86_400))
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Command(Command::Config { files, version }) => {
                if let Reading::Changed = self.source.judge(&files, Some(version)) {
                    self.take_policy();
                }
            }
            Message::File(Touch::Writing) => self.agenda.move_to(Task::Read, Instant::now() + WRITER_PATIENCE),
            Message::File(Touch::Done) => self.agenda.after(Task::Read, GATHER),
            Message::Commit(commit) => {
                if commit.touched_ours {
                    self.suspect(commit.generation);
                }
                if commit.touched_rivals {
                    self.agenda.after(Task::Rivals, RIVALS_DELAY);
                }
            }
            Message::Command(Command::Barrier(fence)) => self.fences.push(fence),
            Message::Command(Command::Replace(set, elements)) => self.replace(set, elements),
            Message::Command(Command::Change(changes)) => self.change(changes),
            Message::Command(Command::OwnAddresses(addresses)) if addresses == self.rules.own_addresses => {}
            Message::Command(Command::OwnAddresses(addresses)) => {
                (self.rules.own_addresses, self.is_stale) = (addresses, true);
                self.agenda.soon(Task::Write);
            }
        }
    }

    fn change(&mut self, changes: impl IntoIterator<Item = (Member, bool)>) {
        for ((set, element), add) in changes {
            let elements = self.members.entry(set).or_default();
            if if add { elements.insert(element.clone()) } else { elements.remove(&element) } {
                note(&mut self.changes, (set, element), add);
                self.agenda.soon(Task::Write);
            }
        }
    }

    fn replace(&mut self, set: Set, elements: BTreeSet<Element>) {
        // An empty set is in the table already, whether or not it was given.
        if matches!(set, Set::Claims | Set::Stable) && elements.is_empty() && !self.members.contains_key(&set) {
            return;
        }
        // A node's blocks come and go, and writing the table costs as much as the cluster is large.
        if let Some(old) = self.members.get(&set).filter(|_| set == Set::Local) {
            let changes = old.symmetric_difference(&elements).map(|it| ((set, it.clone()), elements.contains(it)));
            return self.change(changes.collect::<Vec<_>>());
        }
        if self.members.get(&set) != Some(&elements) {
            self.members.insert(set, elements);
            self.is_stale = true;
            self.agenda.soon(Task::Write);
        }
    }

    /// Has the table read back, unless the transaction is berth's own or was covered by a reading.
    fn suspect(&mut self, generation: Option<u32>) {
        let trusted = self.trusted.map(|(generation, _)| generation);
        let is_harmless = match generation {
            Some(it) => {
                self.own_generations.contains(&it) || trusted.is_some_and(|at| at.wrapping_sub(it) < u32::MAX / 2)
            }
            None => trusted.is_some() && nft::generation().ok() == trusted,
        };
        if !is_harmless {
            self.is_suspect = true;
            self.agenda.soon(Task::Write);
        }
    }

    fn read(&mut self) {
        self.watch.iter_mut().for_each(ConfigWatch::renew);
        match self.source.read_files() {
            Reading::Changed => self.take_policy(),
            Reading::Doubtful => self.agenda.move_to(Task::Read, Instant::now() + GRACE),
            Reading::Unchanged => {}
        }
    }

    fn take_policy(&mut self) {
        let Some(policy) = self.source.policy.clone() else { return };
        let exempt = policy.exempt_ranges().into_iter().map(|(first, last)| Element::Range(first, last));
        self.replace(Set::Exempt, exempt.collect());
        if self.rules.snat != policy.snat {
            (self.rules.snat, self.is_stale) = (policy.snat.clone(), true);
        }
        let policy = Arc::new(policy);
        self.board.set_policy(policy.clone());
        (self.on_event)(Event::PolicyAccepted(policy));
        self.agenda.soon(Task::Write);
        self.agenda.after(Task::Resync, self.resync_interval());
    }

    fn write(&mut self) {
        let awaits_hooks = matches!(self.rules.scope, Scope::Pods { offload: Some(_), .. })
            && !self.members.contains_key(&Set::Uplinks);
        if self.source.policy.is_none() || awaits_hooks {
            return;
        }
        if !self.is_stale && !self.is_suspect && self.write_changes().is_ok() {
            return self.source.announce();
        }
        let (state, retry) = match self.write_whole() {
            Ok(None) => (State::in_sync(), None),
            Ok(Some((state, due))) => (state, Some(due)),
            Err(error) => (State::no(Reason::RulesFailed, format!("{error:#}")), Some(Instant::now() + RETRY)),
        };
        match retry {
            Some(due) => self.agenda.at(Task::Write, due),
            None => {
                self.source.announce();
                self.look_for_rivals();
            }
        }
        self.show(state);
        process::release_memory();
    }

    /// A refused change leaves the table before it in force, and pods may go on starting.
    fn show(&self, state: State) {
        let in_force = state.holds || !self.is_suspect;
        (self.on_event)(Event::InForce(in_force));
        let why = (!in_force).then(|| state.message.clone());
        self.board.set_part(Part::Rules, state);
        self.board.set_pending("rules", why);
    }

    fn write_changes(&mut self) -> Result<()> {
        let changes = std::mem::take(&mut self.changes);
        if changes.is_empty() {
            return Ok(());
        }
        self.is_stale = true;
        let before = nft::generation()?;
        nft::write_elements(&changes)?;
        self.count_write();
        // If nobody else committed meanwhile, the notifications to come are of this write.
        let after = nft::generation()?;
        if after == before.wrapping_add(1) {
            self.own_generations.truncate(63);
            self.own_generations.push_front(after);
        }
        self.is_stale = false;
        Ok(())
    }

    fn count_write(&self) {
        self.board.edit(|status| status.policy.writes += 1);
    }

    /// Returns the condition to show and the time to try again, if a repair is being held back.
    fn write_whole(&mut self) -> Result<Option<(State, Instant)>> {
        let is_planned = self.is_stale || !self.changes.is_empty();
        let mut generation = nft::generation()?;
        let mut listing = nft::read()?;
        let difference = match &listing {
            None => Some("the table inet berth is missing".into()),
            Some(listing) if self.trusted.is_some_and(|(_, it)| it != listing.fingerprint) => {
                Some("a rule was changed".into())
            }
            Some(listing) => listing.difference(&self.rules, &self.members),
        };
        if let Some(difference) = difference {
            if !is_planned {
                if let Err(due) = self.damper.admit(Instant::now()) {
                    return Ok(Some((contested(&difference), due)));
                }
                self.show(State::no(Reason::RulesMissing, &difference));
            }
            self.board.read_drops();
            nft::write(&self.rules, &self.members, listing.take().as_ref())?;
            self.count_write();
            generation = nft::generation()?;
            listing = nft::read()?;
            let left =
                listing.as_ref().map_or(Some("it is missing".into()), |it| it.difference(&self.rules, &self.members));
            if let Some(left) = left {
                (self.is_suspect, self.is_stale, self.trusted) = (true, false, None);
                self.changes.clear();
                self.agenda.soon(Task::Write);
                bail!("the table was written, but {left}");
            }
            if self.is_suspect {
                rivals::restart_untranslated_flows(&self.board, &self.exempt());
            }
            if !is_planned {
                self.board.repaired(None, &Drift { kind: "rules", what: format!("the rules: {difference}") });
            }
        }
        self.trusted = listing.map(|listing| (generation, listing.fingerprint));
        (self.is_stale, self.is_suspect) = (false, false);
        self.changes.clear();
        Ok(None)
    }

    fn exempt(&self) -> Vec<(IpAddr, IpAddr)> {
        let elements = self.members.get(&Set::Exempt).into_iter().flatten();
        elements
            .filter_map(|it| if let Element::Range(first, last) = it { Some((*first, *last)) } else { None })
            .collect()
    }

    fn look_for_rivals(&mut self) {
        let started = Instant::now();
        rivals::report(&self.board, &self.old_chain, || self.exempt());
        // Legacy iptables sends no notifications. Large tables are read less often.
        self.agenda.after(Task::Rivals, (started.elapsed() * 500).clamp(RIVALS_POLL, Duration::from_secs(60)));
    }
}
