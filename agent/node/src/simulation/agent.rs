//! One run of an agent: its real state machine, and the queues of the threads around it.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
    time::{Duration, Instant},
};

use berth_dataplane::netlink::monitor::Change;
use berth_ipam::supply;
use berth_proto::attachment::Key;
use fastrand::Rng;
use ipnet::IpNet;

use super::{
    api::ApiWriter,
    disk::Disk,
    kernel::{BLOCK_POOL, Kernel},
    watches::Watches,
};
use crate::{
    attachments::{
        messages::{Answer, CallId, VethCheck, VethEvent, VethJob},
        recovery,
    },
    blocks::BlocksAtBoot,
    routing::{
        messages::{PodMtu, RoutingCommand, RoutingReport},
        peers::NodeFacts,
    },
    state::{Boot, Effect, Event, NodeState},
    store::messages::{Batch, BatchId, StoreEvent},
};

const GROWTH: supply::Settings = supply::Settings { spare: 2, return_delay: Duration::from_secs(2) };

/// The threads that work on the node alone.
#[derive(Clone, Copy)]
pub enum Thread {
    Calls,
    Checks,
    Deleter,
    Store,
    Routing,
    Flush,
}

impl Thread {
    pub const ALL: [Self; 6] = [Self::Calls, Self::Checks, Self::Deleter, Self::Store, Self::Routing, Self::Flush];
}

pub struct Agent {
    state: NodeState,
    pub inbox: VecDeque<Event>,
    pub answers: Vec<(CallId, Answer)>,
    /// It serves its socket, and talks to the API, only once it has started.
    pub has_started: bool,
    pub watches: Watches,
    pub api: ApiWriter,
    calls: VecDeque<VethJob>,
    checks: VecDeque<VethJob>,
    /// True once the veth has gone, and the call has yet to return.
    deletions: Vec<(Key, bool)>,
    batches: Vec<Batch>,
    syncing: Option<BatchId>,
    routing: VecDeque<RoutingCommand>,
    flush: Option<(Vec<IpNet>, HashSet<IpAddr>)>,
}

impl Agent {
    pub fn start(kernel: &Kernel, disk: &mut Disk, now: Instant) -> Self {
        disk.sync();
        let mut ledger = disk.ledger();
        let recovery = recovery::recover(&mut ledger, kernel.list());
        assert_eq!(recovery.strays, [""; 0], "a restart cut a pod off");
        let pool: IpNet = BLOCK_POOL.parse().unwrap();
        let (pooled, blocks) = kernel.blocks.iter().partition(|block| pool.contains(*block));
        let blocks = BlocksAtBoot::InKernel { node: NodeFacts { addresses: Vec::new(), blocks }, pooled };
        let (state, effects) = NodeState::start(
            Boot { ledger, notes: disk.notes(), blocks, growth: GROWTH, policy: None, egress: None },
            now,
        );
        let (inbox, answers, watches, api, calls, checks, deletions, batches, routing) = Default::default();
        let (has_started, syncing, flush) = Default::default();
        let mut agent = Self {
            state,
            inbox,
            answers,
            has_started,
            watches,
            api,
            calls,
            checks,
            deletions,
            batches,
            syncing,
            routing,
            flush,
        };
        effects.into_iter().for_each(|effect| agent.queue(effect));
        // As in the real start, the first batch is durable before any route is made.
        while agent.save(disk, false) {}
        agent
    }

    /// Lets the event loop handle one event and one timer. Returns whether there was either.
    pub fn turn(&mut self, now: Instant) -> bool {
        let timer = self.state.next_timer().filter(|due| *due <= now).map(|_| Event::Timer);
        let events: Vec<_> = self.inbox.pop_front().into_iter().chain(timer).collect();
        let had_work = !events.is_empty();
        for event in events {
            self.state.handle(event, now).into_iter().for_each(|effect| self.queue(effect));
        }
        had_work
    }

