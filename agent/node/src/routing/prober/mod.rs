//! Decides which nodes to probe, and what their answers mean. Pure.
//!
//! Once a second the prober judges the last round and starts the next. A round takes in one node of the sweep through
//! all of them and a few suspects, so the rate does not grow with the cluster.

mod cause;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_dataplane::probe::{Probe, Purpose, Sighting, Signal};
use berth_proto::{condition::State, reason::Reason};

use self::cause::Cause;

pub const ROUND: Duration = Duration::from_secs(1);
/// In a small cluster, a sweep starts once in this many rounds.
const SHORTEST_SWEEP: u64 = 5;
/// How many nodes that take no probes the sweep passes over in one round.
const MAX_SKIPPED: usize = 64;
const MAX_SUSPECTS: usize = 8;
/// This many lost rounds in a row are a fault. By then both ends have had time to move to the tunnel.
const FAULT_ROUNDS: u32 = 8;
/// In this many rounds in a row the tunnel must work where the direct way does not.
const TRIAL_ROUNDS: u32 = 3;
/// Kubernetes takes up to 55 seconds to mark a node that is off.
const DOWN_GRACE: Duration = Duration::from_secs(60);
/// Above the probes' own port.
const FIRST_TOKEN: u16 = 49_152;

/// One family's way to a node's pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Path {
    pub from: IpAddr,
    pub to: IpAddr,
    pub mtu: u16,
    pub is_tunnelled: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub addresses: Vec<IpAddr>,
    pub paths: Vec<Path>,
    /// Its end of the tunnel, if this node may move to that.
    pub spare_endpoint: Option<IpAddr>,
}

pub trait Peers {
    fn count(&self) -> usize;
    /// The next in a circle of all names.
    fn after(&self, name: &str) -> Option<&str>;
    /// None for a node that is down, takes no probes, or has no family in common with this one.
    fn target(&self, name: &str) -> Option<Target>;
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Send(Probe),
    SendThroughTunnel(IpAddr, Probe),
    /// Find out whether the node itself answers at this address.
    Knock(String, IpAddr),
    MoveToTunnel(String),
}

/// A probe of the present round, and what has come of it.
struct Sent {
    probe: Probe,
    has_left: bool,
    /// With its sender.
    reply: Option<(Signal, IpAddr)>,
}

struct Round {
    target: Target,
    /// For each path, a small probe and one of the full MTU.
    tests: Vec<[Sent; 2]>,
    trial: Option<Sent>,
}

/// A node whose last round failed.
struct Suspect {
    since: Instant,
    misses: u32,
    good_trials: u32,
    cause: Option<Cause>,
    /// Whether its own address answers.
    is_alive: bool,
    last_round: u64,
}

#[derive(Default)]
pub struct Prober {
    round: u64,
    token: u16,
    cursor: String,
    rounds: BTreeMap<String, Round>,
    suspects: BTreeMap<String, Suspect>,
    last_success: Option<Instant>,
}

impl Prober {
    /// Nodes that start their sweeps at their own names do not all probe the same one at once.
    pub fn start_after(&mut self, name: &str) {
        name.clone_into(&mut self.cursor);
    }

    /// Forgets the present round and all suspicion, for a time in which no probe can work.
    pub fn pause(&mut self) {
        self.rounds.clear();
        self.suspects.clear();
    }

    /// Call once a [`ROUND`].
    pub fn tick(&mut self, peers: &impl Peers, now: Instant) -> Vec<Action> {
        let mut actions = Vec::new();
        for (name, round) in std::mem::take(&mut self.rounds) {
            self.judge(name, &round, now, &mut actions);
        }
        self.suspects.retain(|name, _| peers.target(name).is_some());
        self.round += 1;
        // A node that moves to the tunnel has another target by the next round.
        let moving = |name: &String| actions.contains(&Action::MoveToTunnel(name.clone()));
        let mut names: Vec<_> =
            self.due_suspects().into_iter().chain(self.sweep(peers)).filter(|it| !moving(it)).collect();
        names.sort();
        names.dedup();
        for name in names {
            peers.target(&name).into_iter().for_each(|target| self.start_round(&name, target, &mut actions));
        }
        actions
    }

    /// The two that are nearest to a verdict, and one of those that have one, in turn.
    fn due_suspects(&self) -> Vec<String> {
        let (mut open, judged): (Vec<_>, Vec<_>) = self.suspects.iter().partition(|(_, it)| it.misses < FAULT_ROUNDS);
        open.sort_by_key(|(_, it)| it.since);
        let judged = judged.into_iter().min_by_key(|(_, it)| it.last_round);
        open.into_iter().take(2).chain(judged).map(|(name, _)| name.clone()).collect()
    }

    fn sweep(&mut self, peers: &impl Peers) -> Option<String> {
        if self.round % SHORTEST_SWEEP >= peers.count() as u64 {
            return None;
        }
        for _ in 0..MAX_SKIPPED.min(peers.count()) {
            self.cursor = peers.after(&self.cursor)?.to_owned();
            if peers.target(&self.cursor).is_some() {
                return Some(self.cursor.clone());
            }
        }
        None
    }

