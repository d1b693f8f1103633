//! The rule reconciler: a pure state machine that takes inputs and returns effects.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_dataplane::{
    config_watch::Touch,
    nft::{Layout, Listing, PolicyPart, Rules, Scope},
};
use berth_policy::masquerade::Policy;
use berth_proto::{
    condition::State,
    kernel::{Element, Set},
};

use super::{
    effects::{Effect, Input, Timer},
    messages::{Command, Config, Event},
    policy_source::{PolicySource, Reading, policy_in},
    table_sync::{Synced, TableSync},
};

/// Saving a file raises several events.
const SAVE_DELAY: Duration = Duration::from_millis(5);
/// For a writer that keeps the file open.
const OPEN_FILE_DELAY: Duration = Duration::from_secs(2);
/// Editors truncate a file or move it away before they write it, and neither means "use the defaults".
const EMPTY_FILE_DELAY: Duration = Duration::from_millis(250);
/// A firewall's reload is several transactions.
const HOST_FIREWALL_DELAY: Duration = Duration::from_millis(200);

pub struct Reconciler {
    source: PolicySource,
    table: TableSync,
    resync_interval: Option<Duration>,
    /// What to say once the kernel has every change so far.
    barriers: Vec<Event>,
}

impl Reconciler {
    /// Until there is a good config, the policy is the `stored` one, or else that of the `present` table.
    pub fn new(config: &Config, scope: Scope, stored: Option<Policy>, present: Option<&Listing>) -> Self {
        let rules = Rules {
            scope,
            translation: config.translation.clone(),
            snat: Vec::new(),
            own_addresses: Vec::new(),
            layout: Layout::default(),
            has_egress: false,
        };
        Self {
            source: PolicySource::new(config.options, stored.or_else(|| policy_in(present?))),
            table: TableSync::new(rules, present, config.prepares_rollback),
            resync_interval: config.resync_interval,
            barriers: Vec::new(),
        }
    }

    /// Call once, before any input.
    pub fn start(&mut self, now: Instant) -> Vec<Effect> {
        let mut out = vec![Effect::ReadFiles, self.schedule_resync(now)];
        self.take_policy(now, &mut out);
        out
    }

    pub fn handle(&mut self, input: Input, now: Instant) -> Vec<Effect> {
        let mut out = Vec::new();
        let mut synced = None;
        match input {
            Input::Command(command) => self.command(command, now, &mut out),
            Input::File(Touch::Writing) => out.push(Effect::Reschedule(Timer::ReadFiles, now + OPEN_FILE_DELAY)),
            Input::File(Touch::Done) => out.push(Effect::Schedule(Timer::ReadFiles, now + SAVE_DELAY)),
            Input::Commit(commit) => {
                match commit.generation {
                    _ if !commit.touched_ours => {}
                    None => out.push(Effect::ReadGeneration),
                    known => self.suspect(known, now, &mut out),
                }
                if commit.touched_host_firewall {
                    out.push(Effect::Schedule(Timer::CheckHostFirewall, now + HOST_FIREWALL_DELAY));
                }
            }
            Input::Due(Timer::ReadFiles) => out.push(Effect::ReadFiles),
            Input::Due(Timer::CheckHostFirewall) => out.push(Effect::CheckHostFirewall),
            Input::Due(Timer::CheckEgress) => out.push(Effect::CheckEgress),
            Input::Due(Timer::Resync) => {
                out.extend([Effect::ReadFiles, Effect::ReadGeneration, self.schedule_resync(now)])
            }
            Input::Due(Timer::Sync) if self.source.policy().is_none() => {}
            Input::Due(Timer::Sync) => synced = self.table.start(&mut out),
            Input::FilesRead(files) => {
                let reading = self.source.on_files(files, &mut out);
                self.on_reading(reading, now, &mut out);
            }
            // Any transaction since the last reading may have touched the table.
            Input::GenerationRead(generation) => self.suspect(generation, now, &mut out),
            Input::TableRead(read) => synced = self.table.on_read(read, now, &mut out),
            Input::Written(result) => synced = self.table.on_written(result, now, &mut out),
        }
        if let Some(synced) = synced {
            self.on_synced(synced, &mut out);
        }
        if self.table.is_written() {
            out.extend(self.barriers.drain(..).map(Effect::Emit));
        }
        out
    }

    /// The destinations that the policy exempts, in order.
    pub fn exempt(&self) -> Vec<(IpAddr, IpAddr)> {
        self.table.exempt()
    }

    pub fn network_policy(&self) -> Option<&PolicyPart> {
        self.table.policy()
    }

    fn command(&mut self, command: Command, now: Instant, out: &mut Vec<Effect>) {
        match command {
            Command::Config { files, version } => {
                let reading = self.source.judge(&files, Some(version), out);
                return self.on_reading(reading, now, out);
            }
            Command::Barrier(ticket) => return self.barriers.push(Event::BarrierPassed(ticket)),
            Command::NetworkPolicy(ticket, update) => {
                self.table.update_policy(update);
                self.barriers.push(Event::PolicyWritten(ticket));
            }
            Command::Egress { ticket, rules, revokes_leases } => {
                self.table.update_egress(rules.as_deref(), revokes_leases);
                self.barriers.push(Event::EgressWritten(ticket));
            }
            Command::Replace(set, elements) => self.table.replace(set, elements),
            Command::Change(changes) => self.table.change(changes),
            Command::OwnAddresses(addresses) => self.table.edit_rules(|rules| rules.own_addresses = addresses),
        }
        // A timer, so that the commands that are waiting share one transaction.
        if !self.table.is_written() {
            out.push(Effect::Schedule(Timer::Sync, now));
        }
    }

    fn suspect(&mut self, generation: Option<u32>, now: Instant, out: &mut Vec<Effect>) {
        if self.table.suspect(generation) {
            out.push(Effect::Schedule(Timer::Sync, now));
        }
    }

    fn on_reading(&mut self, reading: Reading, now: Instant, out: &mut Vec<Effect>) {
        match reading {
            Reading::Changed => self.take_policy(now, out),
            Reading::Emptied => out.push(Effect::Reschedule(Timer::ReadFiles, now + EMPTY_FILE_DELAY)),
            Reading::Unchanged => {}
        }
    }

    fn take_policy(&mut self, now: Instant, out: &mut Vec<Effect>) {
        let Some(policy) = self.source.policy().cloned() else { return };
        let exempt = policy.exempt_ranges().into_iter().map(|(first, last)| Element::Range(first, last));
        self.table.edit_rules(|rules| rules.snat.clone_from(&policy.snat));
        self.table.replace(Set::Exempt, exempt.collect());
        out.extend([
            Effect::Emit(Event::PolicyAccepted(Arc::new(policy))),
            Effect::Schedule(Timer::Sync, now),
            self.schedule_resync(now),
        ]);
    }

    fn on_synced(&mut self, synced: Synced, out: &mut Vec<Effect>) {
        let policy = self.source.take_unannounced();
        if synced == Synced::Table || policy.is_some() {
            out.extend(policy.map(Effect::ShowPolicy));
            // An old masquerade chain may disagree with the new policy.
            out.extend([Effect::CheckHostFirewall, self.table.show(State::in_sync()), Effect::ReleaseMemory]);
        }
    }

    fn schedule_resync(&self, now: Instant) -> Effect {
        let configured = self.source.policy().map(|policy| policy.resync_interval);
        let interval = self.resync_interval.or(configured).unwrap_or(Duration::from_secs(60));
        Effect::Schedule(Timer::Resync, now + interval.min(Duration::from_secs(86_400)))
    }
}
