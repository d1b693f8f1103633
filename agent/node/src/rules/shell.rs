//! Runs the rule reconciler on a thread, and does its I/O.

use std::{
    path::PathBuf,
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use berth_dataplane::{
    config_watch::ConfigWatch,
    nft::{self, PolicyPart, Scope, Writer, monitor::Monitor},
    process,
};
use berth_policy::masquerade::Policy;
use berth_proto::{
    condition::{POLICY_VALID, State},
    config_files,
    notice::{Notice, Part, Topic},
    reason::Reason,
    status::{Drift, PolicyStatus},
};

use super::{
    effects::{Effect, Input, Snapshot, Timer},
    egress_counters,
    egress_health::EgressHealth,
    host_firewall,
    messages::{Command, Config, Event},
    reconciler::Reconciler,
};
use crate::{
    delay_queue::DelayQueue,
    fast_path::leases::Leases,
    health::StatusRegistry,
    thread::{receive_until, spawn},
};

/// Legacy iptables sends no notifications.
const HOST_FIREWALL_POLL: Duration = Duration::from_secs(2);
const EGRESS_POLL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Handle(Sender<Input>);

impl Handle {
    /// Never blocks. The agent exits if the rules thread stops, so there is no error to handle.
    pub fn send(&self, command: Command) {
        _ = self.0.send(Input::Command(command));
    }
}

/// Holds the commands that are sent before the reconciler starts.
pub struct Inbox(Sender<Input>, Receiver<Input>);

pub fn channel() -> (Handle, Inbox) {
    let (sender, receiver) = mpsc::channel();
    (Handle(sender.clone()), Inbox(sender, receiver))
}

pub fn start(
    status: StatusRegistry,
    leases: Leases,
    config: Config,
    scope: Scope,
    stored_policy: Option<Policy>,
    Inbox(sender, receiver): Inbox,
    on_event: impl Fn(Event) + Send + 'static,
) -> Result<()> {
    // Subscribed before anything is read, so that no change falls between the two.
    let monitor = Monitor::open().context("cannot watch nftables for changes; berth needs NET_ADMIN")?;
    let writer = Writer::open()?;
    let mut monitor = monitor.trusting(writer.port());
    let present = nft::read().unwrap_or_else(|error| {
        tracing::warn!("cannot read the table that is in force: {error:#}");
        None
    });
    let touches = sender.clone();
    let watch = config.file.as_ref().map(|file| ConfigWatch::new(file, move |it| _ = touches.send(Input::File(it))));
    let watch = watch.transpose().unwrap_or_else(|error| {
        status.set_notices(
            Topic::ConfigWatch,
            vec![Notice::new(format!("{error:#}, so edits apply only at each resyncInterval"))],
        );
        None
    });
    status.set_condition(POLICY_VALID, &State::no(Reason::Starting, "the config has not been read yet"));
    let shell = Shell {
        reconciler: Reconciler::new(&config, scope, stored_policy, present.as_ref()),
        timers: DelayQueue::default(),
        writer,
        leases,
        file: config.file,
        watch,
        old_chain: config.old_chain,
        egress: EgressHealth::default(),
        status: status.clone(),
        on_event: Box::new(on_event),
    };
    spawn("rules", move || shell.run(&receiver))?;
    spawn("nftables", move || {
        loop {
            for commit in monitor.wait()? {
                if commit.touched_ours || commit.touched_host_firewall {
                    sender.send(Input::Commit(commit)).ok().context("the rules thread has stopped")?;
                }
            }
        }
    })
}

struct Shell {
    reconciler: Reconciler,
    timers: DelayQueue<Timer>,
    writer: Writer,
    leases: Leases,
    file: Option<PathBuf>,
    watch: Option<ConfigWatch>,
    old_chain: String,
    egress: EgressHealth,
    status: StatusRegistry,
    on_event: Box<dyn Fn(Event) + Send>,
}

impl Shell {
    fn run(mut self, inbox: &Receiver<Input>) -> Result<()> {
        // The first reading marks where this agent's counts start.
        self.status.read_drops();
        self.timers.schedule(Timer::CheckHostFirewall, Instant::now() + HOST_FIREWALL_POLL);
        self.perform(Effect::CheckEgress);
        let effects = self.reconciler.start(Instant::now());
        self.perform_all(effects);
        loop {
            for input in receive_until(inbox, self.timers.next_due())?.into_iter().chain(inbox.try_iter().take(1000)) {
                self.handle(input);
            }
            self.status.beat("rules");
            if let Some(timer) = self.timers.pop_due(Instant::now()) {
                self.handle(Input::Due(timer));
            }
        }
    }

    fn handle(&mut self, input: Input) {
        let effects = self.reconciler.handle(input, Instant::now());
        self.perform_all(effects);
    }

    fn perform_all(&mut self, effects: Vec<Effect>) {
        let answers: Vec<_> = effects.into_iter().filter_map(|effect| self.perform(effect)).collect();
        answers.into_iter().for_each(|answer| self.handle(answer));
    }

    /// Returns the answer, for an effect that has one.
    fn perform(&mut self, effect: Effect) -> Option<Input> {
        let why = |error: anyhow::Error| format!("{error:#}");
        match effect {
            Effect::Schedule(timer, when) => self.timers.schedule(timer, when),
            Effect::Reschedule(timer, when) => self.timers.reschedule(timer, when),
            Effect::ReadFiles => {
                self.watch.iter_mut().for_each(ConfigWatch::renew);
                return Some(Input::FilesRead(config_files::read(self.file.as_ref()?).map_err(why)));
            }
            Effect::ReadGeneration => return Some(Input::GenerationRead(nft::generation().ok())),
            Effect::ReadTable => {
                return Some(Input::TableRead(read_table(self.reconciler.network_policy()).map_err(why)));
            }
            Effect::SaveCounters => self.status.read_drops(),
            Effect::Write(transaction) => {
                let result = self.writer.commit(&transaction);
                match &result {
                    Ok(()) => self.status.edit(|it| it.policy.writes += 1),
                    Err(error) => tracing::debug!("{error:#}"),
                }
                return Some(Input::Written(result.map_err(why)));
            }
            Effect::RevokeLeases => self.leases.revoke(),
            Effect::CheckHostFirewall => {
                let started = Instant::now();
                host_firewall::report(&self.status, &self.old_chain, || self.reconciler.exempt());
                // Large tables are read less often.
                let pause = (started.elapsed() * 500).clamp(HOST_FIREWALL_POLL, Duration::from_secs(60));
                self.timers.schedule(Timer::CheckHostFirewall, Instant::now() + pause);
            }
            Effect::CheckEgress => {
                egress_counters::report(&self.status, &mut self.egress);
                self.timers.schedule(Timer::CheckEgress, Instant::now() + EGRESS_POLL);
            }
            Effect::RestartFlows { exempt } => host_firewall::restart_untranslated_flows(&self.status, &exempt),
            Effect::ReleaseMemory => process::release_memory(),
            Effect::Emit(event) => {
                if let Event::PolicyAccepted(policy) = &event {
                    self.status.set_policy(policy.clone());
                }
                (self.on_event)(event);
            }
            Effect::ConfigJudged { is_accepted, state } => {
                self.status.count(|it| if is_accepted { it.configs_accepted += 1 } else { it.configs_refused += 1 });
                self.status.set_condition(POLICY_VALID, &state);
            }
            Effect::ShowPolicy(policy) => {
                policy.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                self.status.edit(|it| it.policy = PolicyStatus { writes: it.policy.writes, ..policy });
            }
            Effect::ShowRules { state, in_force } => {
                (self.on_event)(Event::InForce(in_force));
                (self.on_event)(Event::Judged(state.clone()));
                let why = (!in_force).then(|| state.message.clone());
                self.status.set_part(Part::Rules, state);
                self.status.set_pending("rules", why);
            }
            Effect::CountRepair(drift) => {
                self.status.repaired(None, &Drift { kind: "rules", what: format!("the rules: {drift}") });
            }
        }
        None
    }
}

fn read_table(known: Option<&PolicyPart>) -> Result<Snapshot> {
    Ok(Snapshot { generation: nft::generation()?, listing: known.map_or_else(nft::read, nft::read_beside)? })
}