    fn start_round(&mut self, name: &str, target: Target, actions: &mut Vec<Action>) {
        let mut prepare = |path: &Path, size, purpose| {
            self.token = self.token.wrapping_add(1).max(FIRST_TOKEN);
            let probe = Probe { from: path.from, to: path.to, token: self.token, size, purpose };
            Sent { probe, has_left: false, reply: None }
        };
        let tests: Vec<_> =
            target.paths.iter().map(|it| [0, it.mtu].map(|size| prepare(it, size, Purpose::Test))).collect();
        actions.extend(tests.iter().flatten().map(|sent| Action::Send(sent.probe)));
        let suspect = self.suspects.get_mut(name);
        let dropped = suspect.as_ref().and_then(|it| it.cause?.dropped_path()).zip(target.spare_endpoint);
        let trial = dropped.map(|(path, endpoint)| {
            let sent = prepare(&path, 0, Purpose::Trial);
            actions.push(Action::SendThroughTunnel(endpoint, sent.probe));
            sent
        });
        suspect.into_iter().for_each(|suspect| suspect.last_round = self.round);
        self.rounds.insert(name.into(), Round { target, tests, trial });
    }

    /// `is_leaving` if the packet came in by the probes' own device.
    pub fn see(&mut self, Sighting { signal, token, from, to, .. }: Sighting, is_leaving: bool) {
        let mut all = self.rounds.values_mut().flat_map(|it| it.tests.iter_mut().flatten().chain(&mut it.trial));
        let Some(sent) = all.find(|sent| sent.probe.token == token) else { return };
        match (signal, sent.probe.purpose) {
            (Signal::Probe(Purpose::Test), _) => sent.has_left |= is_leaving,
            _ if to != sent.probe.from => {}
            (Signal::Probe(Purpose::TrialAnswer), Purpose::Trial) | (Signal::Answer, Purpose::Test)
                if from == sent.probe.to =>
            {
                sent.reply = Some((Signal::Answer, from));
            }
            (Signal::TooBig | Signal::Unreachable | Signal::Rejected, Purpose::Test) => {
                sent.reply = Some((signal, from))
            }
            _ => {}
        }
    }

    /// Has the node probed out of turn, since it has had trouble in reaching this one.
    pub fn suspect(&mut self, name: &str, now: Instant) {
        if self.suspects.len() < MAX_SUSPECTS && !self.suspects.contains_key(name) {
            let new = Suspect { since: now, misses: 0, good_trials: 0, cause: None, is_alive: false, last_round: 0 };
            self.suspects.insert(name.into(), new);
        }
    }

    pub fn see_knock(&mut self, name: &str, is_alive: bool) {
        self.suspects.get_mut(name).into_iter().for_each(|suspect| suspect.is_alive = is_alive);
    }

    fn judge(&mut self, name: String, round: &Round, now: Instant, actions: &mut Vec<Action>) {
        let Some(cause) = round.failure() else {
            self.last_success = Some(now);
            self.suspects.remove(&name);
            return;
        };
        self.suspect(&name, now);
        let Some(suspect) = self.suspects.get_mut(&name) else { return };
        (suspect.misses, suspect.cause) = (suspect.misses.saturating_add(1), Some(cause));
        let tunnel_works = cause.dropped_path().is_some() && round.trial.as_ref().is_some_and(|it| it.reply.is_some());
        suspect.good_trials = if tunnel_works { suspect.good_trials + 1 } else { 0 };
        if suspect.good_trials >= TRIAL_ROUNDS {
            (suspect.misses, suspect.good_trials, suspect.cause) = (0, 0, None);
            actions.push(Action::MoveToTunnel(name));
        } else if cause.may_be_a_dead_node() && suspect.misses % FAULT_ROUNDS == FAULT_ROUNDS - 2 {
            actions.extend(round.target.addresses.first().map(|address| Action::Knock(name, *address)));
        }
    }

    /// The condition `PeersReachable`.
    pub fn state(&self, tunnel_port: u16, now: Instant) -> State {
        let judged = || self.suspects.iter().filter(|(_, it)| it.misses >= FAULT_ROUNDS);
        // One silent node may be off. If all are, this node is the one that is cut off.
        let is_cut_off = judged().count() > 1 && judged().all(|(_, it)| self.last_success <= Some(it.since));
        let mut faults = judged().filter_map(|(name, suspect)| match suspect.cause? {
            cause if suspect.is_alive || !cause.may_be_a_dead_node() => Some((name, cause)),
            _ => (is_cut_off || now >= suspect.since + DOWN_GRACE).then_some((name, Cause::Silent)),
        });
        match faults.next() {
            Some((name, cause)) => cause.state(name, faults.next().is_some(), tunnel_port),
            None => State::yes(Reason::Reachable, ""),
        }
    }
}

impl Round {
    fn failure(&self) -> Option<Cause> {
        let is_the_peers = |sender: &IpAddr| self.target.addresses.contains(sender);
        self.target.paths.iter().zip(&self.tests).find_map(|(&path, [small, full])| match (small.reply, full.reply) {
            _ if !small.has_left => Some(Cause::LocalFirewall(path)),
            // A node that answers no probes still shows that this one came through.
            (Some((Signal::Unreachable, sender)), _) if is_the_peers(&sender) => None,
            (Some((Signal::Rejected, sender)), _) => Some(Cause::Rejected(path, sender)),
            // Pods heed "too big", and send smaller packets.
            (Some((Signal::Answer, _)), Some((Signal::Answer | Signal::TooBig, _))) => None,
            (Some((Signal::Answer, _)), _) => Some(Cause::TooBig(path)),
            _ => Some(Cause::Lost(path)),
        })
    }
}