    fn queue(&mut self, effect: Effect) {
        match effect {
            Effect::Answer(call, answer) => self.answers.push((call, answer)),
            Effect::Veth(VethJob::Delete(deletion)) => self.deletions.push((deletion.key, false)),
            Effect::Veth(job @ VethJob::Check(VethCheck { is_urgent: false, .. })) => self.checks.push_back(job),
            Effect::Veth(job) => self.calls.push_back(job),
            Effect::Save(batch) => self.batches.push(batch),
            Effect::Flush { ranges, in_use } => assert!(self.flush.replace((ranges, in_use)).is_none()),
            Effect::Api(command) => self.api.queue(command),
            Effect::Routing(command @ (RoutingCommand::Local { .. } | RoutingCommand::Barrier { .. })) => {
                self.routing.push_back(command);
            }
            Effect::Started => {
                self.has_started = true;
                self.inbox.push_back(Event::RulesInForce(true));
            }
            Effect::Routing(_)
            | Effect::AskContacted(_)
            | Effect::Waiting(..)
            | Effect::FastPath(_)
            | Effect::NetworkPolicy(_)
            | Effect::EgressRules { .. }
            | Effect::History(_)
            | Effect::Status(_) => {}
        }
    }

    /// Lets a thread do one job, which with `fails` the kernel or the disk refuses. Returns whether it had one.
    pub fn work(&mut self, thread: Thread, kernel: &mut Kernel, disk: &mut Disk, rng: &mut Rng, fails: bool) -> bool {
        match thread {
            Thread::Calls | Thread::Checks => {
                let jobs = if matches!(thread, Thread::Calls) { &mut self.calls } else { &mut self.checks };
                let Some(job) = jobs.pop_front() else { return false };
                self.inbox.extend(kernel.perform(job, fails).map(Event::Veth));
            }
            Thread::Deleter if self.deletions.is_empty() => return false,
            Thread::Deleter => match self.deletions.swap_remove(rng.usize(..self.deletions.len())) {
                (key, false) if fails => self.inbox.push_back(Event::Veth(VethEvent::Deleted(key, Err("busy".into())))),
                (key, false) => {
                    // Notifications can be lost.
                    let gone = kernel.delete(&key).filter(|_| rng.bool());
                    self.inbox.extend(gone.map(|index| Event::Kernel(Change::VethGone(index))));
                    self.deletions.push((key, true));
                }
                (key, true) => {
                    assert_eq!(kernel.delete(&key), None, "a deletion that still ran took a new veth");
                    self.inbox.push_back(Event::Veth(VethEvent::Deleted(key, Ok(()))));
                }
            },
            Thread::Store => return self.save(disk, fails),
            Thread::Routing => return self.route(kernel),
            Thread::Flush => {
                let Some((ranges, in_use)) = self.flush.take() else { return false };
                kernel.stale.retain(|it| in_use.contains(it) || !ranges.iter().any(|range| range.contains(it)));
                self.inbox.push_back(Event::Flushed);
            }
        }
        true
    }

    fn save(&mut self, disk: &mut Disk, fails: bool) -> bool {
        let outcome = if fails { Err("no space left".into()) } else { Ok(()) };
        let event = match (self.syncing.take(), self.batches.last().map(|batch| batch.id)) {
            (Some(id), _) => StoreEvent::Synced(id, outcome.inspect(|()| disk.sync())),
            (None, Some(id)) => {
                if !fails {
                    self.syncing = self.batches.iter().any(|batch| batch.sync).then_some(id);
                    self.batches.drain(..).for_each(|batch| disk.write(batch));
                }
                StoreEvent::Written(id, outcome)
            }
            (None, None) => return false,
        };
        self.inbox.push_back(Event::Store(event));
        true
    }

    fn route(&mut self, kernel: &mut Kernel) -> bool {
        match self.routing.pop_front() {
            Some(RoutingCommand::Local { blocks, are_confirmed, .. }) => {
                (kernel.blocks, kernel.exports_blocks) = (blocks.clone(), are_confirmed);
                let mtu = RoutingReport::Mtu(PodMtu { without_ipv6: 1500, with_ipv6: Ok(1500) });
                self.inbox.extend([mtu, RoutingReport::Surveyed { blocks, held: [].into() }].map(Event::Routing));
            }
            Some(RoutingCommand::Barrier { ticket, .. }) => self.inbox.push_back(Event::BarrierPassed(ticket)),
            _ => return false,
        }
        true
    }

    pub fn are_routes_up_to_date(&self) -> bool {
        self.routing.is_empty()
    }
}
